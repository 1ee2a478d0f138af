"""`decode_video`: from a file to a cropped clip, with frames that are chosen by their times."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least
from datapipes._formats.media_types import VIDEO
from datapipes._formats.video import MAX_FRAME_PIXELS, open_video
from datapipes._formats.video_packets import SLACK
from datapipes._stages.images.crops import RATIO, SCALE, Cropping
from datapipes._stages.images.resizing import Decoded, cropped, upright_size
from datapipes._stages.media.files import opened, seekable
from datapipes._stages.media.stage import Draws, MediaStage, positive


class VideoDecoder(MediaStage):
    """Turn a path, bytes or a stream into an upright uint8 RGB tensor `[frames, 3, height, width]`.

    The contents decide the format: MP4, MOV, WebM, MKV or AVI. Each frame is the one that a player shows at
    its time, so a video that ends early repeats its last. Only the bytes that those frames need are read,
    also from a `TarSource`. The draws are like those of `random_map`.

    Args:
        frames: how many frames a clip has.
        size: as for `decode_image`, and so are `crop`, `flip`, `input_col`, `scale`, `ratio`, `resize`,
            `max_side` and `multiple_of`. One crop and one flip serve all the frames.
        fps: the frames' rate. Without it, the video is divided into `frames` equal parts, each gives the
            frame in its middle, and no start is drawn.
        start: of the clip: "random", "center", or seconds after the video's first frame.
        max_pixels: a video with larger frames is refused before it is decoded. The default allows 8K.
        on_error: as for `map`.
    """

    _stage_name = "decode_video"
    _medium = VIDEO

    def __init__(
        self,
        datapipe: Any,
        frames: int,
        size: int | Sequence[int] | None,
        fps: float | None = None,
        start: Literal["random", "center"] | float = "random",
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        resize: int | None = None,
        max_side: int | None = None,
        multiple_of: int = 1,
        max_pixels: int = MAX_FRAME_PIXELS,
        on_error: OnError = "raise",
    ) -> None:
        self._cropping = Cropping(size, crop, flip, scale, ratio, resize, max_side, multiple_of)
        if isinstance(start, str) and start not in ("random", "center"):
            raise ValueError(f"start must be 'random', 'center' or a number of seconds, got {start!r}.")
        self.frames, self.fps = at_least(1, "frames", frames), None if fps is None else positive("fps", fps)
        self.start = start if isinstance(start, str) else 0.0 if start == 0 else positive("start", start)
        self.max_pixels = at_least(1, "max_pixels", max_pixels)
        draws = self._cropping.draws or (start == "random" and fps is not None)
        super().__init__(datapipe, input_col, draws, on_error)
        VIDEO.require()

    def _detail(self) -> str:
        return f"{self.frames} frames {self._cropping}".strip()

    def _tunables(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("frames", "fps", "start", "max_pixels")}
        return self._cropping.settings() | own

    def _fields_read_in_parts(self) -> frozenset[Any]:
        if self.input_col is None:
            members = (f".{spelt}" for each in VIDEO.extensions for spelt in (each, each.upper()))
            return frozenset(["bytes", *members])  # of a `FileSource` and a `TarSource`
        return frozenset(self.input_col if isinstance(self.input_col, list | tuple) else [self.input_col])

    def _one(self, value: Any, rng: Draws) -> torch.Tensor:
        place = 0.5 if rng is None or self.start != "random" else rng.random()
        done = 0
        with opened(value, VIDEO) as stream, open_video(seekable(stream), self.max_pixels) as video:
            for pixels, count in video.frames(functools.partial(self._times, place, video.rate)):
                if not done:
                    crop, flip = self._cropping.choose(upright_size(video), rng)
                    clip = np.empty((self.frames, 3, crop[0].size, crop[1].size), np.uint8)
                frame = cropped(Decoded(pixels, video.orientation), crop, flip)
                clip[done : done + count] = frame.transpose(2, 0, 1)
                done += count
        return torch.from_numpy(clip)

    def _times(self, place: float, rate: float, duration: float) -> list[float]:
        """`place` is from 0 to 1, between the first and the last start that leaves a whole clip."""
        first = 0.0 if isinstance(self.start, str) else self.start
        if first and first >= duration:
            raise ValueError(f"start={first:g} is past the end of this video of {duration:g} seconds.")
        if self.fps is None:
            return [first + (duration - first) * (n + 0.5) / self.frames for n in range(self.frames)]
        if isinstance(self.start, str):  # a start between two frames could repeat one and miss the next
            starts = math.ceil((duration - (self.frames - 1) / self.fps - 2 * SLACK) * rate)
            first = int(place * max(0, starts)) / rate
        return [first + n / self.fps for n in range(self.frames)]
