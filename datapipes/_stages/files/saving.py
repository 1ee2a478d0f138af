"""Writing files and tar shards."""

from __future__ import annotations

import io
import os
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from zlib import crc32

from datapipes._core.context import ReadContext
from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least, check_callable
from datapipes._errors.errors import add_note
from datapipes._errors.masking import revealed
from datapipes._formats.extensions import encode
from datapipes._sources.indexed.tar import TarSource
from datapipes._stages.files.signed_urls import proofs
from datapipes._store.atomic import atomic, local_path, numbered_pattern, remove_numbered
from datapipes._store.codecs import CODECS, codec_by_name
from datapipes._store.items import pair
from datapipes._store.reading import chunks


def check_write_mode(mode: Any) -> str:
    if mode not in ("w", "wt", "t", "wb", "b"):
        raise ValueError(f"mode must be 'w' for text or 'wb' for bytes, got {mode!r}.")
    return str(mode)


def pieces_for(mode: str, data: Any) -> Iterator[Any]:
    """The pieces of `data`, which must be of the type that `mode` writes."""
    for piece in chunks(data):
        if isinstance(piece, str) == ("b" in mode):
            fix = "w" if "b" in mode else "wb"
            raise TypeError(f"mode={mode!r} cannot write {type(piece).__name__} data. Pass mode={fix!r}.")
        yield piece


def path_for(name: Any, filepath_fn: Callable[[Any], Any] | None) -> str:
    """The local path for `name`. The function sees the real URL, so that stored files keep their names."""
    real = revealed(name)
    path = local_path(real if filepath_fn is None else filepath_fn(real))
    secrets = proofs(real) if isinstance(real, str) and "://" in real else []
    if any(secret in path for secret in secrets) and not os.path.exists(path):
        raise ValueError(
            "filepath_fn puts the signature or token of a URL into a file's path, where it cannot be masked. "
            "Leave out the query, as url.partition('?')[0] does."
        )
    return path


class Saver(ItemStage[str]):
    """Write each `(name, data)` to `filepath_fn(name)`, and yield that path. The data may be a stream.

    A file appears whole or not at all. Missing folders are made, and text is written as UTF-8. Two names
    that get one path in the same pass are an error.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     saver = Saver([("a.txt", "hi")], filepath_fn=lambda name: f"{folder}/{name}")
    ...     [pathlib.Path(path).read_text() for path in saver]
    ['hi']
    """

    _stage_name = "save_to_disk"

    def __init__(
        self,
        source_datapipe: Any,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(source_datapipe, on_error=on_error)
        self.mode = check_write_mode(mode)
        self.fn = None if filepath_fn is None else check_callable("filepath_fn", filepath_fn)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        if type(self).process is not Saver.process:
            return self.process
        return partial(self._save, ctx.links.shared.setdefault(("saved", id(self)), {}), ctx.links.report)

    def process(self, item: Any) -> str:
        return self._save({}, None, item)

    def _save(self, names: dict[str, str], report: Callable[[str, int], None] | None, item: Any) -> str:
        """`names` has what this reader has saved. Whoever hears the `report` compares the readers."""
        name, data = pair(item, "(name, data) pairs")
        path, fix = path_for(name, self.fn), "Give save_to_disk() a filepath_fn that tells them apart."
        if self.fn is not None:
            if (first := names.setdefault(os.path.abspath(path), repr(name))) != repr(name):
                raise ValueError(f"{first} and {name!r} would both be saved as {path!r}. {fix}")
            if report is not None:
                report(f"Two inputs were saved as {path!r}. {fix}", crc32(ascii(name).encode()))
        with atomic(path) as file:
            for piece in pieces_for(self.mode, data):
                file.write(piece.encode() if isinstance(piece, str) else piece)
        return path


def _files(samples: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, bytes]]:
    """Each sample as member names and contents. It refuses what a reader would group differently."""
    previous = None
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise TypeError(f"Sample {number} must be a dict by extension, got {sample!r:.100}.")
        given = str(sample.get("__key__", f"{number:09d}"))
        key = posixpath.normpath(given.replace("\\", "/")).lstrip("/")
        if not key or "." in posixpath.basename(key) or key.startswith("../") or "\0" in key:
            raise ValueError(
                f"The __key__ {given!r} of sample {number} must name a file without a dot, since readers "
                "take the rest for the extension, and must not start with '..'."
            )
        if key == previous:
            raise ValueError(f"Samples {number - 1} and {number} share the __key__ {given!r}. Change one.")
        previous, files = key, {}
        for field, value in sample.items():
            if str(field).startswith("__"):
                continue
            extension = str(field).lstrip(".")
            name = f"{key}.{extension}"
            if not extension or name in files or any(mark in extension for mark in "/\\\0"):
                raise ValueError(f"The field {field!r} of sample {given!r} must be an extension of its own.")
            try:
                files[name] = encode(extension, value)
            except Exception as error:
                add_note(error, f"Raised for the field {field!r} of sample {given!r}.")
                raise
        if not files:
            raise ValueError(f"The sample {given!r} has no field to write.")
        yield files


def _stored_size(files: dict[str, bytes]) -> int:
    return sum(tarfile.BLOCKSIZE + len(data) + -len(data) % tarfile.BLOCKSIZE for data in files.values())


def write_tar_shards(
    samples: Iterable[Mapping[str, Any]],
    pattern: str | os.PathLike[str],
    *,
    max_samples: int = 10_000,
    max_bytes: int = 2**30,
) -> list[str]:
    """Write samples into WebDataset shards named `pattern % 0`, `pattern % 1`, ..., and return the paths.

    A sample is a dict by extension, encoded as `decode` reads it; without a `__key__` it gets its number.
    A shard holds at least one sample, and appears whole or not at all. A name that ends in `.gz`,
    `.zst`, `.xz` or `.bz2` is compressed. Each shard gets an index for `TarSource`, in the folder
    `.datapipes`. The shards of an earlier run with this pattern are all replaced once the new ones are whole.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = write_tar_shards(({"cls": n} for n in range(3)), f"{folder}/%02d.tar", max_samples=2)
    >>> [os.path.basename(path) for path in paths]
    ['00.tar', '01.tar']
    """
    at_least(1, "max_samples", max_samples)
    at_least(1, "max_bytes", max_bytes)
    pattern = numbered_pattern(pattern, "train-%06d.tar")
    compressing = CODECS[codec].writer if (codec := codec_by_name(pattern)) else nullcontext
    paths: list[str] = []
    remaining = _files(samples)
    files = next(remaining, None)
    replaces = os.path.exists(pattern % 0)
    renames: list[ExitStack] = []
    with ExitStack() as unfinished:
        while files is not None:
            paths.append(pattern % len(paths))
            renames.append(unfinished.enter_context(ExitStack()))
            with (
                renames[-1].enter_context(atomic(paths[-1])) as file,
                compressing(file) as plain,
                tarfile.open(fileobj=plain, mode="w", encoding="utf-8") as tar,
            ):
                for _ in range(max_samples):
                    for name, data in files.items():
                        header = tarfile.TarInfo(name)
                        header.size = len(data)
                        tar.addfile(header, io.BytesIO(data))
                    files = next(remaining, None)
                    if files is None or tar.offset + _stored_size(files) > max_bytes:
                        break
            if not replaces:  # there are no old shards to mix with, so this one can be used at once
                renames[-1].close()
        if replaces and not paths:
            raise ValueError(
                f"write_tar_shards() was given no samples, so {pattern % 0!r} is still the old one."
            )
        if replaces:
            remove_numbered(pattern)
        # The first goes first, so that a later run finds whatever a killed one has left.
        for rename in renames:
            rename.close()
    if paths:
        TarSource(paths).build_index()
    return paths
