"""The frames that a video shows at given times, with as little decoding as it can."""

from __future__ import annotations

import bisect
import io
import itertools
import math
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np
import torch

from datapipes._formats.containers import Ranges, av_module, only_stream, open_container, reading
from datapipes._formats.jpeg import Pixels
from datapipes._formats.media_types import damaged
from datapipes._formats.photos import ORIENTATIONS, check_pixels, upright
from datapipes._formats.video_packets import Times, VideoPackets
from datapipes._store.errors import too_large

MAX_FRAME_PIXELS = 8192 * 4320
_DEMUXERS = ("mov", "matroska", "avi")


@contextmanager
def open_video(stream: Any, max_pixels: int) -> Iterator[Video]:
    with reading(stream) as file, open_container(file, _DEMUXERS, "video") as container:
        yield Video(file, container, max_pixels)


class Video:
    """`rate` is the usual number of frames a second. The others are set by the first frame that is given."""

    height = width = 0
    orientation = 1

    def __init__(self, file: Ranges, container: Any, max_pixels: int) -> None:
        self._max_pixels, stream = max_pixels, only_stream(file, container, "video")
        self._codec = codec = stream.codec_context
        check_pixels(max_pixels, codec)
        name = codec.codec.canonical_name
        codec.options = {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}  # it counts padding too
        if name == "h264":  # allow for the most reordering, unless the stream states less
            codec.options["strict"] = "strict"
        elif name in ("hevc", "vp8", "vp9", "av1"):  # these hide damage, where the others mark the frame
            codec.options["err_detect"] = "explode"
        # In H.265, a frame that its own layer does not build on may still serve a higher one.
        layers = sum((codec.extradata or b"")[21:22]) >> 3 & 7
        self._skips = name == "h264" or (name == "hevc" and layers == 1)
        self._reformatter = av_module().video.reformatter.VideoReformatter()
        self._packets = VideoPackets(file, container, stream)
        self.rate = self._packets.rate

    def frames(self, times: Times) -> Iterator[tuple[Pixels, int]]:
        """The stored RGB pixels that are shown at `times`, each with the number of times that it serves."""
        for packets, ticks in self._packets.runs(times):
            left = deque(ticks)
            if self._packets.timed:
                with suppress(av_module().FFmpegError):
                    yield from self._from_key_frames(packets, left)
            # Some key frames only begin to refresh the picture, and some packets show nothing.
            if left:
                yield from self._from_the_start(left)

    def packet_count(self) -> int:
        return sum(1 for _ in self._packets.from_the_start())

    def all_frames(self) -> Iterator[Pixels]:
        return (self._pixels(frame) for _, frame in self._in_order())

    def _from_key_frames(self, packets: list[Any], left: deque[int]) -> Iterator[tuple[Pixels, int]]:
        """Takes from `left` the ticks that it serves. It stops at anything unexpected."""
        times = sorted(each.pts for each in packets if each.pts >= packets[0].pts and not each.is_discard)
        if not (times and packets[0].is_keyframe):
            return
        counts = Counter(times[max(0, bisect.bisect(times, tick) - 1)] for tick in left)
        # Some muxers store the times of decoding as those of showing. Frames then come out of order, which
        # shows if none is left out and one more is decoded.
        in_doubt = self._packets.may_reorder and all(a.pts < b.pts for a, b in itertools.pairwise(packets))
        for stretch in _stretches(packets, counts, int(in_doubt)):
            found, last = [], -math.inf
            for frame in self._decoded(stretch, counts if self._skips and not in_doubt else None):
                self._packets.timed = frame.pts >= last
                if not self._packets.timed or (frame.is_corrupt and frame.pts >= stretch[0].pts):
                    return
                found += [frame] * (frame.pts in counts)
                last = frame.pts
            for frame in found:
                if frame.pts != next(iter(counts), None):
                    return
                yield self._pixels(frame), (count := counts.pop(frame.pts))
                for _ in range(count):
                    left.popleft()

    def _from_the_start(self, left: deque[int]) -> Iterator[tuple[Pixels, int]]:
        shown = None
        for time, frame in itertools.chain(self._in_order(), [(math.inf, None)]):
            if shown is not None and (count := bisect.bisect_left(left, time)):
                yield self._pixels(shown), count
                for _ in range(count):
                    left.popleft()
            if not left:
                return
            shown = frame
        raise damaged("no frame can be decoded")

    def _in_order(self) -> Iterator[tuple[float, Any]]:
        """Every frame, with its tick."""
        time, delay = float(self._packets.origin), None
        for frame in self._decoded(self._packets.from_the_start(), None):
            if frame.is_corrupt:
                raise damaged("a frame has missing or impossible data")
            if self._packets.timed:
                time = frame.pts
            elif frame.dts is not None:  # that of the packet with which the decoder gave the frame
                delay = frame.dts - time if delay is None else delay
                time = frame.dts - delay
            yield time, frame
            time += self._packets.frame_ticks

    def _decoded(self, packets: Iterable[Any], wanted: Container[int] | None) -> Iterator[Any]:
        """Frames in the order of showing. With `wanted`, others are left out if no frame builds on them."""
        codec = self._codec
        codec.flush_buffers()
        for packet in packets:
            codec.skip_frame = "DEFAULT" if wanted is None or packet.pts in wanted else "NONREF"
            yield from (frames := codec.decode(packet))
            if not frames and codec.name == "libdav1d" and not packet.is_discard:  # it passes over damage
                raise damaged("a packet holds no frame")
        yield from codec.decode(None)

    def _pixels(self, frame: Any) -> Pixels:
        """All frames get the size of the first, since a stream may change it midway."""
        if not self.height:
            check_pixels(self._max_pixels, frame)
            self.height, self.width, self.orientation = frame.height, frame.width, _orientation(frame)
        rgb = self._reformatter.reformat(frame, self.width, self.height, "rgb24", threads=1)
        return cast(Pixels, rgb.to_ndarray())


def _stretches(packets: list[Any], wanted: Container[int], more: int) -> list[list[Any]]:
    """For each wanted frame, the packets since the key frame that is shown before it, and `more` after it."""
    keys: list[int] = []
    spans: list[list[int]] = []
    for number, packet in enumerate(packets):
        if packet.is_keyframe:
            keys.append(number)
        if packet.pts in wanted:
            start = next(key for key in reversed(keys) if packets[key].pts <= packet.pts)
            while spans and spans[-1][1] > start:
                start = min(start, spans.pop()[0])
            spans.append([start, number + 1 + more])
    return [packets[start:stop] for start, stop in spans]


def _orientation(frame: Any) -> int:
    """As in EXIF, from the matrix by which a phone says how it was held."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()
    turn = (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
    return next(orientation for orientation, each in ORIENTATIONS.items() if each == turn)


def read_video(max_size: int, data: bytes) -> torch.Tensor:
    """All the frames, upright, as `[frames, 3, height, width]`."""
    with open_video(io.BytesIO(data), max_size // 3) as video:
        most, frames = video.packet_count(), []
        for pixels in video.all_frames():
            if most * pixels.size > max_size:
                raise too_large("As pixels, this video", max_size)
            frames.append(upright(pixels, video.orientation).transpose(2, 0, 1))
        if not frames:
            raise damaged("no frame can be decoded")
    return torch.from_numpy(np.array(frames, order="C"))
