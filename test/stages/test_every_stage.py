"""Every stage gives what a model in plain Python gives, on every service and after every resume."""

import collections

import file_models  # noqa: F401 (it adds to MODELS)
import numpy as np
import pytest
import torch
from all_stages import stages_missing_from
from conformance import SERVICES, check_promises
from released import inputs, running
from released.pipelines import PIPELINES
from stage_models import MODELS, in_turns

from dataloader2 import DataLoader2
from dataloader2.adapter import Shuffle

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = [name for name in PIPELINES if name in MODELS]
USUAL = ("items", "window_in_head", "filter_then_batch", "lines", "pack_indexed")
CASES = [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("slow")) for name in NAMES]


@pytest.fixture(scope="module")
def place():
    with inputs.prepared() as place:
        yield place


def plain(value, place):
    """`value` with lists for all sequences, and without the names that change from run to run."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(each, place) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, place) for each in value]
    return (
        value.replace(f"{place.folder}/", "").replace(place.url, "URL") if isinstance(value, str) else value
    )


def seen(model, outputs, place):
    return plain([model.view(output) for output in plain(outputs, place)], place)


def wanted(model, lanes, place):
    lanes = lanes if model.sharded else 1
    outputs = [model.lane(lambda items, lane=lane: items[lane::lanes]) for lane in range(lanes)]
    return plain(model.merged(in_turns(*outputs)), place)


def values_in(value):
    """How often each number and string occurs, wherever it stands."""
    if isinstance(value, list | dict):
        return sum(
            map(values_in, value.values() if isinstance(value, dict) else value), collections.Counter()
        )
    return collections.Counter([value])


@pytest.mark.slow
def test_every_stage_has_a_model(place):
    assert sorted(MODELS) == sorted(NAMES), "A model needs a pipeline of its name in released/pipelines.py."
    missing = stages_missing_from(running.build(name, place) for name in NAMES)
    assert missing == [], "Add a model of a pipeline that uses these to stage_models.py or file_models.py."


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_without_shuffles_it_gives_what_the_model_gives(name, lanes, place):
    model = MODELS[name]
    with DataLoader2(running.build(name, place, lanes), Shuffle(False), seed=0) as loader:
        got = seen(model, list(loader), place)
    arranged = list if model.ordered else sorted
    assert arranged(got) == arranged(wanted(model, lanes, place))


def on_services():
    """Every stage in process. A few pipelines stand for the rest on workers."""
    for name in NAMES:
        yield pytest.param(name, "in process", marks=[pytest.mark.slow] * name.startswith("slow"))
        for service in ["3 processes", *["2 threads"] * MODELS[name].threads]:
            yield pytest.param(name, service, marks=pytest.mark.slow if name in USUAL else pytest.mark.full)


@pytest.mark.parametrize(("name", "service"), list(on_services()))
def test_with_shuffles_it_keeps_the_promises(name, service, place):
    model = MODELS[name]
    for outputs in check_promises(lambda: running.build(name, place, lanes=2), {service: SERVICES[service]}):
        assert len(outputs) >= 2
        if model.same_values:
            assert values_in(seen(model, outputs, place)) == values_in(wanted(model, 2, place))
