"""Mosaic's MDS shards, read by index. A chunk is a shard."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._core.context import ReadContext
from datapipes._core.index import Fetch
from datapipes._core.skips import OnError
from datapipes._errors.errors import Failure
from datapipes._formats import mds
from datapipes._formats.index_file import Arrays
from datapipes._formats.schemas import check_same_columns, chosen_columns
from datapipes._random.permutation import Places
from datapipes._samples.copying import shallow_copy
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.finding import Found, Listed, below_shared, is_http, list_paths
from datapipes._sources.indexed.one_dataset import check_each_once
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.spans import SpanSource, read_spans
from datapipes._sources.indexed.splits import ALL, in_split
from datapipes._store.chunk_cache import Pieces, entry_name
from datapipes._store.codecs import codec_by_name, decompressed, plain_name
from datapipes._store.data_file import DataFile, data_file, sibling_path
from datapipes._store.errors import unreadable
from datapipes._store.progress import Report
from datapipes._store.reading import chunks as pieces_of
from datapipes._store.side_by_side import on_threads


@dataclasses.dataclass(slots=True, eq=False)
class _ShardFile(DataFile):
    shard: mds.Shard = dataclasses.field(kw_only=True)


class MdsSource(SpanSource[dict[str, Any]]):
    """The samples of Mosaic's MDS shards as dicts, read by index. Shards may be compressed.

    Values are those of Mosaic's own reader, except that a JPEG or PNG image stays bytes, for `decode_image`.

    Args:
        paths: a folder with an `index.json`, or with folders that have one; or a list of folders.
        columns: those to give.
        allow_pickle: read columns of the encoding `pkl`, which can run any code that their writer chose.

    The other arguments are as for `datapipes.Source`.

    >>> pipe = MdsSource("s3://bucket/corpus", split="train").shuffle(chunks=16)  # nothing is read yet
    """

    _stage_name = "MdsSource"
    _unit = "sample"
    extensions = (".mds",)

    def __init__(
        self,
        paths: Any,
        columns: Sequence[str] | None = None,
        *,
        split: str | None = None,
        allow_pickle: bool = False,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, split=split, on_error=on_error, storage_options=storage_options)
        self._columns = chosen_columns(columns)
        self._allow_pickle = allow_pickle

    def _find(self) -> Found:
        paths = [self._of_http_folder(path) if is_http(path) else path for path in self._paths]
        found = Found([], [])
        for listed in list_paths(paths, self._options):
            files = _shard_files(listed, None if is_http(listed.path) else self._split, self._options)
            found.files.extend(files)
            found.names.extend(below_shared([plain_name(file.name).partition(".mds")[0] for file in files]))
        check_each_once(found.files, packed_twins=True)
        kinds = {_shard(file).columns: file for file in reversed(found.files)}  # the first file of each
        check_same_columns({file.name: list(_encodings(file)) for file in kinds.values()}, self._columns)
        for file in kinds.values():
            self._decoder(file)
        return found

    def _of_http_folder(self, url: str) -> str:
        """HTTP cannot list, so a split must be the name of a folder."""
        path, mark, query = url.partition("?")
        split = "" if self._split in (None, ALL) else f"{self._split}/"
        return url if path.endswith(mds.INDEX) else f"{path.rstrip('/')}/{split}{mds.INDEX}{mark}{query}"

    def _decoder(self, file: DataFile) -> mds.Decode:
        wanted = self._columns or list(_encodings(file))
        return mds.sample_decoder(file.name, _shard(file).columns, wanted, self._allow_pickle)

    def _index_name(self) -> str:
        return "mds"

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """The bounds of the samples. Those of a compressed shard are read once it has been unpacked."""
        count, packed = _shard(file).samples, codec_by_name(file.path) is not None
        head = b"" if packed else file.read(0, 4 * (count + 2))
        bounds = np.zeros(0, "<u4") if packed else _checked_bounds(file, head)
        return {COUNTS: np.array([count], np.int64), "bounds": bounds, "packed": np.array([packed])}

    def _ranged(self, catalog: Catalog) -> NDArray[np.bool_]:
        return super()._ranged(catalog) & ~catalog["packed"]

    def _cached_sizes(self, catalog: Catalog) -> Places:
        sizes = np.array([_shard(file).plain_size for file in catalog.files], np.int64)
        return np.where(catalog["packed"], sizes, super()._cached_sizes(catalog))

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        file = catalog.files[chunk]
        if (codec := codec_by_name(file.path)) is None:
            return super()._entry(catalog, chunk)

        def pieces() -> Iterator[Any]:
            with file.unchanged(), file.stream() as stream:
                plain = decompressed(file.name, stream, codec)
                _checked_bounds(file, head := plain.read(4 * (_shard(file).samples + 2)))
                yield head
                yield from pieces_of(plain)

        return entry_name("plain", "mds", file.key), pieces

    def _extents(self, catalog: Catalog, places: Places) -> tuple[Places, Places]:
        """For a sample of a compressed shard, where its bounds are."""
        numbers = catalog.chunks_of(places)
        rows, plain = places - catalog.chunk_starts[numbers], ~catalog["packed"][numbers]
        starts, stops = 4 + 4 * rows, 12 + 4 * rows
        turns = (catalog.file_bounds("bounds")[numbers] + rows)[plain]
        starts[plain], stops[plain] = catalog["bounds"][turns], catalog["bounds"][turns + 1]
        return starts, stops

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        catalog, (first, last) = chunks.catalog, self._extents(chunks.catalog, places)
        shards = catalog.chunks_of(places)
        packed = catalog["packed"][shards]
        decoder = functools.cache(lambda number: self._decoder(catalog.files[number]))

        def fetch(start: int, stop: int) -> list[Any]:
            numbers, starts, stops = shards[start:stop], first[start:stop].copy(), last[start:stop].copy()
            if len(turns := np.flatnonzero(packed[start:stop])):
                pairs = read_spans(chunks, numbers[turns].tolist(), starts[turns].tolist(), [8] * len(turns))
                starts[turns], stops[turns] = np.frombuffer(b"".join(pairs), "<u4").reshape(-1, 2).T
            samples: list[Any] = []
            spans = read_spans(chunks, listed := numbers.tolist(), starts.tolist(), (stops - starts).tolist())
            for number, data in zip(listed, spans):
                try:
                    samples.append(decoder(number)(data))
                except (ValueError, IndexError, ArithmeticError, RecursionError, struct.error) as error:
                    samples.append(Failure(error))
            return samples

        return fetch

    def fields(self) -> dict[str, str]:
        encodings = _encodings(self._found().files[0])
        return {name: encodings[name] for name in self._columns or encodings}

    def _narrowed(self, names: list[str], ctx: ReadContext) -> MdsSource:
        twin, columns = shallow_copy(self), _encodings(self._found().files[0])
        twin._columns = [own for own in columns if any(f"{name}.".startswith(f"{own}.") for name in names)]
        return twin if twin._columns else self


def _shard(file: Any) -> mds.Shard:
    return file.shard


def _encodings(file: DataFile) -> dict[str, str]:
    return {name: encoding for name, encoding, _ in _shard(file).columns}


def _checked_bounds(file: DataFile, head: bytes) -> NDArray[Any]:
    shard = _shard(file)
    numbers = np.frombuffer(head[: len(head) // 4 * 4], "<u4")
    sound = len(numbers) == shard.samples + 2 and numbers[0] == shard.samples
    if not (sound and numbers[-1] == shard.plain_size and (numbers[1:-1] <= numbers[2:]).all()):
        raise unreadable(file.name, f"it is not the shard that its {mds.INDEX} describes")
    return numbers[1:]


def _shard_files(listed: Listed, split: str | None, options: dict[str, Any]) -> list[DataFile]:
    """The shards that the outermost indexes name. One index may have been merged from those below it."""
    folders = [
        path.removesuffix(mds.INDEX) for path in listed.visible() if os.path.basename(path) == mds.INDEX
    ]
    if not folders:
        raise FileNotFoundError(f"There is no {mds.INDEX} of MDS shards at {listed.name}. Pass their folder.")
    shards, known = [], set(folders)
    for folder in folders:
        if not any(folder[:end] in known for end in range(len(folder))):
            index = listed.file(folder + mds.INDEX)
            shards += [
                (folder, index, each) for each in mds.parse_index(index.name, b"".join(index.pieces()))
            ]
    if not shards:
        raise ValueError(f"The {mds.INDEX} at {listed.name} names no shard.")
    paths = [folder + next(iter(shard.sizes)) for folder, _, shard in shards]
    kept = in_split(listed.name, paths, split or (ALL if listed.pattern else None), listed.folder or "")

    def file_of(entry: tuple[str, DataFile, mds.Shard]) -> DataFile:
        folder, index, shard = entry
        # Mosaic's writer keeps only the compressed file, and its reader only the plain one.
        for name, size in reversed(shard.sizes.items()) if listed.folder is None else shard.sizes.items():
            try:
                if listed.folder is not None and not listed.pattern:
                    file = listed.file(folder + name)
                else:
                    file = data_file(sibling_path(index.path, re.sub("[{}]", r"\g<0>\g<0>", name)), options)
            except (KeyError, FileNotFoundError):
                continue
            if file.size != size:
                raise unreadable(
                    file.name, f"its {mds.INDEX} promises {size:,} bytes, and it has {file.size:,}"
                )
            if codec_by_name(name) is None and not name.endswith(".mds"):
                raise ValueError(f"{file.name} has a compression that is not known. Write it with 'zstd'.")
            return _ShardFile(file.path, file.name, file.status, file.storage, shard=shard)
        raise FileNotFoundError(f"{index.name} names the shard {name}, which is missing. Fetch it.")

    wanted = [entry for entry, keep in zip(shards, kept) if keep]
    return list(on_threads(file_of, wanted, "://" in listed.path))
