"""Either loader, as Accelerate expects a prepared one to behave.

Accelerate must know of an epoch's last batch while the loop holds it, so this reads one batch ahead.
Its state, epoch and step are those from before that read.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device, synchronize_rng_state
from accelerate.utils.dataclasses import RNGType
from torch.utils.data import BatchSampler

from dataloader2._driver import length_or_none
from dataloader2._drop_in.keys import is_distributed
from dataloader2._envelope import check_version, damaged
from dataloader2._trainers.dealing import DealtDataset, DealtSampler
from dataloader2._trainers.sharing import EitherLoader, Share, distributed_service, ranks_per_replica
from datapipes._core.cursor import END
from datapipes._errors.private_names import check_private_names

_FORMAT_VERSION = 1


class PreparedLoader:
    """Gives this process's batches on its device. Other attributes are those of the loader inside."""

    remainder = -1  # Accelerate's way to drop filler, which needs equal batches. `real` is ours

    def __init__(self, accelerator: Accelerator, given: EitherLoader, share: Share) -> None:
        self._gradients = accelerator.gradient_state
        check_private_names(
            "accelerate", "to end an epoch", "_add_dataloader", "_remove_dataloader", of=self._gradients
        )
        self.loader, self._generator = share.loader, share.generator
        self.dataset, self.batch_size = given.dataset, given.batch_size
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._rank = accelerator.process_index
        self._peers = ranks_per_replica(accelerator)
        self.end_of_dataloader = False
        self.real: int | None = None
        """How many samples at the start of the last batch count, if not all of them."""
        self._behind: tuple[int, int] | None = None  # the epoch and the step, during a pass
        self._loaded: Mapping[str, Any] | None = None  # until its pass begins
        self.keep_states(0)

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def multiprocessing_context(self) -> NoReturn:
        """It is read only to build one of torch's loaders from this one's arguments."""
        raise TypeError(
            "A prepared loader cannot be rebuilt as torch's, as skip_first_batches() would do. After "
            "accelerator.load_state() it is in its place, and needs no skipping."
        )

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        return self.loader.epoch if self._behind is None else self._behind[0]

    @property
    def step(self) -> int:
        return self.loader.step if self._behind is None else self._behind[1]

    @property
    def is_padding(self) -> bool:
        return self.real == 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._behind = self._loaded = None
            self.loader.set_epoch(epoch)
            self.loader.use_global_generators()

    def keep_states(self, count: int) -> None:
        self.loader.keep_states(count + 1)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        return self.loader.state_dict(self.step if step is None else step)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)
        self._behind, self._loaded = None, state_dict

    def __iter__(self) -> Iterator[Any]:
        loader, batches = self.loader, self._begin()
        self.end_of_dataloader, self.real = False, None
        self._gradients._add_dataloader(self)
        try:
            compares = isinstance(loader.dataset, DealtDataset) and loader.step == 0
            ahead: Any = next(batches, END)
            loader.use_global_generators()
            if compares:  # also where this rank has no batch, or the others would wait for it
                self._compare_streams(None if ahead is END else ahead.digest)
            while (batch := ahead) is not END:
                padding = loader.is_padding
                self._behind = loader.epoch, loader.step
                ahead = next(batches, END)
                self.end_of_dataloader = ahead is END
                if isinstance(loader.dataset, DealtDataset):
                    batch, self.real, _ = batch
                else:
                    self.real = 0 if padding else self._real_in_last() if ahead is END else None
                yield (
                    batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)
                )
            self._behind = None
        finally:
            self._gradients._remove_dataloader(self)

    def _begin(self) -> Iterator[Any]:
        loader = self.loader
        if self._loaded is not None:
            loader.load_state_dict(self._loaded)  # again, since the global generators were restored after it
        elif self._behind is not None:  # the last loop was left early
            loader.set_epoch(self._behind[0] + 1)
        self._behind = self._loaded = None
        loader.set_epoch(loader.epoch)  # tells the samplers
        if self._generator is not None:
            synchronize_rng_state(RNGType.GENERATOR, self._generator)
        return iter(loader)

    def _real_in_last(self) -> int | None:
        keys: Any = self.loader.batch_sampler
        keys = self.loader.sampler if keys is None else keys
        if isinstance(keys, DealtSampler):
            return None if keys.real < 0 else keys.real
        batched = type(keys) is BatchSampler
        sampler, size = (keys.sampler, keys.batch_size) if batched else (keys, 1)
        if not is_distributed(sampler):
            return None
        own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        in_last = own - (len(keys) - 1) * size
        return in_last if own < len(sampler) and in_last < size else None

    def _compare_streams(self, digest: int | None) -> None:
        if len(set(gather_object([digest])) - {None}) > 1:
            raise ValueError(
                f"{type(self.dataset).__name__} gives the processes different samples, so dealing them out "
                "would lose some. Seed its shuffles alike on all processes or, if it takes its own share, "
                "read it with DataLoader2 and DistributedReadingService(shard=False)."
            )

    def repeats_a_peer(self) -> bool:
        """Whether a lower rank gets the very batches of this one."""
        service = distributed_service(self.loader)
        if service is None or not dist.is_initialized():
            return self._rank % self._peers > 0
        place = service._rank_info()
        return place.peer > 0 and not place.split

    def save(self, stem: Path) -> None:
        """Write this process's state as JSON, in a file whose name begins with `stem`. No message is sent."""
        record = {
            "format_version": _FORMAT_VERSION,
            "length": length_or_none(self),
            "ended": self._behind is not None and self.end_of_dataloader,
            "state": self.state_dict(),
        }
        stem.parent.mkdir(parents=True, exist_ok=True)
        _rank_file(stem, self._rank).write_text(json.dumps(record))

    def load(self, stem: Path) -> dict[str, Any]:
        """Continue from what `save` wrote. Where this rank wrote nothing, rank 0's state must fit it."""
        path = _rank_file(stem, self._rank)
        path = path if path.exists() else _rank_file(stem, 0)
        try:
            record = json.loads(path.read_text())
            version, state = record["format_version"], record["state"]
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(f"{path} cannot be read ({error!r})") from error
        check_version(str(path), version, _FORMAT_VERSION)
        self.load_state_dict(state)
        return record


def was_saved(stem: Path) -> bool:
    return any(stem.parent.glob(_rank_file(stem, "*").name))


def _rank_file(stem: Path, rank: int | str) -> Path:
    return stem.with_name(f"{stem.name}_rank_{rank}.json")
