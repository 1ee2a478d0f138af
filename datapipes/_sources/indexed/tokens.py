"""Token files as windows or as documents."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from datapipes._core.context import ReadContext
from datapipes._core.index import Fetch, FetchBatch
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Origin
from datapipes._formats.index_file import Arrays
from datapipes._formats.token_files import NPY_HEADER_SIZE, checked_idx_dtype, document_bounds, header_layout
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate
from datapipes._samples.gathering import empty_batch
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.finding import Found
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.remote_spans import Spans
from datapipes._sources.indexed.spans import SpanSource, are_mapped, join_spans, read_spans, take_spans
from datapipes._store.codecs import codec_by_name, plain_name
from datapipes._store.data_file import DataFile, data_file, sibling_path
from datapipes._store.progress import Report
from datapipes._store.read_ahead import never_loaded
from datapipes._store.side_by_side import on_threads

# A chunk is the items that begin within so many tokens of a file. `shuffle(chunks=)` depends on it for ever.
CHUNK_TOKENS = 1 << 25
_AHEAD = 1 << 17  # tokens of local windows that are loaded together

# Gives the tokens of some of the selected items, one after another, in any integer dtype.
_Load = Callable[[int, int], NDArray[Any]]


class TokenSource(SpanSource[torch.Tensor]):
    """Token files, read by index as int64 tensors.

    With `length`, an item is a window of that many tokens of a `.bin` or `.npy` file. A window begins every
    `stride` tokens, by default `length`, and never crosses the end of a file. Without `length`, an item is a
    document of a `.bin` file that has Megatron's `.idx` beside it.

    `dtype` is needed only for a file with no header, no `.idx` and no `.metadata` of datatrove. `paths` and
    `storage_options` are as for `datapipes.Source`.

    >>> import numpy, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     numpy.arange(7, dtype="uint16").tofile(f"{folder}/a.bin")
    ...     list(TokenSource(folder, "uint16", length=4, stride=3))
    [tensor([0, 1, 2, 3]), tensor([3, 4, 5, 6])]
    """

    _stage_name = "TokenSource"
    _gathers = True
    extensions = (".bin", ".npy", ".ds")

    def __init__(
        self,
        paths: Any,
        dtype: DTypeLike | torch.dtype | None = None,
        length: int | None = None,
        stride: int | None = None,
        *,
        split: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, split=split, storage_options=storage_options)
        self._dtype = None if dtype is None else integer_dtype(dtype)
        if length is None and stride is not None:
            raise ValueError(f"stride={stride!r} is the step between windows. Pass length= too, or neither.")
        self._length = None if length is None else at_least(1, "length", length)
        self._stride = self._length if stride is None else at_least(1, "stride", stride)

    def document_lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each item, as a read-only array. It loads no token.

        The array is mapped from the index, so all processes of a machine share its memory.
        """
        catalog = self._catalog()
        if self._length is not None:
            return np.broadcast_to(np.int64(self._length), len(self))
        lengths = self._of_chosen(catalog["lengths"]).view()
        lengths.flags.writeable = False
        return lengths

    def _lengths_key(self) -> object:
        """All that decides `document_lengths()`."""
        return self._items_key(), self._settings()

    def _settings(self) -> list[Any]:
        return [] if self._length is None else [self._length, self._stride]

    def _origin(self, catalog: Catalog, place: int) -> Origin:
        file, number = catalog.in_file(place)
        return file.name, "document" if self._length is None else "window", number

    def _may_be_empty(self, file: DataFile) -> bool:
        return not plain_name(file.path).endswith(".npy")

    def _find(self) -> Found:
        files, names = super()._find()
        return Found(list(on_threads(self._with_idx, files, any(file.is_remote for file in files))), names)

    def _with_idx(self, file: DataFile) -> DataFile:
        if codec_by_name(file.path) or plain_name(file.path).endswith(".idx"):
            raise ValueError(f"{file.name} holds no plain tokens. Pass uncompressed .bin or .npy files.")
        path = sibling_path(file.path, "{stem}.idx")
        if not plain_name(file.path).endswith(".npy"):
            with suppress(FileNotFoundError, PermissionError):  # S3 may say the latter of a missing key
                return dataclasses.replace(file, partner=data_file(path, self._options))
        if self._length is None:
            raise FileNotFoundError(
                f"{file.name} has no .idx file beside it to say where its documents are. Put that there, "
                "or pass length= for windows of tokens."
            )
        return file

    def _index_name(self) -> str | None:
        if self._length is not None:
            return None
        return "documents" if self._dtype is None else f"documents-{self._dtype.name}"

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """For each chunk its dtype and its span of bytes; for each document its offset and length."""
        dtype, offset = self._layout(file)
        arrays: Arrays = {}
        if self._length is None or self._stride is None:
            assert file.partner is not None
            with file.partner.unchanged(), file.partner.stream() as stream:
                bounds = document_bounds(file.partner.name, stream.read(), file.size)
            arrays = {"starts": bounds[:-1] * dtype.itemsize, "lengths": np.diff(bounds)}
            cuts = bounds[:-1].searchsorted(np.arange(0, bounds[-1] + 1, CHUNK_TOKENS))
            cuts = np.unique(np.append(cuts, len(bounds) - 1))
            first, last = bounds[cuts[:-1]], bounds[cuts[1:]]
        else:
            tokens = (file.size - offset) // dtype.itemsize
            windows = max(0, (tokens - self._length) // self._stride + 1)
            ends_corpus = file is self._found().files[-1] and file is not self._found().files[0]
            if tokens and not windows and not ends_corpus:
                raise ValueError(
                    f"{file.name} has {tokens:,} tokens, fewer than a window of {self._length:,}, and would "
                    "give nothing. Join short files, as write_tokens() does, or leave them out."
                )
            cuts = -(-np.arange(0, tokens + 1, CHUNK_TOKENS) // self._stride)
            cuts = np.unique(np.append(np.minimum(cuts, windows), windows))
            first, last = cuts[:-1] * self._stride, (cuts[1:] - 1) * self._stride + self._length
        return arrays | {
            COUNTS: np.diff(cuts),
            "dtypes": np.full(len(first), dtype.str, "S3"),
            "chunk starts": offset + first * dtype.itemsize,
            "chunk stops": offset + last * dtype.itemsize,
        }

    def _layout(self, file: DataFile) -> tuple[np.dtype[Any], int]:
        """The dtype of a file's tokens, and the offset of the first."""
        if (idx := file.partner) is not None:
            layout = checked_idx_dtype(idx.name, idx.read, idx.size, file.size), 0
        elif (found := header_layout(file.name, file.read(0, NPY_HEADER_SIZE), file.size)) is not None:
            layout = found
        elif (stated := self._stated_dtype(file)) is not None:
            layout = stated, 0
        else:
            raise ValueError(
                f"{file.name} has no header and no .idx file to give the type of its tokens. Pass the one it "
                "was written with, such as dtype='uint16'."
            )
        if self._dtype is not None and self._dtype.name != layout[0].name:
            raise ValueError(f"{file.name} holds {layout[0].name} tokens, not dtype={self._dtype.name!r}.")
        if (file.size - layout[1]) % layout[0].itemsize:
            raise ValueError(
                f"{file.name} has {file.size:,} bytes, which is no whole number of {layout[0].name} tokens. "
                "It is cut short, or has another dtype."
            )
        return layout

    def _stated_dtype(self, file: DataFile) -> np.dtype[Any] | None:
        """The user's, unless datatrove's `.ds.metadata` gives another width, as in "gpt2|4"."""
        with suppress(FileNotFoundError, PermissionError):
            if plain_name(file.path).endswith(".ds"):
                metadata = data_file(sibling_path(file.path, "{name}.metadata"), self._options)
                width = metadata.read(0, 4096).partition(b"\n")[0].rpartition(b"|")[2]
                if width in (b"2", b"4") and (self._dtype is None or self._dtype.itemsize != int(width)):
                    return np.dtype(f"<u{int(width)}")
        return self._dtype

    def _cached_sizes(self, catalog: Catalog) -> Places:
        """A file that its server sends only whole is opened as its first chunk."""
        firsts = catalog.first_chunks[catalog.chunk_files] == np.arange(len(catalog.counts))
        return super()._cached_sizes(catalog) * firsts

    def _located(
        self, catalog: Catalog, places: Places, numbers: Places, within: tuple[Places, Places] | None = None
    ) -> tuple[Places, Places, Places]:
        """The offset, length and bytes for a token of each item, or of its part `within` two bounds."""
        widths = catalog["dtypes"][numbers].view(np.uint8)[2::3].astype(np.int64) - ord("0")  # as in "<u2"
        if self._length is None or self._stride is None:
            starts, lengths = catalog["starts"][places], catalog["lengths"][places]
        else:
            steps = (places - catalog.chunk_starts[numbers]) * self._stride
            starts = catalog["chunk starts"][numbers] + steps * widths
            lengths = np.full(len(places), self._length)
        if within is not None:
            starts, lengths = starts + within[0] * widths, within[1] - within[0]
        return starts, lengths, widths

    def _spans_of(
        self, chunks: OpenChunks, places: Places, numbers: Places, within: tuple[Places, Places] | None = None
    ) -> Spans:
        starts, lengths, widths = self._located(chunks.catalog, places, numbers, within)
        return Spans(np.arange(len(places)), numbers, starts, starts + lengths * widths)

    def _spans(
        self, chunks: OpenChunks, places: Places, within: tuple[Places, Places] | None = None
    ) -> tuple[_Load, list[int]]:
        """How to load the items at `places`, or the tokens `within` two bounds of each, and their lengths."""
        catalog = chunks.catalog
        numbers = catalog.chunks_of(places)
        starts, lengths, widths = self._located(catalog, places, numbers, within)
        # A file is opened once, as its first chunk.
        opened = catalog.first_chunks[catalog.chunk_files[numbers]]
        if chunks.remote is not None:
            opened = np.where(chunks.remote.ranged[numbers], numbers, opened)
        codes, scattered = catalog["dtypes"][numbers], _are_scattered(places, numbers, len(catalog.counts))
        held, offsets, sizes = opened.tolist(), starts.tolist(), (lengths * widths).tolist()
        only = np.dtype(codes[0].decode()) if len(codes) and (codes == codes[0]).all() else None

        def load(start: int, stop: int) -> NDArray[Any]:
            spans = chunks, held[start:stop], offsets[start:stop], sizes[start:stop]
            if only is not None:
                return np.frombuffer(join_spans(*spans, scattered), only)
            parts = zip(read_spans(*spans), codes[start:stop])
            return np.concatenate(
                [np.frombuffer(data, code.decode()).astype(np.int64) for data, code in parts]
            )

        return load, lengths.tolist()

    def _parts(self, ctx: ReadContext, places: Places, starts: Places, stops: Places) -> Fetch:
        """As `Index.select`, for the tokens between two bounds of each item, as read-only arrays."""
        chunks, places = self._open_chunks(ctx), self._in_whole(places)
        if self._is_probed(chunks, places, functools.partial(self._spans_of, within=(starts, stops))):
            return never_loaded
        load, lengths = self._spans(chunks, places, (starts, stops))

        def fetch(start: int, stop: int) -> list[Any]:
            if not (wanted := lengths[start:stop]):
                return []
            tokens, end = load(start, stop), 0
            return [tokens[end : (end := end + length)] for length in wanted]

        return ctx.meter(self).timed(fetch, len)

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        load, lengths = self._spans(chunks, places)

        def fetch(start: int, stop: int) -> list[Any]:
            if not (wanted := lengths[start:stop]):
                return []
            tokens, items, end = load(start, stop), [], 0
            for length in wanted:  # each gets memory of its own, so that none keeps the others alive
                items.append(torch.from_numpy(tokens[end : (end := end + length)].astype(np.int64)))
            return items

        return fetch

    def _gather_windows(self, chunks: OpenChunks, places: Places, length: int) -> FetchBatch:
        """For mapped files of one dtype. A load has a fixed cost, so it serves several batches."""
        catalog, dtype = chunks.catalog, np.dtype(chunks.catalog["dtypes"][0].decode())
        numbers = catalog.chunks_of(places)
        starts = self._located(catalog, places, numbers)[0]
        opened = catalog.first_chunks[catalog.chunk_files[numbers]]
        scattered = _are_scattered(places, numbers, len(catalog.counts))
        first, windows = 0, np.zeros((0, length), dtype)

        def fetch(start: int, stop: int, allocate: Allocate | None) -> torch.Tensor:
            nonlocal first, windows
            if start < first or stop > first + len(windows):
                ahead = slice(start, stop + _AHEAD // length // (stop - start) * (stop - start))
                taken = take_spans(chunks, opened[ahead], starts[ahead], length * dtype.itemsize, scattered)
                first, windows = start, taken.view(dtype).reshape(-1, length)
            own = windows[start - first : stop - first]
            batch = empty_batch(own.shape, np.int64, allocate)
            batch[...] = own
            return torch.from_numpy(batch)

        return fetch

    def _gather(self, chunks: OpenChunks, places: Places) -> FetchBatch:
        if self._length is not None and are_mapped(chunks) and len(np.unique(chunks.catalog["dtypes"])) == 1:
            return self._gather_windows(chunks, places, self._length)
        load, lengths = self._spans(chunks, places)

        def fetch(start: int, stop: int, allocate: Allocate | None) -> torch.Tensor | None:
            if len(set(wanted := lengths[start:stop])) != 1:
                return None
            batch = empty_batch((len(wanted), wanted[0]), np.int64, allocate)
            batch.ravel()[:] = load(start, stop)
            return torch.from_numpy(batch)

        return fetch


def _are_scattered(places: Places, numbers: Places, chunks: int) -> bool:
    """Whether the neighbours of these items will not be read soon: they are shuffled over most chunks."""
    ascending = np.count_nonzero(places[1:] > places[:-1]) > 0.9 * (len(places) - 1)
    return not ascending and 2 * len(set(numbers[:256].tolist())) > min(len(places), 256, chunks)


def integer_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(str(given).removeprefix("torch.") if isinstance(given, torch.dtype) else given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        hint = " For windows of that many tokens, pass length=." * isinstance(given, int)
        raise ValueError(f"dtype must be an integer type such as 'uint16', got {given!r}.{hint}")
    return dtype
