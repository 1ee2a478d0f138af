"""Makes a batch from keys or from samples, as torch does, in the training process or in a worker."""

from __future__ import annotations

import functools
import operator
import struct
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from dataloader2._drop_in.arguments import Recipe, unwrapped
from dataloader2._drop_in.draws import GlobalGenerators
from dataloader2._drop_in.keys import Task
from dataloader2._drop_in.seeds import BatchSeeds, users_code
from datapipes._core.base import function_name
from datapipes._core.declared import is_declared
from datapipes._core.meters import Tally
from datapipes._errors.errors import add_note
from datapipes._random.rng_streams import DrawCheck
from datapipes._samples.collate import Allocate, collate, has_stock_rules
from datapipes._samples.gathering import Gatherer
from datapipes._sources.gatherers import gatherer_of

DATASET, COLLATE = 0, 1  # their places in a `Tally`
_UNCONVERTED = {torch.Tensor, int, float, bool, str, bytes}


class Fetcher:
    """The batches of one pass. A map-style dataset's draws follow from `seeds` and the keys so far.

    `seeds` has one for each worker that the epoch began on, and they take turns.
    """

    def __init__(
        self,
        recipe: Recipe,
        seeds: list[BatchSeeds],
        generators: GlobalGenerators,
        allocate: Allocate | None,
        tally: Tally,
    ) -> None:
        dataset, collate_fn = self._dataset, self._collate_fn = unwrapped(recipe.dataset), recipe.collate_fn
        self._seeds, self._allocate, self._batched = seeds, allocate, recipe.batched
        self._access, self._shared = generators.access, not generators.private
        self._loaded, self._collated = tally[DATASET], tally[COLLATE]
        self._arrays_are_lists = recipe.batch_size is not None  # then they come from a `KeyStream`
        self._load = self._singly if recipe.batched else functools.partial(operator.getitem, dataset)
        if recipe.batched and not recipe.iterable and getattr(dataset, "__getitems__", None):
            self._load = dataset.__getitems__
        stacks = collate_fn is default_collate and recipe.batched and has_stock_rules()
        self._stack = functools.partial(collate, allocate) if stacks else None
        if collate_fn is default_convert:
            self._collate_fn = _convert
        self._gatherer = gatherer_of(dataset) if stacks and not recipe.iterable else None
        self._length = len(dataset) if self._gatherer else 0
        code = users_code(recipe)
        self._may_draw = bool(code)
        declared = code and all(map(is_declared, code))
        self._check = DrawCheck(" or ".join(map(function_name, code))) if declared else None

    def fetch(self, task: Task) -> Any:
        number, _, keys, digest = task
        start, access, check = perf_counter(), self._access, self._check
        if not self._may_draw:
            return self._batch(keys, start)
        seeds, due = self._seeds[number % len(self._seeds)], check is None or check.due()
        loops = access.save() if due and self._shared else None
        held = seeds.held.save() if seeds.held.generators else None
        try:
            if held is not None:
                seeds.held.seed(0, digest + number)
            if due:
                access.seed_each(seeds.globals, digest + number)
            if check is None or not due:
                return self._batch(keys, start)
            seeded, batch = access.save(), self._batch(keys, start)
            check.compare(seeded, access.save())
            return batch
        finally:
            if loops is not None:
                access.load(loops)
            if held is not None:
                seeds.held.load(held)

    def _batch(self, keys: Any, start: float) -> Any:
        try:
            if self._gatherer and (batch := self._gather(self._gatherer, keys, start)) is not None:
                return batch
            if self._arrays_are_lists and type(keys) is np.ndarray:
                keys = keys.tolist()
            return self.collate(self._load(keys), start)
        except StopIteration as error:  # under torch's loader it ends the epoch, silently
            raise RuntimeError(f"Loading the batch of {keys!r:.200} raised StopIteration.") from error

    def _gather(self, gatherer: Gatherer, keys: Any, start: float) -> Any:
        """The whole batch from columns, or None. Odd keys, and their errors, are left to the dataset."""
        places = keys
        try:
            if not (self._arrays_are_lists and type(keys) is np.ndarray):  # "Q" refuses negative ones
                places = np.frombuffer(bytearray(struct.pack(f"{len(keys)}Q", *keys)), np.int64)
            if not 0 <= places[places.argmax()] < self._length:
                return None
        except (struct.error, TypeError, ValueError):
            return None
        if (batch := gatherer(places, self._allocate)) is not None:
            self._loaded.seconds += perf_counter() - start
            self._loaded.items += len(places)
            self._collated.items += 1
        return batch

    def _singly(self, keys: Any) -> list[Any]:
        dataset, left = self._dataset, iter(keys)
        try:
            return [dataset[key] for key in left]
        except Exception as error:
            if type(keys) is list:
                key = keys[-1 - operator.length_hint(left)]
                add_note(error, f"Raised by {type(dataset).__name__}[{key!r:.100}].")
            raise

    def collate(self, samples: Any, start: float) -> Any:
        """`start` is when the loading of these samples began."""
        loaded, listed = perf_counter(), self._batched and type(samples) is list
        self._loaded.seconds += loaded - start
        self._loaded.items += len(samples) if listed else 1
        batch = self._stack(samples) if listed and self._stack else self._collate_fn(samples)
        self._collated.seconds += perf_counter() - loaded
        self._collated.items += 1
        return batch


def _convert(sample: Any) -> Any:
    """torch's `default_convert`, with short paths for the common shapes."""
    kind = type(sample)
    if kind in _UNCONVERTED:
        return sample
    if kind is tuple or kind is list:
        return [part if type(part) in _UNCONVERTED else _convert(part) for part in sample]
    return {key: _convert(part) for key, part in sample.items()} if kind is dict else default_convert(sample)
