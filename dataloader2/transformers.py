"""Hugging Face's `Trainer` on our loaders. The loader never imports this module."""

from __future__ import annotations

from datapipes._errors.checks import require

require("transformers", "transformers")

import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object

from dataloader2._attributes import batching_at_end
from dataloader2._driver import length_or_none
from dataloader2._drop_in.keys import is_distributed
from dataloader2._drop_in.loader import DataLoader
from dataloader2._trainers.gathering import gather_for_metrics
from dataloader2._trainers.optimizers import being_prepared, sharded_in
from dataloader2._trainers.prepared import PreparedLoader, was_saved
from dataloader2._trainers.sharing import EitherLoader, Share, share_of, share_of_pipe
from dataloader2.dataloader2 import DataLoader2
from datapipes._core.base import kind_of
from datapipes._core.graph import inputs as inputs_of
from datapipes._core.graph import is_pipe, walk
from datapipes._core.pipe import as_pipe
from datapipes._core.traits import Kind
from datapipes._errors.private_names import check_private_names
from reading_service import MultiProcessingReadingService

__all__ = ["Trainer"]

_STEM = "dataloader2"
_PRIVATE_NAMES = (
    "_get_collator_with_removed_columns",
    "_get_dataloader",
    "_init_training_state",
    "_load_rng_state",
    "_prepare_for_training",
    "_remove_unused_columns",
    "_run_epoch",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "get_resumed_dataloader",
)
check_private_names(
    "transformers", "by Trainer", *(f"transformers.trainer:Trainer.{name}" for name in _PRIVATE_NAMES)
)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with its arguments, that resumes exactly and evaluates each sample once.

    `train_dataset` and `eval_dataset` may each be a dataset, a pipe, a `DataLoader` or a `DataLoader2`.
    A pipe of samples is batched and collated as a dataset is. A loader keeps its own batches and workers.
    """

    _train_loader: PreparedLoader | None = None
    _resumes_from: str | None = None  # until the first epoch starts
    _interleaves = False  # the ranks of this evaluation take samples in turn, and not batches
    _rows = 0  # real samples that this rank has evaluated
    _loss_rows: int | None = None  # of the batch whose mean loss is about to be gathered

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if isinstance(dataset, PreparedLoader):
            return dataset
        accelerator = self.accelerator
        loader: EitherLoader
        if isinstance(dataset, DataLoader | DataLoader2):
            loader = dataset
        elif is_pipe(dataset):
            loader = self._pipe_loader(dataset, description, batch_size)
        else:
            loader = self._dataset_loader(dataset, description, batch_size, sampler_fn, is_training)

        if isinstance(loader, DataLoader2):
            drops = is_training or self.args.dataloader_drop_last
            share = Share(share_of_pipe(accelerator, loader, "drop" if drops else "pad"))
        elif isinstance(loader.batch_sampler, transformers.trainer.BatchRebalanceSampler):
            share = Share(loader)  # it takes this rank's share itself
        else:
            share = share_of(accelerator, loader, whole_batches=not is_training)
        prepared = PreparedLoader(accelerator, loader, share)
        if dataloader_key is not None and self.args.dataloader_persistent_workers:
            self._eval_dataloaders: dict[str, Any] = getattr(self, "_eval_dataloaders", {})
            self._eval_dataloaders[dataloader_key] = prepared
        return prepared

    def _pipe_loader(self, given: Any, description: str, batch_size: int) -> DataLoader2[Any]:
        args = self.args
        pipe: Any = as_pipe(given)
        if not any(kind_of(stage) is Kind.SHARD for stage in walk(pipe)):
            pipe = pipe.sharding_filter()
        if batching_at_end(pipe) is None:
            pipe = pipe.batch(batch_size, drop_last=args.dataloader_drop_last)
        if _ends_in_lists(pipe):
            pipe = pipe.collate(self._get_collator_with_removed_columns(self.data_collator, description))
        if args.dataloader_pin_memory and args.device.type == "cuda":
            pipe = pipe.pin_memory()
        workers, start = args.dataloader_num_workers, args.dataloader_multiprocessing_context
        service = MultiProcessingReadingService(workers, start) if workers else None
        seed = args.seed if args.data_seed is None else args.data_seed
        return DataLoader2(pipe, reading_service=service, seed=seed)

    def _dataset_loader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any, is_training: bool
    ) -> DataLoader[Any]:
        args, stock = self.args, transformers.trainer
        collate = self.data_collator
        if stock.is_datasets_available() and isinstance(dataset, stock.datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description)
        names = "num_workers pin_memory persistent_workers multiprocessing_context prefetch_factor in_order"
        options = {name: getattr(args, f"dataloader_{name}") for name in names.split()}
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return DataLoader(dataset, batch_size, collate_fn=collate, **options)
        if is_training:
            options["worker_init_fn"] = functools.partial(
                stock.seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            )
        sampler = sampler_fn and sampler_fn(dataset)
        if isinstance(sampler, stock.BatchRebalanceSampler):
            return DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **options)
        options |= {"sampler": sampler, "drop_last": args.dataloader_drop_last}
        return DataLoader(dataset, batch_size, collate_fn=collate, **options)

    def _as_prepared(self, loader: Any) -> Any:
        """A subclass's `get_train_dataloader` may give one of our loaders, which has its share already."""
        if not isinstance(loader, DataLoader | DataLoader2):
            return loader
        return PreparedLoader(self.accelerator, loader, Share(loader))

    # Resuming. `transformers.Trainer` works the place out from the step's number, and skips to it.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Takes note of the training loader, and then does what `transformers.Trainer` does."""
        prepared = self._as_prepared(dataloader)
        self._train_loader = prepared if isinstance(prepared, PreparedLoader) else None
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        loader = self._train_loader or train_dataloader
        with being_prepared(self.optimizer):
            return super()._prepare_for_training(max_steps, loader, resume_from_checkpoint)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        counted = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        loader, self._resumes_from = self._train_loader, None
        if loader is None or checkpoint is None or self.args.ignore_data_skip:
            if loader is not None and loader.step:  # leave a pass that was begun, say to look at a batch
                loader.set_epoch(loader.epoch + 1)
            return counted
        if not was_saved(Path(checkpoint, _STEM)):
            raise ValueError(
                f"{checkpoint} holds no position in the data: transformers.Trainer saved it, or "
                "save_only_model was set. Finish that run as it began, or start the epoch again with "
                "ignore_data_skip=True."
            )
        record, self._resumes_from = loader.load(Path(checkpoint, _STEM)), checkpoint
        if record["ended"]:
            return loader.epoch + 1, 0
        if (length := length_or_none(loader)) is None:
            return loader.epoch, 0
        accumulation = self.args.gradient_accumulation_steps
        if loader.step and (record["length"] != length or loader.step % accumulation):
            raise ValueError(
                f"{checkpoint} is from after batch {loader.step} of an epoch of {record['length']}. An epoch "
                f"now has {length} batches, and a step {accumulation}. Keep the batch size of all processes "
                "together and the accumulation as they were, or resume from the end of an epoch."
            )
        return loader.epoch, loader.step

    def _run_epoch(self, **arguments: Any) -> Any:
        if self._resumes_from is not None:
            super()._load_rng_state(self._resumes_from)  # before any batch is read
        try:
            return super()._run_epoch(**arguments)
        finally:
            self._resumes_from = None

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumes_from is None:
            super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Our loaders are in their place already, and skip nothing."""
        if self._train_loader is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._train_loader is not None:
            self._train_loader.save(Path(output_dir, _STEM))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if (sharded := sharded_in(self.optimizer)) is not None:
            sharded.consolidate_state_dict()
        super()._save_optimizer_and_scheduler(output_dir)

    # Evaluating

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The loop of `transformers.Trainer`, without the samples that only even out the processes."""
        loader = self._as_prepared(dataloader)
        if not isinstance(loader, PreparedLoader):
            return super().evaluation_loop(loader, *args, **kwargs)
        self._interleaves, self._rows = _shards_samples(loader.loader), 0
        stock, self.gather_function = self.gather_function, self._gather  # type: ignore[has-type]
        # A batch's loss must not depend on the batches of other ranks, which may be filler.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            output = super().evaluation_loop(loader, *args, **kwargs)
        finally:
            self.gather_function, self.args.average_tokens_across_devices = stock, averages
        return output._replace(num_samples=sum(gather_object([self._rows])) or output.num_samples)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Counts the batch's real samples, and then does what `transformers.Trainer` does."""
        loader = self.accelerator.gradient_state.active_dataloader
        rows = transformers.trainer.find_batch_size(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(loader, PreparedLoader) and rows is not None:
            self._rows += 0 if loader.repeats_a_peer() else rows if loader.real is None else loader.real
            self._loss_rows = rows if loss is not None and loss.numel() == 1 else None
        return loss, logits, labels

    def _gather(self, data: Any) -> Any:
        if self._loss_rows is not None:  # it comes repeated for a full batch, whatever this one's size
            data, self._loss_rows = data[:1].repeat(self._loss_rows), None
        if self.args.eval_use_gather_object:  # several outputs then come rank after rank, so all else must
            return gather_for_metrics(self.accelerator, data, True, fields=isinstance(data, tuple))
        return gather_for_metrics(self.accelerator, data, interleave=self._interleaves)


def _ends_in_lists(pipe: Any) -> bool:
    """Whether nothing has touched the lists that `batch` made."""
    while kind_of(pipe) in (Kind.SHARD, Kind.TRANSPARENT, Kind.COUNT):
        [pipe] = inputs_of(pipe)
    return kind_of(pipe) is Kind.BATCH


def _shards_samples(loader: EitherLoader) -> bool:
    """Whether the ranks take single samples in turn, which they batch afterwards."""
    if isinstance(loader, DataLoader):
        return is_distributed(getattr(loader.batch_sampler, "sampler", None))
    kinds = [kind_of(stage) for stage in walk(loader.datapipe)]
    return Kind.SHARD in kinds and Kind.BATCH in kinds[kinds.index(Kind.SHARD) :]
