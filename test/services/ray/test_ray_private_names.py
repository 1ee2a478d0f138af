"""Without the private names that keep it on loopback, Ray is not started."""

from unittest import mock

import pytest

ray = pytest.importorskip("ray")


@pytest.mark.parametrize(
    "name", ["ray._private.ray_constants.ENABLE_RAY_CLUSTER", "ray._private.node.Node.start_api_server"]
)
def test_a_missing_name_is_an_error_before_ray_starts(name, monkeypatch):
    from reading_service._transport import ray_cluster

    monkeypatch.setattr(ray, "init", init := mock.Mock())
    monkeypatch.setattr(ray_cluster, "session", lambda: None)
    monkeypatch.delattr(name)
    with pytest.raises(RuntimeError, match=rf"lacks .*{name.rpartition('.')[2]}.*dataloader2\[ray\]"):
        ray_cluster.connect("local")
    init.assert_not_called()
