"""Generated pipelines, changed between save and load: the rest is exact, or no batch is given."""

import copy
import shutil
import tempfile
from pathlib import Path

import pytest
from generated import generated
from hypothesis import assume
from hypothesis import strategies as st
from saved_states import flat, in_format, loader_of, save

from dataloader2.graph import find_dps, traverse_dps
from datapipes.iter import FileLister, IterableWrapper, ShardingFilter, mix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def same(item):
    return item


def second(pipe):
    """Another source, sharded as `pipe` is."""
    other = IterableWrapper(range(1000, 1012))
    points = find_dps(traverse_dps(pipe), ShardingFilter)
    return other.sharding_filter(lanes=points[0].lanes) if points else other


# Each takes a pipe of integers, and an argument from 1 to 3. Those of FREE never change the samples.
FREE = {
    "map": lambda pipe, n: pipe.map(same, on_error="skip" if n == 2 else "raise", retries=n // 3),
    "flatmap": lambda pipe, n: pipe.flatmap(lambda item: [item], on_error="skip" if n == 2 else "raise"),
}
NEUTRAL = {"prefetch": lambda pipe, n: pipe.prefetch(n), "device": lambda pipe, n: pipe.to_device("cpu")}
SHAPING = {
    "filter": lambda pipe, n: pipe.filter(lambda item: item % 4 > 0),
    "shuffle": lambda pipe, n: pipe.shuffle(buffer_size=None if n == 1 else 2 * n),
    "repeat": lambda pipe, n: pipe.repeat(n),
    "rebatch": lambda pipe, n: pipe.batch(2 + n // 2, drop_last=n == 3).shuffle().unbatch(),
    "cycle": lambda pipe, n: pipe.cycle(n),
    "concat": lambda pipe, n: pipe.concat(second(pipe)) if n == 1 else second(pipe).concat(pipe),
    "mix": lambda pipe, n: mix({pipe: n, second(pipe): 2}),
}
STAGES = {**FREE, **NEUTRAL, **SHAPING}
stage_lists = st.lists(st.tuples(st.sampled_from(list(STAGES)), st.integers(1, 3)), max_size=3)


def build(spec, folder):
    items, later = spec["items"], [name for name, _ in spec["body"] + spec["after"]]
    if spec["point"] == "lanes" and "device" in later:  # on a branch, it is refused at once
        assume(not {"concat", "mix"} & set(later[later.index("device") :]))
    if spec["source"] == "files":
        shutil.rmtree(folder)
        folder.mkdir()
        for number, start in enumerate(range(0, len(items), 4)):
            (folder / f"{number}-{items[start]}").write_text("\n".join(map(str, items[start : start + 4])))
        pipe = FileLister(folder).open_files().readlines(return_path=False).map(int)
    else:
        pipe = IterableWrapper(items if spec["source"] == "list" else Stream(items))
    for part in "head", "body", "after":
        for name, argument in spec[part]:
            pipe = STAGES[name](pipe, argument)
        if part == "head" and spec["point"] != "none":
            pipe = pipe.sharding_filter(lanes=2 if spec["point"] == "lanes" else None)
        if part == "body":
            pipe = pipe.batch(spec["size"]).collate()
    return pipe


specs = st.fixed_dictionaries(
    {
        "source": st.sampled_from(["list", "list", "stream", "files"]),
        "items": st.just(list(range(14))),
        "head": stage_lists,
        "point": st.sampled_from(["none", "items", "items", "lanes"]),
        "body": stage_lists,
        "size": st.integers(1, 4),
        "after": st.lists(st.tuples(st.sampled_from(["map", *NEUTRAL]), st.integers(1, 3)), max_size=3),
    }
)


@st.composite
def changes(draw, spec, kinds):
    changed, kind = copy.deepcopy(spec), draw(st.sampled_from(kinds))
    stages = changed[draw(st.sampled_from(["head", "body", "after"]))]
    place = draw(st.integers(0, max(0, len(stages) - 1)))
    if kind == "data":
        changed["items"] = draw(st.sampled_from([[*range(1, 15)], [*range(13)], [1, 0, *range(2, 14)]]))
    elif kind == "batch size":
        changed["size"] += 1
    elif kind == "add":
        stages.insert(place, (draw(st.sampled_from(["map", *NEUTRAL])), 1))
    elif kind == "remove" and stages:
        del stages[place]
    elif kind == "wiring":
        stages.reverse()
    elif kind in ("argument", "on_error") and stages and (kind == "argument" or stages[place][0] in FREE):
        stages[place] = (stages[place][0], stages[place][1] % 3 + 1)
    assume(changed != spec)
    return changed


def continue_with(changed, spec, step, version=3):
    """The samples before the state, after it, and those that the changed pipeline gives from it, if any."""
    with tempfile.TemporaryDirectory() as name:
        before, state, rest = save(build(spec, Path(name)), step)
        assume(len(before) == step)
        with loader_of(build(changed, Path(name))) as loader:
            try:
                loader.load_state_dict(in_format(version, state))
            except ValueError:
                return flat(before), flat(rest), None
            batches = iter(loader)
            try:
                first = [next(batches, [])]
            except RuntimeError as error:
                assert "Cannot resume" in str(error)
                return flat(before), flat(rest), None
            return flat(before), flat(rest), flat(first + list(batches))


@generated(60, 400, specs, st.integers(1, 4), st.data())
def test_any_change_gives_the_exact_rest_or_no_batch(spec, step, data):
    kinds = ["data", "batch size", "add", "remove", "wiring", "argument", "on_error"]
    changed = data.draw(changes(spec, kinds))
    before, rest, got = continue_with(changed, spec, step)
    if got is not None and got != rest:
        # Then only what was still to come has changed, and every sample of the new pipeline comes once.
        with tempfile.TemporaryDirectory() as name:
            assert sorted(before + got) == sorted(flat(save(build(changed, Path(name)), 0)[2]))


@generated(30, 150, specs, st.integers(1, 4), st.sampled_from([1, 2]), st.data())
def test_on_error_after_the_sharding_point_may_change(spec, step, version, data):
    spec["point"] = "items" if spec["point"] == "none" else spec["point"]
    spec["body"] = [stage for stage in spec["body"] if stage[0] != "rebatch"]  # a permutation of batches
    spec["body"].insert(data.draw(st.integers(0, len(spec["body"]))), ("map", data.draw(st.integers(1, 2))))
    changed = {**spec, "body": [(name, 3 - n if name == "map" and n < 3 else n) for name, n in spec["body"]]}
    _, rest, got = continue_with(changed, spec, step, version)
    # Format 1 does not say whether a buffer counted the items that a filter had dropped.
    assume(version == 2 or "filter" not in dict(spec["head"] + spec["body"]))
    assert got == rest
