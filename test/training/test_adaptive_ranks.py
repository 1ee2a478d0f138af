"""AdaptiveBatchSize under DDP on real gloo ranks."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from regression_task import Clock, endless_chunks, loss_of, make_model, make_samples, train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD
from torch.testing import assert_close

from dataloader2.training import AdaptiveBatchSize, ShardedOptimizer, _controller


def setup(base=8, largest=256, micro=(4, 16), lr=0.01, **options):
    model = DistributedDataParallel(make_model()) if dist.is_initialized() else make_model()
    optimizer = ShardedOptimizer(model.parameters(), SGD, lr=lr, momentum=0.5)
    return AdaptiveBatchSize(model, optimizer, base, largest, micro, **options), model, optimizer


@contextlib.contextmanager
def collectives():
    """Count the calls made from Python, which leaves out DDP's own."""
    calls = []

    def counted(name):
        original = getattr(dist, name)
        return lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs)

    names = ["all_reduce", "all_gather", "all_gather_object", "broadcast", "broadcast_object_list", "barrier"]
    with mock.patch.multiple(dist, **{name: counted(name) for name in names}):
        yield calls


def test_two_ranks_equal_two_accumulation_steps():
    # The passes end in a step of fewer chunks, and in one whose only flaw is rank 1's short last chunk.
    passes = [make_samples(8 * 10 + 32 * 4 + 13), make_samples(32 * 6 - 3, seed=1)]

    def work(rank, kind):
        run = setup(micro=(4, 4), schedule={10: 32}, decide_every=5)
        for samples in passes:
            chunks = samples.split(4)
            train(*run, kind(chunks if rank is None else chunks[rank::2]))
        return next(run[1].parameters()).data, run[0].noise_scale, run[0].progress, run[0].plan.lr_factor

    expected = work(None, list)
    assert expected[-1] > 1.5
    for results in run_ranks(lambda rank: [work(rank, list), work(rank, iter)], 2):
        for result in results:
            assert_close(result, expected, rtol=1e-10, atol=0)


def test_contradictory_clocks_give_rank_0s_plans():
    def work(rank):
        runs = []
        for hurried in (0, 1):
            clock = Clock(fixed=1.0 * (rank == hurried), per_sample=1e-3)
            run = setup(lr=0.0, decide_every=10, clock=clock)
            history = train(*run, endless_chunks(4, seed=rank), clock, stop=lambda n: n == 95)
            runs.append(([plan for plan, _ in history], run[0].state_dict()))
        return runs

    first, second = run_ranks(work, 2)
    assert first == second
    assert first[0][0][-1].batch_size >= 128
    assert first[1][0][-1].batch_size == 8


def test_only_decisions_search_or_communicate():
    def work(rank):
        model = DistributedDataParallel(make_model())
        syncs = []
        model.register_comm_hook(None, lambda _, bucket: syncs.append(1) or allreduce_hook(None, bucket))
        optimizer = SGD(model.parameters(), lr=0.01)
        clock = Clock(fixed=1.0)
        adapt = AdaptiveBatchSize(model, optimizer, 24, 48, (4, 4), decide_every=10, clock=clock)
        busy = []

        def look(steps):
            if search.called or calls != ["all_reduce"]:  # That one is the hook's, for the gradient.
                busy.append(steps - 1)
            calls.clear()
            search.reset_mock()
            assert adapt.plan and adapt.state_dict() and adapt.progress
            assert (adapt.noise_scale is None) == (steps <= 10)
            assert not calls and not search.called and len(syncs) == steps
            return steps == 25

        with (
            collectives() as calls,
            mock.patch.object(_controller, "search", wraps=_controller.search) as search,
        ):
            train(adapt, model, optimizer, make_samples(2000, seed=rank).split(4), clock, look)
        return busy

    assert run_ranks(work, 2) == [[0, 10, 20]] * 2


def test_errors_reach_both_ranks():
    def work(rank):
        chunks = make_samples(40).split(4)
        model = make_model()
        with pytest.raises(ValueError, match=r"2 ranks but the model is a Linear.*FSDP is not supported"):
            AdaptiveBatchSize(model, SGD(model.parameters()), 8, 16, (4, 4))
        with pytest.raises(ValueError, match=r"disagree about decide_every: \[5, 6\]"):
            train(*setup(decide_every=5 + rank), chunks)
        with pytest.raises(ValueError, match=r"disagree about len\(loader\): \[10, 9\]"):
            train(*setup(), chunks[rank:])
        with pytest.raises(ValueError, match="ended earlier on some ranks"):
            train(*setup(), iter(chunks[rank:]))
        backwards = Clock(fixed=-1.0)
        with pytest.raises(RuntimeError if rank else ValueError, match="pass a monotonic one"):
            train(*setup(decide_every=3, clock=backwards), chunks, backwards)
        assert train(*setup(), []) == []

    run_ranks(work, 2)


def test_mixed_precision_with_an_overflow_on_one_rank():
    def work(rank, mixed):
        model = DistributedDataParallel(make_model(dtype=torch.float32), gradient_as_bucket_view=True)
        optimizer = ShardedOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=10, enabled=mixed)
        adapt = AdaptiveBatchSize(
            model, optimizer, 16, 64, (8, 16), schedule={0: 64}, decide_every=10, scaler=scaler
        )
        for index, step in enumerate(adapt.steps(make_samples(32 * 30, rank, torch.float32).split(8))):
            optimizer.zero_grad()
            for batch in step:
                with torch.autocast("cpu", torch.float16, enabled=mixed):
                    loss = loss_of(model, batch) * (1e9 if mixed and (rank, index) == (1, 4) else 1)
                scaler.scale(loss * step.weight).backward()
            scaler.step(optimizer)
            scaler.update()
        taken = [int(entry["step"]) for entry in optimizer.state.values()]
        return adapt.noise_scale, model.module.weight.tolist(), taken

    (plain, first), (_, second) = run_ranks(lambda rank: [work(rank, False), work(rank, True)], 2)
    assert first[:2] == second[:2]
    assert first[0] == pytest.approx(plain[0], rel=0.1)
    assert (plain[2], first[2]) == ([30], [29])
