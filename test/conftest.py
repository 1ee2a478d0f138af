import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from ranks import fork_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Nothing in the suite may look for a server that it has not started.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")

# Nor may it use, or fill, this machine's cache of chunks and indexes.
os.environ["DATAPIPES_CACHE_DIR"] = tempfile.mkdtemp(prefix="datapipes-test-")
atexit.register(shutil.rmtree, os.environ["DATAPIPES_CACHE_DIR"], ignore_errors=True)

collect_ignore = ["preloaded.py", "typed"]  # the search for doctests would import them

TESTS = Path(__file__).parent
# What `make quick` runs, without the tests that are marked `slow`.
QUICK = ("core", "random_numbers", "plan", "sources", "stages", "loader", "services/engine")
# These take longest. They start first, so that no process is left alone with one of them at the end.
FIRST = ("test_examples.py", "plan", "released", "services/reliability", "services/ray", "services/ranks")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the core, without the tests marked `slow`")
    parser.addoption("--full", action="store_true", help="also the tests marked `full`")


def pytest_configure(config):
    if config.getoption("full"):
        os.environ["DATAPIPES_TEST_FULL"] = "1"  # for conformance.py


def is_under(path, place):
    return path.is_relative_to(TESTS / place)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.is_file():
        return not any(is_under(collection_path, place) for place in QUICK) or None
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    if config.getoption("quick"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    paths = {item.path for item in items}
    ranks = {path: [is_under(path, place) for place in FIRST] for path in paths}
    items.sort(key=lambda item: ranks[item.path], reverse=True)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Hide what exists so far from the collector, which would walk all of torch in each full collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def shared_fork_server(request):
    """A process has one fork server. If a test started a bare one, each later rank would import torch."""
    if "forkserver" in request.node.name:
        fork_server()


@pytest.fixture(scope="module")
def s3():
    """The options for a local stand-in for S3, with two empty buckets."""
    import requests
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr("datapipes._errors.retry.FIRST_PAUSE", 0)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for bucket in ("store", "bucket"):
            requests.put(f"{endpoint}/{bucket}", timeout=30).raise_for_status()
        yield {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        # The servers of one process share their buckets.
        requests.post(f"{endpoint}/moto-api/reset", timeout=30).raise_for_status()
        server.stop()
