"""Stages that keep many calls of a function in flight, for work that waits on a network or a disk.

Results come in input order. Each call travels with the input's position after its item, so a saved state
describes what was delivered and a resume repeats only the calls that were in flight.
"""

from __future__ import annotations

import asyncio
import inspect
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from datapipes._core.base import function_name, label, length_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._errors.errors import Origin, blame
from datapipes._samples.copying import copy_item
from datapipes._stages.transform.mapping import arguments, check_output_col, with_result
from datapipes._threads.daemons import DaemonExecutor, check_not_forked, start_daemon
from datapipes._torch_shim import DataChunk

T_co = TypeVar("T_co", covariant=True)
Submit = Callable[[Any], "Future[Any]"]


class _ConcurrentMapper(Stage[T_co]):
    _traits = Traits(Kind.GROUP, user_code=True, resumes_in_place=True)

    def __init__(self, datapipe: Any, fn: Any, input_col: Any, output_col: Any, in_flight: int) -> None:
        super().__init__(datapipe)
        self.fn, self.input_col = fn, input_col
        self.output_col = check_output_col(input_col, output_col)
        self._in_flight = in_flight

    def _start(self) -> tuple[Submit, Callable[[], None]]:
        """Start the threads of one pass. Returns how to submit an item, and how to stop without waiting."""
        raise NotImplementedError

    def _detail(self) -> str:
        return function_name(self.fn)

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        source = ctx.open(self.datapipe, at)
        position, origin = source.position(), None
        calls: deque[tuple[Future[Any], Any, Position, Origin]] = deque()

        def items() -> Iterator[Any]:
            nonlocal position, origin
            submit, stop = self._start()
            ctx.links.closers.add(stop)
            pid = os.getpid()
            failure = None  # of the input: it waits until the items before it are delivered
            try:
                while True:
                    try:
                        for item in islice(source.items, 0 if failure else self._in_flight - len(calls)):
                            calls.append((submit(item), item, source.position(), source.origin()))
                    except Exception as error:
                        failure = error
                    if not calls:
                        break
                    future, item, after, origin = calls.popleft()
                    try:
                        output = with_result(item, future.result(), self.input_col, self.output_col)
                    except Exception as error:
                        raise blame(error, label(self), origin, item)  # noqa: B904
                    position = after
                    yield output
                    check_not_forked(pid)
                if failure:
                    raise failure
            finally:
                ctx.links.closers.discard(stop)
                stop()

        return Cursor(items(), lambda: position, lambda: origin)


class ThreadPoolMapper(_ConcurrentMapper[T_co]):
    """As `map`, on a pool of `max_workers` threads with up to `scheduled_tasks` items in flight.

    The order is kept. Draws from the global generators inside `fn` do not repeat.

    >>> list(ThreadPoolMapper(["a", "b"], str.upper))
    ['A', 'B']
    """

    _stage_name = "threadpool_map"

    def __init__(
        self,
        source_datapipe: Any,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        **threadpool_kwargs: Any,
    ) -> None:
        in_flight = at_least(1, "scheduled_tasks", scheduled_tasks)
        super().__init__(source_datapipe, check_callable("fn", fn), input_col, output_col, in_flight)
        self.max_workers = None if max_workers is None else at_least(1, "max_workers", max_workers)
        self.threadpool_kwargs = threadpool_kwargs
        DaemonExecutor(max_workers, **threadpool_kwargs)  # checks the options and starts no thread

    def _start(self) -> tuple[Submit, Callable[[], None]]:
        pool = DaemonExecutor(self.max_workers, **self.threadpool_kwargs)
        return lambda item: pool.submit(self._call, item), pool.shutdown

    def _call(self, item: Any) -> Any:
        return copy_item(self.fn(*arguments(item, self.input_col)))


class BatchAsyncMapper(_ConcurrentMapper[T_co]):
    """As `map` for a coroutine function: `batch_size` items in flight, at most `max_concurrency` running.

    With `flatten=False` the results come in lists of `batch_size`. Each pass has one event loop on a
    thread of its own, so this also works where a loop is already running, as in a notebook.

    >>> async def double(n):
    ...     return 2 * n
    >>> list(BatchAsyncMapper(range(3), double, 2))
    [0, 2, 4]
    """

    _stage_name = "async_map_batches"

    def __init__(
        self,
        source_datapipe: Any,
        async_fn: Callable[..., Awaitable[Any]],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> None:
        self.batch_size = at_least(1, "batch_size", batch_size)
        check_callable("async_fn", async_fn)
        super().__init__(source_datapipe, async_fn, input_col, output_col, self.batch_size)
        self.max_concurrency = at_least(1, "max_concurrency", max_concurrency)
        self._flat = flatten

    def _settings(self) -> list[Any]:
        return [] if self._flat else [self.batch_size]

    def __len__(self) -> int:
        return -(-length_of(self.datapipe) // (1 if self._flat else self.batch_size))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        results = super()._cursor(ctx, at)
        if self._flat:
            return results
        batches = iter(lambda: DataChunk(list(islice(results.items, self.batch_size))), [])
        return Cursor(batches, results.position)

    def _start(self) -> tuple[Submit, Callable[[], None]]:
        started: Future[asyncio.AbstractEventLoop] = Future()
        stopped: Future[None] = Future()
        slots = asyncio.Semaphore(self.max_concurrency)

        async def serve() -> None:
            loop = asyncio.get_running_loop()
            loop.set_default_executor(DaemonExecutor())  # for `to_thread`, and to look up hosts
            started.set_result(loop)
            await asyncio.wrap_future(stopped)

        async def call(item: Any) -> Any:
            async with slots:
                result = self.fn(*arguments(item, self.input_col))
                if not inspect.isawaitable(result):
                    raise TypeError(
                        f"async_fn returned {type(result).__name__}, which cannot be awaited. "
                        "Define it with `async def`, or use threadpool_map()."
                    )
                return copy_item(await result)

        def work() -> None:
            try:
                asyncio.run(serve())  # cancels the calls that are left when it ends
            except BaseException as error:
                if started.done():
                    raise
                started.set_exception(error)

        def stop() -> None:
            with suppress(InvalidStateError):
                stopped.set_result(None)

        start_daemon("datapipes-async", work, stop)
        loop = started.result()
        return lambda item: asyncio.run_coroutine_threadsafe(call(item), loop), stop
