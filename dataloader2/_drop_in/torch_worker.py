"""What runs in a worker process: torch's start-up, and then the batches of one lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate, default_convert

from dataloader2._drop_in.arguments import Recipe, roots_of
from dataloader2._drop_in.draws import GlobalGenerators
from dataloader2._drop_in.fetching import Fetcher
from dataloader2._drop_in.seeds import BatchSeeds, Keys, Seeding, UsersGenerators
from dataloader2._drop_in.source import is_stateful, load_own_state, own_state, tell_epoch
from dataloader2._drop_in.stream import SampleStream
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from datapipes._core.pipe import IterDataPipe
from datapipes._core.traits import Kind, Traits
from datapipes._random.global_rng import state_access
from datapipes._state.memory import Memory
from datapipes._torch_shim import become_torch_worker, seed_pipe, shard_pipe
from reading_service._protocol.messages import Job, Setup
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.lanes import BodyReader

# A worker's place has the fields of a `StreamPlace` once its pass over an `IterableDataset` has begun. Its
# "rest" is the worker's state before that pass or, once it has ended, after it. "keys" is what
# `worker_init_fn` has set. Workers send only the fields that have changed.
LanePlace = dict[str, Any]
# What a worker sends: a batch, a `RemoteError` or END; what has changed in its place; the task's number.
Record = tuple[Any, LanePlace | None, int]


@dataclass(kw_only=True)
class TorchJob(Job):
    seeding: Seeding
    told: int | None  # the epoch that the loader's `set_epoch` was last given
    chosen: list[Keys | None] = field(default_factory=list)  # by each worker that the epoch began on
    ends_pass: bool = True  # False for a probe beside a pass that may go on


class WorkerRecipe(IterDataPipe[Any]):
    """The one stage of the body that the workers are started with. `TorchWorker` reads it."""

    _stage_name = "DataLoader"
    _traits = Traits(Kind.SOURCE, user_code=True)

    def __init__(self, recipe: Recipe) -> None:
        vars(self).update(recipe._asdict())  # so that an error in pickling names the argument


class TorchWorker(BodyReader):
    """A worker that looks to users' code like one of torch's. It reads one lane, which has its own number."""

    def __init__(
        self, base_seed: int, mark_every: int, users: UsersGenerators, setup: Setup, index: int, count: int
    ) -> None:
        super().__init__(setup, index, count)
        self._recipe = Recipe(*(getattr(setup.body.root, name) for name in Recipe._fields))
        self._base_seed, self._mark_every, self._users = base_seed, mark_every, users
        self._chosen: Keys = {}
        self._told: int | None = None
        self._index, self._count = index, count
        self._started = False
        self._stream: SampleStream | None = None  # the latest, of an `IterableDataset`
        self._fetcher: Fetcher | None = None

    def prepare(self, job: Job) -> None:
        assert isinstance(job, TorchJob)
        dataset, self._fetcher = self._recipe.dataset, None
        if self._stream is not None and job.ends_pass:
            self._stream.close()
        if job.seeding.shared is not None:
            seed_pipe(dataset, job.seeding.shared)
        if not self._started:
            self._start(job)
        if job.told != self._told:
            tell_epoch(job.told, dataset)
        self._told, self._started = job.told, True

    def _start(self, job: TorchJob) -> None:
        recipe, dataset = self._recipe, self._recipe.dataset
        become_torch_worker(self._index, self._count, self._base_seed, dataset)
        shard_pipe(dataset, job.ranks * self._count, self._index * job.ranks + job.rank)
        if recipe.worker_init_fn is not None:
            before = self._users.find(recipe).real_keys()
            recipe.worker_init_fn(self._index)
            self._users.access = state_access()  # that may have changed NumPy's bit generator
            self._chosen = dict(self._users.find(recipe).real_keys().items() - before.items())
        self._generators = GlobalGenerators(private=True)
        if recipe.iterable:
            self._stream = SampleStream(recipe, Memory(roots_of(dataset)), self._generators)
        if (rest := (job.positions[self._index] or {}).get("rest")) is None:
            self._told = job.told  # its copy was told before it was made
        elif self._stream is None:
            load_own_state(dataset, rest["own"])
        else:
            self._stream.source.restore(rest)

    def probe(self) -> LanePlace:
        stream = self._stream
        return {"rest": stream.source.at_rest() if stream else {"own": own_state(self._recipe.dataset)}}

    def _fetcher_for(self, job: Job, ctx: ReadContext) -> Fetcher:
        assert isinstance(job, TorchJob)
        if self._fetcher is None:
            held = self._users.find(self._recipe).held
            seeds = [BatchSeeds(job.seeding, held, keys or self._chosen) for keys in job.chosen]
            self._fetcher = Fetcher(
                self._recipe, seeds, self._generators, ctx.links.allocate, ctx.meters.tally
            )
        return self._fetcher

    def answer(self, job: Job, items: list[Any], ctx: ReadContext) -> Iterator[Record]:
        news = {"keys": self._chosen} if self._chosen and self._fetcher is None else {}
        fetch, stateful = self._fetcher_for(job, ctx).fetch, is_stateful(self._recipe.dataset)
        for task in items:
            yield attempt(fetch, task), (self.probe() | news if stateful else news) or None, task[0]
            news = {}

    def lane(self, job: Job, lane: int, ctx: ReadContext) -> Iterator[Any]:
        assert self._stream is not None
        recipe, fetcher = self._recipe, self._fetcher_for(job, ctx)
        stream = self._stream = SampleStream(recipe, self._stream.source.memory, self._generators)
        if recipe.collate_fn not in (default_collate, default_convert):
            stream.followed_by = recipe.collate_fn
        sent: Any = job.positions[lane] or {}
        if "count" in sent:
            stream.resume(sent)
        else:
            stream.open()

        def next_batch(start: float) -> Any:
            samples = stream.read()
            return END if samples is END else fetcher.collate(samples, start)

        output, mark = None, sent.get("mark")
        while output is not END:
            output = attempt(next_batch, perf_counter())
            if not stream.ended and self._mark_every and not stream.count % self._mark_every:
                mark = stream.mark()
            place = {**stream.place(mark), **(self.probe() if stream.ended else {})}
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
