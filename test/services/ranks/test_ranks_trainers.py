"""Lightning and Accelerate, the real packages."""

import os

import pytest
import torch
from rank_helpers import PIPES, load, steps
from ranks import run_ranks

from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(ranks, sized, folder=None, checkpoint=None, exact=True, seed=None, **limits):
    """Returns the (epoch, batch) pairs that were trained on. Each epoch has four."""
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from dataloader2.lightning import ExactResume

    seen, validated = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, index):
            seen.append((self.current_epoch, batch.tolist()))
            return self.weight.sum()

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                validated.append(batch.item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Saver(lightning.Callback):
        def save(self, trainer, when):
            if folder is not None and not trainer.sanity_checking:
                trainer.save_checkpoint(folder / f"{when}-{trainer.global_step}")

        def on_train_batch_end(self, trainer, *_):
            self.save(trainer, "batch")

        def on_validation_end(self, trainer, *_):
            self.save(trainer, "validation")

        def on_train_epoch_end(self, trainer, *_):
            self.save(trainer, "epoch")

    def loader(size, batch_size):
        pipe = IterableWrapper(range(size * ranks)).shuffle().sharding_filter()
        return load((pipe if sized else pipe.filter(lambda _: True)).batch(batch_size).collate(), seed=seed)

    several = {"strategy": "ddp", "plugins": [TorchElasticEnvironment()]} if ranks > 1 else {}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        callbacks=[Saver(), *[ExactResume()] * exact],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, **several, **limits},
    )
    trainer.fit(Model(), loader(8, 2), loader(3, 1), ckpt_path=checkpoint)
    if folder is not None:
        trainer.save_checkpoint(folder / f"after-{trainer.global_step}")
    assert len(validated) % 3 == 0, "the sanity check must not use up a part of the first validation"
    return seen


def check_resumes(rank, ranks, folder, cases):
    os.environ.update({"MASTER_ADDR": "127.0.0.1", "GROUP_RANK": "0"} if ranks > 1 else {})
    runs = []
    for sized, exact, names, limits in cases:
        place = folder / str(len(runs))
        whole = fit(ranks, sized, place, exact=exact, seed=7, **limits)
        if "after-6" in names:
            assert fit(ranks, sized, place / "cut", seed=7, max_steps=6) == whole[:6]
        for name in names:
            path = place / "cut" / name if name.startswith("after") else place / name
            # With the callback, the seed too comes from the checkpoint.
            rest = fit(ranks, sized, checkpoint=path, exact=exact, seed=None if exact else 7, **limits)
            assert rest == whole[int(name.split("-")[1]) :], (sized, exact, name, limits)
        runs.append(whole)
    return runs


def check_epochs(runs_by_rank):
    for runs in zip(*runs_by_rank):
        orders = [[n for run in runs for e, batch in run if e == epoch for n in batch] for epoch in range(3)]
        assert [sorted(order) for order in orders] == [list(range(8 * len(runs)))] * 3
        assert len(set(map(tuple, orders))) == 3


def test_lightning_on_one_rank(tmp_path):
    pytest.importorskip("lightning")
    names = ["batch-1", "batch-3", "batch-4", "validation-4", "epoch-4", "batch-6", "batch-8", "epoch-8"]
    cases = [
        (True, False, names, {}),
        (True, True, ["epoch-4", "after-6"], {}),
        (False, True, [*names, "after-6"], {}),
        (False, True, ["batch-6", "validation-6", "epoch-8"], {"val_check_interval": 2}),
        (False, True, ["batch-6", "batch-8", "epoch-8"], {"max_epochs": -1, "max_steps": 12}),
        (True, True, ["batch-8", "epoch-8"], {"max_epochs": -1, "max_steps": 12, "limit_val_batches": 0}),
    ]
    check_epochs([check_resumes(0, 1, tmp_path, cases)])


@pytest.mark.full
def test_lightning_on_two_ranks(tmp_path):
    pytest.importorskip("lightning")
    cases = [(True, False, ["batch-6", "epoch-4"], {}), (False, True, ["batch-6", "epoch-4"], {})]
    check_epochs(run_ranks(check_resumes, 2, 2, tmp_path, cases))


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")

    def job(rank):
        from accelerate import Accelerator

        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        loaders = [load(PIPES["filtered"][0](), seed=seed, uneven="pad") for seed in (1, 2)]
        saving, loading = Accelerator(cpu=True), Accelerator(cpu=True)
        assert saving.num_processes == 2
        saving.register_for_checkpointing(loaders[0])
        loading.register_for_checkpointing(loaders[1])
        batches = iter(saving.prepare(loaders[0]))
        next(batches)
        saving.save_state(tmp_path)
        saving.wait_for_everyone()
        rest = [(list(batch), loaders[0].is_padding) for batch in batches]
        loading.load_state(tmp_path)
        return rest, steps(loaders[1])

    (first, resumed), (second, resumed_second) = run_ranks(job, 2)
    assert first == resumed != resumed_second == second
