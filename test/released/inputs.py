"""The files and the server that the pinned pipelines read. Names, bytes and sizes must never change."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import shutil
import struct
import tarfile
import tempfile
import threading
import zipfile
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, urlsplit

from storage_files import rar_bytes

FIXTURES = Path(__file__).resolve().parent / "fixtures"
FILES = 6


@dataclass(frozen=True)
class Place:
    """Where the inputs are. `folder` is also the working directory, so most pipelines use relative paths."""

    folder: str
    url: str


def text(number):
    return "".join(f"{number},{row}\n" for row in range(2 + number % 2)).encode()


def _tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


def _zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return file.getvalue()


def _checked(data):
    """`data` and its masked CRC-32C, as TFRecord frames it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _tfrecord(value):
    example = bytes.fromhex("0a0c0a0a0a017812051a030a01") + bytes([value])  # {"x": [value]}
    return _checked(struct.pack("<Q", len(example))) + _checked(example)


def _contents(number):
    keys = [10 * number + row for row in range(2 + number % 2)]
    members = {f"{key}.txt": b"t%d" % key for key in keys}
    samples = {}
    for key in keys:
        samples[f"{key}.cls"] = b"%d" % key
        samples[f"{key}.ppm"] = b"P6 1 1 255\n" + bytes([key, 1, 2])
    return {
        "txt": text(number),
        "md": b"a%d\nb\n\nc%d\n\nd%d\n" % (number, number, number),
        "csv": b"f,r\n" + text(number),
        "json": b'{"n": %d}' % number,
        "jsonl": b"".join(b'{"n": %d}\n' % key for key in keys),
        "broken": b"".join(b"%d\n{\n" % key for key in keys),
        "tfrecord": b"".join(map(_tfrecord, keys)),
        "gz": gzip.compress(text(number), compresslevel=0, mtime=0),
        "bz2": bz2.compress(text(number)),
        "xz": lzma.compress(text(number)),
        "tar": _tar(samples),
        "zip": _zip(members),
        "rar": rar_bytes(members),
    }


def _write(folder):
    for number in range(FILES):
        for extension, data in _contents(number).items():
            (folder / extension).mkdir(parents=True, exist_ok=True)
            (folder / extension / f"{number}.{extension}").write_bytes(data)
    for number in range(2 * FILES):  # one pixel each, in a folder for each class
        (path := folder.parent / "images" / "abc"[number % 3] / f"{number:02}.ppm").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(b"P6 1 1 255\n" + bytes([number, 1, 2]))
    # These are stored, because their size depends on the version of pyarrow that writes them.
    shutil.copytree(FIXTURES / "parquet", folder / "parquet")


class _Handler(BaseHTTPRequestHandler):
    """Serves `/bucket/N.txt`, with as much of S3 as it takes to list and to read them."""

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        address, objects = urlsplit(self.path), {f"{n}.txt": text(n) for n in range(FILES)}
        status, key = 200, address.path.removeprefix("/bucket").lstrip("/")
        if not key:
            prefix = parse_qs(address.query).get("prefix", [""])[0]
            found = "".join(
                f"<Contents><Key>{name}</Key><Size>{len(data)}</Size></Contents>"
                for name, data in objects.items()
                if name.startswith(prefix)
            )
            body = f"<ListBucketResult><IsTruncated>false</IsTruncated>{found}</ListBucketResult>".encode()
        elif key in objects:
            body = objects[key]
        else:
            status, body = 404, b""
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2015 00:00:00 GMT")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def prepared():
    """Write the files, start the server and go to the folder."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as name, ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        folder = Path(name).resolve()
        _write(folder / "data")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        offline = {"no_proxy": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
        os.chdir(folder)
        try:
            with mock.patch.dict(os.environ, offline, HF_HOME=str(folder / "huggingface")):
                yield Place(str(folder), f"http://127.0.0.1:{server.server_port}")
        finally:
            os.chdir(before)
            server.shutdown()
