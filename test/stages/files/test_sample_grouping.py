"""Shards whose members are apart, repeated or read twice."""

import pytest
from storage_files import tar_bytes

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper
from datapipes.testing import assert_resumes
from reading_service import ThreadedReadingService


def shard(*names):
    return IterableWrapper([("s", tar_bytes([(name, name.encode()) for name in names]))])


def keys(samples):
    return [sample["__key__"].removeprefix("s/") for sample in samples]


@pytest.mark.parametrize("count", [2, 40_000])
def test_files_of_a_sample_that_are_apart_are_an_error(count):
    members = [(f"{n}.{extension}", b"") for extension in ("jpg", "cls") for n in range(count)]
    with pytest.raises(ValueError, match=r"TarSource.*--sort=name"):
        list(IterableWrapper(members, deepcopy=False).webdataset(on_error="skip"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [["a.x"], ["a.x", "a.y"], ["a.x", "a.y", "b.x"]], ids=len)
@pytest.mark.parametrize(
    "twice",
    [
        lambda shards: shards.cycle(2).load_from_tar(),
        lambda shards: shards.load_from_tar().cycle(2),
        lambda shards: shards.concat(shards.map(tuple)).load_from_tar().map(tuple),
        lambda shards: shards.cycle(2).load_from_tar().prefetch(2),
    ],
)
def test_a_shard_that_is_read_twice_gives_its_samples_twice(names, twice):
    once = list(shard(*names).load_from_tar().webdataset().decode())
    assert assert_resumes(lambda: twice(shard(*names)).webdataset().decode()) == once * 2


@pytest.mark.parametrize(
    "names, kept",
    [
        (["a.x", "b.x", "b.y", "b.x", "b.y", "c.x"], ["a", "c"]),
        (["a.x", "a.x", "b.x"], ["b"]),
        (["a.x", "b.x", "b.x"], ["a"]),
    ],
)
def test_a_repeated_member_loses_only_its_sample(names, kept):
    members, errors = shard(*names).load_from_tar(), []
    with pytest.raises(ValueError, match=r"twice in a row.*on_error"):
        list(members.webdataset())
    assert keys(members.webdataset(on_error=errors.append)) == kept and len(errors) == 1
    assert keys(assert_resumes(lambda: members.webdataset(on_error="skip").decode())) == kept


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_that_died_on_a_repeat_resumes_with_skipping(workers):
    def loader(on_error):
        members = shard("a.x", "b.x", "c.x", "c.x", "d.x").sharding_filter().load_from_tar()
        service = ThreadedReadingService(workers) if workers else None
        return DataLoader2(members.webdataset(on_error=on_error).decode(), reading_service=service)

    seen = []
    with loader("raise") as first, pytest.raises(ValueError, match="twice"):
        for sample in first:
            seen.append(sample)
            state = first.state_dict()
    with loader("skip") as second:
        second.load_state_dict(state)
        assert keys([*seen, *second]) == ["a", "b", "d"]
