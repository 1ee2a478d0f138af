"""The parts of torchdata 0.9's loader that programs build on: hooks, services, graphs and nodes."""

import subprocess
import sys
from itertools import islice

import pytest
from conformance import check_promises
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph_settings import apply_sharding
from torchdata import nodes

from dataloader2 import (
    CheckpointableReadingServiceInterface,
    DataLoader2,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
    graph,
)
from dataloader2.nodes import LoaderNode
from dataloader2.random import SeedGenerator
from dataloader2.utils import WorkerInfo, process_init_fn, process_reset_fn
from datapipes.iter import IterableWrapper, IterDataPipe, Mapper


def numbers():
    return IterableWrapper(range(10)).shuffle().sharding_filter()


def read(pipe, workers=2, epochs=1, **hooks):
    service = MultiProcessingReadingService(workers, **hooks)
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        return [item for _ in range(epochs) for item in loader]


def test_a_hook_that_only_sets_things_up_changes_no_batch(tmp_path):
    def init(pipe, info):
        with open(tmp_path / "calls", "a") as file:
            print(info.worker_id, info.num_workers, file=file)
        return pipe

    for pipe in (numbers().batch(4), IterableWrapper(range(5)).batch(2)):
        assert read(pipe, epochs=2, worker_init_fn=init, persistent_workers=True) == read(pipe, 0, epochs=2)
    assert sorted((tmp_path / "calls").read_text().splitlines()) == ["0 2", "0 2", "1 2", "1 2"]


def shard_by_method(pipe, info):
    return apply_sharding(pipe, info.num_workers, info.worker_id, SHARDING_PRIORITIES.MULTIPROCESSING)


def shard_by_slicing(pipe, info):
    (source,) = graph.find_dps(graph.traverse_dps(pipe), IterableWrapper)
    source.iterable = source.iterable[info.worker_id :: info.num_workers]
    return pipe


def shard_by_filter(pipe, info):
    return pipe.filter(lambda n: n % info.num_workers == info.worker_id)


@pytest.mark.parametrize(
    ("pipe", "init"),
    [
        (numbers(), shard_by_method),
        (numbers(), shard_by_slicing),
        (IterableWrapper(range(10)), shard_by_slicing),
        (IterableWrapper(range(10)), shard_by_filter),
    ],
)
def test_a_hook_that_shards_is_not_sharded_twice(pipe, init):
    whole = read(pipe, 3, worker_init_fn=init)
    assert sorted(whole) == list(range(10))
    with DataLoader2(pipe, None, MultiProcessingReadingService(3, worker_init_fn=init), seed=0) as loader:
        list(islice(loader, 4))
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == whole[4:]


def test_a_hook_that_would_repeat_every_sample_is_caught():
    with pytest.raises(RuntimeError, match="Add sharding_filter"):
        read(IterableWrapper(range(1, 9)), worker_init_fn=lambda pipe, _: pipe.map(str))
    with pytest.raises(TypeError, match="must return the pipe"):
        read(numbers(), worker_init_fn=lambda pipe, _: None)


@pytest.mark.parametrize("workers", [0, 2])
def test_reset_hooks_get_seeds_for_each_worker_and_epoch(workers):
    def reset(pipe, info, seeds):
        own, shared = seeds.generate_seed(), seeds.generate_shared_seed()
        return pipe.map(lambda n: (n, own, shared))

    items, own, shared = zip(*read(numbers(), workers, 2, worker_reset_fn=reset))
    assert sorted(items) == sorted([*range(10)] * 2)
    assert (len(set(own)), len(set(shared))) == (2 * max(1, workers), 2)


class Tagging(CheckpointableReadingServiceInterface):
    def __init__(self):
        self.calls, self.tag = [], "new"

    def initialize(self, datapipe):
        self.calls.append("initialize")
        return Tag(datapipe, self.tag)

    def initialize_iteration(self, seed_generator):
        self.calls.append("begin")

    def finalize_iteration(self):
        self.calls.append("end")

    def finalize(self):
        self.calls.append("finalize")

    def checkpoint(self):
        return b"saved"

    def restore(self, datapipe, serialized_state):
        self.calls.append(serialized_state)
        return Tag(datapipe, "new")


class Tag(IterDataPipe):
    def __init__(self, source, tag):
        self.source, self.tag = source, tag

    def __iter__(self):
        for item in self.source:
            yield item, self.tag


@pytest.mark.parametrize(
    "chain",
    [
        lambda own: own,
        lambda own: SequentialReadingService(MultiProcessingReadingService(2), own),
        lambda own: SequentialReadingService(own, InProcessReadingService()),
    ],
)
def test_a_users_own_service(chain):
    own = Tagging()
    with DataLoader2(numbers(), reading_service=chain(own), seed=0) as loader:
        whole = [n for n, tag in loader if tag == "new"]
        loader.set_epoch(0)
        list(islice(loader, 3))
        state = loader.state_dict()
    assert sorted(whole) == list(range(10))
    assert own.calls == ["initialize", "begin", "end", "begin", "end", "finalize"]
    with DataLoader2.from_state(state, chain(restored := Tagging()), datapipe=numbers()) as loader:
        assert list(loader) == [(n, "new") for n in whole[3:]]
    assert restored.calls[:2] == [b"saved", "begin"]


def test_the_process_functions_divide_one_shuffle():
    def worker(index):
        info = WorkerInfo(2, index)
        return list(
            process_reset_fn(process_init_fn(numbers(), info, None, 2), info, SeedGenerator(1).spawn(index))
        )

    assert sorted(worker(0) + worker(1)) == list(range(10)) and worker(0) == worker(0) != [0, 2, 4, 6, 8]


def test_graph_functions():
    source = IterableWrapper(range(3))
    mapped = source.map(str)
    pipe = mapped.zip(source)
    found = graph.traverse_dps(pipe)
    assert graph.list_dps(found) == [pipe, mapped, source] and graph.list_dps(found, mapped) == [pipe]
    found = graph.replace_dp(found, source, Mapper(source, float))
    assert list(pipe)[1] == ("1.0", 1.0) and len(graph.find_dps(found, Mapper)) == 2
    with pytest.raises(RuntimeError, match="2 inputs"):
        graph.remove_dp(found, pipe)


@pytest.mark.slow
def test_a_node_is_a_source_with_its_state():
    def make():
        return (
            IterableWrapper(nodes.Mapper(nodes.IterableWrapper(range(150)), str)).sharding_filter().batch(40)
        )

    assert [len(batch) for batch in check_promises(make)[1]] == [40, 40, 40, 30]


def test_a_loader_is_a_node():
    def make():
        return nodes.Loader(nodes.Batcher(LoaderNode(DataLoader2(numbers(), seed=0)), 4, drop_last=False))

    whole = make()
    epochs = [list(whole), list(whole)]
    first, second = make(), make()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [list(second), list(second)] == [epochs[0][1:], epochs[1]] and epochs[0] != epochs[1]


@pytest.mark.slow
def test_compat_and_imports_in_a_fresh_interpreter():
    program = """
import sys
import dataloader2, datapipes, reading_service
extras = {"ray", "pyarrow", "PIL", "requests", "fsspec", "graphviz", "datasets", "lightning", "rarfile"}
assert not extras & set(sys.modules), extras & set(sys.modules)
assert "dataloader2.training" not in sys.modules
import dataloader2.compat
dataloader2.compat.install()
import torchdata.nodes
from torchdata.dataloader2 import DataLoader2
from torchdata.dataloader2.adapter import Shuffle
from torchdata.datapipes.iter.util.distributed import PrefetchTimeoutError
import torchdata.datapipes as dp
assert DataLoader2 is dataloader2.DataLoader2 and dp.iter is datapipes.iter
print(list(DataLoader2(dp.iter.IterableWrapper(range(3)).shuffle(), Shuffle(False))))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[0, 1, 2]\n", result.stderr
