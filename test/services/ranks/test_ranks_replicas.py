"""Ranks that form one replica: the same batches, or a slice each."""

import os

import torch
import torch.distributed as dist
from rank_helpers import PIPES, Stream, error_of, heard, load, numbers, samples, steps, train_step, with_draw
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh

from dataloader2.training import gather_outputs
from datapipes.iter import IterableWrapper


def test_peers_get_identical_batches():
    def job(rank):
        torch.manual_seed(rank)
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
        layouts = {
            "in a row": {"ranks_per_replica": 2},
            "node": {"ranks_per_replica": "node"},
            "mesh": {"mesh": mesh, "data_dims": ("tp",)},
            "strided": {"mesh": mesh, "data_dims": "dp"},
            "one replica": {"ranks_per_replica": 4},
            "no peers": {"mesh": mesh, "data_dims": ("tp", "dp")},
        }
        found = {}
        for layout, options in layouts.items():
            for name in ("global draws", "filtered", "lanes"):
                build = PIPES[name][0]
                if layout == "no peers" and name == "lanes":
                    continue
                workers = rank % 2 if layout == "in a row" else 0
                with load(build(), workers, seed=None, uneven="pad", **options) as loader:
                    start = [(list(batch), loader.is_padding) for _, batch in zip(range(2), loader)]
                    state = loader.state_dict()
                loader = load(build(), uneven="pad", **options)
                loader.load_state_dict(state)
                found[layout, name] = start + steps(loader), state
        return found

    found = run_ranks(job, 4)
    replicas = {"strided": [[0, 2], [1, 3]], "one replica": [[0, 1, 2, 3]], "no peers": [[0], [1], [2], [3]]}
    for layout, name in found[0]:
        taken, states = zip(*(each[layout, name] for each in found))
        groups = replicas.get(layout, [[0, 1], [2, 3]])
        assert all(taken[rank] == taken[group[0]] for group in groups for rank in group), (layout, name)
        assert sorted(n for n, _ in samples(*(taken[group[0]] for group in groups))) == PIPES[name][1]
        assert all(state == states[0] for state in states)


def test_split_decodes_only_its_slice():
    def job(rank):
        decoded, found = [], {}

        def decode(number):
            decoded.append(number)
            return number

        head = IterableWrapper(range(27)).shuffle().sharding_filter()
        plain = head.map(decode).random_map(with_draw)
        pipes = {
            "known": plain,
            "filtered": plain.filter(lambda pair: pair[0] != 2),
            "lanes": plain.shuffle(buffer_size=3),
        }
        for name, pipe in pipes.items():
            whole = list(load(pipe.batch(5), ranks_per_replica=2))
            decoded.clear()
            loader = load(pipe.batch(5), ranks_per_replica=2, split=True)
            found[name] = whole, list(loader), list(decoded)
            with load(pipe.batch(5), workers=1, ranks_per_replica=2, split=True) as loader:
                assert list(loader) == found[name][1]
        with heard():
            short = load(numbers(11).batch(4), ranks_per_replica=2, split=True)  # 6 and 5 samples
            found["short"] = len(short), list(short)

        torch.manual_seed(0)
        data, weight = torch.randn(6, 3), torch.randn(3, 2, requires_grad=True)

        def loss(features):
            return torch.nn.functional.cross_entropy(features @ features.T, torch.arange(6))

        (expected,) = torch.autograd.grad(loss(data @ weight), weight)
        (part,) = load(
            IterableWrapper(data).sharding_filter().batch(6).collate(), ranks_per_replica=4, split=True
        )
        loss(gather_outputs(part @ weight)).backward()
        dist.all_reduce(weight.grad)
        torch.testing.assert_close(weight.grad / 4, expected)
        return found

    found = run_ranks(job, 4)
    for name in ("known", "filtered", "lanes"):
        for left, right in (found[:2], found[2:]):
            assert [[*a, *b] for a, b in zip(left[name][1], right[name][1])] == left[name][0], name
    for each in found:
        _, parts, decoded = each["known"]
        assert decoded == [number for part in parts for number, _ in part]
    assert [each["short"] for each in found] == [(1, [part]) for part in ([0, 2], [4, 6], [1, 3], [5, 7])]


def test_peers_that_differ_fail_or_never_read():
    def job(rank):
        def check(number):
            if rank == 3 and number == 5:
                raise KeyError(number)
            return number

        def train(loader):
            for _ in loader:
                train_step()

        pairs = {"ranks_per_replica": 2}
        errors = [
            error_of(train, load(pipe, **pairs))
            for pipe in (numbers(12).map(check), numbers(12).map(check).filter(lambda _: True))
        ]
        refused = []
        streamed = IterableWrapper(Stream(range(rank % 2, 9))).sharding_filter()
        for pipe, seed in ((numbers(8), rank % 2), (numbers(8 + 2 * (rank % 2)), 0), (streamed, 0)):
            loader = load(pipe, seed=seed, **pairs)
            refused.append(error_of(list, loader))
            dist.barrier()
        refused += [
            error_of(list, load(numbers(8), ranks_per_replica=3)),
            error_of(list, load(numbers(8), split=True, **pairs)),
        ]
        # As in pipeline parallelism, where only some stages fetch.
        return errors, refused, list(load(numbers(4), **pairs)) if rank % 2 else None

    errors, refused, alone = zip(*run_ranks(job, 4))
    assert errors[3] == ["KeyError: 5"] * 2
    assert all("rank 3 raised KeyError: 5" in error for each in errors[:3] for error in each)
    seeds, sources, streams, sizes, unbatched = zip(*refused)
    assert sum("same seed on every rank" in error for error in seeds) >= 2
    assert sum("The ranks of one replica disagree" in error for error in sources) >= 2
    assert sum("one replica disagree about item 0" in error for error in streams) >= 2
    assert all("does not divide the 4 ranks" in error for error in sizes)
    assert all("one batch() after the sharding point" in error for error in unbatched)
    assert alone == (None, [0, 2], None, [1, 3])
