"""Finds the packets that a video's frames need, and reads little else.

A frame is decoded from the *key frame* before it onwards. Packets are stored in the order of decoding, which
differs from that of showing. A packet's `pts` is when its frame is shown, in ticks of the stream's clock, and
its `dts` when it is decoded. No count of frames is trusted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from datapipes._formats.containers import Ranges, packets_of
from datapipes._formats.limits import MAX_CONTENTS
from datapipes._formats.media_types import damaged

SLACK = 0.001  # seconds. Matroska rounds times to this
_MOST_REORDERED = 16  # frames that are decoded before one and shown after it, by H.264 and H.265
_SEEK_OVER_SECONDS = 1  # a shorter gap is read through
_NEVER = 2**60

Times = Callable[[float], Sequence[float]]  # for a video's duration, ascending seconds from its first frame
Run = tuple[list[Any], list[int]]  # packets that follow each other, and the ticks that they are read for


class VideoPackets:
    """`origin` is the first frame's tick. `timed` is False where `pts` is missing or wrong, as in AVI."""

    def __init__(self, file: Ranges, container: Any, stream: Any) -> None:
        self._file, self._container, self._stream = file, container, stream
        self._kind, self._tick = container.format.name.partition(",")[0], float(stream.time_base)
        self.timed = self._kind != "avi"
        self.rate = float(stream.average_rate or 1 / SLACK)
        self.frame_ticks = max(1, round(1 / self.rate / self._tick))
        self.may_reorder = stream.codec_context.codec.canonical_name not in ("vp8", "vp9", "av1")
        if (first := next(packets_of(file, container, stream), None)) is None:
            raise damaged("it has no frame")
        # An MP4 file that was cut without recoding starts with frames that are not shown.
        self.origin: int = (stream.start_time or 0) if first.is_discard else self._time(first)
        self._first: int = self._time(first)
        self._delay: int = self._first - first.dts if self._kind == "mov" else 0  # its index holds `dts`
        self._reordered = _MOST_REORDERED * self.may_reorder
        if self._kind == "matroska" and self.may_reorder and first.is_keyframe:  # it stores no `dts`
            stream.codec_context.decode(first)
            self._reordered = max(1, stream.codec_context.reorder_depth)

    def runs(self, times: Times) -> list[Run]:
        """The ticks of `times`, with the packets that they need. Those of an AVI file are not read here."""
        duration = self._stated_duration()
        while True:
            ticks = [self.origin + math.floor((time + SLACK) / self._tick) for time in times(duration)]
            if not self.timed:
                return [([], ticks)]
            runs = [(self._read(part[0], part[-1]), part) for part in self._divided(ticks)]
            if (end := self._end(runs[-1][0])) > ticks[-1] or self._seconds(end) > duration - 2 * SLACK:
                return runs
            duration = self._seconds(end)  # the header has overstated it

    def from_the_start(self) -> Iterator[Any]:
        return itertools.dropwhile(lambda packet: not packet.is_keyframe, self._from(self._first))

    def _from(self, tick: int) -> Iterator[Any]:
        self._container.seek(tick, stream=self._stream)
        return packets_of(self._file, self._container, self._stream)

    def _time(self, packet: Any) -> int:
        if (time := packet.pts if self.timed else packet.dts) is None:
            raise damaged("a frame has no time")
        return int(time)

    def _seconds(self, tick: int) -> float:
        return max(0, tick - self.origin) * self._tick

    def _end(self, packets: list[Any]) -> int:
        last = max(packets, key=self._time)
        return self._time(last) + int(last.duration or self.frame_ticks)

    def _stated_duration(self) -> float:
        """From the header, unless it has none or the index goes on after it."""
        stated = (self._stream.duration or 0) * self._tick if self._kind == "mov" else 0
        if self._kind == "matroska":
            stated, origin = (self._container.duration or 0) / 1e6, self.origin * self._tick
            stated -= origin if stated > origin else 0  # writers differ in whether it counts from 0
            self._from(self._first)  # which loads the index
        entries = self._stream.index_entries
        backwards = (entries[number] for number in reversed(range(len(entries))))
        last = next((entry.timestamp for entry in backwards if not entry.is_discard), self.origin)
        if self._seconds(last) < stated:
            return float(stated)
        return self._seconds(self._end(self._read(_NEVER, _NEVER)))

    def _divided(self, ticks: list[int]) -> list[list[int]]:
        """A new part starts where a seek passes over enough to pay."""
        entries, parts = self._stream.index_entries, [ticks[:1]]
        for before, tick in itertools.pairwise(ticks):
            key = entries.search_timestamp(tick - self._delay)
            if key >= 0 and (entries[key].timestamp - before) * self._tick > _SEEK_OVER_SECONDS:
                parts.append([])
            parts[-1].append(tick)
        return parts

    def _read(self, first: int, last: int) -> list[Any]:
        """From a key frame that is shown by `first`, past all the frames that are shown by `last`."""
        back = 0
        while True:
            rest = self._from(target := max(first - back, self._first))
            self._expect(target, last)
            packets = list(itertools.islice(rest, 1))
            if target == self._first or any(
                each.is_keyframe and self._time(each) <= first for each in packets
            ):
                break
            back = 2 * back + math.ceil(0.1 / self._tick)
        if not packets:
            raise damaged("it has no frame")
        later = size = 0
        for packet in rest:
            packets.append(packet)
            later += self._time(packet) > last
            if later > self._reordered or (self._kind == "mov" and packet.dts > last):
                break
            if (size := size + packet.size) > MAX_CONTENTS:
                raise ValueError(f"The frames need more than the limit of {MAX_CONTENTS:,} bytes of packets.")
        return packets

    def _expect(self, first: int, last: int) -> None:
        """Fetch a run in one read. Matroska's index has only key frames, so there its end is estimated."""
        entries = self._stream.index_entries
        key = entries.search_timestamp(first - self._delay)
        if 0 <= key <= (number := entries.search_timestamp(last, any_frame=True)):
            before, after = entries[number], entries[min(number + 1, len(entries) - 1)]
            share = min(1, (last - before.timestamp) / max(1, after.timestamp - before.timestamp))
            stop = after.pos + after.size if after.size else before.pos + share * (after.pos - before.pos)
            self._file.fetch(entries[key].pos, int(stop))
