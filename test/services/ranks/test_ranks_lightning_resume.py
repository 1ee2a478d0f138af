"""`ExactResume` with several loaders, with reloading and with `DataLoader`, against undisturbed runs."""

import json
import logging
import os
import socket

import pytest
import torch
from rank_helpers import load
from ranks import run_ranks
from torch.utils.data import WeightedRandomSampler
from trainer_data import Counting, Drawing, join_as_under_torchrun, shuffled_pipe

from dataloader2 import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


def plain(batch):
    if isinstance(batch, list | tuple):
        return list(map(plain, batch))
    return None if batch is None else batch.tolist()


def fit(make, ranks, folder=None, checkpoint=None, validation=None, report=None, **options):
    """Returns the (epoch, index, batch) that were trained on, with dropout, and the validated samples."""
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from dataloader2.lightning import ExactResume

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    seen, validated = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(3))

        def train_dataloader(self):
            return make(self.current_epoch)

        def training_step(self, batch, index):
            seen.append([self.current_epoch, index, plain(batch)])
            assert self.trainer.fit_loop.epoch_loop._batches_that_stepped == self.global_step  # for loggers
            return torch.nn.functional.dropout(self.weight).sum()

        def validation_step(self, batch, index):
            validated.extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def save(self, when):
            if folder is not None:
                self.trainer.save_checkpoint(folder / f"{when}-{self.global_step}")

        def on_train_batch_end(self, *_):
            self.save("batch")

        def on_validation_end(self):
            self.save("validation")

        def on_train_epoch_end(self):
            self.save("epoch")

        def on_train_end(self):
            if report is not None:
                report(self.global_rank, seen)

    if ranks > 1 and "strategy" not in options:
        options |= {"strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        callbacks=[ExactResume()],
        num_sanity_val_steps=0,
        **{"max_epochs": 3, **dict.fromkeys(quiet, False), **options},
    )
    torch.manual_seed(0 if checkpoint is None else 1)
    loader = validation and validation()
    trainer.fit(Model(), val_dataloaders=loader, ckpt_path=checkpoint, weights_only=True)
    return seen, validated


def cases_for(ranks):
    """Each has four steps in an epoch."""
    from lightning.pytorch.utilities import CombinedLoader

    def pipe(batches, sized=True, seed=7):
        return load(shuffled_pipe(2 * batches * ranks, sized).batch(2).collate(), seed=seed)

    def dataset(batches):
        return DataLoader(range(2 * batches * ranks), 2, shuffle=True)

    def weighted():
        return DataLoader(range(50), 2, sampler=WeightedRandomSampler(range(50), 8 * ranks))

    def combined(mode, *loaders):
        return CombinedLoader(list(loaders), mode)

    reload = {"reload_dataloaders_every_n_epochs": 1}
    validate = {"validation": lambda: DataLoader(range(2)), "val_check_interval": 2}
    everywhere = {
        "unequal": (lambda _: [pipe(4), pipe(3)], {}),
        "unknown": (lambda _: [pipe(3, False), pipe(4, False)], validate),
        "reloaded": (lambda epoch: pipe(4, False, seed=epoch), reload),
        "dataset": (lambda _: dataset(4), validate),
        "weighted": (lambda _: weighted(), {}),
        "stream": (lambda _: [DataLoader(Drawing(8), 2), dataset(3)], {}),
    }
    alone = {
        "cycled often": (lambda _: [pipe(4, False), pipe(1), pipe(2)], {"max_epochs": -1, "max_steps": 12}),
        "longest": (lambda _: combined("max_size", pipe(2, False), pipe(4), dataset(1)), {}),
        "shortest": (lambda _: combined("min_size", pipe(6), pipe(4, False)), {}),
        "limited": (lambda _: [pipe(9, False), dataset(3)], {"limit_train_batches": 4}),
        "every other": (lambda epoch: pipe(4, seed=epoch), {"reload_dataloaders_every_n_epochs": 2}),
        "reloaded dataset": (lambda epoch: DataLoader(range(epoch, epoch + 8), 2, True), reload),
        "workers": (lambda _: DataLoader(Counting(8), 2, num_workers=1), {}),
    }
    return everywhere | (alone if ranks == 1 else {})


def check_resumes(rank, ranks, folder, saves):
    if ranks > 1:
        join_as_under_torchrun()
    runs, wrong = {}, []
    for name, (make, options) in cases_for(ranks).items():
        whole = runs[name] = fit(make, ranks, folder / name, **options)[0]
        assert [step[:2] for step in whole] == [[e, n] for e in range(3) for n in range(4)], name
        for saved in saves + ["validation-2", "validation-4"] * ("validation" in options):
            rest = fit(make, ranks, checkpoint=folder / name / saved, **options)[0]
            if rest != whole[int(saved.split("-")[1]) :]:
                wrong.append((name, saved, rest[:3], whole[int(saved.split("-")[1]) :][:3]))
    assert not wrong, "\n".join(map(str, wrong))
    return runs


@pytest.mark.parametrize(
    "saves",
    [
        ["batch-4"],
        pytest.param(
            ["batch-1", "batch-3", "epoch-4", "batch-6", "batch-7", "epoch-8"], marks=pytest.mark.full
        ),
    ],
)
def test_resumes_on_one_rank(tmp_path, saves):
    check_resumes(0, 1, tmp_path, saves)


def test_a_checkpoint_with_only_what_lightning_saves(tmp_path):
    def make(_):
        return load(shuffled_pipe(8, False).batch(2).collate(), seed=None)

    whole = fit(make, 1, tmp_path)[0]
    for name in ("batch-2", "batch-4", "epoch-4", "batch-7"):
        checkpoint = torch.load(tmp_path / name, weights_only=True)
        del checkpoint["dataloader2"]
        torch.save(checkpoint, tmp_path / name)
        assert fit(make, 1, checkpoint=tmp_path / name)[0] == whole[int(name[-1]) :]


def test_a_checkpoint_from_a_machine_with_more_gpus(tmp_path, monkeypatch):
    from dataloader2._trainers import lightning_place

    def make(_):
        return DataLoader(range(8), 2, True)

    def with_gpus(count):
        states = {"torch.cuda": [torch.zeros(1, dtype=torch.uint8)] * count}
        monkeypatch.setattr(lightning_place, "_collect_rng_states", lambda: collect() | states)

    collect, restored = lightning_place._collect_rng_states, []
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: restored.append(len(states)))
    with_gpus(4)
    whole = fit(make, 1, tmp_path, max_epochs=1)[0]
    with_gpus(1)
    assert fit(make, 1, checkpoint=tmp_path / "batch-2", max_epochs=1)[0] == whole[2:]
    assert max(restored) == 1


def validate_seven(rank):
    from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler

    def unrepeated():
        return DataLoader(range(7), 3, sampler=UnrepeatedDistributedSampler(range(7), shuffle=False))

    loaders = unrepeated, lambda: load(shuffled_pipe(7).batch(3).collate(), uneven="keep")
    return [fit(lambda _: DataLoader(range(2)), 2, validation=each, max_epochs=1)[1] for each in loaders]


@pytest.mark.parametrize(
    "saves", [["epoch-4", "batch-6"], pytest.param(["batch-3", "batch-4"], marks=pytest.mark.full)]
)
def test_resumes_and_validation_on_two_ranks(tmp_path, saves):
    first, second = run_ranks(
        lambda rank: (check_resumes(rank, 2, tmp_path, saves), validate_seven(rank)), 2, timeout=110
    )
    for epoch in range(3):  # Lightning has put its DistributedSampler into our loader
        steps = [step for runs, _ in (first, second) for step in runs["dataset"] if step[0] == epoch]
        assert sorted(number for step in steps for number in step[2]) == list(range(16))
    assert [sorted(mine + yours) for mine, yours in zip(first[1], second[1])] == [list(range(7))] * 2


def fork_ranks(_, folder):
    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    # Built before the fork, as a script that passes them to `fit` builds them.
    loaders = [DataLoader(range(16), 2, True), load(shuffled_pipe(12, False).batch(2).collate(), seed=None)]

    def run(**options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))

        def report(rank, seen):
            (folder / f"{rank}.json").write_text(json.dumps(seen))

        fit(lambda _: loaders, 2, strategy="ddp_fork", report=report, **options)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    return run(folder=folder), {step: run(checkpoint=folder / f"batch-{step}") for step in (2, 4, 7)}


@pytest.mark.full
def test_forked_ranks(tmp_path):
    [(whole, resumed)] = run_ranks(fork_ranks, 1, tmp_path, timeout=110)
    assert sorted(number for steps in whole for step in steps[:4] for number in step[2][0]) == list(range(16))
    assert resumed == {step: [steps[step:] for steps in whole] for step in resumed}
