"""WebDataset shards, read by index."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import numpy as np

from datapipes._core.index import Fetch
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Failure
from datapipes._formats import tar
from datapipes._formats.index_file import Arrays
from datapipes._formats.limits import MAX_MEMBER_BYTES
from datapipes._formats.tar_samples import group_members, repeated_member, split_name
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog, bounds_of
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.spans import read_spans
from datapipes._sources.indexed.unpacked import UnpackedSource
from datapipes._store.data_file import DataFile
from datapipes._store.members import Members
from datapipes._store.progress import Report
from datapipes._store.reading import CHUNK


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
    extensions = (".tar", ".tgz", ".tzst", ".txz", ".tbz2")

    def __init__(
        self,
        paths: Any,
        *,
        lowercase: bool = False,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, on_error=on_error, storage_options=storage_options)
        self._lowercase = lowercase
        self._max_member_bytes = at_least(0, "max_member_bytes", max_member_bytes)

    def _index_name(self) -> str:
        return "tar"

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

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        catalog = chunks.catalog
        numbers = catalog.chunks_of(places)
        name_spans = _spans(catalog, places, numbers, "name bounds", "names")
        member_spans = _spans(catalog, places, numbers, "member bounds", "starts")
        samples = list(zip(numbers.tolist(), *name_spans, *member_spans))
        all_names, all_starts, all_sizes = (catalog[name].data for name in ("names", "starts", "sizes"))
        archives: dict[int, Members] = {}

        def fetch(start: int, stop: int) -> list[Any]:
            items: list[Any] = []
            slots: list[tuple[dict[str, Any], str]] = []  # where the bytes of each member go
            opened: list[int] = []
            starts: list[int] = []
            sizes: list[int] = []
            for chunk, name_start, name_stop, first, last in samples[start:stop]:
                if (archive := archives.get(chunk)) is None:
                    archive = archives[chunk] = Members(catalog.file_of(chunk).name, self._max_member_bytes)
                names = str(all_names[name_start:name_stop], "utf-8", "surrogateescape").split("\0")
                try:
                    sample = self._empty_sample(archive, names, own_sizes := all_sizes[first:last].tolist())
                except ValueError as error:
                    items.append(Failure(error))
                    continue
                items.append(sample)
                slots += [(sample, extension) for extension in sample if extension != "__key__"]
                opened += [chunk] * len(names)
                starts += all_starts[first:last]
                sizes += own_sizes
            for (sample, extension), data in zip(slots, read_spans(chunks, opened, starts, sizes)):
                sample[extension] = data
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


def _spans(catalog: Catalog, places: Places, numbers: Places, bounds: str, array: str) -> list[list[int]]:
    """Where each sample's part of a joined `array` begins, and where it ends."""
    turns = places + numbers  # each chunk has one bound more than it has samples
    offsets = catalog.file_bounds(array)[catalog.chunk_files[numbers]]
    return [(catalog[bounds][turns + step] + offsets).tolist() for step in (0, 1)]
