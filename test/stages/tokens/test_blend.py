"""`blend`: its shares and laps, and which changes a saved state allows."""

import ast
import json
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from conformance import SERVICES, check_promises

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, blend

SIZES = {"web": 90, "code": 25, "math": 11, "books": 40}
START = {"web": 0.7, "code": 0.3}


def source(name, size=None):
    return IterableWrapper([f"{name} {n}" for n in range(size or SIZES[name])]).shuffle()


def blended(weights, names=("web", "code"), length=None, **changed):
    return blend({name: source(name) for name in names} | changed, weights, length)


def first(pipe, count, state=None):
    loader = DataLoader2(pipe, seed=5)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return list(islice(loader, count)), loader.state_dict()


def of(name, items):
    return [item for item in items if item.startswith(name)]


def assert_whole_laps(items):
    for name, size in SIZES.items():
        own = of(name, items)
        laps = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(lap)) == len(lap) for lap in laps)
        assert len({tuple(lap) for lap in laps}) == len(laps)


@pytest.mark.parametrize("count", [2, 7, 60])
def test_counts_stay_within_two_of_their_shares(count):
    rng = np.random.default_rng(count)
    for weights in (rng.random(count), rng.random(count) ** 8, 1.6 ** np.arange(count), np.ones(count)):
        names = [f"s{number}" for number in range(count)]
        pipe = blend({name: [name] * 999 for name in names}, {0: {"s0": 1}, 10: dict(zip(names, weights))})
        items, seen = first(pipe, 10 + 64 * 40)[0][10:], Counter()
        for end in range(64, len(items) + 1, 64):
            seen.update(items[end - 64 : end])
            assert np.abs([seen[name] for name in names] - end * weights / weights.sum()).max() < 2


def test_far_into_the_blend_the_shares_still_hold():
    loader = DataLoader2(blend({"a": range(2**60), "b": range(-(2**60), 0)}, {"a": 1, "b": 2}).batch(64))
    loader.seek(10**10)
    places = [item for item in next(iter(loader)) if item >= 0]
    assert places == list(range(places[0], places[0] + len(places)))
    assert abs(places[0] - 64 * 10**10 / 3) < 2


def test_sources_are_read_in_whole_laps_through_phases():
    weights = {0: START, 101: {"math": 1, "web": 0}, 130: {"web": 1, "code": 1, "math": 1}}
    items = list(DataLoader2(blended(weights, SIZES, 700), seed=0))
    assert len(items) == 700 and len(of("math", items[101:130])) == 29 and not of("math", items[:101])
    assert_whole_laps(items)
    assert_whole_laps(list(blended(weights, SIZES, 700)))


def test_no_rank_sees_only_one_source():
    items = first(blended({"web": 1, "code": 1}), 64 * 40)[0]
    assert all(5 < len(of("web", items[rank::64])) < 35 for rank in range(64))


def test_draws_follow_the_name():
    def drawing(pipe):
        return pipe.random_map(lambda item, rng: f"{item} {rng.integers(10**6)}")

    alone = first(drawing(blended(START)), 300)[0]
    reordered = blended({"code": 3, "math": 0, "web": 7}, ["math", "code", "books", "web"])
    assert first(drawing(reordered), 300)[0] == alone
    assert (
        of("web", first(blended({"web": 1, "books": 5}, SIZES), 600)[0])[:80]
        == of("web", first(blended(START), 300)[0])[:80]
    )
    twice = blend(dict.fromkeys("ab", source("web")), {0: {"a": 1}, 90: {"b": 1}}, 180)
    items = first(twice, 180)[0]
    assert items[:90] != items[90:] and sorted(items[:90]) == sorted(items[90:])


def test_it_keeps_the_promises():
    services = {name: SERVICES[name] for name in ("2 threads", "3 processes")}
    check_promises(
        lambda: blended({0: START, 30: {"code": 1}}, length=70).sharding_filter().batch(16),
        services,
        epochs=1,
    )


@pytest.mark.parametrize("given", [8, 64, 104])
def test_a_phase_and_a_source_can_be_added_at_a_checkpoint(given):
    def pipe(*args):
        return blended(*args).sharding_filter().map(str).batch(8)

    before, state = first(pipe({0: START, 500: {"books": 1}}, ["web", "code", "books"], 600), given // 8)
    changed = {0: {"web": 7, "code": 3}, given: {"web": 1, "code": 2, "math": 1}}, ["math", "web", "code"]
    after, _ = first(pipe(*changed), 100, state)
    assert before + after == first(pipe(*changed), given // 8 + 100)[0]
    assert_whole_laps([item for batch in before + after for item in batch])


@pytest.mark.parametrize(
    "shape",
    [
        lambda pipe: pipe.sharding_filter().batch(8),
        lambda pipe: pipe.sharding_filter().filter(lambda item: "7" not in item).batch(8),
        lambda pipe: pipe.sharding_filter(lanes=3).shuffle(buffer_size=20).batch(8),
        lambda pipe: pipe.flatmap(str.split).sharding_filter().batch(8),
    ],
)
@pytest.mark.filterwarnings("ignore:shuffle")
def test_the_error_spells_out_a_phase_that_works(shape):
    before, state = first(shape(blended(START)), 9)
    with pytest.raises(ValueError, match=r"had the weights \{'code': 0.3, 'web': 0.7\} at item 0") as raised:
        first(shape(blended({"web": 1, "math": 1}, SIZES)), 1, state)
    weights = ast.literal_eval(re.search(r"weights=(\{.*\})", str(raised.value))[1])
    assert len(weights) == 2 and weights[max(weights)] == {"web": 1, "math": 1} and max(weights) < 300
    after, _ = first(shape(blended(weights, SIZES)), 90, state)
    assert before + after == first(shape(blended(weights, SIZES)), 99)[0]
    assert of("math", after[-1] + after[-2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: blended({0: START, 39: {"web": 1}}), "at item 39.*from item 40 on"),
        (lambda: blended(START, length=39), "has given 40 items"),
        (lambda: blended(START, code=source("code", 26)), "source 'code'.*25 items"),
        (lambda: blended(START, code=source("web", 25)), "source 'code'.*other ones"),
        (lambda: blended(START, code=source("code").map(str)), "source 'code' has been read"),
        (lambda: blended({"web": 0.7, "py": 0.3}, ["web"], py=source("code")), "had the weights"),
    ],
)
def test_a_change_to_the_past_is_refused(change, message):
    _, state = first(blended(START), 40)
    with pytest.raises(ValueError, match=message):
        DataLoader2(change()).load_state_dict(state)


def test_a_source_may_change_until_it_is_read():
    weights = {0: START, 50: {"math": 1}}
    before, state = first(blended(weights, SIZES), 40)
    changed = blended(weights, math=source("books").map(str.upper))
    assert before + first(changed, 40, state)[0] == first(changed, 80)[0]


@pytest.mark.parametrize("shape", [lambda pipe: pipe.shuffle(), lambda pipe: pipe.cycle(2)])
def test_nothing_may_change_where_any_item_may_have_been_given(shape):
    _, state = first(shape(blended(START, length=100)), 3)
    for changed in (blended({0: START, 90: {"web": 1}}, length=100), blended(START, length=101)):
        with pytest.raises(ValueError, match="Restore"):
            DataLoader2(shape(changed)).load_state_dict(state)


def test_lanes_that_have_ended_do_not_lose_a_longer_blends_items():
    def pipe(length):
        return blended(START, length=length).sharding_filter(lanes=2).batch(4)

    with pytest.raises(ValueError, match="length=20"):
        DataLoader2(pipe(400)).load_state_dict(first(pipe(20), 5)[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: blended({"web": -1, "code": 1}), "weight of 'web'.*-1"),
        (lambda: blended({"web": float("nan")}), "nan"),
        (lambda: blended({0: START, 9: {"wbe": 1}}), "from item 9 name 'wbe'"),
        (lambda: blended({"web": 0}), "all 0"),
        (lambda: blended({5: START}), "begin at item 0"),
        (lambda: blended([0.5, 0.5]), "must be a dict"),
        (lambda: blended({0: START, 999: {"x": 1}}, x=[]), "'x' of blend.. is empty"),
        (lambda: blended(START, code=source("code").filter(len)), r"filter\(len\) in the source 'code'"),
        (lambda: blended(START, code=source("code").sharding_filter()), "Shard once"),
        (lambda: blend([source("web")], START), "by name"),
    ],
)
def test_bad_input_is_refused_before_the_first_item(make, message):
    for read in (iter, lambda pipe: iter(DataLoader2(pipe))):
        with pytest.raises((ValueError, TypeError), match=message):
            next(read(make()))


@pytest.mark.parametrize("workers", [0, 2])
def test_statistics_give_each_sources_items_and_laps(workers):
    pipe = blended(START, SIZES, 640).sharding_filter().batch(32)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork")) as loader:
        loader.seek(10)
        items = [item for batch in loader for item in batch]
        sources = loader.stats().sources
    assert {name: each.items for name, each in sources.items()} == {
        name: len(of(name, items)) for name in SIZES
    }
    assert (sources["web"].laps, sources["code"].laps, sources["math"].laps) == (448 / 90, 192 / 25, 0)
    assert "source code: 96 items, 30.0%, 7.680 laps" in str(loader.stats())
