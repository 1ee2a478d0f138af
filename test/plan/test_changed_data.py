"""Data may move between save and load. If it has changed, no batch is given."""

import os
import shutil

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from saved_states import flat, loader_of, resume, save
from torch.utils.data import Dataset, Subset, SubsetRandomSampler, TensorDataset, random_split

from datapipes import GroupStage
from datapipes.iter import FileLister, IterableWrapper, IterDataPipe, mix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number in range(12):
        (folder / f"{number:02}.txt").write_text("".join(f"{number}-{line}\n" for line in range(3)))
    return folder


def lines(paths):
    return paths.shuffle().sharding_filter(lanes=2).open_files().readlines(return_path=False)


LISTS = {
    "lister": lambda folder: FileLister(folder),
    "list": lambda folder: IterableWrapper(sorted(folder.iterdir())),
    "piped lister": lambda folder: IterableWrapper([folder]).list_files(),
    "fsspec": lambda folder: IterableWrapper([str(folder)]).list_files_by_fsspec(),
}
CHANGES = {
    "added": lambda folder: (folder / "05b.txt").write_text("new\n"),
    "removed": lambda folder: (folder / "05.txt").unlink(),
    "swapped": lambda folder: (folder / "05.txt").rename(folder / "99.txt"),
    "longer": lambda folder: (folder / "05.txt").write_text("a\nb\nc\nd\ne\nf\ng\nh\n"),
}


@pytest.mark.parametrize("name", LISTS)
def test_files_may_move(name, folder, tmp_path):
    _, state, rest = save(lines(LISTS[name](folder)), 7)
    assert resume(lines(LISTS[name](shutil.move(folder, tmp_path / "elsewhere"))), state) == rest


def test_changed_files_are_refused_with_the_difference(folder, tmp_path):
    messages = []
    for name in "lister", "list":
        _, state, _ = save(lines(LISTS[name](folder)), 7)
        for kind, change in CHANGES.items():
            change(copy := shutil.copytree(folder, tmp_path / name / kind))
            with pytest.raises(ValueError) as raised:
                loader_of(lines(LISTS[name](copy))).load_state_dict(state)
            messages.append(str(raised.value).partition(". ")[0])
    assert_expected_inline(
        "\n".join(messages),
        """\
The state belongs to another pipeline, so its position would mean other samples: list_files() had 12 files, and now has 13
The state belongs to another pipeline, so its position would mean other samples: list_files() had 12 files, and now has 11
The state cannot be continued exactly: stage 1, list_files(), has other data: it has as many names as before, but other ones or in another order
The state cannot be continued exactly: stage 1, list_files(), has other data: the file '05.txt' has other contents
The state belongs to another pipeline, so its position would mean other samples: IterableWrapper(list) had 12 items, and now has 13
The state belongs to another pipeline, so its position would mean other samples: IterableWrapper(list) had 12 items, and now has 11
The state cannot be continued exactly: stage 1, IterableWrapper(list), has other data: it has as many names as before, but other ones or in another order
The state cannot be continued exactly: stage 1, IterableWrapper(list), has other data: the file '05.txt' had 12 bytes, and now has 16""",
    )


@pytest.mark.parametrize("change", ["added", "removed", "swapped"])
@pytest.mark.parametrize("name", ["piped lister", "fsspec"])
@pytest.mark.parametrize("read", [lines, lambda paths: paths.sharding_filter().batch(2), lambda paths: paths])
def test_a_folder_that_is_listed_while_reading_is_checked_before_the_first_batch(read, name, change, folder):
    states = [save(read(LISTS[name](folder)), steps)[1] for steps in (1, 4)]
    CHANGES[change](folder)
    for state in states:
        assert_no_batch(read(LISTS[name](folder)), state)


def assert_no_batch(pipe, state, workers=0):
    with loader_of(pipe, workers) as loader:
        loader.load_state_dict(state)
        with pytest.raises(RuntimeError, match="Cannot resume"):
            next(iter(loader))


def test_a_state_describes_the_files_that_the_epoch_began_with(folder, monkeypatch):
    loader = loader_of(FileLister(folder).shuffle().sharding_filter())
    next(iter(loader))
    before = loader.state_dict()
    CHANGES["added"](folder)
    with monkeypatch.context() as patch:
        for name in "scandir", "listdir", "stat":
            patch.setattr(os, name, None)
        assert loader.state_dict() == before
    with pytest.raises(ValueError, match=r"list_files\(\) had 12 files, and now has 13"):
        loader_of(FileLister(folder).shuffle().sharding_filter()).load_state_dict(before)


class Counted(Dataset):
    calls = 0

    def __init__(self, version=1):
        self.version = version

    def state_settings(self):
        return {"version": self.version}

    def __len__(self):
        Counted.calls += 1
        return 20

    def __getitem__(self, index):
        return index


def test_saving_asks_nothing_of_a_dataset():
    loader, calls = loader_of(IterableWrapper(Counted()).shuffle().sharding_filter().batch(4)), []

    def count_a_save():
        before = Counted.calls
        loader.state_dict()
        calls.append(Counted.calls - before)

    for _ in loader:
        count_a_save()
    count_a_save()
    assert calls == [0] * 6


def test_a_list_that_grew_after_an_epoch_is_saved_as_it_is_now():
    items = list(range(5))
    loader = loader_of(IterableWrapper(items))
    list(loader)
    items.append(5)
    assert resume(IterableWrapper(items), loader.state_dict()) == items


def split(seed):
    return random_split(range(50), [40, 10], torch.Generator().manual_seed(seed))[0]


class Other(Counted):
    pass


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (list(range(40)), [*range(20), 99, *range(21, 40)]),
        (np.arange(40), np.arange(40)[::-1]),
        (TensorDataset(torch.rand(40), torch.arange(40)), TensorDataset(torch.rand(40), torch.arange(1, 41))),
        (split(0), split(1)),
        ([(f"a/{n}.jpg", n) for n in range(9)], [(f"a/{n}.jpg", n) for n in reversed(range(9))]),
        tuple([{"path": f"/x/{kind}/{n}.jpg"} for kind in kinds for n in range(5)] for kinds in ("ab", "ba")),
        (Counted(1), Counted(2)),
        (Subset(Counted(1), range(9)), Subset(Counted(2), range(9))),
        (Counted(1) + Counted(1), Counted(1) + Counted(2)),
    ],
)
def test_other_items_of_the_same_number_are_refused(saved, loaded):
    _, state, _ = save(IterableWrapper(saved).shuffle(), 3)
    with pytest.raises(ValueError, match=r"stage 1, IterableWrapper\(\w+\), (has other data|had version)"):
        loader_of(IterableWrapper(loaded).shuffle()).load_state_dict(state)


def test_datasets_that_have_changed_places_are_refused():
    _, state, _ = save(IterableWrapper(Counted()).concat(Other()), 3)
    with pytest.raises(ValueError, match=r"were \['Counted', 'Other'\], and are now \['Other', 'Counted'\]"):
        loader_of(IterableWrapper(Other()).concat(Counted())).load_state_dict(state)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (range(40), list(range(40))),
        (range(40), np.arange(40)),
        ([(f"/a/{n}.jpg", n) for n in range(9)], [(f"/b/c/{n}.jpg", n) for n in range(9)]),
        ([f"https://a/{n}?sig=1/2" for n in range(9)], [f"https://b/c/{n}?sig=3" for n in range(9)]),
    ],
)
def test_the_same_items_in_another_form_are_accepted(saved, loaded):
    _, state, _ = save(IterableWrapper(saved).shuffle(), 3)
    assert resume(IterableWrapper(loaded).shuffle(), state) == save(IterableWrapper(loaded).shuffle(), 3)[2]


class Pairs(GroupStage):
    def group(self, feed):
        return feed.take(50)


class Own(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


def in_lane(pipe):
    return pipe.sharding_filter(lanes=1)


AFTER_A_SAMPLER = {
    "tasks": lambda pipe: pipe.sharding_filter().batch(32),
    "unsharded": lambda pipe: pipe.map(abs).batch(32),
    "seeded together": lambda pipe: in_lane(pipe).map(abs).batch(32),
    "expanded": lambda pipe: in_lane(pipe).flatmap(lambda n: [n] * 9),
    "grouped": lambda pipe: Pairs(in_lane(pipe)),
    "window": lambda pipe: in_lane(pipe).shuffle(buffer_size=50),
    "own pipe": lambda pipe: Own(in_lane(pipe)),
    "packed": lambda pipe: in_lane(pipe).batch(40).pack(8).map(lambda row: row["input_ids"]),
    "interleaved": lambda pipe: in_lane(pipe).mux(in_lane(IterableWrapper(range(999)))),
    "paired": lambda pipe: in_lane(pipe).zip_with_iter(in_lane(IterableWrapper(range(200))), int).map(min),
}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", AFTER_A_SAMPLER)
def test_a_sampler_gets_its_generator_back_and_other_keys_are_noticed_after_one_batch(name, workers):
    def make(seed, keys=range(200)):
        sampler = SubsetRandomSampler(keys, generator=torch.Generator().manual_seed(seed))
        return AFTER_A_SAMPLER[name](IterableWrapper(sampler))

    _, state, rest = save(make(0), 1)
    assert flat(resume(make(1), state, workers)) == flat(rest)
    assert_no_batch(make(0, range(200)[::-1]), state, workers)


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_a_changed_input_is_noticed_before_its_turn_comes():
    def mixed(rare):
        sources = [in_lane(IterableWrapper(Stream(items))) for items in (range(2000), rare)]
        return mix(dict(zip(sources, [200, 1])))

    _, state, rest = save(mixed("abcdefghijklmnop"), 900)
    assert resume(mixed("abcdefghijklmnop"), state) == rest and isinstance(rest[0], int)
    assert_no_batch(mixed("Xbcdefghijklmnop"), state)

    def in_lanes(short):
        return (
            IterableWrapper(range(3))
            .sharding_filter(lanes=3)
            .flatmap(lambda n: range(1 if n == short else 9))
        )

    assert_no_batch(in_lanes(2), save(in_lanes(None), 6)[1], workers=2)
