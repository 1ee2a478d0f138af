"""RayReadingService without a cluster: its arguments, and the local cluster that it starts."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dataloader2 import DataLoader2, RayReadingService

pytest.importorskip("ray")

SCRIPT = """
import json, os, random, signal, sys
import psutil
from dataloader2 import DataLoader2, RayReadingService
from datapipes.iter import IterableWrapper

assert "ray" not in sys.modules
pipe = IterableWrapper(range(6)).sharding_filter().map(lambda n: n * n)
signal.signal(signal.SIGTERM, handler := lambda *_: None)
service, before = RayReadingService(1, persistent_workers=True), random.getstate()
loader = DataLoader2(pipe, reading_service=service)
found = {"batches": list(loader), "undisturbed": [random.getstate() == before]}
found["undisturbed"].append(signal.getsignal(signal.SIGTERM) is handler)
try:
    list(DataLoader2(pipe, reading_service=RayReadingService(2, actor_options={"resources": {"fpga": 1}})))
except ValueError as error:
    found["too large"] = str(error)

import ray

found["nodes"] = [node["NodeManagerAddress"] for node in ray.nodes()]
found["children"] = {child.pid: child.cmdline() for child in psutil.Process().children(recursive=True)}
ray.shutdown()
try:
    list(loader)
except RuntimeError as error:
    found["after"] = str(error)
loader.shutdown()
found["restarted"] = ray.is_initialized()
print(json.dumps(found))
"""


@pytest.mark.full
def test_a_local_cluster_is_started_on_loopback_and_leaves_nothing_behind():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["batches"] == [0, 1, 4, 9, 16, 25]
    assert found["undisturbed"] == [True, True]
    assert "need 2 of the resource 'fpga'" in found["too large"]
    assert found["nodes"] == ["127.0.0.1"]
    assert not [line for line in found["children"].values() if "dashboard.py" in " ".join(line)]
    assert "Ray was shut down" in found["after"]
    assert not found["restarted"]
    left = [psutil.Process(pid) for pid in map(int, found["children"]) if psutil.pid_exists(pid)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, timeout=20)[1])


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"address": 6379}, TypeError, "address"),
        ({"timeout": 0}, ValueError, "^timeout"),
        ({"start_timeout": -1}, ValueError, "^start_timeout"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"actor_options": 4}, TypeError, "actor_options"),
        ({"actor_options": {"lifetime": "detached"}}, ValueError, "lifetime"),
        ({"actor_options": {"num_cpu": 1}}, ValueError, "num_cpu"),
    ],
)
def test_arguments_are_checked_at_the_call(arguments, error, text):
    with pytest.raises(error, match=text):
        RayReadingService(**{"num_workers": 1, **arguments})


def test_without_workers_the_work_stays_here():
    assert list(DataLoader2(range(3), reading_service=RayReadingService(0))) == [0, 1, 2]
