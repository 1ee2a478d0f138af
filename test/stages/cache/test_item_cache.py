"""`cache()` beside the same steps without it, and under everything that can happen to its file."""

import collections
import dataclasses
import datetime
import decimal
import errno
import functools
import io
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from ranks import run_ranks
from storage_files import image_bytes, pixels

from dataloader2 import DataLoader2
from datapipes import ItemStage
from datapipes._stages.cache import item_file
from datapipes.iter import (
    ImageFolderSource,
    IterableWrapper,
    JsonlSource,
    ParquetSource,
    TarSource,
    write_tar_shards,
)
from datapipes.testing import assert_resumes
from datapipes.utils import clear_cache, list_cache
from reading_service import DistributedReadingService, MultiProcessingReadingService, ThreadedReadingService

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))


def logged(number):
    with open("log", "a") as log:
        log.write(f"{number}\n")
    return np.full(1000, number, np.int32)


def made():
    """The numbers that `logged` has had since the last call."""
    numbers = sorted(map(int, Path("log").read_text().split())) if os.path.exists("log") else []
    Path("log").unlink(missing_ok=True)
    return numbers


def numbers(count=20, key=None):
    return IterableWrapper(range(count)).map(logged).cache(key)


def firsts(arrays):
    arrays = list(arrays)
    assert all(array.shape == (1000,) and (array == array[0]).all() for array in arrays)
    return [int(array[0]) for array in arrays]


def files():
    return [entry.path for entry in list_cache().entries if entry.kind == "items"]


def hits(loader):
    return sum(stage.hits for stage in loader.stats().stages)


def photos(count=6):
    for number in range(count):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"photos/{number % 2}/{number}.png").write_bytes(image_bytes(pixels(number)))


def decoded(**options):
    return ImageFolderSource("photos").decode_image(None, input_col=0, **options)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Clip:
    name: str
    seconds: float


class Encoding(collections.UserDict):
    pass


VALUES = [
    (None, True, -(2**70), 1.5, float("inf"), "é\ud800", b"\0\xff", b"", bytearray(b"a"), 1j),
    {"a": [1, 2.0, "x"], 3: {(1, 2): [[], ()]}, "set": {1}, "plain": ["plain", 1]},
    [Pair(1, [2]), Clip("a", 2.0), collections.OrderedDict(b=1, a=2), Encoding(input_ids=[1, 2])],
    [Path("a/b"), decimal.Decimal("1.10"), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3)],
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
    [np.float32(1.5), np.bool_(True), np.str_("ab"), np.datetime64("2020-01-02")],
    np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0),
    np.arange(24, dtype=">i2").reshape(4, 6)[::-1, ::2],
    [np.zeros((0, 3)), np.array(7), np.array(["a", "bc"]), np.ones(2, [("x", "u1"), ("y", "f4", 2)])],
    torch.arange(24, dtype=torch.uint8).view(2, 4, 3).permute(2, 0, 1),
    [
        torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        torch.tensor(2, dtype=torch.bfloat16),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.ones(1).expand(3, 2),
    ],
    [torch.arange(9)[::3], torch.arange(9)[::9], [torch.tensor(n) for n in range(600)]],
    Image.fromarray(pixels()),
    Image.fromarray(pixels()).quantize(4),
]


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray | torch.Tensor):
        assert (found.dtype, found.shape, str(found.tolist())) == (
            wanted.dtype,
            wanted.shape,
            str(wanted.tolist()),
        )
    else:
        assert found == wanted


def test_items_come_back_as_they_were_and_nothing_is_unpickled(monkeypatch):
    pipe = IterableWrapper(range(len(VALUES))).map(VALUES.__getitem__).cache()
    assert_same(list(pipe), VALUES)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    with DataLoader2(pipe) as loader:
        assert_same(found := list(loader), VALUES)
        assert hits(loader) == len(VALUES)
    assert found[9].stride() == VALUES[9].stride() and found[6].strides == VALUES[6].strides


@pytest.mark.parametrize("value", [object(), np.array([None]), collections.namedtuple("Local", "a")(1)])
def test_what_only_pickle_could_keep_is_refused(value):
    with pytest.raises(TypeError, match=rf"cannot keep this {type(value).__name__}"):
        list(IterableWrapper([0]).map(lambda _: {"field": value}).cache())


def test_changing_an_item_does_not_change_the_cache():
    pipe = IterableWrapper([3]).map(lambda n: (np.zeros(n), torch.zeros(n), [0])).cache()
    for _ in range(3):
        ((array, tensor, listed),) = pipe
        assert not array.any() and not tensor.any() and listed == [0]
        array[:], tensor[:], listed[0] = 1, 1, 1


def noisy(array):
    return int(array[0]), random.random()


@pytest.mark.parametrize(
    "service", [lambda: None, lambda: MultiProcessingReadingService(2)], ids=["here", "two"]
)
def test_the_stream_and_the_state_do_not_depend_on_what_is_cached(service):
    def run(cached):
        with DataLoader2(
            cached.shuffle().sharding_filter().map(noisy).batch(3), reading_service=service(), seed=1
        ) as loader:
            return [(list(batch), loader.state_dict()) for _ in range(2) for batch in loader], hits(loader)

    empty, half = numbers(), numbers()
    wanted, count = run(empty)
    assert made() == list(range(20)) and count >= 20
    assert run(empty)[0] == wanted and made() == []
    list(half.header(10))
    assert run(half)[0] == wanted and made() == list(range(20))


def test_it_resumes_from_every_step():
    assert firsts(assert_resumes(lambda: numbers(5))) == list(range(5))
    assert len(numbers(5)) == 5


def test_threads_make_no_item_twice():
    pipe = numbers(4).concat(IterableWrapper([])).cycle(8).sharding_filter()
    with DataLoader2(pipe, reading_service=ThreadedReadingService(4)) as loader:
        assert firsts(loader) == list(range(4)) * 8
    assert made() == list(range(4))


def test_jobs_at_once_make_no_item_twice():
    ready = FORK.Barrier(3)

    def job():
        pipe = numbers(200, "v1")
        ready.wait()
        assert firsts(pipe) == list(range(200))

    jobs = [FORK.Process(target=job) for _ in range(3)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
    assert [each.exitcode for each in jobs] == [0] * 3 and made() == list(range(200))


def two_epochs_on_a_rank(rank, folder):
    os.chdir(folder)
    os.environ["DATAPIPES_CACHE_DIR"] = "cache"
    pipe = numbers().shuffle().sharding_filter()
    with DataLoader2(pipe, reading_service=DistributedReadingService(), seed=0) as loader:
        return [firsts(loader) for _ in range(2)]


@pytest.mark.slow
def test_ranks_share_the_items_of_a_users_function():
    first, second = run_ranks(two_epochs_on_a_rank, 2, os.getcwd())
    assert [sorted(first[epoch] + second[epoch]) for epoch in (0, 1)] == [list(range(20))] * 2
    assert set(first[0]) != set(first[1]) and made() == list(range(20))


def test_a_users_function_is_cached_for_one_pipe_unless_a_key_names_its_version():
    pipe = numbers(3)
    list(pipe), list(pipe), list(numbers(3))
    assert made() == [0, 0, 1, 1, 2, 2]
    for key, count in [("v1", 3), ("v1", 0), ("v2", 3)]:
        assert firsts(numbers(3, key)) == [0, 1, 2] and len(made()) == count
    assert list(IterableWrapper(range(3)).map(str).cache("v1")) == ["0", "1", "2"]


class Words:
    def __init__(self, split):
        self.split, self.reads = split, 0

    def __len__(self):
        return 2

    def __getitem__(self, number):
        self.reads += 1
        return f"{self.split} {number}"


def repeated(calls, text, times):
    calls.append(text)
    return text * times


def test_one_key_serves_several_datasets_and_arguments():
    calls = []
    for split, times, count in [("train", 1, 2), ("test", 1, 4), ("test", 2, 6), ("train", 1, 6)]:
        pipe = IterableWrapper(Words(split)).map(functools.partial(repeated, calls, times=times)).cache("v1")
        assert list(pipe) == list(pipe) == [f"{split} {number}" * times for number in (0, 1)]
        assert len(calls) == count


@dataclasses.dataclass
class Scale:
    factor: int

    def __call__(self, number):
        return number * self.factor


def scaling(factor):
    return lambda number: number * factor


@pytest.mark.parametrize("make", [Scale, scaling, lambda factor: Scale(factor).__call__])
def test_one_key_serves_functions_that_hold_other_numbers(make):
    runs = [run_once(IterableWrapper([1, 2]).map(make(factor)).cache("v1")) for factor in (2, 3, 2)]
    assert runs == [([2, 4], 0), ([3, 6], 0), ([2, 4], 2)]


@dataclasses.dataclass
class Measured:
    text: str

    def __post_init__(self):
        self.length = len(self.text)


def test_a_dataclass_keeps_what_it_has_beside_its_fields():
    pipe = IterableWrapper(["abc"]).map(Measured).cache()
    assert [vars(item) for _ in range(2) for item in pipe] == [{"text": "abc", "length": 3}] * 2


def test_a_list_of_streams_is_not_taken_for_another():
    for seed in (0, 1):
        (image,) = IterableWrapper([io.BytesIO(image_bytes(pixels(seed)))]).decode_image(None).cache()
        assert np.array_equal(image.permute(1, 2, 0), pixels(seed))


def test_a_batch_that_lost_a_sample_is_made_again():
    broken = {1}

    def flaky(number):
        if number in broken:
            raise ValueError(number)
        return number

    pipe = IterableWrapper(range(4)).batch(2).map(flaky, each=True, on_error="skip").cache()
    assert list(map(list, pipe)) == [[0], [2, 3]]
    broken.clear()
    assert list(map(list, pipe)) == [[0, 1], [2, 3]]


class Noise(ItemStage):
    def __init__(self, datapipe):
        super().__init__(datapipe)
        self.rng = random.Random(0)

    def process(self, item):
        return self.rng.random()


def test_a_users_stage_that_draws_is_refused():
    with pytest.raises(ValueError, match=r"cannot follow Noise"):
        list(Noise(range(3)).cache())


@pytest.mark.slow
def test_the_items_of_a_pipe_object_go_with_it():
    script = "from datapipes.iter import *; import os; p = IterableWrapper([1]).map(str).cache(); list(p)"
    subprocess.run([sys.executable, "-c", f"{script}; assert os.listdir('cache/items')"], check=True)
    assert not os.listdir("cache/items")


def run_once(pipe):
    with DataLoader2(pipe) as loader:
        return list(loader), hits(loader)


def test_built_in_stages_are_cached_by_their_files_and_settings():
    photos()
    for options, count in [({}, 0), ({}, 6), ({"max_side": 3}, 0), ({"max_side": 3}, 6)]:
        found, found_hits = run_once(decoded(**options).cache())
        assert_same(found, list(decoded(**options)))
        assert found_hits == count
    Path("photos/0/0.png").touch()
    assert run_once(decoded().cache())[1] == 5


@pytest.mark.parametrize(
    "build",
    [
        lambda: decoded().cache(),
        lambda: decoded().cache().map(tuple).cache("v1"),
        lambda: decoded().concat(decoded(max_side=3)).batch(2).cache(),
        lambda: IterableWrapper(["0/0", "1/1"]).map("photos/{}.png".format).decode_image(None).cache("v1"),
    ],
)
def test_a_file_that_has_changed_is_decoded_again(build, monkeypatch):
    photos()
    path, pipe = Path("photos/0/0.png"), build()
    before, old = str(list(pipe)), path.stat()
    path.write_bytes(image_bytes(pixels(99)))
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    found = str(list(build()))
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", "empty")
    assert before != found == str(list(build()))


def test_a_file_that_changes_under_one_source_is_not_served_from_the_cache():
    Path("a.jsonl").write_text("1\n2\n")
    pipe = JsonlSource("a.jsonl").cache()
    assert list(pipe) == [1, 2]
    Path("a.jsonl").write_text("30\n40\n")
    with pytest.raises((OSError, ValueError, RuntimeError), match=r"a\.jsonl.*changed"):
        list(pipe)


def test_changed_rows_and_other_selections_are_not_served_old_items():
    def rows():
        return JsonlSource("a.jsonl")

    Path("a.jsonl").write_text("1\n2\n3\n")
    assert [list(rows().select(chosen).cache()) for chosen in ([0, 1], [2, 1])] == [[1, 2], [3, 2]]
    assert run_once(rows().select([2, 1]).cache()) == ([3, 2], 2)
    Path("a.jsonl").write_text("4\n5\n6\n")
    assert list(rows().select([0, 1]).cache()) == [4, 5]
    assert sorted(rows().cache().shuffle(chunks=2)) == [4, 5, 6]


@pytest.mark.parametrize(
    "build",
    [
        lambda: TarSource("shards").decode(),
        lambda: ParquetSource("a.parquet").where([("x", ">", 0)]),
        lambda: IterableWrapper(np.arange(2)).zip(IterableWrapper("ab")).enumerate(),
    ],
)
def test_a_pipe_that_is_built_again_finds_its_items(build):
    write_tar_shards([{"cls": 1}, {"cls": 2}], "shards/%d.tar")
    pyarrow.parquet.write_table(pyarrow.table({"x": [0, 1, 2]}), "a.parquet")
    wanted = list(build())
    assert [run_once(build().cache()) for _ in range(2)] == [(wanted, 0), (wanted, 2)]


def test_a_pickled_copy_shares_the_items_of_its_pipe():
    list(pipe := numbers(3)), made()
    assert firsts(pickle.loads(pickle.dumps(pipe))) == [0, 1, 2] and not made()


def test_a_download_is_cached_for_one_pipe():
    def fetched(key=None):
        return (
            IterableWrapper(["memory://cached/a"])
            .open_files_by_fsspec("rb")
            .decode_image(None, input_col=1)
            .cache(key)
        )

    for seed in range(2):
        fsspec.filesystem("memory").pipe("cached/a", image_bytes(pixels(seed)))
        ((_, image),) = pipe = fetched()
        assert np.array_equal(image.permute(1, 2, 0), pixels(seed)) and run_once(pipe)[1] == 1
    assert [run_once(fetched("v1"))[1] for _ in range(2)] == [0, 1]


def test_an_edited_list_is_noticed():
    data = list(range(5000))
    pipe = IterableWrapper(data).map(str).cache("v1").header(1300)
    list(pipe)
    data[1234] = -1
    assert list(pipe) == list(map(str, data[:1300]))


def test_skipped_items_stay_skipped_and_the_rest_is_cached():
    photos(150)
    for path in sorted(Path("photos").rglob("*.png"))[1::5]:
        path.write_bytes(b"no image")
    pipe = decoded(on_error="skip").cache().cycle(5)
    found, count = run_once(pipe)
    assert_same(found, list(decoded(on_error="skip")) * 5)
    assert count == 4 * 120


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, number):
        return number + self.rng.random()


@pytest.mark.parametrize("service", [lambda: None, lambda: ThreadedReadingService(1)], ids=["here", "thread"])
@pytest.mark.parametrize("function", [lambda n: n + random.random(), lambda n: n + torch.rand(1), Jitter()])
def test_a_function_that_draws_is_refused(function, service):
    pipe = IterableWrapper(range(5)).map(function).cache("v1")
    with pytest.raises(ValueError, match=r"cannot follow map\(.*draws"):
        list(pipe)
    with (
        DataLoader2(pipe.sharding_filter(), reading_service=service()) as loader,
        pytest.raises(ValueError, match="draws"),
    ):
        list(loader)
    assert not files()


def test_a_model_that_is_built_at_its_first_use_is_no_draw():
    models = []

    def features(number):
        if not models:
            models.append(torch.nn.Linear(1, 1, bias=False))
            torch.nn.init.ones_(models[0].weight)
        return models[0](torch.tensor([float(number)]))

    assert run_once(IterableWrapper(range(3)).map(features).cache())[0] == [0, 1, 2]


def test_an_input_that_varies_or_has_no_index_is_refused():
    source = IterableWrapper(range(3))
    for varying in (
        source.shuffle().map(str),
        source.random_map(lambda n, rng: n),
        source.decode_image(8, flip=True),
    ):
        with pytest.raises(ValueError, match="draws anew"):
            varying.cache()
    with pytest.raises(ValueError, match=r"before sharding_filter"):
        source.sharding_filter().map(str).cache()
    with pytest.raises(TypeError, match=r"from filter\(bool\) on.*in_memory_cache"):
        list(source.filter(bool).map(str).cache())


def test_a_killed_writer_costs_only_its_item():
    def job():
        def torn(descriptor, pieces):
            if os.path.getsize("log") > 6:
                os.write(descriptor, b"".join(pieces)[:1001])
                os.kill(os.getpid(), signal.SIGKILL)
            return writev(descriptor, pieces)

        writev, os.writev = os.writev, torn
        list(numbers(6, "v1"))

    (writer := FORK.Process(target=job)).start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and made() == [0, 1, 2, 3]
    for remade in ([3, 4, 5], []):
        assert firsts(numbers(6, "v1")) == list(range(6)) and made() == remade


def test_a_stuck_writer_is_not_waited_for_long(monkeypatch):
    monkeypatch.setattr(item_file, "_PATIENCE_SECONDS", 0.05)
    entered, go_on = threading.Event(), threading.Event()

    def stuck_once(number):
        if not entered.is_set():
            entered.set()
            go_on.wait()
        return number

    pipe = IterableWrapper([7]).map(stuck_once).cache()
    (stuck := threading.Thread(target=list, args=[pipe])).start()
    entered.wait()
    assert list(pipe) == [7]
    go_on.set()
    stuck.join()


@pytest.mark.parametrize("damage", ["flip", "zeros", "noise", "cut", "empty"])
def test_a_damaged_file_costs_only_time(damage):
    pipe = numbers()
    list(pipe), made()
    data = bytearray(Path(*files()).read_bytes())
    half = len(data) // 2
    data[half] ^= 1
    changed = {
        "zeros": data[:half] + bytes(half),
        "noise": os.urandom(len(data)),
        "cut": data[:half],
        "empty": b"",
    }
    list(pipe)
    Path(*files()).write_bytes(changed.get(damage, data))
    assert firsts(pipe) == list(range(20)) and made()
    assert firsts(pipe) == list(range(20)) and not made()


@pytest.mark.parametrize("remove", [clear_cache, lambda: shutil.rmtree("cache")])
@pytest.mark.parametrize("at", [5, 25])
def test_a_cache_that_is_deleted_in_mid_epoch_fills_again(remove, at):
    pipe, found = numbers(), []
    for _ in range(3):
        for array in pipe:
            found.append(array)
            if len(found) == at:
                remove()
    assert firsts(found) == list(range(20)) * 3
    made(), list(pipe)
    assert not made() and len(files()) == 1


def test_a_full_disk_costs_only_time(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pipe = numbers()
    list(pipe.header(5))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "writev", full)
        assert firsts(pipe) == firsts(pipe) == list(range(20))
    assert made() == sorted([*range(20), *range(5, 20)])


def test_a_folder_that_cannot_be_written_costs_only_time():
    Path("cache").write_text("a file")
    with pytest.warns(UserWarning, match="keeps no items"):
        assert firsts(numbers()) == list(range(20))


def test_the_limit_holds_and_only_caches_that_nobody_uses_are_evicted(monkeypatch):
    def size():
        return sum(entry.size for entry in list_cache().entries)

    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", "200KB")
    unused = FORK.Process(target=lambda: list(numbers(30, "old")))
    unused.start(), unused.join()
    first, second = numbers(20), numbers(100)
    list(first), made()
    with pytest.warns(UserWarning, match="only some items.*DATAPIPES_CACHE_SIZE"):
        assert firsts(second) == firsts(second) == list(range(100))
    assert 160 < len(made()) < 190 and 150_000 < size() <= 200_000 and len(files()) == 2
    assert firsts(first) == list(range(20)) and not made()


def test_the_cache_is_private_and_can_be_listed_and_cleared():
    list(pipe := numbers())
    Path("cache/items/mine.txt").write_text("not the cache's")
    (entry,) = list_cache().entries
    assert entry.description == "IterableWrapper(range).map(logged)" and entry.size > 20 * 4000
    assert not os.stat(entry.path).st_mode & 0o077
    assert clear_cache() == [entry] and os.listdir("cache/items") == ["mine.txt"]
    assert firsts(pipe) == list(range(20))
