"""Every import of torch's datapipe classes and private names, so that a change in torch is mended here."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch.utils.data import DataChunk, Dataset, IterableDataset, graph_settings
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.collate import collate as collate_with
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory as pin_as_torch
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

if TYPE_CHECKING:
    # torch's stubs declare its own stages and accept any attribute, which would hide misspelt methods.

    class TorchIterDataPipe(IterableDataset[T_co]):
        functions: ClassVar[dict[str, Callable[..., Any]]]
        getstate_hook: ClassVar[Callable[..., Any] | None]

        def reset(self) -> None: ...

    class TorchMapDataPipe(Dataset[T_co]):
        functions: ClassVar[dict[str, Callable[..., Any]]]
        getstate_hook: ClassVar[Callable[..., Any] | None]

else:
    from torch.utils.data import IterDataPipe as TorchIterDataPipe
    from torch.utils.data import MapDataPipe as TorchMapDataPipe

__all__ = [
    "SHARDING_PRIORITIES",
    "DataChunk",
    "DisableTorchFunctionSubclass",
    "TorchIterDataPipe",
    "TorchMapDataPipe",
    "collate_with",
    "default_collate_fn_map",
    "pin_as_torch",
]

PIPES = (TorchIterDataPipe, TorchMapDataPipe)
# Users' graphs may hold torch's pipes beside ours, so the graph's types are torch's base classes.
IterPipe: TypeAlias = "TorchIterDataPipe[Any]"
AnyPipe: TypeAlias = "TorchIterDataPipe[Any] | TorchMapDataPipe[Any]"

profiler_enabled: Callable[[], bool] = torch.autograd._profiler_enabled
_is_instance_of: Callable[[Any, object], bool] = type.__instancecheck__


def derives(value: object, kind: Callable[..., T]) -> TypeGuard[T]:  # mypy's type[T] excludes abstract ones
    """`isinstance` for classes of pipes. torch's are abstract, and ask every subclass about each new type."""
    return _is_instance_of(kind, value)


def unhooked_iter(pipe: IterPipe) -> Iterator[Any]:
    """`iter(pipe)` with `reset()` but without torch's per-item hook, which is slow and edits exceptions."""
    function = type(pipe).__iter__
    iterator: Any = getattr(function, "__wrapped__", function)(pipe)
    pipe.reset()
    # Iterating over `pipe` itself would call `__iter__` a second time.
    return iter(cast(Any, pipe).__next__, object()) if iterator is pipe else iterator


def make_worker_info(index: int, count: int, seed: int, dataset: Any) -> Any:
    """A value for `swap_worker_info`."""
    return _worker.WorkerInfo(id=index, num_workers=count, seed=seed, dataset=dataset)


def process_worker_info() -> Any:
    """The worker info that torch's own loader has set for this process, or None."""
    return _worker._worker_info


def become_torch_worker(index: int, count: int, base_seed: int, dataset: Any) -> None:
    """Give this process the seeds and the worker info that a worker of torch's loader starts with."""
    random.seed(base_seed + index)
    torch.manual_seed(base_seed + index)
    np.random.seed(_worker._generate_state(base_seed, index))
    _worker._worker_info = make_worker_info(index, count, base_seed + index, dataset)


def call_as_only_worker(worker_init_fn: Callable[[int], None], seed: int, dataset: Any) -> None:
    """Call it in this process, with the worker info that it expects."""
    before, _worker._worker_info = _worker._worker_info, make_worker_info(0, 1, seed, dataset)
    try:
        worker_init_fn(0)
    finally:
        _worker._worker_info = before


def pipe_in(dataset: Any) -> Any:
    """The pipe that torch's loader was given, and has wrapped for pickling."""
    return dataset._datapipe if isinstance(dataset, _IterDataPipeSerializationWrapper) else dataset


def seed_pipe(pipe: Any, seed: int) -> None:
    """Seed a pipe's shuffles as torch's loader does."""
    graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: Any, count: int, index: int) -> None:
    """If `dataset` is a pipe, shard it as torch's loader does."""
    if isinstance(dataset, PIPES):
        graph_settings.apply_sharding(dataset, count, index)  # type: ignore[arg-type]


def redirect_get_worker_info(answer: Callable[[], Any]) -> None:
    """Make `get_worker_info()` return `answer()`, under every name that it was imported by."""

    def body(*, answer: Callable[[], Any]) -> Any:
        return answer()

    _worker.get_worker_info.__kwdefaults__ = {"answer": answer}
    _worker.get_worker_info.__code__ = body.__code__


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()
