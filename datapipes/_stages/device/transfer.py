"""Stages that bring batches to the accelerator, in the training process.

Invariants: a stage's position is its input's position at the last batch delivered, however far it has
looked ahead. Pinned and device memory come from torch's caching allocators, which reuse a block only when
no tensor holds it and the streams that used it are done with it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from datapipes._core.base import label, length_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, HOLE, Cursor
from datapipes._core.graph import walk
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import check_callable
from datapipes._errors.errors import blame
from datapipes._samples.pinning import is_dense_on_cpu, map_parts, pin_memory_fn, pinned
from datapipes._stages.device.prefetching import Unpaused, read_ahead

T_co = TypeVar("T_co", covariant=True)

_THREAD_BUFFER = 2  # batches; one is ready while the next is being copied


class Ahead(enum.Enum):
    """Whether it pays to start on a batch before it is asked for."""

    NEVER = enum.auto()
    ON_A_THREAD = enum.auto()  # starting is all the work
    ANYWHERE = enum.auto()  # the work goes on by itself once started


class Transfer(NamedTuple):
    """How one pass moves its batches. `finish` gets what `start` returned, on the thread that asked."""

    start: Callable[[Any], Any]
    finish: Callable[[Any], Any] | None = None
    ahead: Ahead = Ahead.NEVER
    settle: Callable[[], None] | None = None  # called after each `start`, before the input is read again


def look_ahead(source: Cursor) -> Cursor:
    """`source`, read one item ahead on the calling thread. An error waits for its turn."""
    position, origin = source.position(), source.origin()

    def items() -> Iterator[Any]:
        nonlocal position, origin
        item = next(source.items, END)
        while item is not END:
            place, failure = (source.position(), source.origin()), None
            try:
                following = next(source.items, END)
            except Exception as error:
                failure = error
            position, origin = place
            yield item
            if failure is not None:
                raise failure
            item = following
        position = source.position()

    return Cursor(items(), lambda: position, lambda: origin, source.holes)


def _on_one_core(source: Cursor) -> Cursor:
    """For a thread to read. As in torch's pinning thread, its copies would otherwise take all cores."""
    torch.get_num_threads()  # fixes the caller's own number, which torch would take from the last one set

    def items() -> Iterator[Any]:
        torch.set_num_threads(1)
        yield from source.items

    return Cursor(items(), source.position, source.origin, source.holes)


class DeviceStage(Stage[T_co]):
    """Applies a `Transfer` to each batch."""

    _traits = Traits(Kind.DEVICE)

    def _transfer(self) -> Transfer:
        raise NotImplementedError

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def is_replicable(self) -> bool:
        """False: the stage runs once, in the training process."""
        return False

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        start, finish, ahead, settle = self._transfer()
        # On a thread, users' code would draw from the training loop's generators, and the data would change.
        threaded = (
            ahead is not Ahead.NEVER
            and ctx.links.offloaded
            and not any(traits_of(stage).user_code for stage in walk(self.datapipe))
        )
        source = (ctx.threaded() if threaded else ctx).open(self.datapipe, at, holes=True)
        cursor = self._applied(start, source, settle)
        if threaded:
            cursor = read_ahead(ctx, _on_one_core(cursor), _THREAD_BUFFER)
        elif ahead is Ahead.ANYWHERE:
            cursor = look_ahead(cursor)
        return cursor if finish is None else self._applied(finish, cursor)

    def _applied(
        self, function: Callable[[Any], Any], source: Cursor, settle: Callable[[], None] | None = None
    ) -> Cursor:
        def items() -> Iterator[Any]:
            for item in source.items:
                try:
                    item = item if item is HOLE else function(item)
                except Exception as error:
                    raise blame(error, label(self), source.origin())  # noqa: B904
                yield item
                if settle is not None:
                    settle()

        return Cursor(items(), source.position, source.origin, source.holes)


def _parsed(device: Any) -> torch.device:
    if type(device) is int and device >= 0:  # torch would ask which accelerator this machine has
        return torch.device("cuda", device)
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device must be one such as "cuda", "cuda:1" or "cpu", got {device!r}.') from error


def _gpu_index(device: torch.device | None) -> int:
    """Call it on the training thread: each thread has a current device of its own."""
    if device is None or device.type != "cuda" or device.index is None:
        return torch.cuda.current_device()
    return device.index


class PinMemory(Unpaused, DeviceStage[T_co]):
    """Pin each batch with `pin_memory_fn(batch, device)`. Without CUDA the default one pins nothing.

    >>> list(PinMemory([{"x": torch.ones(2)}]))
    [{'x': tensor([1., 1.])}]
    """

    _stage_name = "pin_memory"

    def __init__(
        self,
        source_datapipe: Any,
        device: torch.device | str | int | None = None,
        pin_memory_fn: Callable[[Any, Any], Any] = pin_memory_fn,
    ) -> None:
        super().__init__(source_datapipe)
        if device is not None:
            _parsed(device)
        self.device = device
        self.pin_memory_fn = check_callable("pin_memory_fn", pin_memory_fn)

    def _transfer(self) -> Transfer:
        function, device = self.pin_memory_fn, self.device
        if not torch.cuda.is_available():
            return Transfer(lambda batch: function(batch, device))
        index = _gpu_index(None if device is None else _parsed(device))

        def start(batch: Any) -> Any:
            with torch.cuda.device(index):  # or every rank would open a context on the first GPU
                return function(batch, index if device is None else device)

        return Transfer(start, ahead=Ahead.ON_A_THREAD)


class _SideStream:
    """Copies batches to one GPU, beside the stream that computes."""

    def __init__(self, index: int) -> None:
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def settle(self) -> None:
        """Wait for the copies: the input may have lent us a pinned buffer that it is about to refill."""
        self._stream.synchronize()

    def start(self, batch: Any) -> tuple[Any, list[torch.Tensor], Any]:
        copies: list[torch.Tensor] = []

        def send(part: Any) -> Any:
            if not is_dense_on_cpu(part) or part.requires_grad:
                return part
            copies.append(pinned(part).to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            batch = map_parts(send, batch, "to")
            copied = self._stream.record_event()
        return batch, copies, copied

    def finish(self, started: tuple[Any, list[torch.Tensor], Any]) -> Any:
        batch, copies, copied = started
        current = torch.cuda.current_stream(self._device)
        current.wait_event(copied)
        for tensor in copies:
            tensor.record_stream(current)  # or the side stream could reuse it under a running kernel
        return _moved(batch, self._device)  # whatever `start` left alone


def _moved(batch: Any, device: torch.device) -> Any:
    def move(part: Any) -> Any:
        moved = part.to(device)
        return part if moved is None else moved  # some objects move in place

    return map_parts(move, batch, "to")


class DeviceMover(DeviceStage[T_co]):
    """Move the tensors of each nested batch to `device`. An object with a `to` method moves itself.

    To a CUDA device, the next batch is pinned and copied on a side stream while this one is in use.

    >>> [batch["x"].device.type for batch in DeviceMover([{"x": torch.ones(2), "name": "a"}], "meta")]
    ['meta']
    """

    _stage_name = "to_device"

    def __init__(self, source_datapipe: Any, device: torch.device | str | int) -> None:
        super().__init__(source_datapipe)
        self.device = _parsed(device)

    def _detail(self) -> str:
        return str(self.device)

    def _transfer(self) -> Transfer:
        device = self.device
        if device.type != "cuda":
            return Transfer(lambda batch: _moved(batch, device))
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise RuntimeError(
                f"{label(self)} needs a CUDA device that this process lacks: it sees {count}. "
                'Name one that it has, or use to_device("cpu").'
            )
        side = _SideStream(_gpu_index(device))
        return Transfer(side.start, side.finish, Ahead.ANYWHERE, side.settle)
