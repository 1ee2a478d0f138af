"""gather_outputs and reduce_outputs."""

import dataclasses
from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dataloader2.training import gather_outputs, reduce_outputs

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Output:
    scores: torch.Tensor
    note: str


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 4)).double()
        self.temperature = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, views):
        return {"views": Pair(self.net(views[:, 0]), self.net(views[:, 1]))}


def views(seed):
    return torch.randn(7, 2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def contrastive_loss(model, outputs):
    left, right = (nn.functional.normalize(side, dim=1) for side in outputs["views"])
    return nn.functional.cross_entropy(left @ right.T / model.temperature, torch.arange(len(left)))


def gradients(model):
    return [param.grad for param in model.parameters()]


def single_process_gradients(*batches):
    model = Encoder()
    (sum(contrastive_loss(model, model(batch)) for batch in batches) / len(batches)).backward()
    return gradients(model)


def ranks_gradients(batch, group=None, gather=gather_outputs):
    model = Encoder()
    ddp = DistributedDataParallel(model)
    contrastive_loss(model, gather(ddp(batch), group)).backward()
    return gradients(model)


def on_four_ranks(rank):
    seen = {}
    seen["world"] = ranks_gradients(views(0).split([3, 0, 1, 3])[rank])
    seen["ungathered"] = ranks_gradients(views(0).tensor_split(4)[rank], gather=lambda out, group: out)
    replica, everyone = dist.new_subgroups(2)
    seen["replicas"] = ranks_gradients(views(rank // 2).tensor_split(2)[rank % 2], replica)

    n = rank % 2 + 1
    outputs = {
        "loss": torch.tensor(float(rank), requires_grad=True),
        "nested": [Output(torch.full((n, 2), rank, dtype=torch.bfloat16), f"rank {rank}"), None],
        "mask": torch.ones(n, dtype=torch.bool),
        "names": ["x"] * n,
    }
    seen["nested"] = gather_outputs(dict(reversed(outputs.items())) if rank % 2 else outputs, replica)
    seen["no tensors"] = gather_outputs({"epoch": rank})

    for wrong, message in [
        ({"a": torch.zeros(2, 3 + (rank == 3))}, r"outputs\['a'\] has rows of shape \(3,\).*\(4,\).* rank 3"),
        ({"a": torch.zeros(2)} if rank else {}, r"outputs\['a'\] has no tensor on rank 0"),
        (torch.zeros(2, requires_grad=rank == 1), "requires_grad=True on rank 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            gather_outputs(wrong)
    with pytest.raises(ValueError, match=f"rank {rank} is not in `group`"):
        gather_outputs(torch.zeros(1), everyone[1 - rank // 2])
    return seen


@pytest.fixture(scope="module")
def seen():
    return run_ranks(on_four_ranks, 4)


def test_contrastive_loss_over_unequal_slices_has_the_single_process_gradient(seen):
    expected = single_process_gradients(views(0))
    for rank in seen:
        assert_close(rank["world"], expected, rtol=0, atol=1e-12)
    assert not torch.allclose(seen[0]["ungathered"][1], expected[1], atol=1e-2)


def test_two_replicas_of_two_ranks_average_their_own_contrastive_losses(seen):
    expected = single_process_gradients(views(0), views(1))
    for rank in seen:
        assert_close(rank["replicas"], expected, rtol=0, atol=1e-12)


def test_gather_keeps_the_structure(seen):
    got = seen[3]["nested"]
    assert list(got) == ["names", "mask", "nested", "loss"]
    assert got["loss"].tolist() == [2.0, 3.0] and got["loss"].requires_grad
    assert_close(got["nested"][0].scores, torch.tensor([[2, 2], [3, 3], [3, 3]], dtype=torch.bfloat16))
    assert (got["nested"][0].note, got["nested"][1], got["names"]) == ("rank 3", None, ["x", "x"])
    assert got["mask"].tolist() == [True] * 3
    assert seen[2]["no tensors"] == {"epoch": 2}


def test_gather_without_a_process_group_is_differentiable():
    x = torch.tensor(3.0, requires_grad=True)
    (gathered,) = gather_outputs([x * x])
    assert gathered.shape == (1,)
    gathered.sum().backward()
    assert x.grad == 6


def test_reduce_averages_rows_and_passes_the_rest_through():
    scalar, losses = torch.tensor(7), torch.tensor([1.0, 3.0], requires_grad=True)
    outputs = {"loss": losses, "log": Pair(scalar, [0.5, "text", torch.tensor([[1, 2], [2, 6]])])}
    got = reduce_outputs(outputs)
    assert got["log"].left is scalar
    assert got["log"].right[:2] == [0.5, "text"]
    assert got["log"].right[2].tolist() == [1.5, 4.0]
    assert outputs["loss"] is losses
    got["loss"].backward()
    assert got["loss"] == 2 and losses.grad.tolist() == [0.5, 0.5]


def test_weights_turn_the_means_of_unequal_slices_into_the_mean_of_all():
    slices = torch.arange(14.0).reshape(7, 2).split([5, 0, 2])
    means = torch.stack([part.mean(0) for part in slices])
    assert_close(reduce_outputs(means, torch.tensor([5, 0, 2])), torch.cat(slices).mean(0))
    with pytest.raises(ValueError, match=r"outputs\['x'\] has 3 rows but there are 2 weights"):
        reduce_outputs({"x": means}, [1, 1])
    for weights in ([0, 0, 0], [1, -1, 1], [[1, 1, 1]]):
        with pytest.raises(ValueError, match="weights must be"):
            reduce_outputs(means, weights)
