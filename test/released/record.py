"""Appends a line to fixtures/ for each pipeline and set-up that has none. It never changes a line.

For a new stage, add a pipeline to pipelines.py and run `python test/released/record.py`. The lines come from
the code of this checkout, so commit them with the stage.

A line has, for each rank:

    length  `len(loader)`, or null
    epochs  the outputs of two passes; a long output is "#" and a digest
    state   the state after `step` outputs of epoch 1. The outputs after those are the rest that it must give
    trail   a digest of the state's `positions` after each output of epoch 1
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:1] = map(str, Path(__file__).resolve().parents[1:3])

import datapipes
from released import inputs, running
from released.running import SETUPS


def _each(place, calls):
    """What every rank gives for each call, by set-up and pipeline."""
    results = running.on_ranks(place, {key: call for key, call in calls.items() if SETUPS[key[0]].ranks > 1})
    return {
        key: running.checked(results[key]) if key in results else [running.quietly(*call)]
        for key, call in calls.items()
    }


def _pinned(seen):
    if "states" not in seen[0]:
        return seen
    steps = min(len(rank["states"]) for rank in seen)
    step = min(steps // 2 | 1, steps - 1)  # odd, so that it seldom falls at the end of a buffer or a round
    pinned = []
    for rank in seen:
        states = rank.pop("states")
        pinned.append({**rank, "step": step, "state": states[step - 1], "trail": running.trail(states)})
    return pinned


def _record(place, cases):
    """The lines for these cases. Nothing is pinned unless its state gives exactly the rest."""
    seen = _each(place, {case: (running.observe, *case, place) for case in cases})
    lines = {case: _pinned(ranks) for case, ranks in seen.items()}
    calls = {
        case: (running.resume, *case, place, [rank["state"] for rank in ranks])
        for case, ranks in lines.items()
        if "state" in ranks[0]
    }
    faults = []
    for case, rests in _each(place, calls).items():
        expected = [running.rest_of(case[0], rank) for rank in lines[case]]
        if lines[case][0]["step"] < 1:
            faults.append(f"{case} needs at least two outputs on each rank.")
        elif rests != expected:
            faults.append(f"{case} resumes with {rests}, not with {expected}.")
    if faults:
        sys.exit("\n".join(faults))
    return lines


def main():
    print(f"Recording with {Path(datapipes.__file__).parent}")
    for later in (False, True):  # some set-ups start from another's line
        running.fixtures.cache_clear()
        missing = [case for case in running.CASES if case not in running.fixtures()]
        with inputs.prepared() as place:
            lines = _record(place, [case for case in missing if bool(SETUPS[case[0]].start) == later])
        for (setup, name), ranks in lines.items():
            with (inputs.FIXTURES / f"{setup.removesuffix('_lanes')}.jsonl").open("a") as file:
                print(running.compact({"pipeline": name, "setup": setup, "ranks": ranks}), file=file)
        print(f"Appended {len(lines)} lines.")


if __name__ == "__main__":
    main()
