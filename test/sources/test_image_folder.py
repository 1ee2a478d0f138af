import shutil

import fsspec
import pytest
from conformance import check_promises

from dataloader2 import DataLoader2
from datapipes.iter import ImageFolderSource

# In torchvision's order: classes, then folders by their whole path, then files.
NAMES = [
    "10/a.png",
    "9/b.JPEG",
    "Zebra/z.webp",
    "_background_/c.jpg",
    "cat/10.jpg",
    "cat/2.jpg",
    "cat/z.tif",
    "cat/a/1.jpg",
    "cat/a b/1.jpg",
    "cat/a/b/0.jpg",
    "café, é/ü.bmp",
]
LABELS = [0, 1, 2, 3, 5, 5, 5, 5, 5, 5, 4]


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")
    return root


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "train", *NAMES)


def wanted(root):
    return sorted(zip([str(root / name) for name in NAMES], LABELS), key=lambda sample: sample[1])


def test_files_that_lie_about_change_nothing(root, recwarn):
    write(root, ".DS_Store", "LICENSE.txt", "cat/._2.jpg", "cat/Thumbs.db", "cat/.ipynb_checkpoints/2.jpg")
    (root / ".ipynb_checkpoints").mkdir()
    source = ImageFolderSource(root)
    assert list(source) == wanted(root)
    assert (len(source), source.targets) == (len(NAMES), sorted(LABELS))
    assert source.classes == ["10", "9", "Zebra", "_background_", "café, é", "cat"]
    assert not recwarn.list


def test_it_agrees_with_torchvision(root, tmp_path):
    (root / "linked").symlink_to(write(tmp_path / "elsewhere", "a.jpg"))
    theirs, ours = pytest.importorskip("torchvision.datasets").ImageFolder(root), ImageFolderSource(root)
    assert (list(ours), ours.class_to_idx, ours.targets) == (
        theirs.samples,
        theirs.class_to_idx,
        theirs.targets,
    )


def test_linked_folders_are_followed_but_not_in_a_circle(root, tmp_path):
    (root / "linked").symlink_to(write(tmp_path / "elsewhere", "a.jpg"))
    (root / "cat" / "again").symlink_to(root)
    assert list(ImageFolderSource(root)) == [*wanted(root), (str(root / "linked" / "a.jpg"), 6)]


@pytest.mark.parametrize("name", ["cover.jpg", "__MACOSX/cat/._2.jpg", "notes/a.txt"])
def test_what_is_in_no_class_is_no_item(root, name):
    assert list(ImageFolderSource(write(root, name))) == wanted(root)


def test_images_of_another_kind_are_not_lost_without_a_word(root):
    with pytest.raises(ValueError, match=r"cat/a\.gif.*extensions="):
        ImageFolderSource(write(root, "cat/a.gif"))
    assert len(ImageFolderSource(root, extensions=[".png", ".gif"])) == 2


@pytest.mark.parametrize("remote", [False, True])
def test_splits_share_the_labels_of_the_training_split(tmp_path, remote):
    names = ["train/bus/1.jpg", "train/cat/1.jpg", "train/train/1.jpg", "val/train/1.jpg", "test/cat/1.jpg"]
    root = str(write(tmp_path / "photos", *names, "test/dog/1.jpg"))
    if remote:
        fsspec.filesystem("memory").put(root, root, recursive=True)
        root = "memory://" + root
    train = ImageFolderSource(root, split="train")
    assert train.classes == ImageFolderSource(f"{root}/train").classes == ["bus", "cat", "train"]
    assert list(train)[1] == (b"x" if remote else f"{root}/train/cat/1.jpg", 1)
    assert (
        ImageFolderSource(root, split="validation").targets == ImageFolderSource(f"{root}/val").targets == [2]
    )
    with pytest.raises(ValueError, match=r"\['test', 'train', 'val'\].*split="):
        ImageFolderSource(root)
    with pytest.raises(ValueError, match=r"'dog', which the training split lacks.*classes="):
        ImageFolderSource(f"{root}/test")
    assert ImageFolderSource(root, split="all", classes=[*train.classes, "dog"]).targets == [0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("names", [("seg_train", "seg_test"), ("train2017", "val2017"), ("Training", "Test")])
def test_a_split_finds_the_training_folder_whose_name_differs_by_that_word(tmp_path, names):
    write(tmp_path, f"{names[0]}/bus/1.jpg", f"{names[0]}/cat/1.jpg", f"{names[1]}/cat/1.jpg")
    assert ImageFolderSource(tmp_path / names[1]).targets == [1]


def test_images_are_selected_by_their_listing(root):
    cats = ImageFolderSource(root).where([("class", "==", "cat")]).select([2, 0])
    assert list(cats) == [wanted(root)[7], wanted(root)[5]] and cats.targets == cats.column(
        "label"
    ).tolist() == [5, 5]
    assert sorted(cats.shuffle(chunks=2)) == sorted(cats)


def test_a_set_that_lacks_classes_can_keep_the_labels(root, tmp_path):
    classes, held_out = ImageFolderSource(root).classes, write(tmp_path / "val", "cat/1.gif", "9/1.GIF")
    assert ImageFolderSource(held_out, extensions=".gif", classes=classes).targets == [1, 5]
    with pytest.raises(ValueError, match="not in classes=, such as '9'"):
        ImageFolderSource(held_out, extensions=".gif", classes=["cat"])


def test_a_folder_without_classes_is_an_error(root):
    with pytest.raises(FileNotFoundError, match="Each class needs a folder"):
        ImageFolderSource(root / "10")
    with pytest.raises(FileNotFoundError, match="missing"):
        ImageFolderSource(root / "missing")


def test_it_keeps_the_promises(root):
    for epoch in check_promises(lambda: ImageFolderSource(root).shuffle().sharding_filter().batch(4)):
        assert sorted(sample for batch in epoch for sample in batch) == sorted(wanted(root))


def test_a_state_follows_a_move_and_refuses_another_label(root, tmp_path):
    def loader(folder):
        return DataLoader2(ImageFolderSource(folder).shuffle().sharding_filter(), seed=0)

    first = loader(root)
    path, _ = next(samples := iter(first))
    state, moved = first.state_dict(), shutil.copytree(root, tmp_path / "moved")
    assert first.locate(0)[0][0].file == path
    (second := loader(moved)).load_state_dict(state)
    assert list(second) == [(path.replace(str(root), str(moved)), label) for path, label in samples]
    (moved / "cat/2.jpg").rename(moved / "9/2.jpg")
    with pytest.raises(ValueError, match="cannot be continued"):
        loader(moved).load_state_dict(state)
