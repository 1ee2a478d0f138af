"""WebDataset shards, read by index."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from datapipes._core.index import Fetch
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least
from datapipes._errors.errors import ChangedDataError, Failure
from datapipes._formats import tar
from datapipes._formats.index_file import Arrays, index_pieces, parse_index
from datapipes._formats.limits import MAX_MEMBER_BYTES
from datapipes._formats.tar_samples import group_members, repeated_member, split_name
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog, bounds_of
from datapipes._sources.indexed.indexing import UNSCANNED, Indexer
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.remote_spans import Spans
from datapipes._sources.indexed.shard_counts import ShardCounts
from datapipes._sources.indexed.spans import read_spans
from datapipes._sources.indexed.unpacked import UnpackedSource
from datapipes._store.chunk_cache import entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.members import Members, ranged
from datapipes._store.progress import Report
from datapipes._store.reading import CHUNK

_ABOUT_THE_SHARD = re.compile(rb"(\./)?__[^/\0]*__/")


class TarSource(UnpackedSource[dict[str, Any]]):
    """The samples in WebDataset shards, read by index. Shards may be compressed.

    A sample is the members of one tar file whose names agree up to the first dot, wherever in the file they
    are. It is a dict, as `decode()` takes it: `__key__`, and the bytes of each member under its extension,
    which is spelled as in the file unless `lowercase` is set. Hidden members and those without an extension
    are left out. The other arguments are as for `datapipes.Source`.

    >>> import io, tarfile, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with tarfile.open(f"{folder}/a.tar", "w") as shard:
    ...         for name in ("0.txt", "1.txt", "0.cls"):
    ...             shard.addfile(tarfile.TarInfo(name))
    ...     [list(sample) for sample in TarSource(folder)]
    [['__key__', '.txt', '.cls'], ['__key__', '.txt']]
    """

    _stage_name = "TarSource"
    _unit = "sample"
    _padding = 2048  # to the end of a block, and a header with its extension
    extensions = (".tar", ".tgz", ".tzst", ".txz", ".tbz2")

    def __init__(
        self,
        paths: Any,
        *,
        split: str | None = None,
        lowercase: bool = False,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, split=split, on_error=on_error, storage_options=storage_options)
        self._lowercase = lowercase
        self._max_member_bytes = at_least(0, "max_member_bytes", max_member_bytes)

    def _index_name(self) -> str:
        return "tar"

    def _indexer(self) -> Indexer:
        counts = ShardCounts()

        def count(file: DataFile) -> Arrays | None:
            if (found := counts.of(file)) is None:
                return None
            numbers = {
                COUNTS: np.int64(found),
                "plain sizes": np.int64(file.size),
                UNSCANNED: 1,
                "packed": True,
            }
            return {name: np.array([each]) for name, each in numbers.items()}

        return dataclasses.replace(super()._indexer(), count=count, is_outdated=_is_outdated)

    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> Any:
        """A shard that was only counted is scanned now that it has arrived, once for each machine."""
        file, members = catalog.file_of(chunk), None

        def pieces() -> Iterator[Any]:
            with open(path, "rb") as stream:
                return index_pieces(None, self._scan_plain(file, stream, lambda offset: None))

        if len(catalog.of_file(UNSCANNED, catalog.chunk_files.item(chunk))):
            name = entry_name("members", file.key)
            stored = parse_index(
                catalog.cache.open(name, pieces, lambda entry: Path(entry).read_bytes()), False
            )
            assert stored is not None
            if (found := int(stored.arrays[COUNTS][0])) != catalog.counts[chunk]:
                raise ChangedDataError(
                    f"{file.name} has {found:,} samples, and the sizes.json or _stats.json beside it says "
                    f"{catalog.counts[chunk]:,}. Store true counts with the source's build_index()."
                )
            members = {name: array.data for name, array in stored.arrays.items()}
        opened = super()._open_chunk(catalog, chunk, path)
        opened.members = members
        return opened

    def _is_plain(self, start: bytes) -> bool:
        return not tar.codec_of(start)

    def _unpack(self, name: str, stream: IO[bytes]) -> Iterator[Any]:
        read = tar.open_tar(name, stream, "*")
        return iter(lambda: read(CHUNK), b"")

    def _scan_plain(self, file: DataFile, stream: IO[bytes], report: Report) -> Arrays:
        """Each member's offset and size, in the order of the samples, and each sample's members' names."""
        samples = group_members(file.name, tar.scan(file.name, stream, report))
        names = ["\0".join(each.name for each in sample) for sample in samples]
        texts = [text.encode(errors="surrogateescape") for text in names]
        return {
            COUNTS: np.array([len(samples)], np.int64),
            "names": np.frombuffer(b"".join(texts), np.uint8),
            "name bounds": bounds_of(list(map(len, texts))),
            "member bounds": bounds_of(list(map(len, samples))),
            "starts": np.array([each.start for each in chain(*samples)], np.int64),
            "sizes": np.array([each.size for each in chain(*samples)], np.int64),
        }

    def _spans_of(self, chunks: OpenChunks, places: Places, numbers: Places) -> Spans:
        catalog = chunks.catalog
        firsts, lasts = _bounds(catalog, places, numbers, "member bounds", "starts")
        turns = np.repeat(np.arange(len(places)), lasts - firsts)
        members = np.arange(len(turns)) + (firsts - bounds_of(lasts - firsts)[:-1])[turns]
        starts, sizes = catalog["starts"][members], catalog["sizes"][members]
        are_read = sizes <= self._max_member_bytes
        if chunks.partly_read and len(sizes):
            bounds = _bounds(catalog, places, numbers, "name bounds", "names").T.tolist()
            names = [name for a, b in bounds if a < b for name in _names(catalog["names"].data[a:b])]
            are_read &= [self._extension(name) not in chunks.partly_read for name in names]
        return Spans(turns, numbers[turns], starts, starts + sizes * are_read)

    def _extension(self, name: str) -> str:
        extension = (split_name(name) or ("", ""))[1]
        return extension.lower() if self._lowercase else extension

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        catalog = chunks.catalog
        numbers = catalog.chunks_of(places)
        name_bounds = _bounds(catalog, places, numbers, "name bounds", "names")
        member_bounds = _bounds(catalog, places, numbers, "member bounds", "starts")
        rows = places - catalog.chunk_starts[numbers]
        samples = np.stack([numbers, rows, *name_bounds, *member_bounds], 1).tolist()
        joined = {name: catalog[name].data for name in ("names", "starts", "sizes")}
        archives: dict[int, Members] = {}

        def fetch(start: int, stop: int) -> list[Any]:
            items: list[Any] = []
            slots: list[tuple[dict[str, Any], str]] = []  # where the bytes of each member go
            opened: list[int] = []
            starts: list[int] = []
            sizes: list[int] = []
            if len(catalog[UNSCANNED]):
                chunks.prepare({sample[0] for sample in samples[start:stop]})
            for chunk, row, name_start, name_stop, first, last in samples[start:stop]:
                members = joined
                if first == last:
                    members = chunks[chunk].value.members
                    name_start, name_stop = members["name bounds"][row : row + 2]
                    first, last = members["member bounds"][row : row + 2]
                if (archive := archives.get(chunk)) is None:
                    archive = archives[chunk] = Members(catalog.file_of(chunk).name, self._max_member_bytes)
                names = _names(members["names"][name_start:name_stop])
                try:
                    sample = self._empty_sample(
                        archive, names, own_sizes := members["sizes"][first:last].tolist()
                    )
                except ValueError as error:
                    items.append(Failure(error))
                    continue
                items.append(sample)
                slots += [(sample, extension) for extension in sample if extension != "__key__"]
                opened += [chunk] * len(names)
                starts += members["starts"][first:last]
                sizes += own_sizes
            streams = []
            for turn, (sample, extension) in enumerate(slots if chunks.partly_read else ()):
                if extension in chunks.partly_read:
                    read = functools.partial(_read_part, chunks, opened[turn], starts[turn])
                    streams.append(
                        (sample, extension, ranged(sample["__key__"] + extension, sizes[turn], read))
                    )
                    sizes[turn] = 0
            for (sample, extension), data in zip(slots, read_spans(chunks, opened, starts, sizes)):
                sample[extension] = data
            for sample, extension, stream in streams:
                sample[extension] = stream
            return items

        return fetch

    def _empty_sample(self, archive: Members, names: list[str], sizes: list[int]) -> dict[str, Any]:
        """A sample's key and extensions. Raises `ValueError` for one that cannot be given whole."""
        sample: dict[str, Any] = {}
        for name, size in zip(names, sizes):
            parts = split_name(archive.path(name, size))
            assert parts is not None
            sample["__key__"], extension = parts[0], parts[1].lower() if self._lowercase else parts[1]
            if size == tar.MISSING:
                raise archive.refusal(name, tar.DANGLING)
            if extension in sample:
                raise repeated_member(name, archive.archive)
            sample[extension] = None
        return sample


def _names(stored: Any) -> list[str]:
    return str(stored, "utf-8", "surrogateescape").split("\0")


def _read_part(chunks: OpenChunks, chunk: int, offset: int, start: int, stop: int) -> bytes:
    return read_spans(chunks, [chunk], [offset + start], [stop - start])[0]


def _bounds(catalog: Catalog, places: Places, numbers: Places, bounds: str, array: str) -> Places:
    """Where each sample's part of a joined `array` begins, and where it ends. Both are 0 before a scan."""
    files, firsts = catalog.chunk_files[numbers], catalog.file_bounds(bounds)
    scanned = firsts[files + 1] > firsts[files]
    turns = (firsts[files] + places - catalog.chunk_starts[numbers])[scanned]
    found = np.zeros((2, len(places)), np.int64)
    found[:, scanned] = catalog[bounds][[turns, turns + 1],] + catalog.file_bounds(array)[files[scanned]]
    return found


def _is_outdated(arrays: Arrays) -> bool:
    """Links were once not followed, and a folder such as `__meta__` was a sample."""
    if "sizes" not in arrays:
        return False
    names, firsts = arrays["names"].tobytes(), arrays["name bounds"][:-1]
    odd = firsts[np.isin(arrays["names"][firsts], list(b"._"))].tolist()
    return bool((arrays["sizes"] < 0).any()) or any(_ABOUT_THE_SHARD.match(names, first) for first in odd)
