"""Small pipelines that together use every stage. Add new ones; never change one that has fixtures.

The names of the users' classes here are in the stored states, so they stay too.
The pipeline of a new stage also needs a model of the same name: see test/stages/stage_models.py.
"""

import hashlib
import os
import random
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from dataloader2 import CheckpointableReadingServiceInterface
from dataloader2.adapter import Shuffle
from datapipes import ExpandStage, GroupStage, ItemStage
from datapipes.iter import (
    CsvSource,
    FileLister,
    FileSource,
    FSSpecFileLister,
    HuggingFaceHubReader,
    ImageFolderSource,
    IterableWrapper,
    IterDataPipe,
    JsonlSource,
    MdsSource,
    ParquetSource,
    RandomMapper,
    SampleMultiplexer,
    Sampler,
    TarSource,
    TokenSource,
    blend,
    mix,
    pad_collate,
)
from datapipes.map import MapDataPipe, SequenceWrapper
from released.inputs import FILES, FIXTURES, text

UNSHARDED = ("plain", "in_process", "workers")
SHARDED = (*UNSHARDED, "in_process_lanes", "workers_lanes", "ranks", "ranks_lanes")
NO_LANES = (*UNSHARDED, "ranks")
EVERY = (*SHARDED, "ranks_workers", "moved", "moved_lanes")
ON_RANKS = ("ranks", "ranks_lanes")


@dataclass(frozen=True)
class Pipeline:
    make: Callable
    setups: tuple
    ranks: dict = field(default_factory=dict)  # arguments of DistributedReadingService
    workers: dict = field(default_factory=dict)  # arguments of MultiProcessingReadingService
    loader: Callable = dict  # gives arguments of DataLoader2


PIPELINES = {}


def pinned(setups=SHARDED, **options):
    def register(make):
        assert make.__name__ not in PIPELINES
        PIPELINES[make.__name__] = Pipeline(make, setups, **options)
        return make

    return register


@dataclass(frozen=True)
class Parts:
    """What a pipeline is built from, in one set-up."""

    folder: str
    url: str
    lanes: int | None = None
    rank: int = 0

    def shard(self, pipe):
        return pipe.sharding_filter(lanes=self.lanes)

    def numbers(self, count=14, start=0):
        return self.shard(shuffled(count, start))

    def paths(self, extension):
        return self.shard(FileLister(f"data/{extension}").shuffle())

    def files(self, extension, mode="b"):
        return self.paths(extension).open_files(mode)


def shuffled(count=14, start=0):
    return IterableWrapper(range(start, start + count)).shuffle()


def draws(item):
    return item, random.getrandbits(8), int(np.random.randint(256)), int(torch.randint(256, ()))


def own_draw(item, rng):
    return item, int(rng.bit_generator.random_raw()) % 256


def fails_on_fives(number):
    if number % 5 == 0:
        raise ValueError(number)
    return number


def tokens(number):
    return [number] * (1 + number % 4)


def second(pair):
    return pair[1]


async def negated(number):
    return -number


class Stream:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


class Stateful:
    def __init__(self, count):
        self.count, self.next = count, 0

    def __iter__(self):
        while self.next < self.count:
            self.next += 1
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class SelfSharded:
    def __iter__(self):
        info = get_worker_info()
        return iter(range(15) if info is None else range(info.id, 15, info.num_workers))


class ByEpoch(torch.utils.data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return draws(100 * self.epoch + index)


class Squares(MapDataPipe):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index * index


class Twice(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for item in self.source:
            yield item
            yield draws(item)


class Reseeded(IterDataPipe):
    seed = 0

    def set_seed(self, seed):
        self.seed = seed

    def __iter__(self):
        return iter(range(self.seed % 1000, self.seed % 1000 + 12))


class Drawing(ItemStage):
    def process(self, item):
        return draws(item)


class Spreading(ExpandStage):
    def expand(self, item):
        return [(item, random.getrandbits(8)) for _ in range(item % 3)]


class Pairing(GroupStage):
    def group(self, feed):
        yield own_draw(feed.take(2), feed.rng)
        yield random.getrandbits(8)


class Remembering(CheckpointableReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe

    def checkpoint(self):
        return b"\x00kept\xff"

    def restore(self, datapipe, serialized_state):
        assert serialized_state == b"\x00kept\xff"
        return datapipe


# Plans


@pinned(EVERY)
def items(at):
    return at.numbers(27).random_map(own_draw).batch(2).collate()


@pinned(EVERY)
def global_draws(at):
    return at.numbers(16).map(draws).map(draws)


@pinned()
def draws_in_head_and_batches(at):
    return at.shard(shuffled(22).map(draws)).batch(2, drop_last=True).map(draws)


@pinned()
def long_permutation(at):
    return at.numbers(5000).batch(400)


@pinned()
def draws_over_many_records(at):
    return at.numbers(4).flatmap(lambda n: range(100 * n, 100 * n + 150)).map(draws).batch(45)


@pinned(EVERY)
def window_in_head(at):
    return at.shard(IterableWrapper(range(20)).shuffle(buffer_size=6)).random_map(own_draw)


@pinned(EVERY)
def window_in_body(at):
    return at.numbers(24).shuffle(buffer_size=4).random_map(own_draw)


@pinned(UNSHARDED)
def unsharded_items(at):
    return shuffled().map(draws).random_map(own_draw).batch(2)


@pinned(UNSHARDED)
def unsharded_buffers(at):
    return IterableWrapper(Stream(12)).flatmap(tokens).map(draws).shuffle(buffer_size=7).batch(3)


@pinned(UNSHARDED)
def unsharded_skips(at):
    return shuffled(20).map(fails_on_fives, on_error="skip").shuffle(buffer_size=5).filter(bool).batch(2)


@pinned()
def skips(at):
    return at.numbers(26).map(fails_on_fives, on_error="skip").random_map(own_draw).batch(2)


@pinned()
def skips_in_head(at):
    return at.shard(shuffled(20).map(fails_on_fives, on_error="skip")).random_map(own_draw)


@pinned(EVERY)
def filter_then_batch(at):
    return at.numbers(36).filter(lambda n: n % 3 > 0).batch(2).collate()


@pinned()
def filter_batch_map(at):
    return at.numbers(30).filter(lambda n: n % 3 > 0).batch(2).map(draws)


@pinned(UNSHARDED)
def dispatch(at):
    head = IterableWrapper(Stream(18)).shuffle(buffer_size=5).sharding_round_robin_dispatch()
    return head.map(draws).batch(2)


@pinned(UNSHARDED)
def dispatch_to_lanes(at):
    return shuffled(10).sharding_round_robin_dispatch().flatmap(tokens).shuffle(buffer_size=3)


@pinned((*NO_LANES, "ranks_workers"))
def dispatch_on_ranks(at):
    own = IterableWrapper(Stream(20)).shuffle(buffer_size=6).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
    return own.shuffle(buffer_size=3).sharding_round_robin_dispatch().map(draws)


@pinned()
def counting_tail(at):
    return at.numbers(30).enumerate(1).map(draws).header(9).set_length(9)


@pinned()
def counting_head(at):
    return at.shard(shuffled(30).header(13).enumerate()).set_length(13)


@pinned()
def prefetch(at):
    return at.numbers(20).random_map(own_draw).prefetch(3).batch(2).prefetch(2)


@pinned()
def devices(at):
    return at.numbers(20).batch(2).collate().pin_memory().to_device("cpu")


@pinned()
def fullsync(at):
    return at.numbers(13).fullsync()


@pinned(("in_process", "workers"), loader=lambda: {"datapipe_adapter_fn": Shuffle(False)})
def shuffle_off(at):
    return at.numbers().shuffle(buffer_size=3).random_map(own_draw)


@pinned(("in_process",), loader=lambda: {"reading_service": Remembering()})
def own_service(at):
    return at.numbers()


@pinned(("workers",), workers={"worker_init_fn": lambda pipe, info: pipe.map(lambda n: (n, info.worker_id))})
def worker_hook(at):
    return at.numbers()


# Sources


@pinned()
def replayed_source(at):
    return at.shard(IterableWrapper(Stream(18)).shuffle(buffer_size=5)).map(draws).batch(2)


@pinned()
def stateful_source(at):
    return at.shard(IterableWrapper(Stateful(200), stateful=True)).random_map(own_draw).batch(16)


@pinned(NO_LANES)
def self_sharded_source(at):
    return IterableWrapper(SelfSharded(), sharded=True).shuffle(buffer_size=3)


@pinned()
def dataset_with_epochs(at):
    return at.shard(IterableWrapper(ByEpoch()).shuffle())


@pinned()
def sampler(at):
    return at.shard(Sampler(IterableWrapper(range(12))).shuffle(buffer_size=5))


@pinned()
def map_style(at):
    numbers = SequenceWrapper(list(range(6))).concat(SequenceWrapper(list(range(10, 16))))
    left, right = numbers.zip(Squares()).unzip(2)
    return at.shard(left.map(str).in_memory_cache().zip(right).batch(1).shuffle())


@pinned()
def map_style_converted(at):
    table = IterableWrapper([(n, -n) for n in range(12)]).to_map_datapipe()
    return at.shard(table.to_iter_datapipe().shuffle()).zip_with_map(table, abs)


# Users' stages


@pinned()
def own_iter(at):
    return Twice(at.numbers(8)).shuffle(buffer_size=3)


@pinned()
def own_iter_in_head(at):
    return at.shard(Twice(shuffled(6)))


@pinned()
def own_set_seed(at):
    return at.shard(Reseeded())


@pinned()
def own_stages(at):
    return Drawing(Pairing(Spreading(at.numbers())))


@pinned()
def torch_stages(at):
    head = torch_pipes.IterableWrapper(range(16)).shuffle(buffer_size=5)
    body = torch_pipes.Mapper(at.shard(IterableWrapper(range(16)).zip(head)), list)
    return RandomMapper(torch_pipes.Shuffler(body, buffer_size=3), own_draw)


@pinned(NO_LANES)
def torch_sharding_point(at):
    return RandomMapper(torch_pipes.IterableWrapper(range(14)).shuffle().sharding_filter(), own_draw)


# Joins


@pinned()
def zip_and_concat_in_head(at):
    return at.shard(shuffled(6).concat(shuffled(7, 10)).zip(shuffled(14, 20)))


@pinned()
def zip_and_concat_in_body(at):
    return at.numbers(6).concat(at.numbers(7, 10)).zip(at.numbers(14, 20).random_map(own_draw))


@pinned()
def one_input_twice(at):
    source = shuffled(12)
    return at.shard(source.zip(source))


@pinned()
def cycle_in_head(at):
    return at.shard(shuffled(4).cycle(2).shuffle().cycle(2)).random_map(own_draw)


@pinned()
def cycle_in_body(at):
    return at.numbers(8).map(draws).shuffle(buffer_size=3).cycle().header(19)


@pinned()
def mux(at):
    return at.shard(shuffled(4).mux(shuffled(5, 10))).mux_longest(at.numbers(11, 20))


@pinned()
def zip_longest(at):
    return at.numbers(9).zip_longest(at.numbers(14, 20), fill_value=-1)


@pinned()
def zip_with_iter(at):
    return at.shard(IterableWrapper(range(14)).shuffle(buffer_size=4).zip_with_iter(shuffled(), int))


@pinned()
def mix_all(at):
    return mix({at.numbers(8): 0.5, at.numbers(6, 10): 0.3, at.numbers(4, 20): 0.2})


@pinned()
def mix_first(at):
    return at.shard(mix({shuffled(16): 2, shuffled(12, 20): 1}, stop="first"))


@pinned()
def mix_never(at):
    return mix({at.numbers(8): 1, at.numbers(4, 10).random_map(own_draw): 2}, stop="never").header(25)


@pinned()
def sample_multiplexer(at):
    fixed = SampleMultiplexer({shuffled(5): 1, shuffled(5, 10): 2}, seed=3)
    return SampleMultiplexer({at.shard(fixed): 2, at.numbers(6, 20): 1})


# Branches


@pinned()
def fork(at):
    left, right = at.numbers().fork(2)
    return left.shuffle(buffer_size=3).zip(right.map(draws))


@pinned()
def demux(at):
    even, odd = at.numbers(16).demux(2, lambda n: n % 2)
    return even.mux_longest(odd.random_map(own_draw))


@pinned()
def round_robin_demux_and_unzip(at):
    first, _, third = shuffled(24).round_robin_demux(3)
    left, right = at.shard(first.zip(third)).unzip(2)
    return left.concat(right)


@pinned()
def random_split(at):
    train, _ = IterableWrapper(range(16)).random_split({"train": 3, "valid": 1}, seed=5)
    valid = IterableWrapper(Stream(16)).random_split({"train": 3, "valid": 1}, 5, 16, "valid")
    return at.shard(train.shuffle().concat(valid))


# Shaping


@pinned()
def columns(at):
    rows = at.numbers(20).map(lambda n: {"n": n, "inner": {"a": -n, "b": 0, "c": 1}})
    return rows.flatten().drop("b").slice(["n", "a"]).batch(2).rows2columnar().add_index("i")


@pinned()
def batches_undone(at):
    return at.numbers(10).batch(3).in_batch_shuffle().unbatch().repeat(2).random_map(own_draw).batch(2)


@pinned()
def overlapping_maps(at):
    pipe = at.numbers().map_batches(reversed, 3).threadpool_map(str, scheduled_tasks=3, max_workers=2)
    return pipe.map(int).async_map_batches(negated, 2)


@pinned()
def shuffled_flatmap(at):
    return at.numbers(10).shuffled_flatmap(tokens, buffer_size=2)


@pinned()
def bucketbatch(at):
    return at.numbers(32).bucketbatch(2, batch_num=2, bucket_num=2, sort_key=sorted)


@pinned()
def max_token_bucketize(at):
    pipe = at.numbers(20).map(tokens).max_token_bucketize(6, buffer_size=3)
    return pipe.collate(partial(pad_collate, pad_value=-1))


@pinned()
def groupby(at):
    return at.numbers(24).groupby(lambda n: n % 3, group_size=2, buffer_size=4)


@pinned(EVERY)
def pack(at):
    return at.numbers(16).map(tokens).pack(5, eos_id=99, pad_id=-1)


@pinned()
def pack_dropping(at):
    return at.numbers(20).map(tokens).pack(3).map(lambda row: row["input_ids"].tolist())


@pinned()
def in_memory_cache(at):
    streamed = IterableWrapper(Stream(5)).in_memory_cache()
    return at.shard(IterableWrapper(range(8)).map(draws).in_memory_cache().shuffle().concat(streamed))


# Runs that are long enough to cross the stages' inner blocks and default buffers


@pinned(("in_process", "in_process_lanes"))
def long_mix(at):
    return mix({at.numbers(3000): 2, at.numbers(2000, 3000): 1}).batch(450)


@pinned(("in_process",))
def long_default_window(at):
    return at.shard(IterableWrapper(Stream(24_000)).shuffle()).batch(2200)


@pinned(("in_process",))
def long_max_token_bucketize(at):
    return at.numbers(2600).map(tokens).max_token_bucketize(9, buffer_size=20).batch(70)


# Ranks


@pinned(ON_RANKS, ranks={"uneven": "pad"})
def pad_items(at):
    return at.numbers(21).batch(2)


@pinned(ON_RANKS, ranks={"uneven": "pad"})
def pad_unknown_length(at):
    return at.numbers(9).flatmap(tokens)


@pinned(ON_RANKS, ranks={"uneven": "keep"})
def keep_items(at):
    return at.numbers(21).batch(2)


@pinned(ON_RANKS, ranks={"uneven": "keep"})
def keep_unknown_length(at):
    return at.numbers(9).flatmap(tokens)


@pinned(("ranks",), ranks={"shard": False})
def own_data(at):
    return shuffled(8 + at.rank, 100 * at.rank).map(draws)


@pinned(ON_RANKS, ranks={"ranks_per_replica": 2})
def replicas(at):
    return at.numbers(8).map(draws)


@pinned(ON_RANKS, ranks={"ranks_per_replica": 2, "split": True})
def split_batches(at):
    return at.numbers(22).random_map(own_draw).batch(3)


# Files


@pinned(EVERY)
def lines(at):
    return at.files("txt", "r").readlines(return_path=False).shuffle(buffer_size=3).map(draws)


@pinned()
def absolute_paths(at):
    paths = at.shard(FileLister(os.path.join(at.folder, "data"), "*.txt", recursive=True).shuffle())
    return paths.open_files().readlines()


@pinned()
def paragraphs(at):
    paths = IterableWrapper(["data/md"]).list_files("*.md").shuffle(buffer_size=4)
    return at.shard(paths).open_files().readlines().lines_to_paragraphs()


@pinned()
def csv(at):
    hashes = {f"data/txt/{n}.txt": hashlib.sha256(text(n)).hexdigest() for n in range(FILES)}
    paths = at.shard(IterableWrapper(["data/txt/{0..5}.txt"]).shard_expand().shuffle())
    return paths.open_files("b").check_hash(hashes).parse_csv().zip(at.files("csv").parse_csv_as_dict())


@pinned()
def json(at):
    records = at.files("jsonl").parse_jsonl().mux_longest(at.files("broken").parse_jsonl(on_error="skip"))
    return at.files("json").parse_json_files().map(second).concat(records).batch(2)


@pinned()
def tfrecord(at):
    return at.files("tfrecord").load_from_tfrecord()


@pinned()
def parquet_row_groups(at):
    groups = at.shard(FileLister("data/parquet").list_row_groups().shuffle())
    return groups.read_parquet(["x"]).shuffle(buffer_size=3)


@pinned()
def parquet_sharded_before(at):
    return at.paths("parquet").read_parquet()


@pinned(ranks={"uneven": "drop"})  # the default when it was recorded
def parquet_sharded_after(at):
    return at.shard(FileLister("data/parquet").read_parquet(["y"]))


@pinned()
def webdataset(at):
    return at.files("tar").load_from_tar().webdataset().shuffle(buffer_size=3).decode()


@pinned()
def zip_and_rar(at):
    zipped = at.files("zip").load_from_zip().routed_decode()
    return zipped.zip(at.files("rar").load_from_rar().read_from_stream().map(second))


@pinned()
def compressed(at):
    first, *others = [
        at.files("gz").decompress().read_from_stream(5),
        at.files("gz").extract().read_from_stream(),
        at.files("bz2").load_from_bz2().read_from_stream(),
        at.files("xz").load_from_xz().read_from_stream(),
    ]
    return first.mux_longest(*others).batch(2)


@pinned()
def saving(at):
    on_disk = at.numbers(6).map(lambda n: (f"saved/{n}", str(n))).save_to_disk()
    by_fsspec = at.numbers(6, 10).map(lambda n: (f"saved/{n}", str(n))).save_by_fsspec()
    return on_disk.mux(by_fsspec).open_files().read_from_stream()


@pinned()
def disk_cache(at):
    archives = at.paths("zip").on_disk_cache(lambda path: "cache/" + os.path.basename(path))
    members = archives.open_files("b").load_from_zip()
    paths = members.end_caching(filepath_fn=lambda path: "cache/" + os.path.basename(path))
    return paths.open_files().read_from_stream()


@pinned()
def fsspec(at):
    paths = at.shard(FSSpecFileLister("data/txt", "*.txt").map(os.path.relpath).shuffle())
    return paths.open_files_by_fsspec().readlines()


@pinned()
def http(at):
    def urls(count):
        return at.numbers(count).map(lambda n: f"{at.url}/bucket/{n}.txt")

    with_a_missing_one = urls(FILES + 1).read_from_http(on_error="skip").readlines(return_path=False)
    return with_a_missing_one.concat(urls(4).read_from_remote().read_from_stream())


@pinned((*NO_LANES, "moved"))
def token_source(at):
    return at.shard(TokenSource("data/txt/*.txt", "uint8", 4, 3).shuffle(chunks=2)).batch(2).collate()


@pinned((*NO_LANES, "moved"))
def jsonl_source(at):
    return at.shard(JsonlSource("data/broken/*", on_error="skip").shuffle())


@pinned(NO_LANES)
def tar_source(at):
    return at.shard(TarSource("data/tar").shuffle(chunks=4)).map(lambda sample: sample[".cls"].decode())


@pinned((*NO_LANES, "moved"))
def image_folder(at):
    images = at.shard(ImageFolderSource("images").shuffle()).decode_image(1, "random_resized", True, 0)
    return images.normalize_image(0, 1 / 255, input_col=0)


@pinned((*NO_LANES, "ranks_workers", "moved"))
def blend_in_phases(at):
    sources = {"a": shuffled(6), "b": shuffled(4, 10), "c": shuffled(3, 20)}
    return at.shard(blend(sources, {0: {"a": 3, "b": 1}, 64: {"b": 1}, 68: {"c": 1}}, 71)).batch(8)


@pinned(("in_process",))
def blend_in_laps(at):
    pipe = blend({"a": shuffled(4), "b": shuffled(3, 10)}, {0: {"a": 1}, 8: {"b": 1}}, 11)
    return at.shard(pipe)


def token_lists(count):
    return IterableWrapper([tokens(number) for number in range(count)]).shuffle()


@pinned((*NO_LANES, "moved"))
def pack_indexed(at):
    return at.shard(token_lists(20).pack_indexed(5, eos_id=99, pad_id=-1))


@pinned(NO_LANES)
def pack_indexed_whole(at):
    return at.shard(token_lists(24).pack_indexed(6, pad_id=-1, split=False))


@pinned()
def pack_whole(at):
    return at.shard(token_lists(24)).pack(6, pad_id=-1, split=False, buffer_size=8)


@pinned(NO_LANES)
def cropped_from_a_cache(at):
    images = IterableWrapper([torch.full((3, 4, 6), n, dtype=torch.uint8) for n in range(7)]).cache()
    return at.shard(images.shuffle()).crop_image(1, "random_resized", True)


@pinned((*NO_LANES, "moved"))
def batch_by_size(at):
    batches = shuffled(24).batch_by_size(4, [1] * 24, groups=[n // 4 for n in range(24)])
    return at.shard(batches).map(str, each=True)


class Bytes:
    def encode(self, text):
        return list(text.encode())


@pinned(NO_LANES)
def tokenize(at):
    return at.numbers(12).map(str).tokenize(Bytes())


@pinned(NO_LANES)
def file_source(at):
    return at.shard(FileSource("data/txt").select([5, 0, 0, 2, 3, 4]).shuffle()).map(itemgetter("bytes"))


# Those whose packages take seconds to load have "slow" in their names. They come last, since
# each loaded package makes forks slower.


@pinned(("in_process", "in_process_lanes", "workers"))
def slow_s3(at):
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": at.url}
    options = {"region": "us-east-1", "storage_options": options}
    urls = IterableWrapper(["s3://bucket/"]).list_files_by_s3(masks="*.txt", **options)
    return at.shard(urls.shuffle()).load_files_by_s3(**options).readlines()


@pinned(("in_process", "in_process_lanes", "workers"))
def slow_hugging_face(at):
    import datasets

    datasets.config.HF_HUB_OFFLINE = True  # another test may have imported it before the variable was set
    files = [f"data/jsonl/{n}.jsonl" for n in range(3)]
    rows = HuggingFaceHubReader("json", data_files=files, cache_dir=os.path.join(at.folder, "huggingface"))
    return at.shard(rows.shuffle(buffer_size=4))


@pinned(("in_process", "workers"))
def slow_parquet_source(at):
    return at.shard(ParquetSource("data/parquet").shuffle(chunks=2))


@pinned(("in_process", "workers"))
def slow_csv_source(at):
    rows = CsvSource("data/csv").where([("r", "<", 2)]).split_by("f", {"all": 1}, 0)[0]
    return at.shard(rows.shuffle(chunks=2))


@pinned(("in_process", "workers"))
def slow_mds_source(at):
    return at.shard(MdsSource(FIXTURES.parents[1] / "sources/fixtures/mds/splits/train", ["id"]).shuffle())


@pinned(("in_process", "workers"))
def slow_audio(at):
    header = struct.pack(
        "<4sI4s4sIHHIIHH4sI", b"RIFF", 44, b"WAVE", b"fmt ", 16, 1, 1, 8, 16, 2, 16, b"data", 8
    )
    files = [header + struct.pack("<4h", *range(1024 * n, 1024 * n + 4)) for n in range(7)]
    return at.shard(IterableWrapper(files).shuffle()).decode_audio(8, seconds=0.25, crop="random")


def grey_levels(clip):
    return (clip.float().mean((1, 2, 3)) / 16).round().long()


@pinned(("in_process", "workers"))
def slow_video(at):
    files = IterableWrapper([(FIXTURES / "greys.mp4").read_bytes()] * 6)
    return at.shard(files).decode_video(2, 4, fps=25).map(grey_levels)
