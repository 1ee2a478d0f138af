"""Ways in which a file's bytes reach a parser."""

import gzip
import io

from datapipes.iter import IterableWrapper


class Trickle(io.RawIOBase):
    """Like a socket: it cannot seek, and gives a few bytes at a time."""

    def __init__(self, data, step=3):
        self.rest, self.step = io.BytesIO(data), step

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.rest.readinto(memoryview(buffer)[: self.step])


def stream_pipe(stream, name="data.csv"):
    return IterableWrapper([(name, stream)], deepcopy=False)


def memory(data, name="data.csv"):
    return IterableWrapper([(name, data)])


def routes(path, data):
    """Pipes of one `(name, stream)` with these bytes, opened in each way."""
    path.write_bytes(data)
    name, step = str(path), 3 + len(data) // 50
    yield IterableWrapper([path]).open_files()
    yield IterableWrapper([path]).open_files("b")
    yield stream_pipe(open(path, encoding="utf-8"), name)  # noqa: SIM115
    yield stream_pipe(Trickle(data, step), name)
    yield stream_pipe(gzip.GzipFile(fileobj=io.BufferedReader(Trickle(gzip.compress(data), step))), name)
    yield memory(data, name)


SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "utf16-be-crlf": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-last-break": lambda text: text.rstrip("\n").encode(),
}
