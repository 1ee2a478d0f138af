import bisect
import http.server
import io
import itertools
import random
import struct
import threading

import av
import numpy as np
import pytest
import torch
from conformance import check_promises
from file_server import Answer, file_server
from media_helpers import ENCODERS, HEIGHT, WIDTH, Metered, clip_of, numbered, numbers, samples_of, video

from dataloader2 import DataLoader2
from datapipes.iter import ImageFolderSource, IterableWrapper, TarSource, write_tar_shards

SIZE = HEIGHT, WIDTH
UNEVEN = tuple(itertools.accumulate(random.Random(0).choices([20, 40, 70, 200], k=79), initial=0))
FILES = [
    *[(codec, "mp4") for codec in ENCODERS if codec != "vp8"],
    *[(codec, "matroska") for codec in ("h264", "h264, open groups", "h265", "av1")],
    *[(codec, "webm") for codec in ("vp8", "vp9")],
]


@pytest.mark.parametrize(("codec", "kind"), [*FILES, ("mpeg4", "avi"), ("h264", "avi")])
def test_each_frame_is_the_one_that_is_shown_at_its_time(codec, kind):
    data = video(codec, kind)
    for first in (0, 1, 19, 20, 21, 22, 23, 24, 43, 47, 66, 90):
        assert numbers(clip_of(data, 5, SIZE, 12.5, first / 25)) == list(range(first, first + 10, 2))
    assert numbers(clip_of(data, 100, SIZE)) == list(range(100))
    assert numbers(clip_of(data, 2, SIZE)) == [25, 75]
    assert numbers(clip_of(data, 4, SIZE, start=2)) == [56, 68, 81, 93]
    assert numbers(clip_of(data, 4, SIZE, 25, "center")) == [48, 49, 50, 51]
    assert numbers(clip_of(data, 4, SIZE, 50, 1)) == [25, 25, 26, 26]
    assert numbers(clip_of(data, 6, SIZE, 1)) == [0, 25, 50, 75, 99, 99]
    (sample,) = IterableWrapper([{"mp4": data}]).decode(video=True)
    assert numbers(sample["mp4"]) == list(range(100))


@pytest.mark.parametrize(("codec", "kind"), [("h264", "mp4"), ("h265", "matroska"), ("vp9", "webm")])
@pytest.mark.parametrize("origin", [0, 1400, 90_000])
def test_a_variable_rate_and_a_late_start(codec, kind, origin):
    data = video(codec, kind, tuple(origin + time for time in UNEVEN))
    for start in (0, 0.505, 2.005, 4.005):
        wanted = [bisect.bisect(UNEVEN, 1000 * start + 100 * n) - 1 for n in range(12)]
        assert numbers(clip_of(data, 12, SIZE, 10, start)) == wanted
    spread = [bisect.bisect(UNEVEN, UNEVEN[-1] * (n + 0.5) / 4) - 1 for n in range(4)]
    assert np.abs(np.subtract(numbers(clip_of(data, 4, SIZE)), spread)).max() <= 2


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_a_random_start_reaches_every_whole_clip(kind):
    data = video("h264", kind, range(0, 400, 40))
    clips = {tuple(numbers(clip_of(data, 4, SIZE, 12.5, seed=seed))) for seed in range(30)}
    assert clips == {tuple(range(first, first + 8, 2)) for first in range(4)}


def test_a_video_that_was_cut_without_recoding_starts_at_the_cut():
    data = video("h264", "mp4", range(-400, 3600, 40))
    assert numbers(clip_of(data, 3, SIZE, 25, 0)) == [10, 11, 12]
    assert numbers(clip_of(data, 90, SIZE)) == list(range(10, 100))


def test_a_file_that_stores_the_times_of_decoding_as_those_of_showing():
    with av.open(io.BytesIO(video())) as source, av.open(file := io.BytesIO(), "w", "mp4") as copy:
        stream = copy.add_stream_from_template(source.streams[0])
        for number, packet in enumerate(list(source.demux())[:-1]):
            packet.pts = packet.dts = round(number / 25 / packet.time_base)
            packet.stream = stream
            copy.mux(packet)
    for first in (0, 1, 2, 23, 24, 25, 26, 96):
        assert numbers(clip_of(file.getvalue(), 1, SIZE, 25, first / 25)) == [first]
        assert numbers(clip_of(file.getvalue(), 4, SIZE, 25, first / 25)) == list(range(first, first + 4))


def with_duration(data, milliseconds):
    at = data.index(b"\x44\x89\x88") + 3
    return data[:at] + struct.pack(">d", milliseconds) + data[at + 8 :]


def test_a_header_that_is_wrong_or_silent_about_the_length():
    mkv, mp4, avi = (video("h264", kind) for kind in ("matroska", "mp4", "avi"))
    mdhd, strh = mp4.index(b"mdhd") + 20, avi.index(b"strh") + 40
    files = [with_duration(mkv, 60_000), with_duration(mkv, 500), video("vp9", "webm", live="1")]
    files += [video("h264", "matroska", sound=9), video("h264", "mp4", sound=9)]
    files += [video("h264", "mp4", movflags="frag_keyframe+empty_moov")]
    files += [mp4[:mdhd] + struct.pack(">I", ticks) + mp4[mdhd + 4 :] for ticks in (10**7, 5000)]
    files += [avi[:strh] + struct.pack("<I", count) + avi[strh + 4 :] for count in (20, 900)]
    assert [numbers(clip_of(data, 4, SIZE)) for data in files] == [[12, 37, 62, 87]] * len(files)
    for data, seed in itertools.product(files, range(3)):
        assert np.diff(numbers(clip_of(data, 3, SIZE, 5, seed=seed))).tolist() == [5, 5]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_video_comes_upright(degrees, mirrored):
    data = video(
        times=range(0, 80, 40), setup=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    wanted = np.rot90(numbered(1), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(clip_of(data, 2, None)[1].permute(1, 2, 0).numpy() - wanted.astype(int)).mean() < 5


@pytest.mark.parametrize("codec", ["h264", "h265"])
@pytest.mark.parametrize(
    ("pixel_format", "matrix", "span"),
    [("yuv420p", 2, 0), ("yuv420p", 1, 1), ("yuv420p", 1, 2), ("yuv420p", 6, 2), ("yuv420p10le", 1, 1)],
)
def test_colours_follow_the_matrix_the_range_and_the_depth(codec, pixel_format, matrix, span):
    def setup(stream):
        stream.pix_fmt = pixel_format
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, span

    colour = clip_of(video(codec, "matroska", range(1), setup=setup), 1, SIZE)[0, :, -8, WIDTH // 2]
    assert (colour - torch.tensor([200, 60, 30])).abs().max() <= 4  # another matrix is off by 12 or more


def test_one_crop_and_flip_serve_all_frames_and_are_those_of_an_image():
    still = video(draw=lambda _: numbered(1365), times=range(0, 200, 40))
    whole = clip_of(still, 5, None)
    for seed in range(4):
        clip = clip_of(still, 5, 32, crop="random_resized", flip=True, seed=seed)
        assert (clip.int() - clip[0]).abs().float().mean() < 1
    wanted = IterableWrapper(list(whole)).crop_image(32, "center")
    assert torch.equal(clip_of(still, 5, 32, crop="center"), torch.stack(list(wanted)))


def noisy(number):
    pixels = numbered(number)
    pixels[HEIGHT // 2 :] = np.random.default_rng(number).integers(0, 256, pixels[HEIGHT // 2 :].shape)
    return pixels


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mp4", pytest.param("matroska", marks=pytest.mark.full)])
def test_a_clip_of_a_long_video_reads_the_index_and_little_more_than_its_packets(kind):
    data = video("h264", kind, range(0, 60_000, 40), draw=noisy)
    with av.open(io.BytesIO(data)) as container:
        sizes = [packet.size for packet in container.demux()]
    index = len(data) - sum(sizes)
    for first in (240, 700, 1400):
        assert numbers(clip_of(file := Metered(data), 16, SIZE, 6.25, first / 25))[::15] == [
            first,
            first + 60,
        ]
        assert sum(file.reads) < index + 2 * sum(sizes[first : first + 61]) < len(data) / 8
        assert len(file.reads) < 12


@pytest.mark.slow
@pytest.mark.parametrize("run", [iter, DataLoader2])
def test_a_clip_in_a_remote_tar_fetches_only_what_it_needs(run, tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    data = video("h264", "mp4", range(0, 60_000, 40), draw=noisy)
    write_tar_shards([{"mp4": data, "cls": n} for n in range(3)], tmp_path / "%d.tar")
    with file_server(monkeypatch) as server:
        files = {f"/{each.name}": each.read_bytes() for each in tmp_path.iterdir() if each.is_file()}
        missing = Answer(status=404)
        server.answer = lambda request: (
            Answer(files[name], {"ETag": '"1"'}) if (name := request["target"]) in files else missing
        )
        source = TarSource([f"http://{server.host}/0.tar"])
        assert len(source) == 3
        del server.seen[:]
        samples = list(run(source.shuffle().sharding_filter().decode_video(16, SIZE, 6.25, 28).decode()))
        ranges = [request["Range"][6:].split("-") for request in server.seen]
    assert sorted((numbers(each[".mp4"])[0], each[".cls"]) for each in samples) == [
        (700, n) for n in range(3)
    ]
    assert sum(int(last) - int(first) + 1 for first, last in ranges) < 3 * len(data) / 10


def test_any_other_stage_gets_a_members_bytes(tmp_path):
    write_tar_shards([{"mp4": video()}], tmp_path / "%d.tar")
    samples = TarSource(tmp_path).shuffle()
    beside = samples.decode_video(1, 8).zip(samples)
    before = samples.filter(lambda sample: sample[".mp4"] == video()).decode_video(1, 8)
    for run in (iter, DataLoader2):
        assert [sample[".mp4"] for _, sample in run(beside)] == [video()] and len(list(run(before))) == 1


@pytest.mark.parametrize(
    "data",
    [
        lambda: video(),
        lambda: video(movflags="frag_keyframe"),
        lambda: video("vp9", "webm"),
        lambda: video("mpeg4", "avi"),
    ],
)
@pytest.mark.parametrize("kept", [0, 0.002, 0.6])
def test_an_empty_or_truncated_file_is_named_and_can_be_skipped(data, kept, tmp_path):
    (path := tmp_path / "cut.mp4").write_bytes(data()[: int(kept * len(data()))])
    with pytest.raises((OSError, ValueError), match=r"empty|truncated|no whole video") as caught:
        clip_of(path, 8, 8)
    assert str(path) in caught.value.__notes__[0]
    assert len(list(IterableWrapper([path, data()]).decode_video(2, 8, on_error="skip"))) == 1


@pytest.mark.parametrize(
    ("codec", "kind"),
    [
        ("h264", "mp4"),
        ("h265", "mp4"),
        ("av1", "mp4"),
        ("vp9", "webm"),
        ("h264", "matroska"),
        ("mpeg4", "avi"),
    ],
)
def test_a_video_with_a_hole_is_refused(codec, kind):
    data = video(codec, kind, range(0, 2000, 40), draw=noisy)
    holed = data[: len(data) // 2] + bytes(len(data) // 10) + data[len(data) // 2 + len(data) // 10 :]
    with pytest.raises(OSError, match="damaged"):
        clip_of(holed, 50, 8)


@pytest.mark.parametrize("kind", ["mp4", "matroska", "avi"])
def test_a_changed_byte_gives_a_clip_or_an_error_of_bad_data(kind):
    rng, clean = random.Random(0), video("h264", kind, range(0, 1200, 40))
    for _ in range(150):
        data = bytearray(clean)
        data[rng.randrange(-1100, 600)] = rng.choice([0, 255, rng.randrange(256)])
        try:
            assert clip_of(data, 3, 8, rng.choice([None, 5]), max_pixels=10**5).shape == (3, 3, 8, 8)
        except (OSError, ValueError):
            continue


def test_limits_and_a_start_past_the_end():
    with pytest.raises(ValueError, match=r"96 by 64 pixels.*max_pixels="):
        clip_of(video(), 1, 8, max_pixels=HEIGHT * WIDTH - 1)
    with pytest.raises(ValueError, match="max_size="):
        list(IterableWrapper([{"mp4": video()}]).decode(video=True, max_size=99 * 3 * HEIGHT * WIDTH))
    with pytest.raises(ValueError, match="start=4 is past the end of this video of 4 seconds"):
        clip_of(video(), 1, 8, start=4)


def test_an_error_of_the_stream_is_not_taken_for_damage():
    class Failing(Metered):
        def read(self, size=-1):
            if len(self.reads) > 2:
                raise ConnectionError("the server is gone")
            return super().read(size)

    with pytest.raises(ConnectionError, match="the server is gone"):
        clip_of(Failing(video(times=range(0, 2000, 40), draw=noisy)), 8, 8)


def test_a_playlist_opens_no_other_file_or_url(tmp_path, monkeypatch):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "other.mp4").write_bytes(video(sound=1))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/other.mp4"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
        lists = {"a.ffconcat": "ffconcat version 1.0\nfile other.mp4\n"}
        lists |= {"b.m3u8": hls.format(tmp_path / "other.mp4"), "c.m3u8": hls.format(url)}
        for name, text in lists.items():
            (path := tmp_path / name).write_text(text)
            for form in (path, text.encode()):
                with pytest.raises(ValueError, match="no whole video file"):
                    clip_of(form, 1, 8)
                with pytest.raises(ValueError, match="no whole audio file"):
                    samples_of(form, 8000)
        server.shutdown()
    with av.open("a.ffconcat") as unguarded:
        assert next(unguarded.decode(video=0)).width == WIDTH
    assert not requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "at least 1"),
        ({"fps": 0}, "fps must be"),
        ({"start": "end"}, "start must be"),
        ({"start": -1}, "start must be"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        IterableWrapper([]).decode_video(**{"frames": 1, "size": 8, **options})


def test_clips_are_the_same_on_every_service_and_resume(tmp_path):
    files = [video(), video("vp9", "webm"), video("av1", "mp4"), video("h265", "mp4"), video()]
    write_tar_shards(({"mp4": data} for data in files), tmp_path / "%d.tar")

    def pipe():
        samples = TarSource(tmp_path).shuffle().sharding_filter()
        return samples.decode_video(2, 16, 5, crop="random_resized", flip=True).batch(2).collate()

    first, second = check_promises(pipe)
    assert first[0][".mp4"].shape == (2, 2, 3, 16, 16) and not torch.equal(
        first[0][".mp4"], second[0][".mp4"]
    )


def test_class_folders_of_videos_name_the_argument(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "1.mp4").touch()
    with pytest.raises(FileNotFoundError, match="pass extensions="):
        ImageFolderSource(tmp_path)
    assert ImageFolderSource(tmp_path, extensions=[".mp4"]).targets == [0]
