"""What pipelines of test/released/pipelines.py should give, in plain Python that uses none of our code.

A model has the name of its pipeline, and gives one lane's outputs with every shuffle switched off. Its
argument `share` picks that lane's items from a sequence, as `sharding_filter` should.
Models of the pipelines that read files are in file_models.py.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

MODELS = {}


@dataclass(frozen=True)
class Model:
    lane: Callable
    view: Callable = lambda output: output  # takes from a real output what the model cannot know, like draws
    merged: Callable = list  # the stages that run after the lanes are merged
    sharded: bool = True  # False if the pipeline has no `sharding_filter`
    ordered: bool = True  # False if a stage chooses its order at random even without shuffles
    same_values: bool = True  # False if a shuffle changes which values come, and not only their places
    threads: bool = True  # False if it draws from the global generators, which threads share


def model(**options):
    def register(lane):
        assert lane.__name__ not in MODELS
        MODELS[lane.__name__] = Model(lane, **options)
        return lane

    return register


def flat(groups):
    return list(itertools.chain.from_iterable(groups))


def chunks(items, size):
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def in_turns(*streams):
    """One item of each stream in turn, until all have ended."""
    gap = object()
    return [item for item in flat(itertools.zip_longest(*streams, fillvalue=gap)) if item is not gap]


def tokens(number):
    return [number] * (1 + number % 4)


def padded(row, length):
    return row + [-1] * (length - len(row))


first = itemgetter(0)


def firsts(batch):
    return [pair[0] for pair in batch]


def without_draws(output):
    return output[0] if isinstance(output, list) else output


# Items and batches


@model(view=first)
def items(share):
    return chunks(share(range(27)), 2)


@model()
def filter_then_batch(share):
    return chunks([n for n in share(range(36)) if n % 3], 2)


@model(view=firsts, sharded=False, threads=False)
def dispatch(share):
    return chunks(range(18), 2)


@model(same_values=False)
def counting_head(share):
    return share(list(enumerate(range(13))))


@model(view=firsts)
def prefetch(share):
    return chunks(share(range(20)), 2)


@model(view=firsts, threads=False)
def draws_over_many_records(share):
    return chunks([100 * n + more for n in share(range(4)) for more in range(150)], 45)


@model()
def devices(share):
    return chunks(share(range(20)), 2)


@model()
def fullsync(share):
    return share(range(13))


# Sources


@model()
def sampler(share):
    return share(range(12))


@model()
def map_style(share):
    return share([[(str(n), index**2)] for index, n in enumerate([*range(6), *range(10, 16)])])


@model()
def map_style_converted(share):
    return [(-n, -n) for n in share(range(12))]


# Joins and branches


@model(same_values=False)
def zip_and_concat_in_head(share):
    return share(list(zip([*range(6), *range(10, 17)], range(20, 34))))


@model(view=first)
def cycle_in_head(share):
    return share([*range(4)] * 4)


@model(same_values=False)
def mux(share):
    return in_turns(share(flat(zip(range(4), range(10, 15)))), share(range(20, 31)))


@model()
def zip_longest(share):
    return list(itertools.zip_longest(share(range(9)), share(range(20, 34)), fillvalue=-1))


@model()
def zip_with_iter(share):
    return [(n, n) for n in share(range(14))]


@model(ordered=False)
def mix_all(share):
    return [*share(range(8)), *share(range(10, 16)), *share(range(20, 24))]


@model(ordered=False)
def sample_multiplexer(share):
    return [*share([*range(5), *range(10, 15)]), *share(range(20, 26))]


@model(view=lambda pair: [pair[0], pair[1][0]], threads=False)
def fork(share):
    return [(n, n) for n in share(range(14))]


@model(view=without_draws)
def demux(share):
    return in_turns(*([n for n in share(range(16)) if n % 2 == rest] for rest in (0, 1)))


@model(same_values=False)
def round_robin_demux_and_unzip(share):
    return [*share(range(0, 24, 3)), *share(range(2, 24, 3))]


@model(ordered=False)
def random_split(share):
    return share(range(16))  # the two parts, which are split apart from each other, make the whole


# Shaping


@model(merged=lambda rows: [{**row, "i": index} for index, row in enumerate(rows)])
def columns(share):
    return [{"n": pair, "a": [-n for n in pair]} for pair in chunks(share(range(20)), 2)]


@model(view=firsts)
def batches_undone(share):
    return [[n, n] for n in share(range(10))]


@model()
def overlapping_maps(share):
    return [-n for batch in chunks(share(range(14)), 3) for n in reversed(batch)]


@model()
def shuffled_flatmap(share):
    return flat(map(tokens, share(range(10))))


@model()
def bucketbatch(share):
    return chunks(share(range(32)), 2)


@model(same_values=False)
def max_token_bucketize(share):
    waiting, batches = [], [[]]

    def place_the_shortest():
        waiting.remove(row := min(waiting, key=len))
        if sum(map(len, batches[-1])) + len(row) > 6:
            batches.append([])
        batches[-1].append(row)

    for number in share(range(20)):
        waiting.append(tokens(number))
        if len(waiting) == 3:
            place_the_shortest()
    while waiting:
        place_the_shortest()
    return [[padded(row, max(map(len, batch))) for row in batch] for batch in batches]


@model()
def groupby(share):
    groups, full = {}, []
    for number in share(range(24)):
        groups.setdefault(number % 3, []).append(number)
        if len(groups[number % 3]) == 2:
            full.append(groups.pop(number % 3))
    return full + list(groups.values())


@model(view=itemgetter("input_ids"), same_values=False)
def pack(share):
    return [padded(row, 5) for row in chunks(flat([*tokens(n), 99] for n in share(range(16))), 5)]


@model(view=itemgetter("input_ids"), same_values=False)
def pack_indexed(share):
    return share([padded(row, 5) for row in chunks(flat([*tokens(n), 99] for n in range(20)), 5)])


@model(ordered=False)
def blend_in_laps(share):
    return share([*range(4), *range(4), *range(10, 13)])


@model(view=without_draws, threads=False)
def in_memory_cache(share):
    return share([*range(8), *range(5)])


@model()
def cropped_from_a_cache(share):
    return [[[[n]]] * 3 for n in share(range(7))]


@model(view=sorted, sharded=False, ordered=False)
def batch_by_size(share):
    return [sorted(map(str, batch)) for batch in chunks(range(24), 4)]


@model()
def tokenize(share):
    return [list(str(n).encode()) for n in share(range(12))]


@model(view=lambda samples: [int(samples[0] * 32), round((samples[1] - samples[0]) * 2**15)])
def slow_audio(share):
    return [[n, 1] for n in share(range(7))]


@model(view=lambda levels: levels[1] - levels[0])
def slow_video(share):
    return share([1] * 6)
