"""torch's `DataLoader` is the specification of ours."""

import inspect
import itertools
import os
import random

import hypothesis.strategies as st
import pytest
import torch
from drop_in_helpers import (
    ORDERS,
    SAMPLES,
    Columns,
    Numbers,
    Shards,
    SizedShards,
    global_draws,
    plain,
    seed_everything,
    seeded,
)
from hypothesis import HealthCheck, given, settings
from torch.utils.data import ConcatDataset, Subset, TensorDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

from dataloader2 import DataLoader
from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Older versions of torch obey the argument, and the migration page lists that difference.
IGNORES_PIN_DEVICE = "pin_memory_device is deprecated" in inspect.getsource(torch.utils.data.dataloader)
SCALE = int(os.environ.get("DROP_IN_EXAMPLES", 1))

MAP_STYLE = {
    "numbers": Numbers,
    "columns": Columns,
    "list": lambda n, sample: [{"n": index} for index in range(n)],
    "tensors": lambda n, sample: TensorDataset(torch.arange(2.0 * n).view(n, 2), torch.arange(n)),
    "array": lambda n, sample: torch.arange(3 * n).view(n, 3).numpy(),
    "subset": lambda n, sample: Subset(TensorDataset(torch.arange(2 * n)), range(0, 2 * n, 2)),
    "concat": lambda n, sample: ConcatDataset([Numbers(n // 2, sample), Numbers(n - n // 2, sample)]),
}
ITERABLE = {
    "shards": Shards,
    "sized": SizedShards,
    "torch's pipe": lambda n, sample: TorchWrapper(range(n)).shuffle().sharding_filter(),
    "our pipe": lambda n, sample: IterableWrapper(range(n)).shuffle().sharding_filter(),
}
ATTRIBUTES = [
    name
    for name in inspect.signature(torch.utils.data.DataLoader).parameters
    if name not in ("shuffle", "dataset", "sampler", "batch_sampler", "generator")
]


def shorten(worker_id):
    get_worker_info().dataset.length = 20 + worker_id


def as_tuple(samples):
    return (samples,)


def rarely(*values):
    """Mostly the first."""
    return st.sampled_from([values[0]] * 4 * len(values) + list(values[1:]))


@st.composite
def programs(draw, workers):
    kind = draw(st.sampled_from([*MAP_STYLE, *ITERABLE, "numbers", "numbers", "shards"]))
    # A map-style dataset's own global draws are the one difference.
    sample = draw(st.sampled_from([name for name in SAMPLES if kind in ITERABLE or name != "drawing"]))
    order = draw(
        rarely("sequential", "shuffle", "list") if kind in ITERABLE else st.sampled_from(list(ORDERS))
    )
    own_batches = order.startswith(("batches", "buckets"))
    count = draw(workers)
    arguments = {
        "batch_size": draw(
            rarely(1, 3) if own_batches else st.sampled_from([1, 2, 3, 4, 5, 7, None, None, 0])
        ),
        "drop_last": draw(rarely(False, True) if own_batches else st.booleans()),
        "num_workers": count,
        "collate_fn": draw(rarely(None, as_tuple, as_tuple, torch.utils.data.default_collate)),
        "pin_memory": draw(st.booleans()),
        "timeout": draw(rarely(0, 60, -1)),
        "worker_init_fn": draw(st.sampled_from([None, shorten if kind in ("shards", "sized") else str])),
        "multiprocessing_context": draw(rarely(None, "fork", "unknown")),
        "prefetch_factor": draw(st.sampled_from([None, None, 1, 2, 5]) if count else rarely(None, 2)),
        "persistent_workers": draw(st.booleans() if count else rarely(False, True)),
        "pin_memory_device": draw(rarely("", "cuda" if IGNORES_PIN_DEVICE else "")),
        "in_order": draw(st.booleans() if count < 2 else st.just(True)),
    }
    stops = draw(st.lists(st.sampled_from([None, None, None, 0, 1, 3]), min_size=2, max_size=3))
    return kind, sample, draw(st.integers(0, 26)), order, arguments, stops, draw(st.booleans())


def outcome(action):
    try:
        return action()
    except StopIteration:
        return "end"
    except Exception as error:
        return type(error)


def observe(cls, kind, sample, length, order, arguments, stops, loop_draws):
    """All that a training script could see."""
    seed_everything(length)
    dataset = (MAP_STYLE | ITERABLE)[kind](length, sample)
    loader = outcome(lambda: cls(dataset, **ORDERS[order](length), **arguments))
    if isinstance(loader, type):
        return loader
    seen = [[getattr(loader, name) for name in ATTRIBUTES], outcome(lambda: len(loader))]
    seen.append(
        [type(each) for each in (loader.dataset, loader.sampler, loader.batch_sampler, loader.generator)]
    )
    for stop in stops:
        batches = outcome(lambda: iter(loader))
        if isinstance(batches, type):
            return [*seen, batches]
        seen.append(outcome(batches.__len__))
        for _ in range(200 if stop is None else stop):
            seen.append(outcome(lambda: plain(next(batches))))  # noqa: B023
            if seen[-1] == "end":
                break
            if loop_draws:
                seen.append(global_draws())
    return [*seen, global_draws()]


def agree(program):
    assert observe(DataLoader, *program) == observe(torch.utils.data.DataLoader, *program)


EXAMPLES = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@settings(EXAMPLES, max_examples=300 * SCALE)
@given(programs(rarely(0, -1)))
def test_without_workers_it_does_what_torch_does(program):
    agree(program)


@pytest.mark.slow
@pytest.mark.parametrize("count", [15, pytest.param(100, marks=pytest.mark.full)])
def test_with_workers_it_does_what_torch_does(count):
    settings(EXAMPLES, max_examples=count * SCALE)(given(programs(st.integers(1, 3)))(agree))()


def test_it_has_the_arguments_of_torchs_loader():
    ours, theirs = (inspect.signature(cls).parameters for cls in (DataLoader, torch.utils.data.DataLoader))
    assert [(name, ours[name].default, ours[name].kind) for name in theirs] == [
        (name, each.default, each.kind) for name, each in theirs.items()
    ]
    assert list(ours)[: len(theirs)] == list(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 6])
def test_reading_far_ahead_leaves_a_generator_where_torch_leaves_it(size):
    def run(cls):
        loader = cls(range(280), size, True, num_workers=2, persistent_workers=True, generator=seeded(0))
        stops = [1, len(loader) - 5, len(loader) - 4, len(loader) - 3, len(loader), 3]
        return [[batch.tolist() for batch in itertools.islice(loader, stop)] for stop in stops]

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_of_one_loader_are_independent(workers):
    def run(cls):
        random.seed(0)
        loader = cls(range(9), 2, True, num_workers=workers, generator=seeded(1))
        return plain(list(zip(loader, loader)))

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


def test_a_subclass_keeps_its_own_attributes_and_can_swap_the_batch_sampler():
    def run(base):
        class Endless(base):
            def __init__(self):
                super().__init__(range(5), 2, True, generator=seeded(0))
                self.epoch, self.step, inner = "mine", 7, self.batch_sampler
                object.__setattr__(
                    self, "batch_sampler", itertools.chain.from_iterable(itertools.repeat(inner))
                )

        loader = Endless()
        return plain(list(itertools.islice(loader, 8))), loader.epoch, loader.step

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


@pytest.mark.parametrize("keys", [[-1, 0], [0, 9], [2**63], [1.0], [], torch.tensor([2, 1]), (1, 2)], ids=str)
def test_odd_keys_of_a_tensor_dataset_give_what_they_give_under_torch(keys):
    def run(cls):
        return outcome(lambda: plain(list(cls(TensorDataset(torch.arange(5)), batch_sampler=[keys]))))

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


def test_new_persistent_workers_start_from_the_dataset_as_it_is():
    def run(cls):
        torch.manual_seed(0)
        loader = cls(Shards(6, "drawing"), 3, num_workers=1, persistent_workers=True)
        first = list(loader)
        loader._iterator = None  # as Lightning does after a fit
        return plain(first + list(loader))

    assert run(DataLoader) == run(torch.utils.data.DataLoader)
