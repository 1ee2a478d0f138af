"""Joins a Ray cluster, or starts one that stays on this machine."""

from __future__ import annotations

import os
import random
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ray

from datapipes._errors.private_names import check_private_names

Session = tuple[str, str]

_connecting = threading.Lock()
_joined: dict[Session, str | None] = {}  # the sessions opened here, and their address; None for our own
_inherited = False  # this process was forked from one that is connected


def _after_fork() -> None:
    global _inherited
    _inherited = ray.is_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def session() -> Session | None:
    """Names this process's connection. Check it before using Ray, which starts a cluster if it has none."""
    if _inherited or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that are started inside listen on loopback and contact no other machine."""
    check_private_names(
        "ray",
        "to keep a local cluster off the network, so none was started",
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray._private.node:Node.start_api_server",
    )
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        # Ray has read the second variable on import.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses
        # where it runs. Ray has no switch for that, and actors do not need it.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def _trainer_undisturbed() -> Iterator[None]:
    """`ray.init` draws from `random`, and takes SIGTERM from a trainer that wants to save first."""
    state, handler = random.getstate(), signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        random.setstate(state)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def connect(address: str | None) -> Session:
    """Connect for the rest of this process's life, unless it is connected already."""
    if _inherited:
        raise RuntimeError(
            "This process was forked from one that is connected to Ray, and Ray does not survive a fork. "
            'Start it with "spawn" or "forkserver".'
        )
    with _connecting:
        if (current := session()) is not None:
            _check_same_cluster(address, current)
            return current
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        with _trainer_undisturbed():
            if address == "local":
                with loopback_only():
                    ray.init("local", include_dashboard=False)
            else:
                ray.init(address)
        current = session()
        assert current is not None
        _joined[current] = None if address == "local" else address
        return current


def _check_same_cluster(address: str | None, current: Session) -> None:
    """Only what is certain: one cluster has many names, but not two ports."""
    if address in (None, "auto", "local", _joined.get(current)) or "://" in str(address):
        return
    actual = ray.get_runtime_context().gcs_address
    if str(address).rpartition(":")[2] != actual.rpartition(":")[2]:
        raise ValueError(
            f"RayReadingService was given address={address!r}, but this process is already connected to the "
            f"cluster at {actual}, and Ray allows one. Leave address out, or call ray.shutdown() first."
        )


def needs(options: Mapping[str, Any]) -> dict[str, float]:
    """The resources that each actor holds."""
    named = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in {**named, **(options.get("resources") or {})}.items() if amount}


def check_room(current: Session, options: Mapping[str, Any], count: int) -> None:
    """Refuse at once what our own cluster can never hold. Any other cluster may still grow."""
    if current in _joined and _joined[current] is None:
        total = ray.cluster_resources()
        for name, amount in needs(options).items():
            if amount * count > total.get(name, 0):
                raise ValueError(
                    f"{count} workers need {amount * count:g} of the resource {name!r}, and the local Ray "
                    f"cluster has {total.get(name, 0):g}. Lower num_workers or actor_options, or give the "
                    "address of a larger cluster."
                )
