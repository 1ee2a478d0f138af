"""A loopback HTTP server whose answers a test scripts, one request at a time."""

import re
import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import parse_headers

NOW, EARLIER = "Sun, 06 Nov 1994 08:49:37 GMT", "Sun, 06 Nov 1994 08:00:00 GMT"


@dataclass
class Answer:
    """By default, what RFC 9110 asks of a server that holds `body` and does ranges."""

    body: bytes = b""
    headers: dict = field(default_factory=dict)
    status: int | None = None  # whatever the request
    ranges: bool = True
    if_range: bool = True  # whether it looks at that header
    most: int | None = None  # of the bytes in a 206
    early: int = 0  # a 206 starts so many bytes before those asked for
    total: bool = True  # whether a 206 states the file's size
    framing: str = "length"  # or "chunks" or "close"
    chunk: int = 50_000
    cut: int | None = None  # bytes of the body that are sent
    cut_head: int | None = None
    stalls: bool = False  # at the cut, until the client gives up
    delay: float = 0

    def wire(self, request):
        status, body, headers = self.status or 200, self.body, {"Date": NOW, **self.headers}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.get("Range", ""))
        condition = request.get("If-Range") if self.if_range else None
        holds = condition in (None, headers.get("ETag"), headers.get("Last-Modified"))
        if asked and self.ranges and holds and not self.status:
            start, stop = int(asked[1]), min(len(body), int(asked[2] or len(body)) + 1)
            if start >= len(body):
                status, body, headers["Content-Range"] = 416, b"", f"bytes */{len(body)}"
            else:
                stop, start = min(stop, start + (self.most or stop)), max(0, start - self.early)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body) if self.total else '*'}"
                status, body = 206, body[start:stop]
        sent = body[: self.cut]
        if self.framing == "length":
            headers["Content-Length"] = len(body)
        elif self.framing == "chunks":
            headers["Transfer-Encoding"] = "chunked"
            chunks = [body[at : at + self.chunk] for at in range(0, len(sent), self.chunk)]
            sent = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
            if self.cut is None:
                sent += b"0\r\n\r\n"
            elif lost := sum(map(len, chunks)) - len(body[: self.cut]):
                sent = sent[: -2 - lost]
        lines = [f"HTTP/1.1 {status} Status", *(f"{name}: {value}" for name, value in headers.items())]
        head = "\r\n".join([*lines, "Connection: close", "", ""]).encode()
        return head + sent if self.cut_head is None else head[: self.cut_head]


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        method, target, _ = self.rfile.readline().decode().split()
        request = {**parse_headers(self.rfile), "target": target}
        self.server.seen.append(request)
        answer = self.server.answer(request)
        wire = answer.wire(request)
        threading.Event().wait(answer.delay)
        self.wfile.write(wire if method == "GET" else wire.partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
        if answer.stalls:
            self.rfile.read()


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def play(self, *answers):
        """Give these answers in turn, and the last one again and again."""
        left, self.seen = list(answers), []
        self.answer = lambda request: left.pop(0) if len(left) > 1 else left[0]

    def handle_error(self, *_):
        """Clients hang up on purpose."""


def impatient(monkeypatch):
    """A server that fails is tried about ten times, without a pause."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("datapipes._errors.retry.FIRST_PAUSE", 0)
    monkeypatch.setattr("datapipes._store.outages.PATIENCE", 15)
    monkeypatch.setattr("datapipes._store.outages._SHARE_OF_TIMEOUT", 0.01)


@contextmanager
def file_server(monkeypatch):
    impatient(monkeypatch)
    with Server(("127.0.0.1", 0), _Handler) as server:
        server.play(Answer())
        server.host = f"127.0.0.1:{server.server_address[1]}"
        server.url = f"http://{server.host}/file"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
