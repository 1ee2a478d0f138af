"""Today's code gives the outputs and positions that were recorded, and continues the recorded states.

`-k "in_process and not slow"` is the quick part. record.py says how to pin a new stage.
"""

import functools
import importlib
import pkgutil

import pytest

import dataloader2
import datapipes
import reading_service
from dataloader2.graph import list_dps, traverse_dps
from datapipes.iter import IterDataPipe
from datapipes.map import MapDataPipe
from released import inputs, running
from released.running import CASES, SETUPS, fixtures

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(330)]

PACKAGES = (datapipes, reading_service, dataloader2)
# Stages that run in the pinned pipelines, but that no pipeline's graph shows.
UNSEEN = {
    "idle": "a plan puts it in place of a sharding point after a dispatch",
    "on_disk_cache": "end_caching takes it out of the graph; disk_cache uses it",
    "read_from_gdrive": "it is retired, and raises at its first item",
    "reading_service": "every built-in service adds it",
    "wait": "every loader puts it before the tail",
}


@pytest.fixture(scope="module")
def place():
    with inputs.prepared() as place:
        yield place


def call_for(check, place):
    setup, name, kind = check
    if kind == "outputs":
        return running.observe, setup, name, place
    return running.resume, setup, name, place, [rank["state"] for rank in fixtures()[setup, name]["ranks"]]


@pytest.fixture(scope="module")
def run(request, place):
    """Gives each rank's result. The first use of ranks runs all the selected checks that need them."""

    @functools.cache
    def from_ranks():
        items = [item for item in request.session.items if getattr(item, "function", None) is test_pinned]
        checks = [item.callspec.params["check"] for item in items]
        calls = {check: call_for(check, place) for check in checks if SETUPS[check[0]].ranks > 1}
        try:
            return running.on_ranks(place, calls)
        except Exception as error:  # kept, or each test would launch them again
            return {check: [error] for check in calls}

    def run(check):
        if SETUPS[check[0]].ranks > 1:
            return running.checked(from_ranks()[check])
        function, *arguments = call_for(check, place)
        return [function(*arguments)]

    return run


RECORDED = [case for case in CASES if case in fixtures()]
CHECKS = [
    (setup, name, kind)
    for setup, name in RECORDED
    for kind in (["outputs"] if setup == "plain" else ["outputs", "rest"])
]


@pytest.mark.parametrize("check", CHECKS, ids="-".join)
def test_pinned(check, run):
    setup, name, kind = check
    for seen, pinned in zip(run(check), fixtures()[setup, name]["ranks"], strict=True):
        if kind == "rest":
            assert seen == running.rest_of(setup, pinned), "the stored state gives another rest"
            continue
        assert seen["epochs"] == pinned["epochs"], "the outputs have changed"
        if "state" in pinned:
            assert seen["length"] == pinned["length"], "len(loader) has changed"
            now = running.positions_in(seen["states"][pinned["step"] - 1])
            assert now == running.positions_in(pinned["state"]), "the position has changed"
            assert running.trail(seen["states"]) == pinned["trail"], "another step's position has changed"


def test_pipelines_and_lines_match():
    assert set(CASES) - set(fixtures()) == set(), "Run test/released/record.py."
    assert set(fixtures()) - set(CASES) == set(), "A pinned pipeline or set-up was removed."


def descendants(cls):
    return {found for child in cls.__subclasses__() for found in (child, *descendants(child))}


def is_retired(cls):
    try:
        cls(*[None] * (cls.__init__.__code__.co_argcount - 1))
    except NotImplementedError as error:
        return "retired" in str(error)
    except Exception:
        pass
    return False


def test_every_stage_is_pinned(place):
    for package in PACKAGES:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    ours = {
        cls
        for cls in descendants(IterDataPipe) | descendants(MapDataPipe)
        if cls.__module__.partition(".")[0] in [package.__name__ for package in PACKAGES]
    }
    pipes = [running.build(name, place) for name in {name for _, name in RECORDED}]
    used = {type(stage) for pipe in pipes for stage in list_dps(traverse_dps(pipe))}
    # Map-style stages have no name of their own, so the exported classes count as well.
    exported = [getattr(each, name) for each in (datapipes.iter, datapipes.map) for name in each.__all__]
    stages = {cls for cls in ours if "_stage_name" in vars(cls) or cls in exported}
    assert len(stages) >= 90
    missing = [cls for cls in stages - used if vars(cls).get("_stage_name") not in UNSEEN]
    assert sorted(f"{cls.__module__}.{cls.__name__}" for cls in missing if not is_retired(cls)) == []
