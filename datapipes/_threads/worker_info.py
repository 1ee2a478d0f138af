"""Makes `torch.utils.data.get_worker_info()` answer for one thread.

torch keeps the answer in one global, which suits worker processes only. Users' code has imported the function
by name, so its body is replaced, on first use. A thread that was never given an answer gets torch's own.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from datapipes._torch_shim import (
    TorchIterDataPipe,
    make_worker_info,
    process_worker_info,
    redirect_get_worker_info,
)

T = TypeVar("T")

_ATTRIBUTE = "_dataloader2_worker_info"  # of a `Thread`
_END: Any = object()


class _Answer(NamedTuple):
    info: Any
    hides: Any  # torch's global at the time. A worker of torch's that is forked later sets another, and wins


def _current() -> Any:
    answer, torchs = getattr(threading.current_thread(), _ATTRIBUTE, None), process_worker_info()
    return answer.info if answer is not None and answer.hides is torchs else torchs


@functools.cache
def _install() -> None:
    redirect_get_worker_info(_current)
    start = threading.Thread.start

    # A source that reads on a thread of its own would otherwise find no worker, and give every sample.
    @functools.wraps(start)
    def start_with_answer(thread: threading.Thread) -> None:
        if (answer := getattr(threading.current_thread(), _ATTRIBUTE, None)) is not None:
            setattr(thread, _ATTRIBUTE, answer)
        start(thread)

    threading.Thread.start = start_with_answer  # type: ignore[method-assign,assignment]


def swap_worker_info(info: Any) -> Any:
    """Set what `get_worker_info()` returns on this thread and those it starts, and return what it was.

    `info` comes from `make_worker_info`. None brings back torch's own answer.
    """
    _install()
    thread = threading.current_thread()
    before = getattr(thread, _ATTRIBUTE, None)
    setattr(thread, _ATTRIBUTE, None if info is None else _Answer(info, process_worker_info()))
    return None if before is None else before.info


def iterate_as(info: Any, source: Iterable[T]) -> Iterator[T]:
    """The items of `source`, whose code alone sees `info`."""
    _install()
    answer, iterator = _Answer(info, process_worker_info()), None
    while True:
        thread = threading.current_thread()
        before = getattr(thread, _ATTRIBUTE, None)
        try:
            setattr(thread, _ATTRIBUTE, answer)
            iterator = iter(source) if iterator is None else iterator
            item = next(iterator, _END)
        finally:
            setattr(thread, _ATTRIBUTE, before)
        if item is _END:
            return
        yield item


def undivided(items: Iterator[T]) -> Iterator[T]:
    """The items before a sharding point. Where torch's loader divides there, no source may do so too."""
    info = process_worker_info()
    if info is None or not isinstance(info.dataset, TorchIterDataPipe):
        return items
    return iterate_as(make_worker_info(0, 1, info.seed, info.dataset), items)
