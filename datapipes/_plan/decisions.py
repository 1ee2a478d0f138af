"""The planner's choices that a position depends on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Decisions:
    """An epoch keeps these to its end, even if it is resumed with stages that would be planned otherwise.

    Stages are given by their `StagePlan.number`.
    """

    head: int | None  # the last stage of an item pipeline's head; None for a lane pipeline
    body: int  # the last stage of the body
    skips: tuple[int, ...] = ()  # the stages whose skipped samples the plan allows for
    fused: tuple[int, ...] = ()  # the item stages that share a position with the one before
    # Where a point for ranks precedes one for workers, and the number of ranks has changed: its first value.
    first_ranks: int = 0
    old_defaults: bool = False  # the epoch began in format 1 or 2, before some defaults were corrected
