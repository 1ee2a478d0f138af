"""An audio file as float32 samples. Its length is known before they are decoded.

libsndfile reads the lossless formats, since it opens them quickly and seeks exactly. FFmpeg reads the lossy
ones, and any file whose header does not tell its true length.
"""

from __future__ import annotations

import bisect
import functools
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._errors.checks import require
from datapipes._formats.containers import Ranges, av_module, only_stream, open_container, packets_of, reading
from datapipes._formats.limits import MAX_CONTENTS
from datapipes._formats.media_types import damaged
from datapipes._store.errors import too_large

T = TypeVar("T")
Samples = NDArray[np.float32]  # channels, time

MAX_SECONDS = 3600
_VALUES_A_SECOND = 8 * 48_000  # a recording that has more counts as longer by that factor
_DEMUXERS = ("wav", "flac", "mp3", "ogg", "aac", "mov", "matroska", "aiff", "nistsphere", "avi")
_LOSSLESS = (b"RIFF", b"RIFX", b"RF64", b"fLaC", b"FORM", b"NIST")
_READ_AT_ONCE = 4 * 2**20  # bytes of a file
_WARM_UP_SECONDS = 0.5  # a lossy packet builds on those before it
_FILTER_REACH = 256  # the resampler looks less far than this, in samples of the lower rate
# The start of a FLAC frame, and the sizes that its third byte can stand for.
_FLAC_FRAME = re.compile(rb"\xff\xf8")
_FLAC_SIZES = {1: 192, **{n: 144 << n for n in range(2, 6)}, **{n: 1 << n for n in range(8, 16)}}


class Recording(Protocol):
    rate: int
    channels: int
    length: int  # in samples. That of a lossy file may be off by its padding

    def read(self, start: int, stop: int | None) -> Samples:
        """Fewer only at the end."""


class _Irregular(Exception):
    """libsndfile has not given what the header promised."""


class InMemory:
    def __init__(self, samples: Samples, rate: int) -> None:
        self._samples, self.rate, (self.channels, self.length) = samples, rate, samples.shape

    def read(self, start: int, stop: int | None) -> Samples:
        return self._samples[:, start:stop].copy()


class _Lossless:
    def __init__(self, file: Ranges, sound: Any) -> None:
        self._sound = sound
        self.rate, self.channels, self.length = sound.samplerate, sound.channels, sound.frames
        if not self.length or (sound.format == "FLAC" and not _flac_ends_at(file, self.length)):
            raise _Irregular

    def read(self, start: int, stop: int | None) -> Samples:
        count = min(self.length, stop or self.length) - start
        if start or self._sound.tell():
            self._sound.seek(start)
        # NumPy scales plain integers several times quicker than libsndfile.
        plain = self._sound.subtype == "PCM_16" and self._sound.format != "FLAC"
        values = self._sound.read(count, "int16" if plain else "float32", True)
        if len(values) != count:
            raise _Irregular
        return _floats(values).T


def _flac_ends_at(file: Ranges, length: int) -> bool:
    """Whether the last frame ends with sample `length`, where libsndfile stops. False if it is in doubt."""
    header = file.at(8, 10)
    block, largest = int.from_bytes(header[2:4], "big"), int.from_bytes(header[7:10], "big") or 2**16
    number, rest = divmod(length - 1, block or 1)
    if number > 0x10FFFF:
        return False
    tail = file.at(max(0, file.size - largest - 128), largest + 128)  # a tag of 128 bytes may follow

    def start_of(number: int) -> int:
        coded = chr(number).encode(errors="surrogatepass")  # FLAC numbers its frames in UTF-8
        starts = (found.start() for found in _FLAC_FRAME.finditer(tail))
        return max((at for at in starts if tail.startswith(coded, at + 4)), default=-1)

    if (at := start_of(number)) < 0 or start_of(min(number + 1, 0x10FFFF)) > at:
        return False
    code, after = tail[at + 2] >> 4, at + 4 + len(chr(number).encode(errors="surrogatepass"))
    return (_FLAC_SIZES.get(code) or 1 + int.from_bytes(tail[after : after + code - 5], "big")) == rest + 1


class _Packets:
    """All the coded packets. Their times give the length, whatever the header says."""

    def __init__(self, file: Ranges, container: Any) -> None:
        stream = only_stream(file, container, "audio")
        self._codec, self._packets, size = stream.codec_context, [], 0
        self._codec.options = {"err_detect": "crccheck+explode"}
        for packet in packets_of(file, container, stream):
            if (size := size + packet.size) > MAX_CONTENTS:
                raise ValueError(f"The coded audio takes more than the limit of {MAX_CONTENTS:,} bytes.")
            self._packets.append(packet)
        if len(self._packets) > 1 and self._packets[0].pts is None:  # bare AAC, before its rate was known
            self._packets[0].pts = -(self._packets[1].duration or 0)
        self._tick = float(stream.time_base)
        # Only the decoder knows the rate for sure: AAC may double it.
        self._begun: Iterator[Any] | None = self._frames(0)
        if (first := next(self._begun, None)) is None:
            raise ValueError("This file holds no samples.")
        self._first = first
        self.rate, self.channels = self._first.sample_rate, self._first.layout.nb_channels
        last = self._packets[-1]
        self.length = max(1, self._place(last) + round((last.duration or 0) * self._tick * self.rate))
        gaps = (a.pts + a.duration != b.pts for a, b in itertools.pairwise(self._packets))
        if container.format.name == "flac" and any(gaps):  # FFmpeg drops a frame whose checksum is wrong
            raise damaged("a part of it cannot be read")

    def _place(self, timed: Any) -> int:
        """The number of the first sample of a packet or a frame."""
        return round(((timed.pts or 0) - (self._first.pts or 0)) * self._tick * self.rate)

    def _frames(self, first: int) -> Iterator[Any]:
        self._codec.flush_buffers()
        for packet in itertools.islice(self._packets, first, None):
            try:
                yield from self._codec.decode(packet)
            except av_module().InvalidDataError:
                if not (self._codec.name.startswith("mp3") and packet is self._packets[-1]):  # then a tag
                    raise

    def read(self, start: int, stop: int | None) -> Samples:
        warm = start - _WARM_UP_SECONDS * self.rate
        first = max(0, bisect.bisect(self._packets, warm, key=self._place) - 1) if warm > 0 else 0
        begun, self._begun = None if first else self._begun, None
        parts, offset, count = [np.zeros((self.channels, 0), np.float32)], None if first else 0, 0
        for frame in self._frames(first) if begun is None else itertools.chain([self._first], begun):
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise damaged("its rate or its channels change midway")
            offset = self._place(frame) if offset is None else offset
            values = frame.to_ndarray()
            parts.append(_floats(values if frame.format.is_planar else values.reshape(-1, self.channels).T))
            if (count := count + frame.samples) > 2 * self.length + self.rate:
                raise damaged("it holds far more samples than its times allow")
            if stop is not None and offset + count >= stop:
                break
        skipped = max(0, start - (offset or 0))
        return np.concatenate(parts, axis=1)[:, skipped : None if stop is None else skipped + stop - start]


def _floats(values: NDArray[Any]) -> Samples:
    """Integers are scaled so that the lowest is -1."""
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    floats = np.multiply(values, 2.0 ** (1 - 8 * values.itemsize), dtype=np.float32)
    return floats - np.float32(1) if values.dtype.kind == "u" else floats


def with_recording(stream: Any, use: Callable[[Recording], T]) -> T:
    """`use` of the recording in a seekable stream. It is called again if the header proves wrong."""
    soundfile = require("soundfile", "audio")
    with reading(stream) as file:
        if file.at(0, 4) in _LOSSLESS:
            source = io.BytesIO(file.at(0, file.size)) if file.size <= _READ_AT_ONCE else Ranges(file)
            with suppress(_Irregular, soundfile.SoundFileError), soundfile.SoundFile(source, "r") as sound:
                return use(_Lossless(file, sound))
        with open_container(file, _DEMUXERS, "audio") as container:
            return use(_Packets(file, container))


def resampled(
    recording: Recording,
    rate: int,
    mono: bool,
    max_seconds: float,
    count: int | None = None,
    place: float = 0,
) -> Samples:
    """All of it at `rate`, or else `count` samples, which are filled up with silence.

    `place` is from 0 to 1, between the first and the last start that leaves `count` samples.
    """
    own, total = recording.rate, recording.length * rate // recording.rate
    seconds = (total if count is None else min(count, total)) / rate
    if seconds * max(1, max(own, rate) * recording.channels / _VALUES_A_SECOND) > max_seconds:
        raise ValueError(
            f"This recording of {seconds:,.1f} seconds, with {recording.channels} channels at {own:,} Hz, is "
            f"over the limit of {max_seconds:,} seconds. If it is right, raise max_seconds=."
        )
    if count is None:
        return _converted(recording.read(0, None), own, rate, mono)
    # The two rates' samples coincide once in a step. Reading from there gives a part of the whole result.
    step, own_step = rate // math.gcd(rate, own), own // math.gcd(rate, own)
    reach = 0 if own == rate else _FILTER_REACH * rate // min(rate, own)
    for _ in range(2):  # a lossy file's true end is known once it has been read
        start = max(0, min(int(place * (total - count + 1)), total - count))
        steps = max(0, start - reach) // step
        part = recording.read(steps * own_step, -(-(start + count + reach) * own // rate))
        samples = _converted(part, own, rate, mono)
        total, samples = steps * step + samples.shape[1], samples[:, start - steps * step :][:, :count]
        if samples.shape[1] == count or not start:
            break
    padded = np.zeros((len(samples), count), np.float32)
    padded[:, : samples.shape[1]] = samples
    return padded


def _converted(samples: Samples, own: int, rate: int, mono: bool) -> Samples:
    if mono and len(samples) > 1:
        samples = (functools.reduce(np.add, samples) / np.float32(len(samples)))[None]
    if own != rate:
        samples = require("soxr", "audio").resample(samples.T, own, rate).T
    return np.ascontiguousarray(samples)


def read_audio(max_size: int, data: bytes) -> tuple[torch.Tensor, int]:
    """All the samples as `[channels, time]`, and their rate."""

    def whole(recording: Recording) -> tuple[torch.Tensor, int]:
        if 4 * recording.channels * recording.length > max_size:
            raise too_large("As floats, this recording", max_size)
        return torch.from_numpy(np.ascontiguousarray(recording.read(0, None))), recording.rate

    return with_recording(io.BytesIO(data), whole)
