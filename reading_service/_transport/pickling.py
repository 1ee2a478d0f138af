"""Pickles pipelines and single items for workers, and says what is wrong when that fails."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections import ChainMap
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

from datapipes._core.copying import IMMUTABLE
from datapipes._core.errors import add_note
from datapipes._core.graph import all_inputs, input_fields, label, walk

Reducers = Mapping[type, Callable[[Any], Any]]


def dumps_by_value(value: Any, reducers: Reducers) -> bytes:
    """Pickle with cloudpickle, so that lambdas and local classes work."""

    class Pickler(cloudpickle.Pickler):
        dispatch_table = ChainMap(dict(reducers), cloudpickle.Pickler.dispatch_table)

    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class QuickPickler:
    """Uses the standard pickler, and cloudpickle only where that fails."""

    def __init__(self, reducers: Reducers) -> None:
        self._reducers = reducers
        self._table = {**copyreg.dispatch_table, **reducers}

    def dumps(self, value: Any) -> bytes:
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = self._table
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return dumps_by_value(value, self._reducers)
        return buffer.getvalue()


def is_simple(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing but a dtype, a shape and values in this process's memory."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_nested:
        return False
    return not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or vars(tensor))


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    # torch would write the whole storage for each view of it, and takes ten times as long as NumPy.
    if is_simple(tensor):
        try:
            return torch.from_numpy, (tensor.numpy(),)
        except TypeError:
            tensor = tensor.clone()
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


_items = QuickPickler({torch.Tensor: _reduce_tensor})


def freeze(item: Any) -> bytes:
    """An item on its way to a worker."""
    try:
        return pickle.dumps(item) if type(item) in IMMUTABLE else _items.dumps(item)
    except Exception as error:
        add_note(
            error,
            f"The training process read {item!r:.200} and cannot send it to a worker. Put sharding_filter() "
            "before the stage that makes it, or use ThreadedReadingService.",
        )
        raise


thaw = pickle.loads


def dumps_pipeline(setup: Any, roots: list[Any], spawning: bool) -> bytes:
    """Pickle `setup`. While `spawning` a process, shared tensors and connections are passed on as such."""
    forking: Any = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        return forking[torch.Tensor](tensor) if spawning and tensor.is_shared() else _reduce_tensor(tensor)

    reducers: dict[type, Any] = {torch.Tensor: reduce_tensor}
    if spawning:
        reducers[Connection] = forking.get(Connection, Connection.__reduce__)
        for storage in (torch.UntypedStorage, torch.storage.TypedStorage):
            reducers[storage] = lambda value: _reduce_storage(value, forking)
    try:
        return dumps_by_value(setup, reducers)
    except Exception as error:
        for pipe in (pipe for root in roots for pipe in walk(root, all_inputs)):
            for name, value in vars(pipe).items():
                try:
                    if name not in input_fields(pipe):
                        dumps_by_value(value, reducers)
                except Exception:
                    raise TypeError(
                        f"{label(pipe)} cannot be sent to a worker, because its {name}, {value!r:.200}, cannot "
                        f"be pickled: {error}. Create that object inside the function that uses it, or use "
                        "multiprocessing_context='fork' or ThreadedReadingService."
                    ) from error
        raise


def _reduce_storage(storage: Any, forking: Any) -> Any:
    untyped = getattr(storage, "_untyped_storage", storage)
    return forking[type(storage)](storage) if untyped.is_shared() else storage.__reduce__()
