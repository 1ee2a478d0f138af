"""Stages that decompress whole files."""

from __future__ import annotations

import enum
import tarfile
import zipfile
from functools import partial
from typing import Any, ClassVar

from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._formats import tar
from datapipes._stages.files.archives import naming
from datapipes._store.codecs import CODECS, decompressed, plain_name
from datapipes._store.items import binary, named_stream
from datapipes._store.portable import Portable
from datapipes._store.reading import read_up_to
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import seekable


class CompressionType(enum.Enum):
    GZIP = "gzip"
    LZMA = "lzma"
    TAR = "tar"
    ZIP = "zip"
    BZIP2 = "bz2"
    ZSTD = "zstd"


_CODECS = {
    CompressionType.GZIP: "gz",
    CompressionType.LZMA: "xz",
    CompressionType.BZIP2: "bz2",
    CompressionType.ZSTD: "zst",
}
# The first ending that fits decides. As in torchdata 0.9, ".tar.bz2" is only decompressed.
_ENDINGS = {
    (".tar", ".tar.gz", ".tar.xz", ".tar.zst", ".tar.zstd"): CompressionType.TAR,
    **{codec.tar_suffixes: CompressionType.TAR for codec in CODECS.values()},
    **{CODECS[codec].suffixes: kind for kind, codec in _CODECS.items()},
    (".zip",): CompressionType.ZIP,
}
_CHOICES = ", ".join(repr(kind.value) for kind in CompressionType)


def _opened_tar(path: str, stream: Any) -> tarfile.TarFile:
    """On our decompressor, since `tarfile`'s own may lack zstd, and stop at padding between two frames."""
    first = stream.tell()
    codec = tar.codec_of(read_up_to(stream, tarfile.BLOCKSIZE))
    stream.seek(first)
    if codec:
        stream, first = decompressed(path, stream, codec), 0
    # `tarfile` would read an extended header of any size.
    next(tar.headers(path, partial(read_up_to, stream), sparse=True), None)
    stream.seek(first)
    with naming(path, "it is not a tar archive, or is cut short"):
        return tarfile.open(fileobj=stream, mode="r:")


class Decompressor(ItemStage[tuple[str, StreamWrapper]]):
    """Turn `(path, stream)` into `(path, decompressed stream)`, by the extension or by `file_type`.

    It knows gzip, bzip2, xz and zstd. A tar or zip file gives the opened archive, for `load_from_tar` or
    `load_from_zip`. Data is decompressed as it is read, so damage raises in the stage that reads it.

    >>> import gzip
    >>> [(path, stream.read()) for path, stream in Decompressor([("a.GZ", gzip.compress(b"hi"))])]
    [('a.GZ', b'hi')]
    """

    _stage_name = "decompress"
    _traits = Traits(Kind.ITEM)
    types = CompressionType

    def __init__(
        self,
        source_datapipe: Any,
        file_type: str | CompressionType | None = None,
        *,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(source_datapipe, on_error=on_error)
        try:
            chosen = file_type.lower() if isinstance(file_type, str) else file_type
            self.file_type = None if chosen is None else CompressionType(chosen)
        except ValueError:
            raise ValueError(f"file_type must be one of {_CHOICES}, got {file_type!r}.") from None

    def process(self, item: Any) -> tuple[str, StreamWrapper]:
        path, stream = named_stream(item)
        path = str(path)
        binary(path, stream)
        by_name = (kind for endings, kind in _ENDINGS.items() if plain_name(path).endswith(endings))
        kind = self.file_type or next(by_name, None)
        if kind is None:
            raise ValueError(f"The name {path!r} shows no compression. Pass file_type=, one of {_CHOICES}.")
        if kind in _CODECS:
            return path, Portable(decompressed(path, stream, _CODECS[kind]), name=path)
        stream = seekable(path, stream)
        if kind is CompressionType.TAR:
            return path, StreamWrapper(_opened_tar(path, stream), name=path)
        with naming(path, "it is not a zip archive, or is cut short"):
            return path, StreamWrapper(zipfile.ZipFile(stream), name=path)


class Extractor(Decompressor):
    """Another name for `Decompressor`.

    >>> import bz2
    >>> [stream.read() for _, stream in Extractor([("a.bz2", bz2.compress(b"hi"))])]
    [b'hi']
    """

    _stage_name = "extract"


class _OneCodec(ItemStage[tuple[str, StreamWrapper]]):
    _traits = Traits(Kind.ITEM)
    _codec: ClassVar[str]

    def __init__(self, datapipe: Any, length: int = -1, *, on_error: OnError = "raise") -> None:
        super().__init__(datapipe, on_error=on_error)
        self.length = at_least(-1, "length", length)

    def __len__(self) -> int:
        return super().__len__() if self.length == -1 else self.length

    def process(self, item: Any) -> tuple[str, StreamWrapper]:
        path, stream = named_stream(item)
        path = str(path)
        suffix = "." + self._codec
        name = path[: -len(suffix)] if path.lower().endswith(suffix) else path
        return name, Portable(decompressed(path, binary(path, stream), self._codec), name=name)


class Bz2FileLoader(_OneCodec):
    """Decompress each bzip2 stream. Its path loses the suffix `.bz2`, and nothing more.

    >>> import bz2
    >>> [(path, stream.read()) for path, stream in Bz2FileLoader([("part2.bz2", bz2.compress(b"hi"))])]
    [('part2', b'hi')]
    """

    _stage_name = "load_from_bz2"
    _codec = "bz2"


class XzFileLoader(_OneCodec):
    """Decompress each xz stream. Its path loses the suffix `.xz`, and nothing more.

    >>> import lzma
    >>> [(path, stream.read()) for path, stream in XzFileLoader([("index.xz", lzma.compress(b"hi"))])]
    [('index', b'hi')]
    """

    _stage_name = "load_from_xz"
    _codec = "xz"
