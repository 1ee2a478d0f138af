"""ShardedOptimizer against the plain optimizer, which it must equal bit for bit."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR

from dataloader2.training import ShardedOptimizer

FIXTURES = Path(__file__).parent / "fixtures"


class Larc:
    """A wrapper that is no Optimizer and whose step takes no closure."""

    def __init__(self, groups, **defaults):
        self.inner = SGD(groups, **defaults)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.grad *= param.norm() / param.grad.norm()
        self.inner.step()


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())))


def backward(model, seed):
    model.zero_grad()
    loss = model(torch.randn(5, 6, generator=torch.Generator().manual_seed(seed))).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def pair(optimizer_class, params=nn.Module.parameters, **defaults):
    """Return a sharded and a plain (model, optimizer)."""
    ours, theirs = make_model(), make_model()
    sharded = ShardedOptimizer(params(ours), optimizer_class, **defaults)
    defaults.pop("parameters_as_bucket_view", None)
    return (ours, sharded), (theirs, optimizer_class(params(theirs), **defaults))


def assert_same_training(ours, theirs, seeds=range(3)):
    train(*ours, seeds)
    train(*theirs, seeds)
    assert_same(ours[0].state_dict(), theirs[0].state_dict())


def check_named_groups_and_bucket_views():
    def groups(model):
        yield {"params": model[:4].named_parameters(), "lr": 0.3}
        yield {"params": model[4:].named_parameters()}

    assert_same_training(*pair(AdamW, groups, lr=0.01))
    assert_same_training(*pair(Adam, parameters_as_bucket_view=True))
    assert_same_training(*pair(Adam, lambda model: [model[0].bias]))  # Fewer tensors than ranks.


def check_closures():
    for optimizer_class in (SGD, Larc):
        (model, optimizer), plain = pair(optimizer_class, lr=0.1, momentum=0.9)
        assert_same_training((model, optimizer), plain)
        losses = []

        def closure(model=model, losses=losses):
            losses.append(backward(model, 7))
            return losses[-1]

        with torch.no_grad():
            loss = optimizer.step(closure)
        assert len(losses) == 1 and loss is losses[0]
        train(*plain, [7])
        assert_same(model.state_dict(), plain[0].state_dict())


def check_schedulers_hooks_and_added_groups():
    ours, theirs = pair(Adam, lambda model: model[:4].parameters())
    calls = []
    ours[1].register_step_post_hook(lambda *_: calls.append(1))
    for model, optimizer in (ours, theirs):
        train(model, optimizer, range(2))
        optimizer.add_param_group({"params": model[4:].parameters(), "weight_decay": 0.1})
        train(model, optimizer, range(4), OneCycleLR(optimizer, 0.1, total_steps=9))
    assert_same_training(ours, theirs)
    assert len(calls) == 9


def check_loading_leaves_its_argument_whole():
    for options in ({}, {"fused": True}):
        ours, theirs = pair(AdamW, lr=0.01, **options)
        train(*theirs, range(2))
        theirs[1].param_groups[0]["lr"] = 0.05
        state = copy.deepcopy(theirs[1].state_dict())
        before = copy.deepcopy(state)
        ours[0].load_state_dict(theirs[0].state_dict())
        ours[1].load_state_dict(state)
        assert_same_training(ours, theirs)
        assert_same(state["state"], before["state"])
        assert state["param_groups"] == before["param_groups"]


def check_refusals():
    for factory in (LBFGS, lambda groups: LBFGS(groups)):
        with pytest.raises(ValueError, match="LBFGS cannot be sharded"):
            ShardedOptimizer(make_model().parameters(), factory)
    with pytest.raises(ValueError, match="overlap_with_ddp"):
        ShardedOptimizer(make_model().parameters(), Adam, overlap_with_ddp=True)
    with pytest.raises(TypeError, match="got an instance of Adam"):
        ShardedOptimizer(make_model().parameters(), Adam(make_model().parameters()))
    with pytest.raises(ValueError, match="to=5 is not a rank"):
        pair(Adam)[0][1].consolidate_state_dict(to=5)


CHECKS = [
    check_named_groups_and_bucket_views,
    check_closures,
    check_schedulers_hooks_and_added_groups,
    check_loading_leaves_its_argument_whole,
    check_refusals,
]


@pytest.mark.parametrize("check", CHECKS)
def test_without_a_process_group(check):
    check()


def test_the_same_on_two_ranks():
    run_ranks(lambda rank: [check() for check in CHECKS], 2)


def test_ddp_gets_the_unsharded_weights_from_half_the_state():
    def work(rank):
        ours, theirs = ((DistributedDataParallel(model), optimizer) for model, optimizer in pair(Adam))
        assert_same_training(ours, theirs, seeds=range(rank, 10, 2))
        return [sum(entry["exp_avg"].numel() for entry in run[1].state.values()) for run in (ours, theirs)]

    assert run_ranks(work, 2) == [[84, 168], [84, 168]]


def test_state_dict_is_whole_or_raises():
    def work(rank):
        ours, theirs = pair(Adam)
        optimizer = ours[1]

        def assert_refused():
            with pytest.raises(RuntimeError, match=rf"consolidate_state_dict\(to={rank}\) on all ranks"):
                optimizer.state_dict()

        assert optimizer.state_dict() == theirs[1].state_dict()  # before the first step there is no state
        for to in (1, 0):
            assert_same_training(ours, theirs)
            expected = copy.deepcopy(theirs[1].state_dict())
            optimizer.consolidate_state_dict(to)
            state = optimizer.state_dict() if rank == to else assert_refused()
            assert_same_training(ours, theirs)
            assert_refused()
            if rank == to:
                assert_same(state["state"], expected["state"])
                assert state["param_groups"] == expected["param_groups"]
        optimizer.consolidate_state_dict()
        optimizer.load_state_dict(expected)
        assert_refused()

    run_ranks(work, 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_from_two_ranks_to_three_to_none(tmp_path):
    def stage(rank, number):
        model = make_model()
        optimizer = ShardedOptimizer(model.parameters(), Adam, lr=0.5 if number else 0.01)
        state = {"model": model, "optimizer": optimizer.shards()}
        if number:
            dcp.load(state, checkpoint_id=tmp_path / str(number - 1))
        train(model, optimizer, [2 * number, 2 * number + 1])
        dcp.save(state, checkpoint_id=tmp_path / str(number))
        return model.state_dict()

    run_ranks(stage, 2, 0)
    run_ranks(stage, 3, 1)
    expected = make_model()
    train(expected, Adam(expected.parameters(), lr=0.01), range(6))
    assert_same(stage(0, 2), expected.state_dict())


def test_shards_of_format_1_still_load():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = ShardedOptimizer([weight], SGD, lr=1.0)
    state = torch.load(FIXTURES / "optimizer_shards_v1.pt", weights_only=True)
    optimizer.shards().load_state_dict(state)  # lr=0.5, momentum=0.5 and a buffer of [2, 4].
    weight.grad = torch.ones(2)
    optimizer.step()
    assert weight.tolist() == [-1.0, -1.5]
    with pytest.raises(ValueError, match="format version 2"):
        optimizer.shards().load_state_dict({**state, "version": 2})
    with pytest.raises(ValueError, match=r"lack parameters \[0\]"):
        optimizer.shards().load_state_dict({**state, "state": {}})
