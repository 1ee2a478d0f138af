"""Builds, from the user's loader, the one that reads this process's share as an `Accelerator` is set up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import broadcast_object_list
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler

from dataloader2._drop_in.arguments import samplers_of
from dataloader2._drop_in.loader import DataLoader
from dataloader2._drop_in.source import is_stateful
from dataloader2._trainers.dealing import (
    CollateHand,
    Deal,
    DealtDataset,
    DealtSampler,
    InitWorker,
    StatefulDealtDataset,
)
from dataloader2.dataloader2 import DataLoader2
from datapipes._errors.private_names import check_private_names
from datapipes._torch_shim import TorchIterDataPipe
from reading_service import DistributedReadingService, SequentialReadingService
from reading_service.interface import members_of

EitherLoader = DataLoader2[Any] | DataLoader[Any]

# The arguments of `DataLoader` that say nothing about the order.
_KEPT = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
    "snapshot_every_n_steps",
)


@dataclass
class Share:
    loader: EitherLoader
    generator: torch.Generator | None = None  # must be the same on all ranks when an epoch starts


def ranks_per_replica(accelerator: Accelerator) -> int:
    """Tensor and context parallelism give so many ranks in a row the same batches."""
    check_private_names("accelerate", "to share out the data", "_prepare_device_mesh", of=accelerator)
    mesh = accelerator._prepare_device_mesh()
    names = () if mesh is None else mesh.mesh_dim_names
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)


def distributed_service(loader: EitherLoader) -> DistributedReadingService | None:
    members = members_of(loader.reading_service) if isinstance(loader, DataLoader2) else []
    return next((each for each in members if isinstance(each, DistributedReadingService)), None)


def tell_deepspeed(accelerator: Accelerator, batch_size: int | None) -> None:
    """Fill in an "auto" batch size, which Accelerate looks for only among torch's loaders."""
    plugin, key = getattr(accelerator.state, "deepspeed_plugin", None), "train_micro_batch_size_per_gpu"
    if plugin is not None and batch_size is not None and plugin.is_auto(key):
        plugin.deepspeed_config[key] = _own_batch_size(accelerator, batch_size)


def share_of(accelerator: Accelerator, loader: EitherLoader, whole_batches: bool = False) -> Share:
    """With `whole_batches`, a batch holds either real samples or filler, and never both."""
    if isinstance(loader, DataLoader2):
        return Share(share_of_pipe(accelerator, loader, "pad" if accelerator.even_batches else "keep"))
    if any(isinstance(each, DistributedSampler) for each in samplers_of(loader)):  # it takes its share itself
        return Share(loader)
    if isinstance(loader.dataset, IterableDataset):
        return _share_of_stream(accelerator, loader, whole_batches)
    return _share_of_keys(accelerator, loader, whole_batches)


def share_of_pipe(
    accelerator: Accelerator, loader: DataLoader2[Any], uneven: Literal["drop", "pad", "keep"]
) -> DataLoader2[Any]:
    if accelerator.num_processes == 1 or loader.local or distributed_service(loader) is not None:
        return loader
    if accelerator.split_batches:
        raise ValueError(
            "With split_batches=True, give the loader a DistributedReadingService(ranks_per_replica="
            f"{accelerator.num_processes}, split=True), which cuts each batch among the ranks."
        )
    ranks = DistributedReadingService(uneven=uneven, ranks_per_replica=ranks_per_replica(accelerator))
    shared: DataLoader2[Any] = DataLoader2(
        loader.datapipe,
        reading_service=SequentialReadingService(ranks, loader.reading_service),
        seed=loader.initial_seed if loader._driver.seed_given else None,
    )
    if loader.step:
        shared.load_state_dict(loader.state_dict())
    else:
        shared.set_epoch(loader.epoch)
    return shared


def _deal(accelerator: Accelerator, size: int | None, drop_last: bool, whole_batches: bool) -> Deal:
    peers = ranks_per_replica(accelerator)
    rank, ranks = accelerator.process_index // peers, accelerator.num_processes // peers
    return Deal(rank, ranks, None if whole_batches else size, accelerator.even_batches, drop_last)


def _own_batch_size(accelerator: Accelerator, size: int | None) -> int | None:
    ranks = accelerator.num_processes // ranks_per_replica(accelerator)
    if not accelerator.split_batches or ranks == 1:
        return size
    if size is None or size % ranks:
        raise ValueError(
            f"split_batches=True needs a loader whose batch_size is a multiple of the {ranks} processes, "
            f"got {size}."
        )
    return size // ranks


def _rebuilt(loader: DataLoader[Any], dataset: Any, **changes: Any) -> DataLoader[Any]:
    return DataLoader(dataset, **{name: getattr(loader, name) for name in _KEPT} | changes)


def _share_of_keys(accelerator: Accelerator, loader: DataLoader[Any], whole_batches: bool) -> Share:
    batched, several = loader.batch_sampler is not None, accelerator.num_processes > 1
    batches: Any = loader.batch_sampler if batched else loader.sampler
    plain = type(batches) is BatchSampler
    sampler: Any = getattr(batches, "sampler", batches)
    seedable = accelerator.use_seedable_sampler and type(sampler) is RandomSampler
    seedable = seedable and (plain or sampler is batches)
    if not several and not seedable:
        return Share(loader)

    generator = None
    if seedable:  # its order follows from a seed and the epoch alone
        arguments = sampler.data_source, sampler.replacement, sampler._num_samples, torch.Generator()
        sampler = SeedableRandomSampler(*arguments, data_seed=0)
    elif hasattr(sampler, "generator"):
        sampler.generator = sampler.generator or _drawn_generator()
        generator = sampler.generator if isinstance(sampler.generator, torch.Generator) else None

    size = _own_batch_size(accelerator, batches.batch_size if plain else None)
    if plain and size is not None:
        batches = BatchSampler(sampler, size, batches.drop_last)
    elif seedable:
        batches = sampler
    changes: dict[str, Any] = {}
    if several:
        drop_last = getattr(batches, "drop_last", False)
        batches = DealtSampler(batches, _deal(accelerator, size, drop_last, whole_batches))
        changes["in_order"] = True  # the batch with the filler must come last
    changes |= {"batch_sampler": batches} if batched else {"sampler": batches, "batch_size": None}
    shared = _rebuilt(loader, loader.dataset, **changes)
    if seedable:  # only now, since a state holds what has changed in a sampler since its loader was made
        given = accelerator.dataloader_config.data_seed
        [sampler.initial_seed] = broadcast_object_list([torch.initial_seed() if given is None else given])
    return Share(shared, generator)


def _share_of_stream(accelerator: Accelerator, loader: DataLoader[Any], whole_batches: bool) -> Share:
    if accelerator.num_processes == 1:
        return Share(loader)
    if isinstance(loader.dataset, TorchIterDataPipe):
        raise TypeError("On several processes, give a pipe to DataLoader2, and not to DataLoader.")
    size = _own_batch_size(accelerator, loader.batch_size)
    kind = StatefulDealtDataset if is_stateful(loader.dataset) else DealtDataset
    dataset = kind(loader.dataset, size, _deal(accelerator, size, loader.drop_last, whole_batches))
    generator = loader.generator or _drawn_generator()  # so that the workers of all ranks draw alike
    shared = _rebuilt(
        loader,
        dataset,
        batch_size=None,
        collate_fn=CollateHand(loader.collate_fn),
        worker_init_fn=loader.worker_init_fn and InitWorker(loader.worker_init_fn),
        generator=generator,
        in_order=True,
    )
    return Share(shared, generator)


def _drawn_generator() -> torch.Generator:
    return torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
