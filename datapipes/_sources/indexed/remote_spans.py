"""Reads spans of plain remote files, in one of two ways that a pass chooses by its order.

Where the files that are in use together fit in the cache, they are fetched in *blocks*, and stay for later
epochs. Otherwise just the spans are fetched, and those of items that come in a row wait in a *pack*.
Whatever has not been foreseen, such as the first batch, is read by range at once.
"""

from __future__ import annotations

import functools
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import Catalog, bounds_of
from datapipes._store.chunk_cache import ChunkCache, entry_name, touch
from datapipes._store.data_file import DataFile, read_ranges
from datapipes._store.errors import unreadable
from datapipes._store.read_ahead import USABLE, Demand, Ranks, Want, bytes_at_a_time
from datapipes._store.reading import READ_ONLY, pread
from datapipes._store.side_by_side import on_threads

# Object stores give their best for requests of about this size.
BLOCK = 8 << 20
_PACK_BYTES, _PACK_REQUESTS = 4 << 20, 64
# A request costs about as much processor time as so many bytes of a body. Smaller loose files go in packs.
_REQUEST_BYTES = 1 << 18
# Blocks, which also serve later epochs, may cost so many times what the ranges would.
_WORTH_BLOCKS = 1.1
# Ranges of blocks that are on their way are fetched twice, so a process stops at this share of those in use.
_TWICE, _TWICE_FOR_A_REQUEST = 0.01, 1 << 14
_TOUCH_SECONDS = 0.1  # how often the cache hears which entries are in use

# Of one entry of the cache: the span that each part belongs to, its offset there, and its size.
_Parts = list[tuple[int, int, int]]


class Spans(NamedTuple):
    """Parts of files, in the order of their items."""

    turns: Places  # the item that each belongs to
    chunks: Places
    starts: Places
    stops: Places


def block_want(file: DataFile, number: int) -> Want:
    assert file.storage is not None
    start, stop = number * BLOCK, min((number + 1) * BLOCK, file.size)
    pieces = functools.partial(file.storage.pieces, file.path, start, stop, file.status)
    return Want(entry_name("range", file.key, start, stop), stop - start, pieces)


def read_entry(cache: ChunkCache, want: Want, parts: _Parts) -> list[bytes]:
    """Parts of an entry, which is made if it is missing."""
    return cache.open(want.name, want.pieces, lambda path: _read(path, parts))


def _read(path: str, parts: _Parts) -> list[bytes]:
    descriptor = os.open(path, READ_ONLY)
    try:
        data = [pread(descriptor, size, offset) for _, offset, size in parts]
    finally:
        os.close(descriptor)
    if sum(map(len, data)) != sum(size for _, _, size in parts):
        raise unreadable(path, "this entry of the cache is damaged, so delete it")
    return data


class RemoteFiles:
    """What all passes over a source share. `ranged` says which chunks are read so.

    A gap of `padding` bytes between two spans holds no other item, such as the header of a tar member.
    """

    def __init__(self, catalog: Catalog, ranged: Any, padding: int) -> None:
        self.catalog, self.ranged, self.padding = catalog, ranged, padding
        sizes = np.array([file.size for file in catalog.files], np.int64)
        files = catalog.chunk_files
        self.chunk_sizes = sizes[files] // np.diff(catalog.first_chunks)[files] * ranged
        self.size = int(self.chunk_sizes.sum())
        self.first_blocks = bounds_of(-(-sizes // BLOCK))  # of each file. Blocks are numbered through all
        self.chunk_blocks = self.first_blocks[files]
        self.are_loose = bool((catalog.counts <= 1).all()) and self.size < _REQUEST_BYTES * len(files)
        self.block = functools.lru_cache(1 << 14)(self._block)

    def _block(self, number: int) -> Want:
        file = int(self.first_blocks.searchsorted(number, "right")) - 1
        return block_want(self.catalog.files[file], number - int(self.first_blocks[file]))

    def merged(self, chunks: Places, starts: Places, stops: Places) -> tuple[list[Any], Places, Places]:
        """The ranges to ask for, and for each span its range and its offset in that."""
        files = self.catalog.chunk_files[chunks]
        shift = self.first_blocks[files] * BLOCK  # lays the files end to end
        order = np.argsort(starts + shift, kind="stable")
        first, last, files = (starts + shift)[order], (stops + shift)[order], files[order]
        ends = np.maximum.accumulate(last)
        # A wider gap is worth a request, or its items would be fetched twice.
        apart = first[1:] - ends[:-1] > self.padding + (last - first)[1:] // 16
        opens = np.append(True, apart | (files[1:] != files[:-1]))
        heads, which = np.flatnonzero(opens), np.empty(len(order), np.int64)
        which[order] = np.cumsum(opens) - 1
        begins = starts[order][heads]
        lengths = ends[np.append(heads[1:], len(order)) - 1] - first[heads]
        named = map(self.catalog.files.__getitem__, files[heads].tolist())
        return list(zip(named, begins.tolist(), (begins + lengths).tolist())), which, starts - begins[which]


class RemoteSpans:
    """One pass over `RemoteFiles`. Unless it reads `whole_items`, blocks would be mostly wasted."""

    def __init__(self, files: RemoteFiles, whole_items: bool) -> None:
        self._files, self._cache, self.ranged = files, files.catalog.cache, files.ranged
        self._may_use_blocks = whole_items and not files.are_loose
        self._by_blocks = self._may_use_blocks and files.size <= USABLE * self._cache.limit
        self._in_use, self._fetched_twice = files.size, 0
        self._folder, self._touched = self._cache.chunk_path(""), 0.0
        self._packed: dict[tuple[int, int], tuple[Want, int, int]] = {}  # by chunk and start: offset, size

    def plan(self, spans: Spans, room: float, ranks: Ranks, probes: float) -> Demand:
        files, items = self._files, np.flatnonzero(np.diff(spans.turns, prepend=-1))
        self._in_use = bytes_at_a_time(spans.chunks[items], files.chunk_sizes)
        by_range = probes * (int((spans.stops - spans.starts).sum()) + len(items) * _REQUEST_BYTES // 4)
        # If all chunks are in use at once, every machine would fetch all blocks. Otherwise they divide them.
        by_range *= ranks.here if 2 * self._in_use > files.size else ranks.in_all
        fits = min(files.size, 2 * ranks.here * self._in_use) <= room
        self._by_blocks = fits and _WORTH_BLOCKS * by_range >= files.size and self._may_use_blocks
        return Demand(self._in_use, files.size) if self._by_blocks else Demand(0, 0)

    def wants(self, spans: Spans, known: set[Any]) -> Iterator[tuple[int, Want]]:
        """Each entry, and the first item that needs it."""
        spans = Spans(
            *(each[self._files.ranged[spans.chunks] & (spans.stops > spans.starts)] for each in spans)
        )
        if len(spans.turns):
            yield from self._blocks(spans, known) if self._by_blocks else self._packs(spans)

    def _blocks(self, spans: Spans, known: set[Any]) -> Iterator[tuple[int, Want]]:
        base = self._files.chunk_blocks[spans.chunks]
        firsts, lasts = base + spans.starts // BLOCK, base + (spans.stops - 1) // BLOCK
        chosen = np.union1d(np.unique(firsts, return_index=True)[1], np.flatnonzero(lasts > firsts))
        for turn, first, last in zip(*(each[chosen].tolist() for each in (spans.turns, firsts, lasts))):
            for number in range(first, last + 1):
                if ("block", number) not in known:
                    known.add(("block", number))
                    yield turn, self._files.block(number)

    def _packs(self, spans: Spans) -> Iterator[tuple[int, Want]]:
        most = max(1, min(_PACK_BYTES, self._cache.limit // 64))
        sizes, gaps = spans.stops - spans.starts, spans.starts[1:] - spans.stops[:-1]
        follows = (
            (spans.chunks[1:] == spans.chunks[:-1]) & (gaps >= -sizes[1:]) & (gaps <= self._files.padding)
        )
        weights = np.maximum(sizes, ~np.append(False, follows) * (most // _PACK_REQUESTS))
        cuts = np.flatnonzero(np.diff((np.cumsum(weights) - weights) // most, prepend=-1)).tolist()
        for first, last in zip(cuts, [*cuts[1:], len(sizes)]):
            if sizes[first:last].sum() <= self._cache.limit // 8:
                yield int(spans.turns[first]), self._pack(*(each[first:last] for each in spans[1:]))

    def _pack(self, chunks: Places, starts: Places, stops: Places) -> Want:
        ranges, which, offsets = self._files.merged(chunks, starts, stops)
        bounds = bounds_of([stop - start for _, start, stop in ranges])
        keys = list(zip(chunks.tolist(), starts.tolist()))

        def forget() -> None:
            for key in keys:
                if key in self._packed and self._packed[key][0] is want:
                    del self._packed[key]

        versions = [file.key for file in dict.fromkeys(file for file, _, _ in ranges)]
        name = entry_name("pack", versions, [(file.path, start, stop) for file, start, stop in ranges])
        want = Want(name, int(bounds[-1]), lambda: read_ranges(ranges), forget, len(ranges))
        for key, offset, size in zip(keys, (bounds[which] + offsets).tolist(), (stops - starts).tolist()):
            self._packed.setdefault(key, (want, offset, size))
        return want

    def read(self, chunks: list[int], starts: list[int], sizes: list[int]) -> list[bytes]:
        entries = (self._in_blocks if self._by_blocks else self._in_packs)(chunks, starts, sizes)
        found: dict[str, list[bytes]] = {}
        for want, parts in entries:
            with suppress(FileNotFoundError, NotADirectoryError):
                found[want.name] = _read(self._folder + want.name, parts)
        if time.monotonic() - self._touched > _TOUCH_SECONDS:
            self._touched = time.monotonic()
            for name in found:
                touch(self._folder + name)
        awaited = [each for each in entries if each[0].name not in found and not self._hurries(*each)]
        made = on_threads(lambda each: read_entry(self._cache, *each), awaited, threads=16)
        found.update(zip([want.name for want, _ in awaited], list(made)))
        data = [b""] * len(chunks)
        for want, parts in entries:
            for (turn, _, _), part in zip(parts, found.get(want.name, ())):
                data[turn] += part
        if left := [turn for turn, size in enumerate(sizes) if len(data[turn]) < size]:
            numbers, firsts, lengths = (np.array(each, np.int64)[left] for each in (chunks, starts, sizes))
            ranges, which, offsets = self._files.merged(numbers, firsts, firsts + lengths)
            self._fetched_twice += int(lengths.sum()) + len(ranges) * _TWICE_FOR_A_REQUEST
            fetched = read_ranges(ranges)
            for turn, number, offset in zip(left, which.tolist(), offsets.tolist()):
                data[turn] = fetched[number][offset : offset + sizes[turn]]
        return data

    def _hurries(self, want: Want, parts: _Parts) -> bool:
        """Whether to fetch these parts of a missing block by range, and not to wait for all of it."""
        is_large = want.size > max(_REQUEST_BYTES, 2 * sum(size for _, _, size in parts))
        return self._by_blocks and is_large and self._fetched_twice <= _TWICE * self._in_use

    def _in_packs(self, chunks: list[int], starts: list[int], sizes: list[int]) -> list[tuple[Want, _Parts]]:
        packs: dict[Want, _Parts] = defaultdict(list)
        for turn, (chunk, start, size) in enumerate(zip(chunks, starts, sizes)):
            if (found := self._packed.get((chunk, start))) is not None and size <= found[2]:
                packs[found[0]].append((turn, found[1], size))
        return list(packs.items())

    def _in_blocks(self, chunks: list[int], starts: list[int], sizes: list[int]) -> list[tuple[Want, _Parts]]:
        """In the order of the blocks, so that the parts of a span that crosses some can be joined."""
        blocks: dict[int, _Parts] = defaultdict(list)
        firsts = self._files.chunk_blocks[chunks].tolist()
        for turn, (first, start, size) in enumerate(zip(firsts, starts, sizes)):
            number, offset = first + start // BLOCK, start % BLOCK
            while offset + size > BLOCK:
                blocks[number].append((turn, offset, BLOCK - offset))
                number, offset, size = number + 1, 0, offset + size - BLOCK
            if size:
                blocks[number].append((turn, offset, size))
        return [(self._files.block(number), blocks[number]) for number in sorted(blocks)]
