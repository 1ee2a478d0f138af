"""Small archives and images, made in memory."""

import io
import struct
import tarfile
import zipfile
import zlib

import numpy as np
from PIL import Image

FILES = {"a.txt": b"alpha", "dir/b.bin": bytes(range(256)) * 3, "empty": b""}


def tar_bytes(files, mode="w", **options):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, **options) as tar:
        for name, data in files.items() if isinstance(files, dict) else files:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def zip_bytes(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def rar_bytes(files, links=()):
    """A version 3 archive with stored members, which needs no outside program."""

    def block(kind, flags, body):
        header = struct.pack("<BHH", kind, flags, 7 + len(body)) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    parts = [b"Rar!\x1a\x07\0", block(0x73, 0, bytes(6))]
    for name, data in files.items():
        mode = 0o120777 if name in links else 0o100644
        fields = (len(data), len(data), 3, zlib.crc32(data), 0x21 << 16, 20, 0x30, len(name), mode)
        parts += [block(0x74, 0x8000, struct.pack("<IIBIIBBHI", *fields) + name.encode()), data]
    return b"".join([*parts, block(0x7B, 0, b"")])


def pixels(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)


def image_bytes(array, kind="PNG"):
    Image.fromarray(array).save(file := io.BytesIO(), kind)
    return file.getvalue()


def png_bytes(width, height, bits, colour_type, packed):
    """A PNG of any header, also one that Pillow cannot write."""
    header = struct.pack(">IIBB3x", width, height, bits, colour_type)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + packed, b"IEND")
    )


def contents(pipe):
    return [(path, stream.read()) for path, stream in pipe]


def story(caught):
    """An error's message with its notes."""
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


class Trickle(io.RawIOBase):
    """Cannot seek, and gives a few bytes at a time, as a socket does."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def read(self, size=-1):
        return self._data.read(min(size, 97))
