"""What runs in a worker process: torch's start-up, and then the batches of one lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate, default_convert

from dataloader2._drop_in.draws import GlobalGenerators
from dataloader2._drop_in.fetching import Fetcher, Recipe
from dataloader2._drop_in.memory import Memory, is_stateful, load_own_state, own_state
from dataloader2._drop_in.stream import Place, Stream, StreamSource
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from datapipes._core.pipe import IterDataPipe
from datapipes._core.traits import Kind, Traits
from datapipes._torch_shim import become_torch_worker, seed_pipe, shard_pipe
from reading_service._protocol.messages import Job, Setup
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.lanes import BodyReader

# What a worker sends: a batch, a `RemoteError` or END; what has changed in its place; the task's number.
Record = tuple[Any, Place | None, int]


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
        self._generators = GlobalGenerators(private=True)
        self._source: StreamSource | None = None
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
        self._generators = GlobalGenerators(private=True)  # that may have changed NumPy's bit generator
        if self._recipe.iterable:
            self._source = self._recipe.source(Memory({"source": dataset}), self._generators)
            if self._recipe.collate_fn not in (default_collate, default_convert):
                self._source.followed_by = self._recipe.collate_fn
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
                self._recipe, job.seed, self._generators, ctx.links.allocate, ctx.meters.tally
            )
        return self._fetcher

    def answer(self, job: Job, items: list[Any], ctx: ReadContext) -> Iterator[Record]:
        fetch, stateful = self._fetcher_for(job, ctx).fetch, is_stateful(self._recipe.dataset)
        for task in items:
            yield attempt(fetch, task), self.probe() if stateful else None, task[0]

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
            output = attempt(next_batch, perf_counter())
            if not stream.ended and self._mark_every and not stream.count % self._mark_every:
                mark = stream.mark()
            place = stream.place(mark) | ({"rest": self._source.at_rest()} if stream.ended else {})
            # The start of a pass may be large, and need not travel with every batch.
            changes = {key: value for key, value in place.items() if sent.get(key, END) is not value}
            sent = place
            yield output, changes, stream.count
            output = END if output is END else None  # or its memory could not be used for the next


def attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    """As under torch's loader, an error takes the place of one batch, and the loop may go on after it."""
    try:
        return function(argument)
    except Exception as error:
        return RemoteError(error)
