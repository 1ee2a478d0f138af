"""Stages that turn one item into at most one, and how the engine calls them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from operator import length_hint
from time import perf_counter
from typing import Any, TypeVar

from datapipes._core.cursor import DROP, HOLE, Cursor, Fetch, Index, Position
from datapipes._core.draws import NO_DRAWS
from datapipes._core.errors import Origin, at_least, blame
from datapipes._core.graph import Kind, kind_of, label
from datapipes._core.permutation import Positions
from datapipes._core.pipe import Stage, length_of, unknown_length
from datapipes._core.run import Run
from datapipes._core.seeds import generator
from datapipes._core.skips import OnError, check_on_error

T_co = TypeVar("T_co", covariant=True)

# The pause before a retry doubles from the first value up to the second, in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# Timing a call costs 0.3 µs, so of calls this quick only one in 17 is timed.
_QUICK_SECONDS, _UNTIMED_CALLS = 2e-6, 16


class ItemStage(Stage[T_co]):
    """Base of stages that turn each item into one output: define `process(item)`.

    Such a stage keeps an item pipeline an item pipeline, so `process` must not remember earlier items.

    >>> class Double(ItemStage):
    ...     def process(self, item):
    ...         return 2 * item
    >>> list(Double([1, 2]))
    [2, 4]
    """

    _stage_kind = Kind.ITEM
    _user_code = True
    _filters = False  # `process` may return DROP
    _random = False  # the function also takes the sample's generator
    _gathers = False  # only puts a batch together, so it is no reason to use workers
    on_error: OnError = "raise"
    retries = 0

    def __init__(self, datapipe: Any, *, on_error: OnError = "raise", retries: int = 0) -> None:
        super().__init__(datapipe)
        self.on_error = check_on_error(on_error)
        self.retries = at_least(0, "retries", retries)

    def process(self, item: Any) -> T_co:
        """Return the output for one item."""
        raise NotImplementedError(f"{type(self).__name__} must define process(item).")

    def _function(self, run: Run) -> Callable[..., Any]:
        """What the engine calls for each item."""
        return self.process

    @property
    def _drops(self) -> bool:
        return self._filters or self.on_error != "raise"

    def __len__(self) -> int:
        if self._drops:
            raise unknown_length(self)
        return length_of(self.datapipe)

    def _indexed(self, run: Run) -> Index | None:
        source = None if self._drops else run.index(self.datapipe)
        if source is None:
            return None
        step = Step(run, self, source.origin)

        def select(positions: Positions) -> Fetch:
            fetch, numbers = source.select(positions), positions.tolist()
            return lambda start, stop: step.many(fetch(start, stop), numbers[start:stop])

        return Index(source.length, select, source.origin, True)

    def _cursor(self, run: Run, at: Position) -> Cursor:
        """Run this stage and the item stages just before it as one loop.

        The global generators are seeded once per `run_length` inputs, so the position is the input's
        position at the last seeding and the number of inputs taken; a resume replays those since.
        """
        stages: list[Any] = [self]
        while kind_of(stages[0].datapipe) is Kind.ITEM:
            stages.insert(0, stages[0].datapipe)
        seeded = not run.plain and any(stage._user_code for stage in stages)
        length = self._facts.run_length if seeded else 1
        draws = run.draws(self, continues=length > 1) if seeded else NO_DRAWS
        mark, resume_at = at or (None, 0)
        source = run.open(stages[0].datapipe, mark, holes=True)
        taken = resume_at - resume_at % length
        steps = [Step(run, stage, lambda _: source.origin()) for stage in stages]
        holes = source.holes or any(stage.on_error != "raise" for stage in stages)

        def items() -> Iterator[Any]:
            nonlocal mark, taken
            for item in source.items:
                number = taken
                if number % length:
                    draws.enter()
                else:
                    draws.seed(number)
                if item is not HOLE:
                    for step in steps:
                        if step.untimed:  # `step.one`, written out: this loop may run for each line of a text
                            step.untimed -= 1
                            try:
                                item = step.function(item)
                            except Exception as error:
                                raise step.blamed(error, number, item)  # noqa: B904
                            step.count.items += item is not DROP
                        else:
                            item = step.sampled(item, number)
                        if item is DROP:
                            break
                taken += 1
                if length > 1 and not taken % length:
                    mark = source.position()
                if number < resume_at:
                    continue
                if item is not DROP:
                    yield item
                elif holes:
                    yield HOLE

        def take(count: int) -> tuple[list[Any], list[Origin]]:
            nonlocal mark, taken
            assert source.take is not None
            outputs: list[Any] = []
            origins: list[Origin] = []
            while len(outputs) < count:
                replays = taken < resume_at
                wanted = resume_at - taken if replays else count - len(outputs)
                inputs, places = source.take(min(wanted, length - taken % length) if seeded else wanted)
                if not inputs:
                    break
                if taken % length:
                    draws.enter()
                else:
                    draws.seed(taken)
                _apply_all(steps, inputs, places, *(([], []) if replays else (outputs, origins)))
                taken += len(inputs)
                if length > 1 and not taken % length:
                    mark = source.position()
            return outputs, origins

        def position() -> Position:
            return at if taken < resume_at else (mark if length > 1 else source.position(), taken)

        quick = source.take is not None and all(step.simple for step in steps)
        return Cursor(items(), position, source.origin, holes, take=take if quick else None)


def _apply_all(
    steps: list[Step], items: list[Any], places: list[Origin], outputs: list[Any], origins: list[Origin]
) -> None:
    """Send each item through simple steps. The first is timed step by step, and divides the others' time."""
    if len(steps) == 1 and not steps[0].stage._filters:
        outputs += steps[0].many(items, range(len(items)), places.__getitem__)
        origins += places
        return
    shares, first = [], True
    start, lost = perf_counter(), dict.fromkeys(steps, 0)
    try:
        for item, place in zip(items, places):
            for step in steps:
                item = step.function(item)
                if first:
                    shares.append(perf_counter())
                if item is DROP:
                    lost[step] += 1
                    break
            else:
                outputs.append(item)
                origins.append(place)
            first = False
    except Exception as error:
        raise blame(error, label(step.stage), place, item)  # noqa: B904
    scale, left = (perf_counter() - start) / (shares[-1] - start or 1), len(items)
    shares += shares[-1:] * (len(steps) - len(shares))  # the steps that the first item did not reach
    for step, before, after in zip(steps, [start, *shares], shares):
        left -= lost[step]
        step.charge((after - before) * scale, left)


class Step:
    """Calls one item stage with its generator, retries, error policy and timing."""

    def __init__(self, run: Run, stage: ItemStage[Any], origin: Callable[[int], Origin]) -> None:
        self._run, self.stage, self._origin = run, stage, origin
        self.function = stage._function(run)
        self._key = run.key(stage) if stage._random else None
        self.simple = self._key is None and not stage.retries and stage.on_error == "raise"
        self.count, self._clock = run.count(stage), run.clock
        self.untimed = 0  # calls to come that `sampled` has already charged for

    def one(self, item: Any, number: int) -> Any:
        """The output for sample `number`, or DROP."""
        start = perf_counter()
        if self.simple:
            try:
                output = self.function(item)
            except Exception as error:
                raise self.blamed(error, number, item)  # noqa: B904
        else:
            output = self._guarded(item, number)
        own = perf_counter() - start
        self._clock.charged += own
        count = self.count
        count.seconds += own
        count.items += output is not DROP
        return output

    def sampled(self, item: Any, number: int) -> Any:
        """Like `one`. If the call was hardly slower than reading the clock, it stands for the next ones."""
        before = self.count.seconds
        output = self.one(item, number)
        own = self.count.seconds - before
        if self.simple and own < _QUICK_SECONDS:
            self.untimed = _UNTIMED_CALLS
            self.charge(own * _UNTIMED_CALLS, 0)
        return output

    def blamed(self, error: Exception, number: int, item: Any) -> Exception:
        return blame(error, label(self.stage), self._origin(number), item)

    def many(
        self, items: list[Any], numbers: Sequence[int], origin: Callable[[int], Origin] | None = None
    ) -> list[Any]:
        """The outputs of a stage that drops nothing."""
        if not self.simple:
            return [self.one(item, number) for item, number in zip(items, numbers)]
        start = perf_counter()
        function, left = self.function, iter(items)
        try:
            outputs = [function(item) for item in left]
        except Exception as error:
            place = -1 - length_hint(left)
            raise blame(error, label(self.stage), (origin or self._origin)(numbers[place]), items[place])  # noqa: B904
        self.charge(perf_counter() - start, len(outputs))
        return outputs

    def charge(self, seconds: float, outputs: int) -> None:
        self._clock.charged += seconds
        self.count.seconds += seconds
        self.count.items += outputs

    def _guarded(self, item: Any, number: int) -> Any:
        stage, attempt = self.stage, 0
        while True:
            try:
                if self._key is None:
                    output = self.function(item)
                else:
                    output = self.function(item, generator(self._key, number))
            except Exception as error:
                if attempt == stage.retries:
                    self._run.failed(stage, error, self._origin(number), item)
                    return DROP
                time.sleep(min(_FIRST_PAUSE * 2 ** min(attempt, 10), _LONGEST_PAUSE))
                attempt += 1
            else:
                if stage.on_error != "raise":
                    self._run.passed(stage)
                return output
