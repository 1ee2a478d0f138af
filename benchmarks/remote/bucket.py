"""A stand-in for an object store on loopback: it answers late, and each connection has a speed limit."""

from __future__ import annotations

import asyncio
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

FORK = multiprocessing.get_context("fork")
NAME = "bucket"
_SLICE = 1 << 19


@dataclass
class Bucket:
    """Serves a folder as `URL/bucket/...`, which is also how S3 spells it. It cannot list."""

    folder: Path
    latency: float
    rate: float
    url: str
    sent: Any  # bytes of bodies, in shared memory

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
                await asyncio.sleep(self.latency)
                method, target, _ = first.split()
                asked = next((line.partition("=")[2] for line in lines if line.startswith("range:")), None)
                key = unquote(target.partition("?")[0]).removeprefix(f"/{NAME}/")
                await self._answer(writer, self.folder / key.replace("..", ""), asked, method == "get")
        writer.close()

    async def _answer(self, writer: asyncio.StreamWriter, path: Path, asked: str | None, body: bool) -> None:
        if not path.is_file():
            return writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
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
