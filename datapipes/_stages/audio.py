"""`decode_audio`: from a file to samples at one rate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least
from datapipes._formats.audio import MAX_SECONDS, InMemory, Recording, resampled, with_recording
from datapipes._formats.media_types import AUDIO
from datapipes._stages.media.files import opened, seekable
from datapipes._stages.media.stage import Draws, MediaStage, positive


class AudioDecoder(MediaStage):
    """Turn a path, bytes or a stream into a float32 tensor of samples at `sample_rate`, from -1 to 1.

    The contents decide the format: WAV, FLAC, MP3, Ogg Vorbis, Opus, AAC, AIFF, SPHERE, or a video's sound.
    Hugging Face's dicts are taken too. The draws are like those of `random_map`.

    Args:
        mono: give the mean of the channels, as `[time]`. Otherwise the shape is `[channels, time]`.
        seconds: decode only so much. A shorter recording is filled up with silence at its end. A lossy
            file is still read whole, since only its packets tell its true length.
        crop: where those seconds lie: "random", "center", or None for the start.
        input_col: as for `decode_image`.
        max_seconds: more is refused before it is decoded. With over 8 channels at 48 kHz, or as many
            values a second, the limit is lower in proportion.
        on_error: as for `map`.

    >>> import io, soundfile
    >>> soundfile.write(file := io.BytesIO(), torch.zeros(44_100, 2).numpy(), 44_100, format="FLAC")
    >>> [samples.shape for samples in AudioDecoder([file.getvalue()], 16_000)]
    [torch.Size([16000])]
    """

    _stage_name = "decode_audio"
    _medium = AUDIO

    def __init__(
        self,
        datapipe: Any,
        sample_rate: int,
        mono: bool = True,
        seconds: float | None = None,
        crop: Literal["random", "center"] | None = None,
        input_col: Any = None,
        *,
        max_seconds: float = MAX_SECONDS,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, input_col, crop == "random", on_error)
        if crop not in (None, "random", "center"):
            raise ValueError(f"crop must be 'random', 'center' or None, got {crop!r}.")
        if crop is not None and seconds is None:
            raise ValueError(f"crop={crop!r} needs seconds=, the length of the crop.")
        if mono not in (False, True):
            raise ValueError(f"mono must be True or False, got {mono!r}.")
        self.sample_rate, self.mono, self.crop = at_least(1, "sample_rate", sample_rate), bool(mono), crop
        self.seconds = None if seconds is None else positive("seconds", seconds)
        self.max_seconds = positive("max_seconds", max_seconds)
        if (self.seconds or 0) > self.max_seconds:
            raise ValueError(f"seconds={seconds!r} is over max_seconds={max_seconds!r}. Raise that.")
        AUDIO.require()

    def _detail(self) -> str:
        return str(self.sample_rate)

    def _tunables(self) -> dict[str, Any]:
        names = "sample_rate", "mono", "seconds", "crop", "max_seconds"
        return {name: getattr(self, name) for name in names}

    def _one(self, value: Any, rng: Draws) -> torch.Tensor:
        count = None if self.seconds is None else max(1, round(self.seconds * self.sample_rate))
        place = rng.random() if rng is not None else 0.5 if self.crop else 0

        def tensor(recording: Recording) -> torch.Tensor:
            samples = resampled(recording, self.sample_rate, self.mono, self.max_seconds, count, place)
            return torch.from_numpy(samples[0] if self.mono else samples)

        if isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys():  # decoded already
            samples = np.atleast_2d(np.asarray(value["array"]))
            if samples.dtype.kind != "f" or samples.ndim != 2 or len(samples) > samples.shape[1]:
                raise ValueError(
                    f"An 'array' must hold floats, as [time] or [channels, time], got {samples.dtype} of "
                    f"shape {samples.shape}."
                )
            return tensor(InMemory(samples.astype(np.float32, copy=False), int(value["sampling_rate"])))
        with opened(value, AUDIO) as stream:
            return with_recording(seekable(stream), tensor)
