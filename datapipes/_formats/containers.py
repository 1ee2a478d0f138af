"""Audio and video files as FFmpeg's demuxers read them: by ranges, and never from any other file.

A *container* is a format, such as MP4 or Ogg, that holds coded *packets* with their times.
"""

from __future__ import annotations

import functools
import io
import os
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from datapipes._errors.checks import require
from datapipes._formats.media_types import damaged
from datapipes._store.reading import read_up_to

# The least that one read fetches, and the most that it fetches ahead.
_PAGE, _MOST_AHEAD = 4096, 32 * 2**20
_OPTIONS = {
    # Without a protocol, nothing that a file refers to can be opened.
    "protocol_whitelist": "none",
    # FFmpeg would read megabytes and decode some frames to learn what the header says.
    "probesize": "32",
    "codec_whitelist": "aac",  # a bare AAC file has no header
}
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
# What may follow Matroska's packets: the index, tags, chapters, attachments, and the list of these.
_AFTER_PACKETS = [bytes.fromhex(id_) for id_ in ("1c53bb6b", "1254c367", "1043a770", "1941a469", "114d9b74")]
_BETWEEN_PACKETS = 1024  # bytes. Their headers take some tens
_OPEN_ENDED = 0x7F000000  # what cannot go back to a RIFF header writes about the largest size there
_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"sidx", b"wide", b"free", b"uuid")
_MOST_BOXES = 32  # a fragmented MP4 file has two for each fragment, and each costs a read
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@functools.cache
def av_module() -> Any:
    return require("av", "video")


class Ranges(io.RawIOBase):
    """A seekable stream, read in few calls and little beyond what is asked for, since it may be remote.

    An error cannot pass through a decoder written in C. It looks like the end there, and `reading` raises it.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._first = stream, stream.tell()
        self.size: int = stream.seek(0, os.SEEK_END) - self._first
        self._at = self._run = 0
        self._windows: deque[tuple[int, bytes]] = deque(maxlen=4)
        self.error: Exception | None = None

    def fetch(self, start: int, stop: int) -> None:
        """Say that these bytes are about to be read."""
        stop = min(stop, start + _MOST_AHEAD, self.size)
        while start < stop and (held := self._held(start)):
            start += len(held)
        if 0 <= start < stop:
            self._stream.seek(self._first + start)
            self._windows.append((start, read_up_to(self._stream, stop - start)))

    def _held(self, start: int) -> memoryview | None:
        for first, data in self._windows:
            if first <= start < first + len(data):
                return memoryview(data)[start - first :]
        return None

    def at(self, start: int, size: int) -> bytes:
        """These bytes, without moving."""
        was, self._at = self._at, start
        data, self._at = bytes(read_up_to(self, size)), was
        return data

    def read(self, size: int = -1) -> bytes:
        if (held := self._held(self._at)) is None and self.error is None:
            # The longer a run of reads has been, the longer it is likely to go on.
            goes_on = any(first + len(data) == self._at for first, data in self._windows)
            ahead = max(size, _PAGE, self._run // 4 if goes_on else 0)
            self._run = ahead + self._run * goes_on
            try:
                self.fetch(self._at, self._at + ahead)
            except Exception as error:
                self.error = error
            held = self._held(self._at)
        data = b"" if held is None else bytes(held[:size])
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.at(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def tell(self) -> int:
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@contextmanager
def reading(stream: Any) -> Iterator[Ranges]:
    """Around all the work on a file. Its own errors become `OSError`, and the stream's stay as they are."""
    file = Ranges(stream)
    try:
        if not file.size:
            raise ValueError("The file is empty.")
        if (stated := _stated_size(file)) > file.size:
            raise damaged(f"it has {file.size:,} of its {stated:,} bytes")
        yield file
    except av_module().FFmpegError as error:
        raise damaged(error.strerror) from None
    finally:
        if file.error is not None:
            raise file.error from None


def open_container(file: Ranges, demuxers: tuple[str, ...], kind: str) -> Any:
    """The contents choose among `demuxers`, of which none is a playlist."""
    av = av_module()
    options = _OPTIONS | {"format_whitelist": ",".join(demuxers)}
    # Before version 19, PyAV raises for a tag that is not UTF-8.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        file.seek(0)
        return av.open(file, "r", container_options=options, buffer_size=_PAGE, **tags)
    except av.FFmpegError:
        raise ValueError(
            f"This is no whole {kind} file in one of the formats {', '.join(demuxers)}: its {file.size:,} "
            f"bytes start with {file.at(0, 12)!r}."
        ) from None


def only_stream(file: Ranges, container: Any, kind: str) -> Any:
    """The first "audio" or "video" stream that is no cover picture."""
    av = av_module()
    streams = [
        each for each in container.streams if not each.disposition & av.stream.Disposition.attached_pic
    ]
    if (stream := next((each for each in streams if each.type == kind), None)) is None:
        raise ValueError(f"This file has no {kind} stream.")
    if stream.codec_context is None:
        raise ValueError(f"PyAV has no decoder for this file's {kind}. Convert it to another codec.")
    if any(entry.pos + entry.size > file.size for entry in stream.index_entries[-1:]):
        raise damaged("its index goes on after its end")
    for other in container.streams:
        if other is not stream and not is_matroska(container):
            other.discard = av.stream.Discard.all
    stream.codec_context.thread_count = 1  # the workers run in parallel, and threads do not survive a fork
    return stream


def is_matroska(container: Any) -> bool:
    return bool(container.format.name.startswith("matroska"))


def packets_of(file: Ranges, container: Any, stream: Any) -> Iterator[Any]:
    """From where the container stands. FFmpeg passes over a damaged part of Matroska, which leaves a gap."""
    dense, end = is_matroska(container), None
    for packet in container.demux(*([] if dense else [stream])):
        if not packet.size:
            continue
        if dense:
            if end is not None and packet.pos > end + _BETWEEN_PACKETS:
                raise damaged(f"its bytes from {end:,} to {packet.pos:,} cannot be read")
            end = max(packet.pos, end or 0) + packet.size  # laced packets have one position
            end = None if packet.has_sidedata("matroska_block_additional") else end
        if packet.stream is stream:
            if packet.is_corrupt and stream.type == "video":  # a WAV file's last one may be called so
                raise damaged("a packet is cut short")
            yield packet
    if end is not None and end + _BETWEEN_PACKETS < file.size:
        after = file.at(end, _BETWEEN_PACKETS)
        if not any(start in after for start in _AFTER_PACKETS):
            raise damaged(f"its bytes from {end:,} on cannot be read")


def _stated_size(file: Ranges) -> int:
    """The least size that the file's structure implies. FFmpeg would take a shorter file for a whole one."""
    head = file.at(0, 128)
    if head[4:8] in _BOXES:
        return _size_of_boxes(file)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        if head[8:12] == b"WAVE":  # one of its two sizes alone may be wrong
            data = (start := file.at(0, _PAGE)).find(b"data") + 8
            size = min(size, data - 8 + int.from_bytes(start[data - 4 : data], "little")) if data > 7 else 0
        return size + 7 if size < _OPEN_ENDED else 0  # a last byte of padding is often left out
    if head.startswith(_MATROSKA) and 3 < (at := head.find(_SEGMENT) + 4) < len(head):
        width = 9 - head[at].bit_length()
        size = int.from_bytes(head[at : at + width], "big") & (unknown := 2 ** (7 * width) - 1)
        return 0 if size == unknown else at + width + size
    if head.startswith(b"OggS"):
        return _size_of_pages(file)
    return _size_of_mp3(file, head)


def _size_of_boxes(file: Ranges) -> int:
    """Walks an MP4 file, and fetches its index in one read."""
    at = 0
    for _ in range(_MOST_BOXES):
        header = file.at(at, 16)
        size = int.from_bytes(header[:4], "big")
        size = int.from_bytes(header[8:], "big") if size == 1 else size
        if size < 8 or header[4:8] not in _BOXES:  # phones append data of their own
            break
        if header[4:8] == b"moov":
            file.fetch(at, at + size + _PAGE)
        at += size
    return at


def _size_of_pages(file: Ranges) -> int:
    """Walks an Ogg file. FFmpeg would drop a page whose checksum is wrong, and go on."""
    at = 0
    while len(header := file.at(at, 27 + 255)) > 27 and header.startswith(b"OggS"):
        size = 27 + header[26] + sum(header[27 : 27 + header[26]])
        page = file.at(at, size)
        # Ogg's checksum is zlib's with the bits in the other order, and without its two inversions.
        check = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 2**32 - 1)
        checksum = (check ^ 2**32 - 1).to_bytes(4, "big").translate(_REVERSED_BITS)
        if len(page) == size and checksum != page[22:26]:
            raise damaged(f"the checksum at byte {at:,} is wrong")
        at += size
    if file.size - at > _PAGE or header.startswith(b"OggS"):  # a short rest is a tag
        raise damaged(f"its bytes from {at:,} on cannot be read")
    return at


def _size_of_mp3(file: Ranges, head: bytes) -> int:
    """From the "Xing" or "Info" header in the first frame. Encoders differ in whether tags count."""
    tag = 10 + sum(byte << 7 * n for n, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
    frame = file.at(tag, 64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not frame.startswith(b"\xff") or at < 0 or sum(frame[at + 7 : at + 8]) & 3 != 3:
        return 0
    return int.from_bytes(frame[at + 12 : at + 16], "big") - _PAGE
