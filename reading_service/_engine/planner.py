"""The plans of one pipeline under its reading services."""

from __future__ import annotations

from typing import Any

from datapipes._plan.decisions import Decisions
from datapipes._plan.plan import Plan, Setting
from datapipes._torch_shim import IterPipe
from reading_service._protocol.placement import RankInfo, Workers


class Planner:
    """Makes each plan once, so that workers and caches can tell that it is still the same."""

    def __init__(self, pipe: IterPipe, workers: Workers | None) -> None:
        self._pipe, self._workers = pipe, workers
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan(self, ranks: RankInfo, kept: Decisions | None = None, per_worker: bool = False) -> Plan:
        """`kept` and `per_worker` are as for `Partition`."""
        part = (ranks.peer, ranks.peers) if ranks.split else (0, 1)
        if (key := (part, kept, per_worker)) not in self._plans:
            setting = Setting(
                self._workers is not None, self._workers is not None and self._workers.threads, part
            )
            self._plans[key] = Plan(self._pipe, setting, per_worker, kept)
        return self._plans[key]
