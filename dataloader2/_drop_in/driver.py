"""The driver of `DataLoader`: how each epoch starts, with torch's draws in torch's order, and its state."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from dataloader2._driver import Bookmark, Driver, Start, length_or_none
from dataloader2._drop_in.arguments import Arguments, check_divided
from dataloader2._drop_in.draws import GlobalGenerators
from dataloader2._drop_in.fetching import Fetcher
from dataloader2._drop_in.keys import KeyStream
from dataloader2._drop_in.passes import KeysHere, SamplesHere, TorchPass
from dataloader2._drop_in.saved import Place, Saved, decode, encode, identity, present_rank
from dataloader2._drop_in.seeds import BatchSeeds, Seeding, UsersGenerators
from dataloader2._drop_in.source import OrderSource, Rest, load_own_state, own_state, tell_epoch
from dataloader2._drop_in.stream import SampleStream, Stream
from dataloader2._drop_in.torch_worker import LanePlace, TorchJob
from dataloader2._drop_in.worker_passes import KeysOnWorkers, SamplesOnWorkers
from dataloader2._drop_in.workers import TorchWorkers
from datapipes._core.meters import Tally
from datapipes._errors.errors import ChangedDataError, warn
from datapipes._random.seeds import derive
from datapipes._state.memory import Memory
from datapipes._torch_shim import TorchIterDataPipe, call_as_only_worker, seed_pipe, shard_pipe
from reading_service._transport.recycling import Recycler

Handover = tuple[Memory, Start[Saved]]


class TorchDriver(Driver[TorchPass, Saved]):
    def __init__(self, given: Arguments, handover: Handover | None = None) -> None:
        self.tally = Tally()
        super().__init__("DataLoader", self.tally.profile)
        self.given = given
        self.workers: TorchWorkers | None = None  # the latest
        self._past_restarts = 0
        self._seeding: Seeding | None = None
        self._resumed = False
        self._told: int | None = None
        self._persistent: TorchPass | None = None  # the latest pass of workers that go on after it
        self._lanes: list[LanePlace | None] | None = None  # where those are between passes
        self._generators, self._users, self._recycler = GlobalGenerators(), UsersGenerators(), Recycler()
        if handover is None:
            self._memory = Memory(given.roots, None if given.iterable else given.dataset)
        else:
            self._memory, self.coming = handover
            if self.coming.saved is not None:
                self._load(self.coming.saved)

    def handover(self) -> Handover:
        """What a copy of the loader takes with it."""
        used = self.current is not None and self.current.used
        return copy.copy(self._memory), Start(self.epoch + 1) if used else self.coming

    @property
    def restarts(self) -> int:
        return self._past_restarts + (0 if self.workers is None else self.workers.pool.restarts)

    def _stream(self) -> Stream:
        """A pass that has not begun, over what decides the order."""
        given, self._memory.roots = self.given, self.given.roots
        if given.iterable:
            return SampleStream(given.recipe, self._memory, self._generators)
        return KeyStream(given, self._memory, self._generators)

    # Beginning and ending

    def begin(self, previous: TorchPass | None, pins: bool) -> TorchPass:
        """Start an epoch. An iterator with persistent workers gives their `previous` pass."""
        if previous is not None:
            self._end(previous)
        self.leave_used_pass()
        self.current, given, stream = None, self.given, self._stream()
        source = stream.source
        self._follow_source(source)
        saved, count, place = self.coming.saved, given.processes, None
        if saved is not None:
            saved.check_rank(source)
            count, place = saved.worker_count(given), saved.place
        if count != given.processes:
            warn(f"This epoch ends with num_workers={count}, as it began. Yours holds from the next.")
        seeding = self._seeds(stream, kept=previous is not None)
        workers = None if previous is None else previous.workers
        if workers is not None and (place is not None or workers.count != count):
            workers.close()
        this = (
            self._on_workers(stream, seeding, place, count, workers, pins)
            if count
            else self._here(stream, seeding, place)
        )
        try:
            this.open(place)
            if saved is not None and place is not None and this.before is None:
                self._finish_restoring(saved, source)
            this.launch()
        except BaseException:
            if this.workers is not None:
                this.workers.close()
            raise
        self.current, self._seeding = this, seeding
        self._persistent = this if seeding.persistent else None
        self.times.start_pass()
        return this

    def _follow_source(self, source: OrderSource) -> None:
        """Leave a state from after an epoch's last batch, if the program has since set a later epoch."""
        saved, wanted = self.coming.saved, source.epoch
        if saved is None or saved.place is None or saved.source_epoch is None or wanted is None:
            return
        length = length_or_none(source.items)
        if wanted > saved.source_epoch and length is not None and saved.step == source.batches_of(length):
            self.leave(saved.epoch + 1)
            source.items.set_epoch(wanted)

    def _seeds(self, stream: Stream, kept: bool) -> Seeding:
        """Those of a loaded epoch, or new ones."""
        given, saved = self.given, self.coming.saved
        inside = saved if saved is not None and saved.place is not None else None
        if inside is not None and (seeding := inside.seeding) is not None:
            self._restore(inside, stream.source)  # again, since an iterator may have been made and dropped
            if seeding.shared is not None:
                seed_pipe(given.dataset, seeding.shared)
        else:
            seeding = self._draw_seeds(stream, kept)
        if given.num_workers and not given.processes:
            warn("This multiprocessing_context's workers are threads, so the loading runs on the caller's.")
            if (init := given.recipe.worker_init_fn) is not None:
                call_as_only_worker(init, seeding.base, given.dataset)
        if inside is not None:
            return seeding
        keys = self._generators.call(self._users.find(given.recipe).keys)
        return seeding.with_keys(keys, self.epoch, given.generator is None)

    def _draw_seeds(self, stream: Stream, kept: bool) -> Seeding:
        """Draw what torch's loader draws, in its order. Without workers, that opens the sampler."""
        last, given = self._seeding, self.given
        workers, persistent = given.num_workers > 0, given.persistent
        if self._resumed and last is not None:
            workers, persistent, kept = last.workers, last.persistent, last.persistent
        shared = self._shared_seed() if isinstance(given.dataset, TorchIterDataPipe) else None
        if kept and last is not None:
            return replace(last, age=last.age + 1, shared=shared)
        if not given.iterable and not stream.source.opens_late:
            if workers:  # it makes one iterator before the seed, and drops it for another
                self._generators.call(iter, stream.source.items)
            else:
                stream.open()
        base = self._draw()
        if workers and shared is not None:
            self._shared_seed()  # a second, which its workers never get
        return Seeding(base, 0, shared, workers, persistent)

    def _draw(self) -> int:
        drawn = torch.empty((), dtype=torch.int64)
        return int(self._generators.call(functools.partial(drawn.random_, generator=self.given.generator)))

    def _shared_seed(self) -> int:
        seed = [self._draw()]
        if present_rank() is not None:
            dist.broadcast_object_list(seed, 0, dist.new_group(backend="gloo"))
        seed_pipe(self.given.dataset, seed[0])
        return seed[0]

    def _here(self, stream: Stream, seeding: Seeding, place: Place | None) -> TorchPass:
        recipe, (rank, ranks) = self.given.recipe, present_rank() or (0, 1)
        shard_pipe(recipe.dataset, ranks, rank)
        held = self._users.find(recipe).held
        seeds = [BatchSeeds(seeding, held, keys or {}) for keys in (place and place.get("chosen")) or [None]]
        fetcher = Fetcher(recipe, seeds, self._generators, self._recycler.allocate, self.tally)
        return (SamplesHere if recipe.iterable else KeysHere)(self.coming, seeding, stream, fetcher)

    def _on_workers(
        self,
        stream: Stream,
        seeding: Seeding,
        place: Place | None,
        count: int,
        workers: TorchWorkers | None,
        pins: bool,
    ) -> TorchPass:
        given, (rank, ranks) = self.given, present_rank() or (0, 1)
        kept = self._lanes if seeding.age else None  # a new seed means new workers
        lanes = (kept if place is None else place.get("lanes")) or []
        job = TorchJob(seeding.seed, self.epoch, rank, ranks, count, seeding=seeding, told=self._told)
        job.positions = dict(enumerate(lanes)) if len(lanes) == count else dict.fromkeys(range(count))
        job.chosen = list((place and place.get("chosen")) or [None] * count)
        if workers is None or workers.closed:
            check_divided(given.recipe, count)
            seed, self._past_restarts = seeding.base, self.restarts
            if seeding.age and given.iterable and len(lanes) != count:  # or they would repeat their draws
                seed = derive(seed, seeding.age) >> 2
            workers = self.workers = TorchWorkers(given, count, seed, self._users, self.tally, pins)
        return (SamplesOnWorkers if given.iterable else KeysOnWorkers)(self.coming, stream, workers, job)

    def _end(self, this: TorchPass) -> None:
        try:
            if this.has_workers and not this.closed:
                self._lanes = this.workers_at_rest(ends=True) if this.seeding.persistent else None
        finally:
            this.close()

    def finish(self, this: TorchPass) -> None:
        self._end(this)
        super().finish(this)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.leave(epoch)
        self._tell(epoch)

    def _tell(self, epoch: int) -> None:
        self._told = epoch
        tell_epoch(epoch, *self.given.samplers, self.given.dataset)

    def abandon(self) -> None:
        if self.step:
            self.leave(self.epoch + 1)

    def leave(self, epoch: int) -> None:
        """Make the next pass the start of `epoch`."""
        if self._persistent is not None:
            self._persistent.epoch = epoch  # a subclass may keep one endless iterator for all epochs
        if (saved := self.coming.saved) is not None and saved.place is not None:
            if not self.given.iterable:  # bring the sampler to where the saved run would have left it
                with suppress(ChangedDataError, ValueError):
                    self._stream().resume(saved.place["stream"])
                    self._finish_restoring(saved, self._stream().source)
            lanes = saved.place.get("lanes")
            self._lanes = [lane and {"rest": lane.get("rest")} for lane in lanes] if lanes else None
        self.move_to(Start(epoch))

    # The state

    def bookmark(self) -> Bookmark:
        return functools.partial(encode, self.coming.saved or self._save())

    def _save(self) -> Saved:
        given, source, this = self.given, self._stream().source, self.current
        place, lanes = None, None
        rest: Rest | None
        if this is None:
            rest, lanes = source.at_rest(), self._lanes
            if self._persistent is not None and not self._persistent.closed:  # `set_epoch` has left it
                lanes = self._persistent.workers_at_rest(ends=False)
            self._users.find(given.recipe)
        else:
            place, rest = this.place(), this.before
            if rest is None and (place["stream"]["ended"] or place["stream"]["start"] is None):
                rest = source.at_rest()
            this.identity = this.identity or identity(given.dataset, source)
        asks_dataset = not given.iterable and (this is None or not this.has_workers)
        return Saved(
            epoch=self.epoch,
            step=self.step,
            rank=present_rank(),
            source=type(source.items).__name__,
            source_epoch=source.epoch,
            told=self._told,
            seeding=self._seeding if this is None else this.seeding,
            keys=self._generators.call(self._users.keys),
            rest=rest,
            globals=self._generators.snapshot(source.draws_from),
            generators=self._memory.generators(),
            dataset=own_state(given.dataset) if asks_dataset else None,
            lanes=lanes,
            place=place,
            **(this and this.identity) or {"settings": {}, "data": {}},
        )

    def load(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            self.leave(self.epoch)
        else:
            self._load(decode(state, self.given.dataset))

    def _load(self, saved: Saved) -> None:
        source = self._stream().source
        if saved.place is not None:
            saved.check(**identity(self.given.dataset, source))
            saved.worker_count(self.given)
        if saved.source != type(source.items).__name__:  # between epochs: the new sampler starts afresh
            saved = replace(saved, rest=None, lanes=None)
        if present_rank() is not None:
            saved.check_rank(source)
        if saved.told is not None:
            self._tell(saved.told)
        self._restore(saved, source)
        self._generators.call(self._users.find(self.given.recipe).restore, saved.keys)
        self.move_to(Start(saved.epoch, saved.step, saved))
        self._seeding, self._resumed, self._lanes = saved.seeding, saved.seeding is not None, saved.lanes
        self._persistent = None

    def _restore(self, saved: Saved, source: OrderSource) -> None:
        stream = None if saved.place is None else saved.place.get("stream")
        if saved.rest is not None and (stream is None or stream["start"] is None):
            source.restore(saved.rest)
        load_own_state(self.given.dataset, saved.dataset)
        self._generators.restore(saved.globals)

    def _finish_restoring(self, saved: Saved, source: OrderSource) -> None:
        """After a replay, which knows nothing of what others drew from the source's generators."""
        assert saved.place is not None
        if saved.place["stream"]["start"] is not None:
            self._memory.restore_generators(saved.generators)
            if saved.rest is not None:
                source.restore(saved.rest)

    def use_global_generators(self) -> None:
        self._generators.restore({})
        self._users.use_real_globals()
