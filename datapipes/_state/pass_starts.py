"""What a wrapped iterable remembered when each of its passes began, so that a loader can read one again."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from datapipes._state import plain_data
from datapipes._state.memory import Memory, Snapshot

_OWN = "state_dict"  # the key of the source's own state in a snapshot
_MOST_LAPS = 64  # of a `cycle`. A resume that goes further back is left to the digest of the items


class Remembering:
    """Takes and restores snapshots of one object. Every loader that reads it shares this."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._memory = Memory({"source": source})
        self._first = self._own_state()

    def _own_state(self) -> str | None:
        """One with `set_epoch` is not asked: its state would be the end of an epoch that it has left."""
        kind = type(self.source)
        if hasattr(kind, "load_state_dict") and not hasattr(kind, "set_epoch"):
            with suppress(Exception):  # it has none yet, or none that can be stored
                return plain_data.dumps(self.source.state_dict())
        return None

    def snapshot(self) -> Snapshot:
        own = self._own_state()
        return self._memory.snapshot() | ({} if own is None or own == self._first else {_OWN: own})

    def restore(self, snapshot: Snapshot) -> None:
        self._memory.restore(snapshot)
        # A source that has loaded the end of a pass may go on from there, so it loads only what is missing.
        own = snapshot.get(_OWN, self._first)
        if own is not None and own != self._own_state():
            self.source.load_state_dict(plain_data.loads(own))


class PassStarts:
    """One loader's snapshots of a source in the present epoch, by the laps of the `cycle`s after it."""

    def __init__(self, remembering: Remembering) -> None:
        self._remembering = remembering
        self.by_lap: dict[str, Snapshot] = {}  # replaced, and never changed in place

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # only the training process reads the user's own object

    def note(self, lap: str = "") -> None:
        if lap not in self.by_lap:
            kept = list(self.by_lap.items())
            if len(kept) > _MOST_LAPS:
                del kept[kept[0][0] == ""]
            self.by_lap = dict([*kept, (lap, self._remembering.snapshot())])

    def begin(self, laps: tuple[int, ...]) -> None:
        """Call it before `iter(source)`. A lap that has begun before begins as it did then."""
        if (lap := ",".join(map(str, laps))) in self.by_lap:
            self._remembering.restore(self.by_lap[lap])
        self.note(lap)

    def stored(self) -> dict[str, Snapshot]:
        starts = self.by_lap if "" in self.by_lap else {"": self._remembering.snapshot(), **self.by_lap}
        return starts if any(starts.values()) else {}

    def load(self, stored: dict[str, Snapshot]) -> None:
        """The source is restored at once, so what the program sets before the first batch counts."""
        self._remembering.restore(stored.get("", {}))
        self.by_lap = {lap: snapshot for lap, snapshot in stored.items() if lap}
