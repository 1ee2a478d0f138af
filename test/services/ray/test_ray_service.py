"""RayReadingService on a real cluster. Each actor imports torch, so tests make few of them."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conformance import assert_same, check_promises, spoil
from idle_workers import wait_until_idle
from ranks import run_ranks

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    RayReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from datapipes.iter import IterableWrapper

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.usefixtures("cluster")


def on_ray(count, **options):
    return RayReadingService(count, **{"timeout": 50, **options})


def assert_ended(pids):
    processes = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.full
def test_an_item_pipeline_keeps_the_promises():
    def sample(number):
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]
        # Large enough for a batch to go through the object store.
        return {"image": torch.full((3, 64, 64), float(number)), "draws": torch.tensor(draws), "id": number}

    def make():
        return IterableWrapper(range(22)).shuffle().sharding_filter().map(sample).batch(4).collate()

    first, _ = check_promises(make, {"2 actors": lambda: on_ray(2)})
    assert sorted(torch.cat([batch["id"] for batch in first]).tolist()) == list(range(22))


@pytest.mark.full
def test_a_profile_finds_the_lines_of_the_actors():
    def sample(number):
        time.sleep(0.03)
        return sum(range(100_000), number)

    pipe = IterableWrapper(range(16)).sharding_filter().map(sample)
    with DataLoader2(pipe, reading_service=on_ray(1)) as loader:
        loader.profile()
        assert list(loader) == [sum(range(100_000), number) for number in range(16)]
        top = loader.stats().lines[0]
    assert (top.file, top.line, top.function) == (__file__, sample.__code__.co_firstlineno + 1, "sample")


@pytest.mark.full
def test_lanes_that_are_fed_by_the_trainer_keep_the_promises():
    def make():
        head = IterableWrapper(range(7)).shuffle().sharding_round_robin_dispatch()
        return head.flatmap(lambda n: [(n, k, random.random()) for k in range(3)]).batch(4)

    first, _ = check_promises(make, {"1 actor": lambda: on_ray(1)})
    assert sorted(row[:2] for batch in first for row in batch) == [(n, k) for n in range(7) for k in range(3)]


@pytest.mark.full
def test_batches_are_the_callers_and_states_move_between_services():
    def sample(number):
        return torch.full((500, 500), float(number)), np.full(9000, number), torch.tensor(number).bfloat16()

    def make(service):
        pipe = IterableWrapper(range(200)).shuffle().sharding_filter().map(sample).batch(2).collate()
        return DataLoader2(pipe, reading_service=service, seed=1)

    expected = list(make(None))
    with make(on_ray(1)) as loader:
        kept = list(loader)  # 200 MB, more than the object store holds
        for other in (None, ThreadedReadingService(2), MultiProcessingReadingService(2, "fork")):
            with make(other) as earlier:
                list(islice(earlier, 90))
                loader.load_state_dict(earlier.state_dict())
                batches = list(islice(loader, 4))
                assert_same(batches, expected[90:94], "on Ray, from another service's state")
                spoil(batches)
                earlier.load_state_dict(loader.state_dict())
                assert_same(list(earlier), expected[94:], "elsewhere, from Ray's state")
    assert_same(kept, expected, "batches that were kept")


@pytest.mark.full
def test_prefetch_is_bounded_and_shutdown_ends_the_actor(tmp_path):
    def sample(number):
        (tmp_path / str(number)).touch()
        return torch.zeros(1 << 18), os.getpid()

    pipe = IterableWrapper(range(1000)).sharding_filter().map(sample)
    with DataLoader2(pipe, reading_service=on_ray(1, prefetch_bytes=4 << 20)) as loader:
        batches = iter(loader)
        for taken in range(1, 31):
            _, pid = next(batches)
            wait_until_idle(loader)
            assert len(os.listdir(tmp_path)) <= taken + 5
    assert_ended([pid])


def test_an_actor_gets_the_pipeline_again_in_each_epoch():
    labels = [0, 1, 2]
    pipe = IterableWrapper(range(3)).sharding_filter().map(labels.__getitem__)
    with DataLoader2(pipe, reading_service=on_ray(1)) as loader:
        assert next(iter(loader)) == 0
        for labels[1] in 5, 6:
            assert list(loader) == labels


def test_a_killed_actor_is_replaced_and_the_stream_is_unchanged():
    def make():
        pipe = IterableWrapper(range(40)).shuffle().sharding_filter(lanes=2)
        rows = pipe.flatmap(lambda n: [(n, random.random(), np.full(40_000, n)) for _ in range(10)])
        return rows.shuffle(buffer_size=8).batch(4).map(lambda batch: (batch, os.getpid()))

    with DataLoader2(make(), reading_service=on_ray(1), seed=2) as loader:
        batches = iter(loader)
        got = list(islice(batches, 5))
        os.kill(got[0][1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 0 was lost by Ray"):
            got += batches
    assert len({pid for _, pid in got}) == 2
    assert_same([batch for batch, _ in got], [batch for batch, _ in DataLoader2(make(), seed=2)], "stream")


@pytest.mark.full
def test_the_loss_of_a_node_leaves_the_stream_unchanged(cluster):
    def make():
        pipe = IterableWrapper(range(300)).shuffle().sharding_filter()
        return pipe.map(lambda n: (torch.rand(40_000) + n, os.getppid())).batch(2).collate()

    second = cluster.add_node(num_cpus=2)
    near = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(second.node_id, soft=True)
    with DataLoader2(
        make(), reading_service=on_ray(1, actor_options={"scheduling_strategy": near}), seed=3
    ) as loader:
        batches = iter(loader)
        got = list(islice(batches, 10))
        cluster.remove_node(second, allow_graceful=False)
        with pytest.warns(RuntimeWarning, match="A new one takes over"):
            got += batches
    assert got[0][1][0] != got[-1][1][0]  # another node's child
    assert_same([batch[0] for batch in got], [batch[0] for batch in DataLoader2(make(), seed=3)], "stream")


@pytest.mark.full
def test_it_follows_the_distributed_service(cluster):
    def rank(_, address):
        def read(*services):
            pipe = IterableWrapper(range(24)).shuffle().sharding_filter().map(lambda n: n * 2).batch(3)
            service = SequentialReadingService(DistributedReadingService(), *services)
            with DataLoader2(pipe, reading_service=service, seed=4) as loader:
                return list(loader)

        return read(RayReadingService(1, address=address, timeout=50)), read()

    results = run_ranks(rank, 2, cluster.address)
    assert all(got == expected for got, expected in results)
    assert sorted(n for got, _ in results for batch in got for n in batch) == list(range(0, 48, 2))


@pytest.mark.full
def test_errors_time_outs_and_crashes_reach_the_caller(tmp_path):
    def sample(number):
        if number == 1 and (tmp_path / "raise").exists():
            raise KeyError("no such label")
        if number == 1 and (tmp_path / "hang").exists():
            threading.Event().wait()
        return number

    pipe = IterableWrapper(range(3)).sharding_filter().map(sample)
    with DataLoader2(pipe, reading_service=on_ray(1, prefetch_next_epoch=False)) as loader:
        (tmp_path / "raise").touch()
        with pytest.raises(KeyError, match="no such label") as caught:
            list(loader)
        assert "in sample" in str(caught.value.__cause__)
        (tmp_path / "raise").rename(tmp_path / "hang")
        pool = loader._passes.engine()._workforce.pool  # a limit this short would not let the actor start
        pool.settings = type(pool.settings)(**{**vars(pool.settings), "timeout": 1})
        with pytest.raises(TimeoutError, match=r"(?s)Worker 0 sent nothing.*in sample"):
            list(loader)


@pytest.mark.filterwarnings("ignore:Worker 0 was lost")
@pytest.mark.full
def test_a_sample_that_keeps_killing_its_actor_is_named():
    pipe = IterableWrapper(range(3)).sharding_filter().map(lambda n: os._exit(1) if n == 1 else n)
    with DataLoader2(pipe, reading_service=on_ray(1, max_restarts=1)) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        with pytest.raises(RuntimeError, match=r"(?s)Worker 0 was lost by Ray.*items 1 to 1.*max_restarts"):
            next(batches)


def test_a_forked_process_is_refused():
    def child():
        with pytest.raises(RuntimeError, match="does not survive a fork"):
            list(DataLoader2(IterableWrapper(range(3)).map(str), reading_service=service))

    service = on_ray(1)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.mark.full
def test_a_pipeline_that_cannot_be_loaded_raises_its_own_error():
    class Broken:
        def __call__(self, item):
            return item

        def __reduce__(self):
            return __import__, ("a_module_that_the_node_lacks",)

    pipe = IterableWrapper(range(3)).sharding_filter().map(Broken())
    with DataLoader2(pipe, reading_service=on_ray(1)) as loader, pytest.raises(ModuleNotFoundError) as caught:
        list(loader)
    assert "Worker 0 could not start." in caught.value.__notes__


NO_SUCH_NODE = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy("ab" * 28, soft=False)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"actor_options": {"num_gpus": 3}, "start_timeout": 0.3}, TimeoutError, "did not start.*'GPU': 3"),
        ({"actor_options": {"num_gpus": 3}, "timeout": 0.3}, TimeoutError, "has not placed.*'GPU': 3"),
        ({"actor_options": {"scheduling_strategy": NO_SUCH_NODE}}, RuntimeError, "could not start on Ray"),
    ],
)
@pytest.mark.full
def test_an_actor_that_cannot_be_placed_gives_an_error(options, error, text):
    pipe = IterableWrapper(range(3)).sharding_filter().map(str)
    with DataLoader2(pipe, reading_service=on_ray(1, **options)) as loader, pytest.raises(error, match=text):
        list(loader)


def test_another_address_than_the_joined_one_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        service = on_ray(1, address=f"127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(ValueError, match="already connected"):
            list(DataLoader2(IterableWrapper(range(3)).map(str), reading_service=service))


@pytest.mark.full
def test_actors_die_with_a_killed_trainer(cluster):
    script = f"""
import os, sys
from dataloader2 import DataLoader2, RayReadingService
from datapipes.iter import IterableWrapper

pipe = IterableWrapper(range(9)).sharding_filter().map(lambda _: os.getpid())
loader = DataLoader2(pipe, reading_service=RayReadingService(1, address={cluster.address!r}))
print("actor", next(iter(loader)), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3], **pipes) as trainer:
        try:
            pid = next(int(line.split()[1]) for line in trainer.stdout if line.startswith("actor"))
            assert psutil.pid_exists(pid)
        finally:
            trainer.kill()
    assert_ended([pid])


@pytest.mark.full
def test_a_head_that_sticks_in_the_training_process_times_out():
    def rows():
        yield threading.Event().wait(60)

    loader = DataLoader2(IterableWrapper(rows()).map(abs), reading_service=on_ray(1, timeout=0.5))
    with loader, pytest.raises(TimeoutError, match=r"(?s)training process.*in rows"):
        list(loader)
