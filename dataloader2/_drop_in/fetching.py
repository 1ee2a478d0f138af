"""Makes a batch from keys or from samples, as torch does, in the training process or in a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import length_hint
from time import perf_counter
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from dataloader2._drop_in.draws import GlobalGenerators
from dataloader2._drop_in.keys import Task
from dataloader2._drop_in.memory import Memory, is_stateful, load_own_state, own_state
from dataloader2._drop_in.stream import Place, Source, Stream, samples_digest
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from datapipes._core.meters import Tally
from datapipes._core.pipe import IterDataPipe
from datapipes._core.traits import Kind, Traits
from datapipes._util.collate import Allocate, collate
from datapipes._util.errors import add_note
from datapipes._util.rng_streams import GlobalRngOwner, RngStream
from datapipes._util.torch_shim import become_torch_worker, seed_pipe, shard_pipe
from reading_service._protocol.messages import Job, Setup
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.lanes import BodyReader

DATASET, COLLATE = 0, 1  # their places in a `Tally`

# What a worker sends: a batch, a `RemoteError` or END; what has changed in its place; the task's number.
Record = tuple[Any, Place | None, int]


@dataclass(frozen=True)
class Recipe:
    """The loader's arguments that say what a batch is."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def source(self, memory: Memory, generators: GlobalGenerators) -> Source:
        return Source(self.dataset, self.batch_size, self.drop_last, memory, generators, samples_digest)


class Fetcher:
    """The batches of one pass. A map-style dataset's global draws follow from `seed` and the keys so far."""

    def __init__(
        self, recipe: Recipe, seed: int, owner: GlobalRngOwner | None, allocate: Allocate | None, tally: Tally
    ) -> None:
        self._dataset, self._collate_fn = recipe.dataset, recipe.collate_fn
        self._loaded, self._collated = tally[DATASET], tally[COLLATE]
        self._seed = RngStream(owner, seed, continues=False).seed
        self._batched = recipe.batched
        self._load = self._dataset.__getitem__ if not recipe.batched and not recipe.iterable else self._singly
        if recipe.batched and not recipe.iterable and getattr(self._dataset, "__getitems__", None):
            self._load = self._dataset.__getitems__
        self._ours = functools.partial(collate, allocate) if recipe.collate_fn is default_collate else None

    def fetch(self, task: Task) -> Any:
        number, _, keys, digest = task
        self._seed(digest + number)
        start = perf_counter()
        try:
            return self.collate(self._load(keys), start)
        except StopIteration as error:  # under torch's loader it ends the epoch, silently
            raise RuntimeError(f"Loading the batch of {keys!r:.200} raised StopIteration.") from error

    def _singly(self, keys: Any) -> list[Any]:
        dataset, left = self._dataset, iter(keys)
        try:
            return [dataset[key] for key in left]
        except Exception as error:
            if type(keys) is list:
                key = keys[-1 - length_hint(left)]
                add_note(error, f"Raised by {type(dataset).__name__}[{key!r:.100}].")
            raise

    def collate(self, samples: Any, start: float) -> Any:
        """`start` is when the loading of these samples began."""
        loaded, listed = perf_counter(), self._batched and type(samples) is list
        self._loaded.seconds += loaded - start
        self._loaded.items += len(samples) if listed else 1
        batch = self._ours(samples) if listed and self._ours else self._collate_fn(samples)
        self._collated.seconds += perf_counter() - loaded
        self._collated.items += 1
        return batch


class WorkerRecipe(IterDataPipe[Any]):
    """The one stage of the body that the workers are started with. `TorchWorker` reads it."""

    _stage_name = "DataLoader"
    _traits = Traits(Kind.SOURCE, user_code=True)

    def __init__(self, recipe: Recipe, worker_init_fn: Callable[[int], None] | None) -> None:
        self.dataset, self.collate_fn, self.worker_init_fn = recipe.dataset, recipe.collate_fn, worker_init_fn
        self.batching = recipe.batched, recipe.batch_size, recipe.drop_last


class TorchWorker(BodyReader):
    """A worker that looks to users' code like one of torch's. It reads one lane, which has its own number.

    A lane's place has a stream's fields once its pass has begun. Its "rest" is the worker's state before
    that pass or, once it has ended, after it.
    """

    def __init__(self, base_seed: int, mark_every: int, setup: Setup, index: int, count: int) -> None:
        super().__init__(setup, index, count)
        stage = setup.body.root
        assert isinstance(stage, WorkerRecipe)
        self._recipe = Recipe(stage.dataset, stage.collate_fn, *stage.batching)
        self._init_fn, self._base_seed, self._mark_every = stage.worker_init_fn, base_seed, mark_every
        self._index, self._count = index, count
        self._started = False
        self._source: Source | None = None
        self._stream: Stream | None = None
        self._fetcher: Fetcher | None = None

    def prepare(self, job: Job) -> None:
        dataset, self._fetcher = self._recipe.dataset, None
        if self._stream is not None:
            self._stream.close()
        if job.mark is not None:
            seed_pipe(dataset, job.mark)
        if self._started:
            return
        become_torch_worker(self._index, self._count, self._base_seed, dataset)
        shard_pipe(dataset, job.ranks * self._count, self._index * job.ranks + job.rank)
        if self._init_fn is not None:
            self._init_fn(self._index)
        if self._recipe.iterable:
            self._source = self._recipe.source(Memory({"source": dataset}), GlobalGenerators(private=True))
        if (rest := (job.positions[self._index] or {}).get("rest")) is not None:
            if self._source is None:
                load_own_state(dataset, rest["own"])
            else:
                self._source.restore(rest)
        self._started = True

    def probe(self) -> Place:
        rest = {"own": own_state(self._recipe.dataset)} if self._source is None else self._source.at_rest()
        return {"rest": rest}

    def _fetcher_for(self, job: Job, ctx: ReadContext) -> Fetcher:
        if self._fetcher is None:
            self._fetcher = Fetcher(
                self._recipe, job.seed, ctx.seeds.owner, ctx.links.allocate, ctx.meters.tally
            )
        return self._fetcher

    def answer(self, job: Job, items: list[Any], ctx: ReadContext) -> Iterator[Record]:
        fetch, stateful = self._fetcher_for(job, ctx).fetch, is_stateful(self._recipe.dataset)
        for task in items:
            yield _attempt(fetch, task), self.probe() if stateful else None, task[0]

    def lane(self, job: Job, lane: int, ctx: ReadContext) -> Iterator[Any]:
        assert self._source is not None
        fetcher, self._stream = self._fetcher_for(job, ctx), Stream(self._source)
        stream, sent = self._stream, job.positions[lane] or {}
        if "count" not in sent:
            stream.open()
        elif sent["ended"]:
            stream.skip_to_end(sent)
        else:
            stream.resume(sent)

        def next_batch(start: float) -> Any:
            samples = stream.read()
            return END if samples is END else fetcher.collate(samples, start)

        output, mark = None, sent.get("mark")
        while output is not END:
            output = _attempt(next_batch, perf_counter())
            if not stream.ended and self._mark_every and not stream.count % self._mark_every:
                mark = stream.mark()
            place = stream.place(mark) | ({"rest": self._source.at_rest()} if stream.ended else {})
            # The start of a pass may be large, and need not travel with every batch.
            changes = {key: value for key, value in place.items() if sent.get(key, END) is not value}
            sent = place
            yield output, changes, stream.count
            output = END if output is END else None  # or its memory could not be used for the next


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    """As under torch's loader, an error takes the place of one batch, and the loop may go on after it."""
    try:
        return function(argument)
    except Exception as error:
        return RemoteError(error)
