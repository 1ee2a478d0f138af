"""Today's code gives the outputs and positions that were recorded, and continues the recorded states.

record.py says how to pin a new stage.
"""

import functools

import pytest
from all_stages import stages_missing_from

from released import inputs, running
from released.running import CASES, SETUPS, fixtures

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(330)]


@pytest.fixture(scope="module")
def place():
    with inputs.prepared() as place:
        yield place


def call_for(check, place):
    setup, name, kind = check
    if kind == "outputs":
        return running.observe, setup, name, place
    if kind == "rest_2":
        return running.resume, setup, name, place, running.format_2_states()[setup, name]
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
WITH_STATES = {case for case in RECORDED if case[0] != "plain"}
CHECKS = [
    (setup, name, kind)
    for setup, name in RECORDED
    for kind in ("outputs", "rest", "rest_2")
    if kind == "outputs" or (setup, name) in (running.format_2_states() if kind == "rest_2" else WITH_STATES)
]


def marked(check):
    """Every pipeline runs in process, and those that have all set-ups stand for the rest on the services."""
    setup, name, _ = check
    usual = not (SETUPS[setup].workers or SETUPS[setup].ranks > 1) or ("moved", name) in fixtures()
    return pytest.param(check, id="-".join(check), marks=[] if usual else [pytest.mark.full])


@pytest.mark.parametrize("check", [marked(check) for check in CHECKS])
def test_pinned(check, run):
    setup, name, kind = check
    for seen, pinned in zip(run(check), fixtures()[setup, name]["ranks"], strict=True):
        if kind != "outputs":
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


def test_every_stage_is_pinned(place):
    assert stages_missing_from(running.build(name, place) for name in {name for _, name in RECORDED}) == []
