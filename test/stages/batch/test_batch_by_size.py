"""`batch_by_size`: every sample once, within the budget, with little padding and new company."""

import itertools
import json

import numpy as np
import pytest
from conformance import SERVICES, check_promises
from ranks import run_ranks

from dataloader2 import DataLoader2, DistributedReadingService
from datapipes.iter import IterableWrapper, JsonlSource

RNG = np.random.default_rng(0)
# Read speech is mostly cut near 15 seconds, and single sentences are about log-normal.
READ_SPEECH = np.where(RNG.random(28_000) < 0.72, RNG.normal(14.4, 1.3, 28_000), RNG.uniform(1.5, 13, 28_000))
SENTENCES = RNG.lognormal(1.6, 0.35, 28_000).clip(1, 30).round(3)


def epochs(sizes, budget, count=1, **options):
    pipe = IterableWrapper(range(len(sizes))).shuffle().batch_by_size(budget, sizes, **options)
    loader = DataLoader2(pipe, seed=0)
    found = [list(loader) for _ in range(count)]
    for batches in found:
        assert sorted(itertools.chain(*batches)) == list(range(len(sizes))) and len(batches) == len(loader)
    return found


def costs(sizes, batches):
    return np.array([len(batch) * sizes[batch].max() for batch in batches])


@pytest.mark.parametrize("sizes", [READ_SPEECH, SENTENCES], ids=["read speech", "sentences"])
def test_batches_are_full_hardly_padded_and_new_in_each_epoch(sizes):
    first, second = epochs(sizes, 200, 2)
    padded = costs(sizes, first)
    assert padded.max() <= 200 and sizes.sum() > 0.98 * padded.sum() and sizes.sum() > 0.9 * 200 * len(first)
    pairs = [
        {pair for batch in each for pair in itertools.combinations(sorted(batch), 2)}
        for each in (first, second)
    ]
    assert len(pairs[0] & pairs[1]) < 0.3 * len(pairs[0])
    longest = [sizes[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.1


@pytest.mark.parametrize("seed", range(20))
def test_any_sizes_keep_to_the_budget_the_count_and_the_groups(seed):
    rng = np.random.default_rng(seed)
    count, budget, most = rng.choice([0, 1, 7, 300]), rng.choice([1, 40, 977.5]), rng.choice([1, 5, 1000])
    kinds = [
        rng.uniform(0, budget, count),
        rng.integers(0, int(budget) + 1, count),
        np.full(count, budget / 3),
    ]
    sizes, groups = kinds[seed % 3], rng.choice(["wide", "tall", "square"], count)
    (batches,) = epochs(sizes, budget, max_items=most, groups=groups)
    assert all(costs(sizes, batches) <= budget)
    assert all(0 < len(batch) <= most and len(set(groups[batch])) == 1 for batch in batches)


def test_equal_sizes_fill_the_budget_exactly():
    assert {len(batch) for batch in epochs([257] * 400, 4 * 257)[0]} == {4}


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_ranks_of_a_step_wait_little_for_each_other(ranks):
    sizes = SENTENCES[:8000]
    padded = costs(sizes, epochs(sizes, 200, max_items=12)[0])

    def waiting(costs):
        steps = costs[: len(costs) // ranks * ranks].reshape(-1, ranks)
        return 1 - steps.mean() / steps.max(1).mean()

    assert waiting(padded) < waiting(np.random.default_rng(0).permutation(padded)) / 2


def test_a_batch_is_from_about_one_part_of_the_shuffle():
    """`shuffle(chunks=)` relies on it."""
    source = IterableWrapper(range(len(SENTENCES))).shuffle()
    turns = np.argsort(list(DataLoader2(source, seed=0)))
    middles = [turns[batch].mean() for batch in epochs(SENTENCES, 50)[0]]
    assert np.corrcoef(middles, range(len(middles)))[0, 1] > 0.95


def rows(count):
    return [{"id": n, "seconds": 1 + n * 7 % 5, "shape": "ab"[n % 2]} for n in range(count)]


def test_columns_follow_selections_splits_and_concats(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows(60))))
    source = JsonlSource(tmp_path / "a.jsonl")
    train, _ = source.random_split({"train": 0.7, "valid": 0.3}, seed=0)
    base = train.concat(source.where([("id", ">", 40)]), IterableWrapper(rows(9)).header(5).cycle(2))
    by_name = base.shuffle().batch_by_size(10, "seconds", groups="shape")
    sizes, groups = ([row[name] for row in base] for name in ("seconds", "shape"))
    assert list(DataLoader2(by_name, seed=1)) == list(
        DataLoader2(base.shuffle().batch_by_size(10, sizes, None, groups), seed=1)
    )


def make(loaded=None):
    samples = (
        IterableWrapper(rows(40)).shuffle().map(lambda row: loaded is None or loaded.append(row["id"]) or row)
    )
    return samples.batch_by_size(12, "seconds").sharding_filter()


def test_it_keeps_the_promises_and_locates_its_samples():
    pipe = IterableWrapper(rows(16)).shuffle().batch_by_size(12, "seconds").sharding_filter().collate()
    first, second = check_promises(
        lambda: pipe, {name: SERVICES[name] for name in ("2 threads", "1 process")}
    )
    assert [found.index for (found,) in DataLoader2(pipe, seed=7).locate(2)] == first[2]["id"].tolist()
    assert [batch["id"].tolist() for batch in first] != [batch["id"].tolist() for batch in second]


def test_ranks_load_only_their_own_batches_and_one_rank_finishes():
    def job(rank):
        loaded = []
        with DataLoader2(make(loaded), reading_service=DistributedReadingService(), seed=0) as loader:
            given = [row["id"] for batch in itertools.islice(loader, 2) for row in batch]
            return given, loaded, loader.state_dict()

    (first, loaded, state), (second, also_loaded, _) = run_ranks(job, 2)
    assert (loaded[: len(first)], also_loaded[: len(second)]) == (first, second)
    assert not set(loaded) & set(also_loaded)
    (alone := DataLoader2(make([]))).load_state_dict(state)
    assert sorted([*first, *second, *(row["id"] for batch in alone for row in batch)]) == list(range(40))


def test_sizes_and_budget_may_change_only_between_epochs():
    def loader(budget, sizes):
        return DataLoader2(IterableWrapper(range(6)).batch_by_size(budget, sizes), seed=0)

    saving = loader(4, [1, 1, 2, 2, 4, 4])
    next(iter(saving))
    with pytest.raises(ValueError, match="sizes="):
        loader(4, [4, 4, 2, 2, 1, 1]).load_state_dict(saving.state_dict())
    list(saving)
    (later := loader(24, [4, 4, 2, 2, 1, 1])).load_state_dict(saving.state_dict())
    assert list(later) == [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: data.batch_by_size(4, "seconds"), r"(?s)size, 5, is over the budget.*index 2 "),
        (lambda data: data.batch_by_size(9, [1, None, 1, 1]), "missing or negative"),
        (lambda data: data.batch_by_size(9, [1, -1, 1, 1]), "missing or negative"),
        (lambda data: data.batch_by_size(9, [1, 1]), "2 entries"),
        (lambda data: data.batch_by_size(9, "shape"), "one number for each"),
        (lambda data: data.batch_by_size(9, "secnods"), "secnods"),
        (lambda data: data.batch_by_size(9, len), "max_token_bucketize"),
        (lambda data: data.batch_by_size(0, "seconds"), "positive number"),
        (lambda data: data.zip(data).batch_by_size(9, "seconds"), "Pass sizes= an array"),
        (lambda data: data.sharding_filter().batch_by_size(9, "seconds"), "Shard after"),
        (lambda data: data.shuffle().sharding_filter().batch_by_size(9, "seconds"), "Shard after"),
        (lambda data: data.map(dict, on_error="skip").cache().batch_by_size(9, "seconds"), "Leave on_error"),
        (lambda data: data.map(abs, "seconds").shuffle().batch_by_size(9, "seconds"), "changes that column"),
        (
            lambda data: data.map(abs, "id", "shape").batch_by_size(9, "seconds", 2, "shape"),
            "groups= an array",
        ),
        (lambda data: data.map(abs, "seconds").pack_indexed(9, lengths="seconds"), "changes that column"),
        (lambda data: data.filter(len).batch_by_size(9, "seconds"), r"where\(\)"),
        (lambda data: data.cycle().batch_by_size(9, "seconds"), "input that ends"),
    ],
)
def test_bad_input_is_refused_before_the_first_batch(use, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        next(iter(DataLoader2(use(IterableWrapper(rows(4))))))


def test_a_map_may_read_the_column_of_sizes():
    pipe = IterableWrapper(rows(4)).map(str, "seconds", "second").batch_by_size(20, "seconds")
    assert sorted(row["id"] for batch in pipe for row in batch) == [0, 1, 2, 3]


@pytest.mark.parametrize("read", [list, lambda pipe: list(DataLoader2(pipe, seed=0))])
def test_an_error_in_a_batch_or_a_packed_row_names_no_other_sample(read):
    data = IterableWrapper([[1], [2], [0], [3]])
    for groups in (data.batch(4), data.batch_by_size(4, [1] * 4), data.pack(4), data.pack_indexed(4)):
        with pytest.raises(ZeroDivisionError) as raised:
            read(groups.sharding_filter().map(lambda _: 1 / 0))
        assert raised.value.__notes__ == ["Raised in the pipeline stage map(<lambda>)."]


@pytest.mark.parametrize(
    ("use", "fix"),
    [
        (lambda batches: batches.map(lambda row: {**row}), "each=True"),
        (lambda batches: batches.map(str, "id"), "each=True"),
        (lambda batches: batches.map(lambda row: [0] * row["seconds"], each=True).collate(), "pad_collate"),
        (lambda batches: batches.map(np.zeros, "seconds", each=True).collate(), "pad_collate"),
    ],
)
def test_errors_after_batching_name_the_fix(use, fix):
    with pytest.raises((TypeError, RuntimeError)) as raised:
        list(DataLoader2(use(IterableWrapper(rows(4)).batch(4))))
    assert " ".join(raised.value.__notes__).count(fix) == 1
