import functools
import io
import random
import struct

import numpy as np
import pytest
import soundfile
import torch
from conformance import check_promises
from media_helpers import Metered, ffmpegs_samples, recording, samples_of, video

from datapipes.iter import IterableWrapper, TarSource, write_tar_shards


def sound(seconds, rate, channels=2):
    """Another rising tone in each channel, so that any shift shows."""
    time = np.arange(round(seconds * rate)) / rate
    return np.float32([0.4 * np.sin(2 * np.pi * (200 + 90 * n + 150 * time) * time) for n in range(channels)])


def by_libsndfile(samples, rate, kind, subtype=None):
    soundfile.write(file := io.BytesIO(), samples.T, rate, subtype, format=kind)
    return file.getvalue()


STEREO = sound(3, 44_100)
WRITERS = {
    **{
        f"WAV {subtype}": functools.partial(by_libsndfile, STEREO, 44_100, "WAV", subtype)
        for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")
    },
    "WAV of 6 channels": lambda: by_libsndfile(sound(3, 11_025, 6), 11_025, "WAVEX"),
    "AIFF": lambda: by_libsndfile(STEREO, 44_100, "AIFF"),
    "SPHERE": lambda: by_libsndfile(sound(3, 8000), 8000, "NIST"),
    "FLAC": lambda: by_libsndfile(sound(3, 16_000, 1), 16_000, "FLAC"),
    "FLAC of 24 bits": lambda: by_libsndfile(STEREO, 44_100, "FLAC", "PCM_24"),
    "FLAC by FFmpeg": lambda: recording(STEREO, 44_100, "flac", "flac"),
    "MP3": lambda: recording(STEREO, 44_100, "libmp3lame", "mp3"),
    "MP3 without a length": lambda: recording(
        STEREO, 44_100, "libmp3lame", "mp3", {"write_xing": "0"}, abr="1", b="64k"
    ),
    "Vorbis": lambda: by_libsndfile(STEREO, 44_100, "OGG"),
    "Opus": lambda: recording(sound(3, 48_000), 48_000, "libopus", "ogg"),
    "Opus in WebM": lambda: recording(sound(3, 48_000), 48_000, "libopus", "webm"),
    "AAC": lambda: recording(STEREO, 44_100, "aac", "mp4", {}, aac_pns="0"),
    "bare AAC": lambda: recording(sound(3, 22_050, 1), 22_050, "aac", "adts", aac_pns="0"),
}


@functools.cache
def file(kind):
    return WRITERS[kind]()


def rate_of(kind):
    rates = {"6 ch": 11_025, "SPHERE": 8000, "Opus": 48_000, "bare": 22_050}
    return 16_000 if kind == "FLAC" else next((rate for word, rate in rates.items() if word in kind), 44_100)


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_ffmpegs_samples(kind):
    wanted, ours = ffmpegs_samples(file(kind)), samples_of(file(kind), rate_of(kind), mono=False)
    assert ours.dtype == torch.float32 and ours.is_contiguous() and ours.shape == wanted.shape
    assert np.abs(ours.numpy() - wanted).max() < 1e-6
    assert np.abs(samples_of(file(kind), rate_of(kind)).numpy() - wanted.mean(axis=0)).max() < 1e-6
    (sample,) = IterableWrapper([{"wav": file(kind)}]).decode(audio=True)
    assert torch.equal(sample["wav"][0], ours) and sample["wav"][1] == rate_of(kind)


@pytest.mark.parametrize("kind", list(WRITERS)[6:])
def test_a_crop_is_a_part_of_the_whole(kind):
    whole, starts = samples_of(file(kind), 16_000).numpy(), set()
    windows = np.lib.stride_tricks.sliding_window_view(whole, 8000)
    for crop, seed in [(None, 0), ("center", 0), *(("random", seed) for seed in range(4))]:
        part = samples_of(file(kind), 16_000, seconds=0.5, crop=crop, seed=seed).numpy()
        start = np.abs(windows[:, 7::500] - part[7::500]).max(axis=1).argmin()
        # Matroska's times are whole milliseconds, so a crop may start between two samples of the whole.
        assert np.abs(windows[start] - part).max() < (0.1 if "WebM" in kind else 1e-3)
        assert crop == "random" or abs(start - (len(windows) // 2 if crop else 0)) <= 300 * bool(crop)
        starts.add(start)
    assert len(starts) == 6


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "Opus"])
def test_a_recording_shorter_than_its_crop_ends_in_silence(kind):
    whole = samples_of(file(kind), 16_000, False)
    part = samples_of(file(kind), 16_000, False, 4, "random")
    assert part.shape[1] == 64_000 and not part[:, whole.shape[1] :].any()
    assert torch.allclose(part[:, : whole.shape[1]], whole, atol=1e-6)
    assert torch.allclose(samples_of(file(kind), 16_000, False, 3, "random"), whole, atol=1e-6)


def test_a_random_crop_reaches_every_start_and_reads_little():
    ramp = by_libsndfile(np.arange(12, dtype=np.float32)[None] / 16, 10, "WAV", "FLOAT")
    assert {16 * samples_of(ramp, 10, True, 1, "random", seed=n)[0].item() for n in range(30)} == {0, 1, 2}
    long = Metered(by_libsndfile(np.zeros((1, 600 * 16_000), np.float32), 16_000, "WAV"))
    assert samples_of(long, 16_000, True, 1, "random", max_seconds=1).shape == (16_000,)
    assert sum(long.reads) < 2 * 32_000


@pytest.mark.parametrize("rate", [22_050, 44_100, 48_000])
def test_a_sweep_shows_no_aliasing(rate):
    def sweep(rate):  # rises by 5 kHz a second
        return np.sin(np.pi * 5000 * (np.arange(2 * rate) / rate) ** 2)[None] / 2

    ours = samples_of(by_libsndfile(sweep(rate), rate, "WAV", "FLOAT"), 16_000).numpy()
    assert np.abs(ours - sweep(16_000)[0])[200 : int(1.4 * 16_000)].max() < 1e-3  # up to 7 kHz
    assert np.abs(ours[int(1.62 * 16_000) : -400]).max() < 1e-5  # from 8.1 kHz on


def patched(data, at, form, *values):
    struct.pack_into(form, data := bytearray(data), at, *values)
    return bytes(data)


@pytest.mark.parametrize("stated", [0, 2**31 - 1, 2**32 - 1, 10**6])
def test_a_wav_header_with_a_wrong_length(stated):
    data = patched(file("WAV PCM_16"), 40, "<I", stated)
    for each in (data, *([patched(data, 4, "<I", stated)] if stated != 10**6 else [])):
        assert torch.equal(samples_of(each, 44_100), samples_of(file("WAV PCM_16"), 44_100))


@pytest.mark.parametrize("stated", [0, 100, 4096, 47_999, 48_001, 200_000, 2**32 - 1])
def test_a_flac_header_with_a_wrong_length(stated):
    data = patched(file("FLAC"), 22, ">I", stated)
    for crop in ({}, {"seconds": 1, "crop": "center"}):
        assert torch.equal(samples_of(data, 16_000, **crop), samples_of(file("FLAC"), 16_000, **crop))


def test_an_mp3_with_a_wrong_count_of_frames_or_a_tag_at_its_end():
    wanted, data = samples_of(file("MP3"), 44_100), file("MP3")
    at = data.index(b"Info") + 8
    for odd in (patched(data, at, ">I", 10**6), data + b"TAG" + bytes(125), data + b"LYRICSBEGIN" * 60):
        ours = samples_of(odd, 44_100)
        assert torch.equal(ours[: len(wanted)], wanted) and len(ours) <= len(wanted) + 1152
    assert len(samples_of(patched(data, at, ">I", 10), 44_100)) >= len(wanted) - 1152


@pytest.mark.parametrize("kind", ["WAV PCM_16", "FLAC", "MP3", "Vorbis", "Opus", "Opus in WebM", "AAC"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
def test_an_empty_or_truncated_file_is_named_and_can_be_skipped(kind, kept, tmp_path):
    (path := tmp_path / "cut.bin").write_bytes(file(kind)[: int(kept * len(file(kind)))])
    with pytest.raises((OSError, ValueError), match=r"empty|truncated|no whole audio") as caught:
        samples_of(path, 16_000)
    assert str(path) in caught.value.__notes__[0]
    assert len(list(IterableWrapper([path, file(kind)]).decode_audio(8000, on_error="skip"))) == 1


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "Vorbis", "Opus", "Opus in WebM", "AAC", "bare AAC"])
def test_a_file_with_a_hole_is_refused(kind):
    data = file(kind)
    with pytest.raises(OSError, match="damaged"):
        samples_of(data[: len(data) // 2] + bytes(1500) + data[len(data) // 2 + 1500 :], 16_000)


@pytest.mark.parametrize("kind", ["WAV PCM_16", "FLAC", "MP3", "Vorbis", "Opus in WebM", "AAC"])
def test_a_changed_header_gives_samples_or_an_error_of_bad_data(kind):
    rng = random.Random(0)
    for _ in range(40):
        data = bytearray(file(kind))
        data[rng.choice([rng.randrange(48), rng.randrange(500), -rng.randrange(1200)])] = rng.randrange(256)
        try:
            assert samples_of(data, 8000, seconds=0.2, crop="random", max_seconds=9).shape == (1600,)
        except (OSError, ValueError):
            continue


@pytest.mark.parametrize("kind", ["FLAC", "MP3"])
def test_a_recording_over_the_limit_is_refused(kind):
    with pytest.raises(ValueError, match=r"3\.0 seconds.*max_seconds="):
        samples_of(file(kind), 16_000, max_seconds=2.5)
    with pytest.raises(ValueError, match="max_size="):
        list(IterableWrapper([{"wav": file(kind)}]).decode(audio=True, max_size=150_000))


def test_every_form_of_a_file_gives_the_same(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(data := file("FLAC"))
    wanted = samples_of(data, 8000)
    unseekable = io.BufferedReader(io.BytesIO(data))
    forms = [
        path,
        str(path),
        path.open("rb"),
        {"bytes": data, "path": "b"},
        {"bytes": None, "path": str(path)},
    ]
    forms += [type("Pipe", (), {"read": unseekable.read})()]
    forms += [{"array": ffmpegs_samples(data)[0].astype(float), "sampling_rate": 16_000, "path": None}]
    assert all(torch.equal(samples_of(form, 8000), wanted) for form in forms)
    assert len(samples_of(film := video(sound=2), 48_000)) == ffmpegs_samples(film).shape[1]
    with pytest.raises(ValueError, match="no audio stream"):
        samples_of(video(), 8000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": 0}, "sample_rate must be at least 1"),
        ({"crop": "random"}, "needs seconds="),
        ({"seconds": 1, "crop": "random_resized"}, "crop must be"),
        ({"seconds": -1}, "seconds must be a positive number"),
        ({"mono": 5.0}, "mono must be"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        IterableWrapper([]).decode_audio(**{"sample_rate": 8000, **options})


def test_crops_are_the_same_on_every_service_and_resume(tmp_path):
    kinds = ["FLAC", "MP3", "Opus", "FLAC", "AAC"]
    write_tar_shards(({"flac": file(kind)} for kind in kinds), tmp_path / "%d.tar", max_samples=3)

    def pipe():
        samples = TarSource(tmp_path).shuffle().sharding_filter()
        return samples.decode_audio(8000, seconds=0.1, crop="random").batch(2).collate()

    first, second = check_promises(pipe)
    assert not any(torch.equal(a, b) for a in first[0][".flac"] for b in second[0][".flac"])


def test_a_tag_that_is_not_utf8_is_no_damage():
    whole = file("AAC")
    assert whole.count(b"Lavf")
    assert samples_of(whole.replace(b"Lavf", b"L\xe9vf"), 44_100).equal(samples_of(whole, 44_100))
