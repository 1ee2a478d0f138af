"""One real Ray cluster on loopback for each module that asks for it."""

import gc
import os
import secrets

import pytest

# Ray reads these on import, here and in every process that the tests start.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_AUTH_TOKEN=secrets.token_hex(32),  # or Ray would write one into the home folder
)

# Python 3.14 clears `atexit` in a forked child. Ray crashes there if that frees one of its old nodes.
_NODES = []


@pytest.fixture(scope="module")
def cluster():
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    from reading_service._transport.ray_cluster import loopback_only

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    with loopback_only():
        cluster = Cluster(
            initialize_head=True,
            head_node_args={"num_cpus": 2, "include_dashboard": False, "_system_config": quick},
        )
    try:
        cluster.connect()
        yield cluster
    finally:
        _NODES.extend(node for node in gc.get_objects() if type(node) is type(cluster.head_node))
        ray.shutdown()
        cluster.shutdown()
