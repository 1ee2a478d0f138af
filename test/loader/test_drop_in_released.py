"""What `DataLoader` gave and saved in each format of its state, for each set-up that its manual shows.

Running this file appends a line to the newest fixture for each set-up that has none. It never changes a line.
"""

import functools
import json
import lzma
import random
from pathlib import Path

import pytest
import torch
from drop_in_helpers import ORDERS, Numbers, Shards, seed_everything, seeded
from test_drop_in_resume import END, PROTOCOL, Tally, distributed, samples, train
from torch.utils.data import TensorDataset

from dataloader2 import DataLoader
from datapipes.iter import IterableWrapper, JsonlSource

pytestmark = pytest.mark.filterwarnings("ignore")
FIXTURES = Path(__file__).parent / "fixtures"
BY_FORMAT = {1: FIXTURES / "drop_in_released.jsonl.xz", 2: FIXTURES / "drop_in_format_2.jsonl.xz"}


class HoldsAGenerator(Tally):
    def __init__(self, length):
        self.length, self.rng = length, random.Random(0)

    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])

    def __getitem__(self, index):
        return index, self.rng.random()


def ordered(order, **arguments):
    def make():
        chosen = ORDERS[order](9)
        size = {} if "batch_sampler" in chosen else {"batch_size": 24 if order == "replacement" else 2}
        return DataLoader(Numbers(9), **chosen, **size, **arguments)

    return make


def drawing(**arguments):
    return lambda: DataLoader(Numbers(8, "drawing"), 2, True, **arguments)


def pipe(**arguments):
    return lambda: DataLoader(IterableWrapper(range(8)).shuffle().sharding_filter(), 2, **arguments)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
SETUPS = {
    **{order: ordered(order) for order in ORDERS},
    **PROTOCOL,
    "shuffle, workers": ordered("shuffle", num_workers=2),
    "in place, persistent": ordered("in place", **PERSISTENT),
    "out of order": ordered("shuffle", num_workers=1, in_order=False),
    "tensors": lambda: DataLoader(TensorDataset(torch.arange(12)), 3, True, generator=seeded(3)),
    "rank 1 of 2": lambda: distributed(20, 2, 1),
    "drawing, workers": drawing(num_workers=2),
    "drawing, persistent": drawing(**PERSISTENT),
    "stream": lambda: DataLoader(Shards(9, "drawing"), 2),
    "stream, workers": lambda: DataLoader(Shards(9, "drawing"), 2, num_workers=2),
    "stream, persistent": lambda: DataLoader(Shards(9, "drawing"), 2, **PERSISTENT),
    "pipe": pipe(),
    "pipe, workers": pipe(num_workers=2),
    "source": lambda: DataLoader(JsonlSource(str(FIXTURES / "numbers.jsonl")), 2),
}
# The user's seeds count now, so these draw other numbers in each new epoch than under format 1.
OTHER_DRAWS = {
    "drawing": drawing(),
    "drawing, seeded workers": drawing(num_workers=2, worker_init_fn=random.seed),
    "held generator": lambda: DataLoader(HoldsAGenerator(8), 2, True),
}


def run(name, state=None):
    seed_everything(0 if state is None else 1)
    loader = (SETUPS | OTHER_DRAWS)[name]()
    if state is not None:
        loader.load_state_dict(state)
    seen, states = zip(*train(loader))
    return json.loads(json.dumps(seen)), states


@functools.cache
def stored(version):
    lines = lzma.decompress(BY_FORMAT[version].read_bytes()).splitlines()
    return {case["name"]: case for case in map(json.loads, lines)}


def test_the_format_that_is_written_has_a_fixture():
    assert DataLoader([]).state_dict()["format_version"] == max(BY_FORMAT)


def cases():
    """Each set-up with workers runs by default for one format, in turn."""
    for number, name in enumerate(SETUPS | OTHER_DRAWS):
        for version in BY_FORMAT:
            spared = ("workers" in name or "persistent" in name) and (number + version) % len(BY_FORMAT)
            yield pytest.param(version, name, marks=pytest.mark.full if spared else pytest.mark.slow)


@pytest.mark.parametrize(("version", "name"), list(cases()))
def test_it_gives_what_it_gave_and_continues_what_it_saved(version, name):
    case = stored(version)[name]
    seed_everything(0)
    if name == "weighted by generator" and list(ORDERS[name](9)["sampler"])[:2] != case["seen"][0][0][2]:
        pytest.skip("this torch's own WeightedRandomSampler gives other indices than the recorded one")
    compared = samples if name in OTHER_DRAWS and version == 1 else list
    assert compared(run(name)[0]) == compared(case["seen"])
    for done, state in case["states"]:
        rest, wanted = run(name, state)[0], case["seen"][done:]
        assert compared(rest) == compared(wanted), done
        if case["seen"][done - 1] != END:
            assert rest[: rest.index(END)] == wanted[: wanted.index(END)]


if __name__ == "__main__":
    newest = max(BY_FORMAT)
    present = stored(newest) if BY_FORMAT[newest].exists() else {}
    missing = [name for name in SETUPS | OTHER_DRAWS if name not in present]
    with lzma.open(BY_FORMAT[newest], "at") as file:
        for name in missing:
            seen, states = run(name)
            between = seen.index(END) + 1
            kept = [[done, states[done - 1]] for done in (between, between + 2)]
            print(json.dumps({"name": name, "seen": seen, "states": kept}), file=file)
