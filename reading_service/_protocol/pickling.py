"""Pickles pipelines and single items for workers, and says what is wrong when that fails."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections import ChainMap
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np
import torch

from datapipes._core.base import label
from datapipes._core.graph import input_fields, walk_all
from datapipes._errors.errors import add_note
from datapipes._errors.masking import MaskedName
from datapipes._samples.buffers import IMMUTABLE
from datapipes._torch_shim import AnyPipe, IterPipe
from reading_service._protocol import local_classes
from reading_service._protocol.arrays import (
    is_thin_subclass,
    reduce_array,
    reduce_mapped,
    reduce_subclass,
    reduce_tensor,
)

_LONG_CHAIN = 50  # stages
Classes = list[tuple[type, local_classes.Reference]]  # that went by value
Reducers = Mapping[type, Callable[[Any], Any]]


class _ByValue(cloudpickle.Pickler):
    def __init__(self, file: Any, reducers: Reducers, classes: Classes) -> None:
        self.dispatch_table = ChainMap(dict(reducers), cloudpickle.Pickler.dispatch_table)
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._classes = classes

    def reducer_override(self, value: Any) -> Any:
        if not issubclass(type(value), type):
            return super().reducer_override(value)
        if (reduced := local_classes.reduce_adopted(value)) is not None:
            return reduced
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            self._classes.append((value, local_classes.reference_to(value)))
        return reduced


class _WithClasses:
    """Unpickles as `value`. Its list of `classes` is pickled last, when it has been filled."""

    def __init__(self, first: list[AnyPipe], value: Any) -> None:
        self._first, self._value, self.classes = first, value, Classes()

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self._first, self._value, self.classes)


def _adopt(first: list[AnyPipe], value: Any, classes: Classes) -> Any:
    local_classes.adopt(classes)
    return value


def dumps_by_value(value: Any, reducers: Reducers) -> bytes:
    """Pickle with cloudpickle, so that lambdas and local classes work."""
    buffer = io.BytesIO()
    _ByValue(buffer, reducers, value.classes if type(value) is _WithClasses else []).dump(value)
    return buffer.getvalue()


class _Table(dict[type, Callable[[Any], Any]]):
    """A pickler looks up exact types, so each subclass of `Tensor` is entered when it is first met."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        if not (issubclass(kind, torch.Tensor) and is_thin_subclass(kind)):
            raise KeyError(kind)
        return self.setdefault(kind, reduce_subclass)


class QuickPickler:
    """Uses the standard pickler, and cloudpickle only where that fails."""

    def __init__(self, reducers: Reducers) -> None:
        self._table = _Table({**copyreg.dispatch_table, MaskedName: MaskedName.with_secrets, **reducers})

    def dumps(self, value: Any) -> bytes:
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = self._table
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return dumps_by_value(value, self._table.copy())
        return buffer.getvalue()


_items = QuickPickler({torch.Tensor: reduce_tensor, np.ndarray: reduce_array})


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


def dumps_pipeline(setup: Any, roots: list[IterPipe], spawning: bool) -> bytes:
    """Pickle `setup`. While `spawning` a process, shared memory and connections are passed on as such."""
    forking: Any = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

    reducers: dict[type, Any] = {torch.Tensor: reduce_tensor, np.ndarray: reduce_array}
    if spawning:
        # Without its reducers, a `multiprocessing.Value` would silently become a private copy.
        reducers = {kind: fn for kind, fn in forking.items() if _passes_a_handle(fn)}
        for storage in (torch.UntypedStorage, torch.storage.TypedStorage):
            reducers[storage] = lambda value: _reduce_storage(value, forking)
        reducers[torch.Tensor] = lambda each: (forking[torch.Tensor] if each.is_shared() else reduce_tensor)(
            each
        )
        reducers[np.ndarray] = reducers[np.memmap] = lambda array: reduce_mapped(array) or reduce_array(array)
    pipes = [pipe for root in roots for pipe in walk_all(root)]
    try:
        # If the stages of a long chain go first, each finds its input done, and nothing recurses.
        return dumps_by_value(_WithClasses(pipes if len(pipes) > _LONG_CHAIN else [], setup), reducers)
    except Exception as error:
        for pipe in pipes:
            for name, value in vars(pipe).items():
                try:
                    if name not in input_fields(pipe):
                        dumps_by_value(value, reducers)
                except Exception:
                    raise TypeError(
                        f"{label(pipe)} cannot be sent to a worker, because its {name}, {value!r:.200}, "
                        f"cannot be pickled: {error}. Create that object inside the function that uses it, "
                        "or use multiprocessing_context='fork' or ThreadedReadingService."
                    ) from error
        raise


def _passes_a_handle(reducer: Any) -> bool:
    """torch's reducers would move every tensor to `/dev/shm`, and cloudpickle is better at methods."""
    name = f"{getattr(reducer, '__module__', '')}.{getattr(reducer, '__name__', '')}"
    return not name.startswith(("torch.", "multiprocessing.reduction._reduce_method"))


def _reduce_storage(storage: Any, forking: Any) -> Any:
    untyped = getattr(storage, "_untyped_storage", storage)
    return forking[type(storage)](storage) if untyped.is_shared() else storage.__reduce__()
