"""An epoch's seeds, and the generators that a map-style dataset and its `collate_fn` draw from.

Each of those generators is seeded for each batch. Its *key* is a number that follows from its state, and is
how the user's own seeding counts:

- One that `worker_init_fn` has set takes its seeds from that key and the batch's place alone.
- Any other held one takes them from its key at the epoch's start, the epoch's number and that place.
- Any other global one takes the epoch's seed, into which without workers its key is mixed.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, default_convert

from dataloader2._drop_in.arguments import Recipe, unwrapped
from dataloader2._drop_in.draws import NAMES
from datapipes._random.global_rng import state_access
from datapipes._random.held_generators import GENERATORS, HeldGenerators, is_own_generator, state_key
from datapipes._random.seeds import derive
from datapipes._samples.collate import has_stock_rules
from datapipes._samples.holdings import Walk

Keys = dict[str, int]  # by a global generator's name, or the path to a held one


@dataclass(frozen=True)
class Seeding:
    """An epoch's seeds, and what decides how torch's loader draws the next ones.

    A resumed loader keeps `workers` and `persistent`, so its later epochs have the saved run's order.
    """

    base: int  # of the workers
    age: int  # the epochs since it was drawn
    shared: int | None  # for the shuffles of a pipe
    workers: bool
    persistent: bool
    keys: Keys | None = None  # of this epoch. None in one that began under format 1, which had no keys

    @property
    def seed(self) -> int:
        return derive(self.base, self.age)

    def with_keys(self, keys: Keys, epoch: int, drawn_from_torchs: bool) -> Seeding:
        """Workers seed their global generators anew, and a seed that torch's gave has its state already."""
        mixed = () if self.workers else NAMES[:2] if drawn_from_torchs else NAMES
        held = {path: derive(key, epoch) for path, key in keys.items() if path not in NAMES}
        return replace(self, keys=held | {name: derive(self.seed, keys[name]) for name in mixed if keys})


def users_code(recipe: Recipe) -> list[Any]:
    """Those of the dataset and its `collate_fn` that may draw."""
    stock = recipe.collate_fn is default_convert or (
        recipe.collate_fn is default_collate and has_stock_rules()
    )
    return [unwrapped(recipe.dataset)] * _runs_code(recipe.dataset) + [recipe.collate_fn] * (not stock)


def _runs_code(dataset: Any) -> bool:
    kind = type(dataset)
    if kind is Subset or kind is ConcatDataset:
        return any(map(_runs_code, [dataset.dataset] if kind is Subset else dataset.datasets))
    return kind not in (TensorDataset, torch.Tensor, np.ndarray, list, tuple, range)


class UsersGenerators:
    """Finds the generators, and reads their keys.

    After `restore`, a saved key stands in for each generator's, until the program seeds or draws from it.
    """

    def __init__(self) -> None:
        self._walk, self.access = Walk(GENERATORS), state_access()
        self.held: dict[str, Any] = {}
        self._drawn_from = False
        self._stand_ins: dict[str, tuple[int, int]] = {}  # the real key that it hides, and its own

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersGenerators, ()

    def find(self, recipe: Recipe) -> UsersGenerators:
        """Look again, since `set_epoch` or `worker_init_fn` may have made new ones."""
        code = [] if recipe.iterable else users_code(recipe)
        found = self._walk.through(code, "held") if code else {}
        self.held = {path: each for path, each in found.items() if is_own_generator(each)}
        self._drawn_from = bool(code)
        return self

    def real_keys(self) -> Keys:
        if not self._drawn_from:
            return {}
        states = self.access.save()
        of_torch = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        drawn = random.getrandbits(53), int(np.random.random_sample() * 2**53), of_torch
        self.access.load(states)
        return dict(zip(NAMES, drawn)) | {path: state_key(each) for path, each in self.held.items()}

    def keys(self) -> Keys:
        real = self.real_keys()
        self._stand_ins = {name: pair for name, pair in self._stand_ins.items() if real.get(name) == pair[0]}
        return real | {name: pair[1] for name, pair in self._stand_ins.items()}

    def restore(self, saved: Keys) -> None:
        self._stand_ins = {
            name: (key, saved[name]) for name, key in self.real_keys().items() if name in saved
        }

    def use_real_globals(self) -> None:
        self._stand_ins = {name: pair for name, pair in self._stand_ins.items() if name not in NAMES}


class BatchSeeds:
    """The keys of the generators for one worker's batches. Its `worker_init_fn` has set those in `chosen`."""

    def __init__(self, seeding: Seeding, held: dict[str, Any], chosen: Keys) -> None:
        if seeding.keys is None:
            held, chosen = {}, {}
        mixed = (seeding.keys or {}) | {name: derive(key, seeding.age) for name, key in chosen.items()}
        python, numpy, of_torch = (mixed.get(name, seeding.seed) for name in NAMES)
        self.globals = python, numpy, of_torch
        unknown = {
            path: derive(seeding.seed, state_key(each)) for path, each in held.items() if path not in mixed
        }
        self.held = HeldGenerators(held, mixed | unknown)
