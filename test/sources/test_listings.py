"""What the listers leave out, and ranges of any size."""

import glob
import itertools
import os

import pytest
from storage_files import zip_bytes

from datapipes.iter import FileLister, FSSpecFileLister, IterableWrapper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LISTERS = {
    "folder": FileLister,
    "pipe": lambda root, *masks, **options: IterableWrapper([root]).list_files(*masks, **options),
    "fsspec": lambda root, *masks, **options: IterableWrapper([root]).list_files_by_fsspec(*masks, **options),
}
listers = pytest.mark.parametrize("lister", LISTERS.values(), ids=LISTERS)


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def below(root, pipe):
    return [os.path.relpath(path, root) for path in pipe]


@listers
@pytest.mark.parametrize("include_hidden", [None, True, False])
def test_unfinished_files_are_never_listed(tmp_path, lister, include_hidden):
    make(tmp_path, "a.jsonl", ".0123456789abcdef.part", ".0123456789abcdef.part.jsonl", ".datapipes/a.json")
    assert below(tmp_path, lister(tmp_path, include_hidden=include_hidden)) == ["a.jsonl"]
    assert below(tmp_path, FileLister(tmp_path, recursive=True, include_hidden=include_hidden)) == ["a.jsonl"]


@listers
def test_hidden_files_are_left_out_unless_asked_for(tmp_path, lister):
    make(root := tmp_path / ".cache", "a.jpg", "._a.jpg", ".DS_Store", "b.txt")
    assert below(root, lister(root, "*.jpg")) == ["a.jpg"]
    assert below(root, lister(root, ["*.txt", ".DS*"])) == [".DS_Store", "b.txt"]
    assert below(root, lister(root, "*.jpg", include_hidden=True)) == ["._a.jpg", "a.jpg"]
    assert below(root, lister(root, include_hidden=False)) == ["a.jpg", "b.txt"]
    assert below(root, lister(root, "*.txt")) == ["b.txt"]
    assert below(root, lister(root / "._a.jpg", include_hidden=False)) == ["._a.jpg"]


def test_files_in_hidden_folders_are_hidden(tmp_path):
    make(tmp_path, "a/.ipynb_checkpoints/b.csv", "a/b.csv")
    assert below(tmp_path, FileLister(tmp_path, recursive=True)) == ["a/b.csv"]
    assert len(list(FileLister(tmp_path, recursive=True, include_hidden=True))) == 2


def test_a_mask_with_a_folder_is_refused():
    with pytest.raises(ValueError, match=r"'train/\*\.csv' can match nothing"):
        FileLister(".", "train/*.csv")


def test_linked_folders_are_followed(tmp_path):
    make(tmp_path, "data/a/1", "data/z/3", "disk/deep/2")
    root = tmp_path / "data"
    (root / "linked").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/deep/circle").symlink_to(root)
    (root / "z/itself").symlink_to(".")
    assert below(root, FileLister(root, recursive=True)) == ["a/1", "linked/deep/2", "z/3"]
    assert below(root, FileLister(root, recursive=True, follow_symlinks=False)) == ["a/1", "z/3"]
    for lister in (FileLister, LISTERS["pipe"]):
        found = lister(f"{root}/", recursive=True, follow_symlinks=True)
        assert below(root, found) == ["a/1", "linked/deep/2", "z/3"]


def test_a_folder_with_several_names_is_listed_once(tmp_path):
    make(tmp_path, "data/v2/1", "data/.store/x/2", "disk/3")
    root = tmp_path / "data"
    for name, target in {"latest": "v2", "shown": ".store/x", "x": "../disk", "y": "../disk"}.items():
        (root / name).symlink_to(target)
    assert below(root, FileLister(root, recursive=True)) == ["shown/2", "v2/1", "x/3"]
    everything = sorted(glob.glob(f"{root}/**/[0-9]", recursive=True))
    assert list(FileLister(root, recursive=True, follow_symlinks=True)) == everything


def test_masks_apply_to_the_files_in_a_chained_archive(tmp_path):
    (tmp_path / "a.zip").write_bytes(zip_bytes({"d/a.txt": b"", "d/b.bin": b""}))
    chain = f"::file://{tmp_path}/a.zip"
    assert list(FSSpecFileLister(f"zip://d{chain}", "*.txt")) == [f"zip://d/a.txt{chain}"]


def test_ranges_are_expanded_as_they_are_read():
    names = IterableWrapper([f"{{1..{10**30}}}/{{000000000..999999999}}.tar"]).shard_expand()
    assert list(iter(names.header(2))) == ["1/000000000.tar", "1/000000001.tar"]
    expected = [f"a{x}-{y:02}{z}b" for x, y, z in itertools.product(range(8, 12), range(9, 11), range(2))]
    assert list(IterableWrapper(["a{8..11}-{09..10}{0..1}b", "c"]).shard_expand()) == [*expected, "c"]
