"""The plan in a state of format 2, in the terms of today's."""

from __future__ import annotations

from typing import Any


def upgraded(plan: dict[str, Any]) -> dict[str, Any]:
    """Its epoch began before some defaults were corrected, and ends as it began."""
    return {**plan, "old_defaults": True}
