"""Makes `torch.utils.data.get_worker_info()` answer for one thread.

torch keeps the answer in one global, which suits worker processes only. Users' code has imported the function
by name, so its body is replaced when a source that splits itself is first read.

Such a source may ask on a thread of its own, and Python does not tell which thread started another. Where one
lane has the process to itself, a thread that began during its pass gets its answer. Where several share it,
nobody knows the answer, and the lanes raise before they give an item that may have come from a wrong one.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from datapipes._errors.errors import never_skipped
from datapipes._torch_shim import (
    TorchIterDataPipe,
    make_worker_info,
    process_worker_info,
    redirect_get_worker_info,
)

T = TypeVar("T")

_END: Any = object()
_OUR_THREADS = ("dataloader2-", "datapipes-")  # they ask only through torch's collation


class _Pass:
    """One lane's pass over a source."""

    def __init__(self, info: Any, alone: bool) -> None:
        self.info, self.alone = info, alone
        self.hides = process_worker_info()  # a worker of torch's that is forked later sets another, and wins
        self.earlier = weakref.WeakSet(thread for thread in threading.enumerate() if thread not in _helpers)
        self.asked = False  # on the lane's own thread
        self.asked_by_earlier = self.asked_by_later = False  # by other threads, which got no answer

    @property
    def misled(self) -> bool:
        """A thread from before the pass may be the source's too, if the source never asks itself."""
        return self.info.num_workers > 1 and (
            self.asked_by_later or (self.asked_by_earlier and not self.asked)
        )


class _ThisThread(threading.local):
    inside: _Pass | None = None


_this_thread = _ThisThread()
_passes: set[_Pass] = set()
_helpers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # that have got a lane's answer


def _current() -> Any:
    torchs, own, thread = process_worker_info(), _this_thread.inside, threading.current_thread()
    if own is not None and own.hides is torchs:
        own.asked = True
        return own.info
    if not _passes or thread is threading.main_thread() or thread.name.startswith(_OUR_THREADS):
        return torchs
    passes = [each for each in _passes.copy() if each.hides is torchs]
    if len(passes) == 1 and passes[0].alone and thread not in passes[0].earlier:
        _helpers.add(thread)
        return passes[0].info
    for each in passes:
        each.asked_by_earlier |= thread in each.earlier
        each.asked_by_later |= thread not in each.earlier
    return torchs


@functools.cache
def _install() -> None:
    redirect_get_worker_info(_current)


def iterate_as(info: Any, source: Iterable[T], alone: bool = False) -> Iterator[T]:
    """The items of `source`, whose code sees `info`. Unless it is `alone`, other lanes share this process."""
    _install()
    this, iterator = _Pass(info, alone), None
    _passes.add(this)
    try:
        while True:
            outer = _this_thread.inside
            try:
                _this_thread.inside = this
                iterator = iter(source) if iterator is None else iterator
                item = next(iterator, _END)
            finally:
                _this_thread.inside = outer
                if this.misled:  # whatever the source has made of no answer
                    raise never_skipped(_asked_elsewhere(source))
            if item is _END:
                return
            yield item
    finally:
        _passes.discard(this)


def _asked_elsewhere(source: object) -> RuntimeError:
    return RuntimeError(
        f"get_worker_info() was called on a thread that belongs to no lane while {type(source).__name__} was "
        "read with sharded=True, so each lane might give every sample. Call it in __iter__ and pass the "
        "result to your thread, or use MultiProcessingReadingService with one lane for each worker."
    )


def undivided(items: Iterator[T]) -> Iterator[T]:
    """The items before a sharding point. Where torch's loader divides there, no source may do so too."""
    info = process_worker_info()
    if info is None or not isinstance(info.dataset, TorchIterDataPipe):
        return items
    return iterate_as(make_worker_info(0, 1, info.seed, info.dataset), items, alone=True)
