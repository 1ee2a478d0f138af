"""The plan in a state of format 2, in the terms of today's."""

from __future__ import annotations

from typing import Any


def upgraded(plan: dict[str, Any]) -> dict[str, Any]:
    """Its epoch began before some defaults were corrected, and its checksum had another name."""
    rest = {name: value for name, value in plan.items() if name != "stages"}
    return {**rest, "checksum": plan.get("stages", 0), "old_defaults": True}
