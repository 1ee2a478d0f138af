"""A stand-in for an object store on loopback: it answers late, and each connection has a speed limit."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

FORK = multiprocessing.get_context("fork")
NAME = "bucket"
_HIDDEN = {NAME: (), "counted": (".datapipes",), "bare": (".datapipes", "sizes.json")}
_SLICE = 1 << 19


@dataclass
class Bucket:
    """Serves a folder as `URL/bucket/...`, which is also how S3 spells it.

    The buckets `counted` and `bare` have the same files, but no stored index, and the second no sidecar.
    """

    folder: Path
    latency: float
    rate: float
    url: str
    sent: Any  # bytes of bodies, in shared memory

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                await asyncio.sleep(self.latency)
                method, target, _ = first.split()
                headers = dict(line.lower().split(": ", 1) for line in lines if line)
                place, _, query = target.partition("?")
                bucket, _, key = unquote(place)[1:].replace("..", "").partition("/")
                if not key:
                    writer.write(self._listing(dict(parse_qsl(query))))
                elif method == "PUT":
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n" * ("expect" in headers))
                    (self.folder / key).write_bytes(await reader.readexactly(int(headers["content-length"])))
                    writer.write(b'HTTP/1.1 200 OK\r\nETag: "0"\r\nContent-Length: 0\r\n\r\n')
                elif any(part in key for part in _HIDDEN[bucket]) or not (self.folder / key).is_file():
                    writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                else:
                    asked = headers.get("range", "").removeprefix("bytes=")
                    await self._answer(writer, self.folder / key, asked, method == "GET")
        writer.close()

    def _listing(self, query: dict[str, str]) -> bytes:
        """A page of the keys with a prefix, at any depth."""
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        start = len(str(self.folder)) + 1
        found = os.walk(self.folder / prefix.rpartition("/")[0])
        keys = sorted(f"{folder}/{name}"[start:] for folder, _, names in found for name in names)
        keys = [key for key in keys if key.startswith(prefix) and key > after]
        page, text = keys[: int(query.get("max-keys", 1000))], ""
        for key in page:
            status = (self.folder / key).stat()
            date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime))
            text += f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size><LastModified>{date}"
            text += f'</LastModified><ETag>"{status.st_mtime_ns}"</ETag></Contents>'
        if len(page) < len(keys):
            text += (
                f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page[-1]}</NextContinuationToken>"
            )
        body = f"<ListBucketResult><KeyCount>{len(page)}</KeyCount>{text}</ListBucketResult>".encode()
        return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)

    async def _answer(self, writer: asyncio.StreamWriter, path: Path, asked: str, body: bool) -> None:
        status = path.stat()
        low, _, high = (asked or "0-").partition("-")
        start = int(low) if low else max(0, status.st_size - int(high))
        stop = min(status.st_size, int(high) + 1) if low and high else status.st_size
        head = [
            "HTTP/1.1 206 Partial Content" if asked else "HTTP/1.1 200 OK",
            f'Content-Length: {stop - start}\r\nAccept-Ranges: bytes\r\nETag: "{status.st_mtime_ns}"',
            f"Last-Modified: {formatdate(status.st_mtime, usegmt=True)}",
            *([f"Content-Range: bytes {start}-{stop - 1}/{status.st_size}"] if asked else []),
        ]
        writer.write("\r\n".join([*head, "", ""]).encode())
        with path.open("rb") as file:
            for offset in range(start, stop if body else start, _SLICE):
                count = min(_SLICE, stop - offset)
                due = time.monotonic() + count / self.rate
                if writer.is_closing():
                    return
                if count < _SLICE // 8:  # for these, `sendfile` would take the clients' processor time
                    writer.write(os.pread(file.fileno(), count, offset))
                else:
                    await asyncio.get_running_loop().sendfile(writer.transport, file, offset, count)
                self.sent.value += count
                await asyncio.sleep(due - time.monotonic())

    async def _serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._converse, sock=listener, backlog=1024)).serve_forever()


@contextmanager
def serving(folder: Path, latency: float, rate: float) -> Iterator[Bucket]:
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        bucket = Bucket(folder, latency, rate, url, FORK.RawValue("q", 0))
        process = FORK.Process(target=lambda: asyncio.run(bucket._serve(listener)), daemon=True)
        process.start()
    try:
        yield bucket
    finally:
        process.kill()
        process.join()
