"""Windows lacks many of the names that the worker processes use elsewhere."""

import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
from multiprocessing import reduction

import pytest

from reading_service import _transport

ONLY_POSIX = {
    os: ["fork", "register_at_fork", "killpg", "setpgid", "memfd_create", "O_ACCMODE", "O_ASYNC"],
    signal: ["SIGKILL", "SIGUSR2", "SIGALRM", "SIGTTIN", "alarm", "pthread_sigmask", "siginterrupt"],
    select: ["poll", "POLLIN"],
    socket: ["send_fds", "recv_fds"],
    reduction: ["DupFd"],
}
RAY = {"actors", "ray_cluster", "worker_actor"}


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "name", sorted({each.name for each in pkgutil.iter_modules(_transport.__path__)} - RAY)
)
def test_each_module_imports_without_them(name, monkeypatch):
    for module, names in ONLY_POSIX.items():
        for missing in names:
            monkeypatch.delattr(module, missing, raising=False)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    assert runpy.run_module(f"{_transport.__name__}.{name}", alter_sys=True)["__doc__"]
