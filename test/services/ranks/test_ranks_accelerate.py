"""`dataloader2.accelerate.prepare` under the real Accelerate, against torch's loader and undisturbed runs."""

import itertools
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from rank_helpers import error_of, heard, load
from ranks import run_ranks
from torch.utils.data import BatchSampler, DistributedSampler, SubsetRandomSampler
from torch.utils.data import DataLoader as TorchLoader
from trainer_data import Counting, CountingPasses, Drawing, Remembering, join_as_under_torchrun, shuffled_pipe

from dataloader2 import DataLoader, DataLoader2
from dataloader2.training import ShardedOptimizer
from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore")


def accelerator_with(accumulation=1, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(**options)
    return Accelerator(cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=config)


def prepare(*args, **kwargs):
    from dataloader2.accelerate import prepare

    return prepare(*args, **kwargs)


def train(make_loader, folder=None, resume=None, optimizer_class=torch.optim.Adam, **options):
    """Three epochs with dropout. Returns each (epoch, batch, whether it stepped), and the weights."""
    accelerator = accelerator_with(2, **options)
    torch.manual_seed(accelerator.process_index + (0 if resume is None else 99))
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model, optimizer = accelerator.prepare(model, optimizer_class(model.parameters()))
    loader, seen = prepare(accelerator, make_loader()), []
    if resume is not None:
        accelerator.load_state(resume)
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch[:, None].float()).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            seen.append((epoch, batch.tolist(), accelerator.sync_gradients))
            assert (loader.epoch, loader.step) == (epoch, sum(each[0] == epoch for each in seen)) or resume
            if folder is not None and accelerator.sync_gradients:
                accelerator.save_state(folder / f"step-{len(seen)}")
        if folder is not None:
            accelerator.save_state(folder / f"epoch-{len(seen)}")
    accelerator.wait_for_everyone()
    return seen, [each.tolist() for each in model.parameters()]


def check_resumes(ranks, folder):
    count = 9 * ranks  # five batches for each rank, and the last is short
    cases = {
        "pipe": (lambda: DataLoader2(shuffled_pipe(count).batch(2).collate()), {}),
        "unsized pipe": (lambda: load(shuffled_pipe(count, False).batch(2).collate(), seed=None), {}),
        "dataset": (lambda: DataLoader(range(count), 2, shuffle=True), {}),
        "seedable": (lambda: DataLoader(range(count), 2, shuffle=True), {"use_seedable_sampler": True}),
        "workers": (lambda: DataLoader(range(count), 2, shuffle=True, num_workers=1), {}),
        "stream": (lambda: DataLoader(Counting(count), 2), {}),
        "stream that counts": (lambda: DataLoader(CountingPasses(count), 2), {}),
        "stateful stream": (lambda: DataLoader(Remembering(count), 2), {}),
        "sharded optimizer": (
            lambda: DataLoader(range(count), 2, shuffle=True),
            {"optimizer_class": lambda params: ShardedOptimizer(params, torch.optim.Adam)},
        ),
    }
    if ranks == 1:
        cases["drawing stream"] = lambda: DataLoader(Drawing(count), 2), {}
    runs = {}
    for name, (make, options) in cases.items():
        whole, weights = runs[name] = train(make, folder / name, **options)
        assert [stepped for _, _, stepped in whole] == [False, True, False, True, True] * 3, name
        for saved in ["step-2", "step-5", "step-7"] + ["step-4", "epoch-5"] * (ranks == 1):
            rest = whole[int(saved.split("-")[1]) :]
            assert train(make, resume=folder / name / saved, **options) == (rest, weights), (name, saved)
    assert runs["sharded optimizer"] == runs["dataset"]
    assert json.loads((folder / "pipe/step-2/dataloader2_0_rank_0.json").read_text())["length"] == 5
    for name in ("pipe", "dataset", "seedable", "stream", "stream that counts"):
        orders = {str([batch for e, batch, _ in runs[name][0] if e == epoch]) for epoch in range(3)}
        assert len(orders) == 3, name


def check_shares_are_accelerates(ranks):
    settings = [{}, {"even_batches": False}, {"split_batches": True}, {"use_seedable_sampler": True}]
    for options in settings:
        for count, drop_last in [(1, False), (16, False), (17, False), (21, False), (21, True), (17, True)]:
            epochs = []
            for kind in (TorchLoader, DataLoader):
                accelerator = accelerator_with(**options)
                torch.manual_seed(3)
                loader = kind(range(count), 4, shuffle=True, drop_last=drop_last)
                loader = accelerator.prepare(loader) if kind is TorchLoader else prepare(accelerator, loader)
                epochs.append([[batch.tolist() for batch in loader] for _ in range(2)])
                assert kind is TorchLoader or len(loader) == len(epochs[-1][0])
            assert epochs[0] == epochs[1], (options, count, drop_last)


def check_each_sample_is_gathered_once(ranks):
    def lopsided(count):  # rank 1 runs out many steps before rank 0
        return IterableWrapper(range(2 * count)).sharding_filter().filter(lambda n: n % 2 == 0 or n < 4)

    for count, size in [(97, 16), (25, 10), (16, 8), (3, 8)]:
        everything = list(range(count))
        cases = [
            (load(shuffled_pipe(count).batch(size).collate(), uneven="pad"), everything),
            (DataLoader2(shuffled_pipe(count, False).batch(size).collate()), everything),
            (DataLoader2(lopsided(count).batch(size).collate()), sorted([1, 3, *range(0, 2 * count, 2)])),
            (load(shuffled_pipe(count).batch(size).collate(), ranks_per_replica=ranks), everything),
            (DataLoader(everything, size, shuffle=True), everything),
            (DataLoader(range(200), size, sampler=SubsetRandomSampler(everything)), everything),
            (DataLoader(everything, size, sampler=DistributedSampler(everything)), everything),
            (DataLoader(everything, batch_sampler=list(BatchSampler(everything, size, False))), everything),
            (DataLoader(torch.arange(count), None), everything),
            (DataLoader(Counting(count), size), everything),
            (DataLoader(Counting(count), size, num_workers=2 * (size == 10)), everything),
        ]
        for number, (loader, expected) in enumerate(cases):
            accelerator, tensors, texts = accelerator_with(), [], []
            for batch in prepare(accelerator, loader):
                tensors += accelerator.gather_for_metrics({"n": batch})["n"].reshape(-1).tolist()
                texts += accelerator.gather_for_metrics([str(n) for n in batch.reshape(-1).tolist()])
            assert sorted(tensors) == expected and texts == list(map(str, tensors)), (count, size, number)
    accelerator = accelerator_with()
    prepare(accelerator, DataLoader(range(3)))
    stock = accelerator.prepare(TorchLoader(range(7), 2))
    assert [n for batch in stock for n in accelerator.gather_for_metrics(batch).tolist()] == list(range(7))


def check_mistakes_name_their_fix(rank, ranks, folder):
    accelerator = accelerator_with()
    with heard() as warnings:
        loader = prepare(accelerator, DataLoader(range(4)))
        assert accelerator.prepare(loader) is prepare(accelerator, loader) is loader
    assert not warnings
    for ours in (loader, DataLoader2(shuffled_pipe(4).batch(2))):
        assert "needs no skipping" in error_of(accelerator.skip_first_batches, ours, 1)
    assert "accelerator.prepare" in error_of(prepare, accelerator, TorchLoader(range(4)))

    accelerator.save_state(folder / "one")
    accelerator.wait_for_everyone()
    prepare(accelerator, DataLoader(range(4)), checkpoint=False)
    accelerator.load_state(folder / "one")
    prepare(accelerator, DataLoader(range(4)))
    assert "checkpoint=False" in error_of(accelerator.load_state, folder / "one")
    if ranks > 1:
        own_share = prepare(accelerator, DataLoader(Counting(8, lambda n: n + 100 * rank), 2))
        assert "different samples" in error_of(list, own_share)


def check_a_subclass_of_the_distributed_sampler_is_not_dealt_out_again():
    class Backwards(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    loader = prepare(accelerator_with(), DataLoader(range(16), 2, sampler=Backwards(range(16))))
    assert torch.cat(list(loader)).tolist() == list(Backwards(range(16)))


def check_deepspeed_finds_the_batch_size(ranks):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    key, accelerator = "train_micro_batch_size_per_gpu", accelerator_with(split_batches=True)
    config = HfDeepSpeedConfig({key: "auto"})  # what the plugin holds. That itself needs DeepSpeed
    plugin = SimpleNamespace(
        deepspeed_config=config.config, is_auto=lambda name: config.get_value(name) == "auto"
    )
    with mock.patch.object(type(accelerator.state), "deepspeed_plugin", plugin):
        prepare(accelerator, DataLoader(range(16), 4)), prepare(accelerator, DataLoader(range(16), 8))
    assert config.get_value(key) == 4 // ranks


def check_odd_streams_are_dealt_out(rank, ranks):
    class OwnIterator(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.numbers = iter(range(8))
            return self

        def __next__(self):
            return next(self.numbers)

    batches = itertools.islice(prepare(accelerator_with(), DataLoader(OwnIterator(), 2)), 9)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]][rank::ranks]
    short = prepare(accelerator_with(even_batches=False), DataLoader(Counting(2), 2))
    assert [batch.tolist() for batch in short] == [[0, 1]][rank:]


def check_a_loop_that_is_left_early():
    for make in (lambda: DataLoader(range(12), 2), lambda: DataLoader2(shuffled_pipe(12).batch(2))):
        accelerator = accelerator_with()
        loader = prepare(accelerator, make())
        next(iter(loader))
        assert (loader.epoch, loader.step, accelerator.gradient_state.in_dataloader) == (0, 1, False)
        assert (len(list(loader)), loader.epoch) == (len(loader), 2)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.full), 2])
def test_prepared_loaders(ranks, tmp_path):
    def job(rank):
        join_as_under_torchrun()
        assert accelerator_with().num_processes == ranks
        check_shares_are_accelerates(ranks)
        check_each_sample_is_gathered_once(ranks)
        check_mistakes_name_their_fix(rank, ranks, tmp_path)
        check_a_loop_that_is_left_early()
        check_a_subclass_of_the_distributed_sampler_is_not_dealt_out_again()
        check_deepspeed_finds_the_batch_size(ranks)
        check_odd_streams_are_dealt_out(rank, ranks)
        check_resumes(ranks, tmp_path)

    run_ranks(job, ranks, timeout=110)
