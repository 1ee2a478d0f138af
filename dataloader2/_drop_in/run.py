"""One loader's sequence of epochs: how each starts, and what a state holds of them."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from dataloader2._drop_in import checks
from dataloader2._drop_in.draws import GlobalGenerators
from dataloader2._drop_in.fetching import Fetcher, Recipe
from dataloader2._drop_in.keys import Keys, sampler_source
from dataloader2._drop_in.memory import Memory, is_stateful, load_own_state, own_state
from dataloader2._drop_in.passes import KeysHere, Pass, SamplesHere
from dataloader2._drop_in.pinning import Pinner
from dataloader2._drop_in.saved import Saved, Seeding
from dataloader2._drop_in.stream import Place, Stream, StreamSource
from dataloader2._drop_in.worker_passes import KeysOnWorkers, SamplesOnWorkers, WorkerLink
from dataloader2._drop_in.workers import TorchWorkers, worker_settings
from dataloader2.statistics import LoopTimes
from datapipes._core.context import ReadContext
from datapipes._core.meters import Meters, Tally
from datapipes._errors.errors import ChangedDataError
from datapipes._random.seeds import derive
from datapipes._state.identity import Identity
from datapipes._torch_shim import TorchIterDataPipe, seed_pipe, shard_pipe
from reading_service._protocol.messages import Job
from reading_service._transport.recycling import Recycler

if TYPE_CHECKING:
    from dataloader2._drop_in.loader import DataLoader

Handover = tuple[Memory, int, Saved | None]


@dataclass(eq=False)
class Epoch:
    """A pass that has begun, with what is needed to save it and to end it."""

    number: int
    seeding: Seeding
    batches: Pass
    torch_workers: TorchWorkers | None
    before: Place | None  # the training process's copy of an iterable dataset that workers read
    resumes: Saved | None
    used: bool = False  # a batch was asked for. Trainers call `iter` just to see that they can
    closed: bool = False
    identity: tuple[dict[str, Any], Identity] | None = None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.batches.close()

    def abandon(self) -> None:
        """End the pass and its workers. Its place can still be saved."""
        try:
            self.close()
        finally:
            if self.torch_workers is not None:
                self.torch_workers.close()


class Run:
    """It is given the loader with each call, so that dropping the loader ends its workers at once."""

    def __init__(self, loader: DataLoader[Any], handover: Handover | None = None) -> None:
        self.tally, self.times, self.past_restarts = Tally(), LoopTimes(), 0
        self.torch_workers: TorchWorkers | None = None  # the latest
        self.current: Epoch | None = None
        self.loaded: Saved | None = None  # until its epoch is used
        self._next_number = 0  # while there is no current epoch
        self._seeding: Seeding | None = None
        self._resumed = False
        self._lanes: list[Place | None] | None = None
        self._generators, self._recycler = GlobalGenerators(), Recycler()
        if handover is None:
            self._memory = Memory(_roots(loader), None if _recipe(loader).iterable else loader.dataset)
        else:
            self._memory, self._next_number, loaded = handover
            if loaded is not None:
                self.load(loader, loaded)

    def handover(self) -> Handover:
        """What a copy of the loader takes with it."""
        used = self.current is not None and self.current.used
        return copy.copy(self._memory), self.epoch + used, self.loaded

    @property
    def epoch(self) -> int:
        return self._next_number if self.current is None else self.current.number

    @property
    def step(self) -> int:
        if self.current is not None:
            return self.current.batches.step
        return 0 if self.loaded is None else self.loaded.step

    def _source(self, loader: DataLoader[Any]) -> StreamSource:
        recipe, self._memory.roots = _recipe(loader), _roots(loader)
        if recipe.iterable:
            return recipe.source(self._memory, self._generators)
        return sampler_source(
            loader._index_sampler, self._memory, self._generators, recipe.batch_size is not None
        )

    def begin(self, loader: DataLoader[Any], previous: Epoch | None, pins: bool) -> Epoch:
        """Start an epoch. `previous` is the last one of the same persistent workers."""
        if previous is not None:
            self.end(previous)
        if self.current is not None:
            self._next_number, self.current = self.current.number + self.current.used, None
        source, recipe = self._source(loader), _recipe(loader)
        if self.loaded is not None and checks.moved_on(self.loaded, source, loader):
            wanted = source.items.epoch
            self.leave(loader, self.loaded.epoch + 1)
            source.items.set_epoch(wanted)
        saved = self.loaded
        place = None if saved is None else saved.place
        if saved is not None:
            checks.check_rank(saved, source)
        if saved is not None and place is not None:
            assert saved.seeding is not None
            self._restore(saved, source, loader)  # again, since an iterator may have been made and dropped
            seeding = saved.seeding
            if seeding.shared is not None:
                seed_pipe(recipe.dataset, seeding.shared)
            opened = None
        else:
            seeding, opened = self._seed(loader, source, kept=previous is not None)
        kept_lanes = self._lanes if seeding.age else None  # a new seed means new workers
        lanes = kept_lanes if place is None else place.get("lanes")
        workers = checks.worker_count(loader, place, recipe)
        torch_workers = None if previous is None else previous.torch_workers
        if torch_workers is not None and (place is not None or torch_workers.count != workers):
            torch_workers.close()
        if workers and (torch_workers is None or torch_workers.closed):
            torch_workers = self._hire(loader, seeding, workers, continues=len(lanes or ()) == workers)
            torch_workers.pinner = Pinner() if pins else None
        before = source.at_rest() if workers and recipe.iterable else None
        try:
            batches = self._pass(loader, source, seeding, torch_workers if workers else None, lanes, opened)
            if opened is None:
                batches.open(place)
            if saved is not None and place is not None and before is None:
                self._finish_restoring(saved, source)
            batches.start()
        except BaseException:
            if torch_workers is not None:
                torch_workers.close()
            raise
        self._seeding = seeding
        self.current = Epoch(
            self._next_number, seeding, batches, torch_workers if workers else None, before, saved
        )
        return self.current

    def _seed(self, loader: DataLoader[Any], source: StreamSource, kept: bool) -> tuple[Seeding, Keys | None]:
        """Draw what torch's loader draws, in its order. Without workers, that opens the sampler."""
        last, dataset = self._seeding, loader.dataset
        workers, persistent = loader.num_workers > 0, loader.persistent_workers
        if self._resumed and last is not None:
            workers, persistent, kept = last.workers, last.persistent, last.persistent
        shared = self._shared_seed(loader) if isinstance(dataset, TorchIterDataPipe) else None
        if kept and last is not None:
            return replace(last, age=last.age + 1, shared=shared), None
        keys = None
        if not _recipe(loader).iterable and not source.opens_late:
            if workers:  # it makes one iterator before the seed, and drops it for another
                self._generators.call(iter, source.items)
            else:
                keys = Keys(source)
                keys.stream.open()
        base = self._generators.call(_draw, loader.generator)
        if workers and shared is not None:
            self._shared_seed(loader)  # a second, which its workers never get
        return Seeding(base, 0, shared, workers, persistent), keys

    def _shared_seed(self, loader: DataLoader[Any]) -> int:
        seed = [self._generators.call(_draw, loader.generator)]
        if checks.present_rank() is not None:
            dist.broadcast_object_list(seed, 0, dist.new_group(backend="gloo"))
        seed_pipe(loader.dataset, seed[0])
        return seed[0]

    def _hire(self, loader: DataLoader[Any], seeding: Seeding, workers: int, continues: bool) -> TorchWorkers:
        recipe, seed = _recipe(loader), seeding.base
        if seeding.age and recipe.iterable and not continues:  # or they would repeat the first epoch's draws
            seed = derive(seed, seeding.age) >> 2
        if self.torch_workers is not None:
            self.past_restarts += self.torch_workers.pool.restarts
        every = loader.snapshot_every_n_steps or 0
        self.torch_workers = TorchWorkers(
            recipe, loader.worker_init_fn, seed, every, worker_settings(loader, workers)
        )
        return self.torch_workers

    def _pass(
        self,
        loader: DataLoader[Any],
        source: StreamSource,
        seeding: Seeding,
        torch_workers: TorchWorkers | None,
        places: list[Place | None] | None,
        opened: Keys | None,
    ) -> Pass:
        recipe, seed = _recipe(loader), derive(seeding.base, seeding.age)
        rank, ranks = checks.present_rank() or (0, 1)
        if torch_workers is None:
            shard_pipe(recipe.dataset, ranks, rank)
            fetcher = Fetcher(recipe, seed, self._generators, self._recycler.allocate, self.tally)
            if recipe.iterable:
                return SamplesHere(Stream(source), fetcher)
            return KeysHere(opened or Keys(source), fetcher)
        if places is None or len(places) != torch_workers.count:
            places = [None] * torch_workers.count
        job = Job(seed, self._next_number, rank, ranks, torch_workers.count, mark=seeding.shared)
        job.positions = dict(enumerate(places))
        ctx = ReadContext(meters=Meters(self.tally))
        have_places = recipe.iterable or is_stateful(recipe.dataset)
        lanes = WorkerLink(torch_workers, job, ctx, loader.prefetch_factor or 2, loader.in_order, have_places)
        torch_workers.start()
        if recipe.iterable:
            return SamplesOnWorkers(lanes)
        return KeysOnWorkers(opened or Keys(source), lanes)

    def use(self, epoch: Epoch) -> None:
        """The loop asks `epoch` for a batch. Of several iterators, the state follows the one last asked."""
        if self.loaded is None or epoch.resumes is self.loaded:
            self.current, self.loaded, epoch.used = epoch, None, True

    def end(self, epoch: Epoch, finished: bool = False) -> None:
        if not epoch.closed:
            try:
                if epoch.torch_workers is not None and not epoch.torch_workers.closed:
                    self._lanes = epoch.batches.workers_at_rest() if epoch.seeding.persistent else None
            finally:
                epoch.close()
        if finished and epoch is self.current:
            self._next_number, self.current = epoch.number + 1, None

    def leave(self, loader: DataLoader[Any], number: int) -> None:
        """Make the next pass the start of epoch `number`."""
        if self.current is not None and self.current.seeding.persistent:
            self.end(self.current)
        if self.loaded is not None and self.loaded.place is not None:
            if not _recipe(loader).iterable:  # bring the sampler to where the saved run would have left it
                with suppress(ChangedDataError, ValueError):
                    Keys(self._source(loader)).resume(self.loaded.place["stream"])
                    self._finish_restoring(self.loaded, self._source(loader))
            lanes = self.loaded.place.get("lanes")
            self._lanes = [lane and {"rest": lane.get("rest")} for lane in lanes] if lanes else None
        self._next_number, self.current, self.loaded = number, None, None

    def save(self, loader: DataLoader[Any]) -> Saved:
        if self.loaded is not None:
            return self.loaded
        source, epoch = self._source(loader), self.current
        place, rest = None, None
        identity: tuple[dict[str, Any], Identity] = {}, {}
        if epoch is None:
            rest = source.at_rest()
        else:
            place, rest = epoch.batches.place(), epoch.before
            if rest is None and (place["stream"]["ended"] or place["stream"]["start"] is None):
                rest = source.at_rest()
            identity = epoch.identity = epoch.identity or checks.identity(loader, source)
        asks_dataset = not _recipe(loader).iterable and (epoch is None or epoch.torch_workers is None)
        return Saved(
            self.epoch,
            self.step,
            checks.present_rank(),
            type(source.items).__name__,
            checks.epoch_of(source),
            self._seeding if epoch is None else epoch.seeding,
            rest,
            self._generators.snapshot(source.draws_from),
            self._memory.generators(),
            own_state(loader.dataset) if asks_dataset else None,
            self._lanes if epoch is None else None,
            place,
            *identity,
        )

    def load(self, loader: DataLoader[Any], saved: Saved) -> None:
        source = self._source(loader)
        if saved.place is not None:
            saved.check(*checks.identity(loader, source))
            checks.worker_count(loader, saved.place, _recipe(loader), warns=False)
        if saved.source != type(source.items).__name__:  # between epochs: the new sampler starts afresh
            saved = replace(saved, rest=None, lanes=None)
        if checks.present_rank() is not None:
            checks.check_rank(saved, source)
        self._restore(saved, source, loader)
        self._next_number, self.current, self.loaded = saved.epoch, None, saved
        self._seeding, self._resumed, self._lanes = saved.seeding, saved.seeding is not None, saved.lanes

    def _restore(self, saved: Saved, source: StreamSource, loader: DataLoader[Any]) -> None:
        stream = (saved.place or {}).get("stream")
        if saved.rest is not None and (stream is None or stream["start"] is None):
            source.restore(saved.rest)
        load_own_state(loader.dataset, saved.dataset)
        self._generators.restore(saved.globals)

    def _finish_restoring(self, saved: Saved, source: StreamSource) -> None:
        """After a replay, which knows nothing of what others drew from the source's generators."""
        assert saved.place is not None
        if saved.place["stream"]["start"] is not None:
            self._memory.restore_generators(saved.generators)
            if saved.rest is not None:
                source.restore(saved.rest)


def _recipe(loader: DataLoader[Any]) -> Recipe:
    return Recipe(
        loader.dataset, loader.collate_fn, loader._auto_collation, loader.batch_size, loader.drop_last
    )


def _roots(loader: DataLoader[Any]) -> dict[str, Any]:
    source = loader.dataset if _recipe(loader).iterable else loader._index_sampler
    return {"generator": loader.generator, "source": source}


def _draw(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
