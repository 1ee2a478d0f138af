"""Test recordings and videos, and what FFmpeg's plain decoding from the start makes of them."""

import functools
import io
import os
from fractions import Fraction

import av
import numpy as np

from datapipes.iter import IterableWrapper

os.environ["SVT_LOG"] = "0"
HEIGHT, WIDTH, BITS = 64, 96, 12
ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0"}),
    "h264, open groups": ("libx264", {"x264-params": "keyint=22:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}),
    "h264, gradual refresh": ("libx264", {"x264-params": "keyint=24:intra-refresh=1:scenecut=0"}),
    "h265": ("libx265", {"x265-params": "keyint=22:scenecut=0:b-adapt=0:log-level=none", "preset": "faster"}),
    "vp8": ("libvpx", {"g": "24", "auto-alt-ref": "1", "lag-in-frames": "16", "cpu-used": "8"}),
    "vp9": ("libvpx-vp9", {"g": "24", "cpu-used": "8"}),
    "av1": ("libsvtav1", {"g": "24", "preset": "12", "svtav1-params": "lp=1"}),
    "mpeg4": ("mpeg4", {"g": "24", "bf": "2", "b": "400k"}),
}


def numbered(number):
    """A frame that shows its number in bits, as bars in its upper half."""
    pixels = np.full((HEIGHT, WIDTH, 3), (200, 60, 30), np.uint8)
    pixels[: HEIGHT // 2] = np.repeat([255 * (number >> bit & 1) for bit in range(BITS)], WIDTH // BITS)[
        :, None
    ]
    return pixels


def numbers(clip):
    bars = np.asarray(clip)[:, 1, clip.shape[2] // 4].reshape(len(clip), BITS, -1).mean(axis=2) > 127
    return (bars << np.arange(BITS)).sum(axis=1).tolist()


@functools.cache
def video(
    codec="h264", kind="mp4", times=range(0, 4000, 40), *, draw=numbered, setup=None, sound=0, **muxing
):
    """A video with a frame at each of `times`, in milliseconds, and `sound` seconds of silence."""
    name, options = ENCODERS[codec]
    with av.open(file := io.BytesIO(), "w", kind, options=muxing) as container:
        stream = container.add_stream(name, 25, options)
        stream.height, stream.width = draw(0).shape[:2]
        stream.codec_context.time_base = tick = Fraction(1, 25 if kind == "avi" else 1000)
        stream.codec_context.thread_count = 1
        if setup:
            setup(stream)
        if sound:
            _add_sound(container, "libopus", np.zeros((1, sound * 48_000), np.float32), 48_000)
        for number, time in enumerate(times):
            frame, context = av.VideoFrame.from_ndarray(draw(number), "rgb24"), stream.codec_context
            colours = {"dst_colorspace": "itu709" if context.colorspace == 1 else "itu601"}
            frame = frame.reformat(format=stream.pix_fmt, dst_color_range=context.color_range or 1, **colours)
            frame.pts, frame.time_base = round(time / 1000 / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def _add_sound(container, codec, samples, rate, **options):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    stream = container.add_stream(codec, rate, options, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def recording(samples, rate, codec, kind, muxing=None, **options):
    with av.open(file := io.BytesIO(), "w", kind, options=muxing) as container:
        _add_sound(container, codec, samples, rate, **options)
    return file.getvalue()


def ffmpegs_samples(data):
    with av.open(io.BytesIO(data)) as container:
        floats = av.AudioResampler("fltp")
        return np.hstack(
            [each.to_ndarray() for f in container.decode(audio=0) for each in floats.resample(f)]
        )


def clip_of(data, *arguments, seed=0, **options):
    (clip,) = IterableWrapper([data]).decode_video(*arguments, **options).set_seed(seed)
    return clip


def samples_of(data, *arguments, seed=0, **options):
    (samples,) = IterableWrapper([data]).decode_audio(*arguments, **options).set_seed(seed)
    return samples


class Metered(io.BytesIO):
    """Notes the size of each read."""

    def __init__(self, data):
        super().__init__(data)
        self.reads = []

    def read(self, size=-1):
        self.reads.append(len(data := super().read(size)))
        return data
