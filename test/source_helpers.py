"""Files and a loopback server for the tests of indexed sources."""

import io
import os
import re
import struct
import tarfile
import threading
from collections import Counter
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np


def write_megatron(stem, documents, dtype="uint16"):
    """Each document is a list of sequences. Written from the format's description, not with our code."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    code = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}[dtype]
    marks = np.cumsum([0, *map(len, documents)])
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences)])[:-1]
    with open(f"{stem}.bin", "wb") as file:
        file.writelines(sequence.tobytes() for sequence in sequences)
    with open(f"{stem}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(marks)))
        file.write(np.array(list(map(len, sequences)), "<i4").tobytes())
        file.write(offsets.astype("<i8").tobytes() + marks.astype("<i8").tobytes())


def tar_bytes(members, **options):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", **options) as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


class _Handler(BaseHTTPRequestHandler):
    cuts, disable_nagle_algorithm = False, True

    @property
    def protocol_version(self):
        return "HTTP/1.1" if self.server.keeps_connections else "HTTP/1.0"

    def do_GET(self):
        server, name = self.server, unquote(self.path.partition("?")[0]).lstrip("/")
        path = os.path.join(server.folder, name)
        if server.token and self.headers.get("Authorization") != server.token:
            return self._answer(401)
        if fault := server.fault():
            server.faults.add(fault)
        self.cuts = fault == "cut"
        self.close_connection |= fault in ("cut", "drop", "stall")
        if fault in ("drop", "stall"):
            return fault == "stall" and self.rfile.read()  # until the client gives up
        if fault in ("throttle", "fail"):
            return self._answer(429, b"", {"Retry-After": "0"}) if fault == "throttle" else self._answer(500)
        if not os.path.isfile(path):
            return self._answer(404)
        with open(path, "rb") as file:
            data, status = file.read(), os.fstat(file.fileno())
        headers = {"Last-Modified": formatdate(status.st_mtime_ns // 10**9, usegmt=True)}
        headers = {**headers, "ETag": f'"{status.st_mtime_ns}"'} if server.validators else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if self.headers.get("Range") != "bytes=0-0":
            server.fetches[name] += 1
            if server.failures:
                server.failures -= 1
                return self._answer(503)
        if asked is None or not server.ranges:
            return self._answer(200, data, headers | ({"Accept-Ranges": "bytes"} if server.ranges else {}))
        start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self._answer(416, b"", {**headers, "Content-Range": f"bytes */{len(data)}"})
        self._answer(
            206, data[start:stop], {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        )

    def _answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body[: len(body) // 2] if self.cuts else body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size, keeps_connections = 256, False

    def handle_error(self, *_):
        """A client hangs up once it has seen the headers."""


@contextmanager
def serving(folder, ranges=True, validators=True, token=None):
    """A server with a `url`, which counts the `fetches` of each file and answers 503 for its `failures`.

    For each request, its `fault()` may say "drop", "stall", "throttle", "fail" or "cut".
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(folder=folder, ranges=ranges, validators=validators, token=token)
        vars(server).update(fault=lambda: None, faults=set())
        vars(server).update(
            fetches=Counter(), sent=0, failures=0, url=f"http://127.0.0.1:{server.server_port}"
        )
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
