"""Checks that hold a pipeline, and your own stages in it, to the promises of the loader."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from datapipes._core.context import ReadContext, Reader, Seeds
from datapipes._core.graph import clone
from datapipes._plan.stage_plans import plan_stages
from datapipes._random.rng_streams import GlobalRngOwner

__all__ = ["assert_resumes", "same"]


def same(left: Any, right: Any) -> bool:
    """Whether two items are equal, through any nesting of containers, tensors and arrays.

    >>> same({"x": torch.ones(2)}, {"x": torch.ones(2)}), same([torch.ones(2)], [torch.ones(2).long()])
    (True, False)
    """
    if isinstance(left, torch.Tensor | np.ndarray):
        if type(left) is not type(right) or left.dtype != right.dtype or left.shape != right.shape:
            return False
        equal: Any = (left == right) | ((left != left) & (right != right))
        return bool(equal.all())
    if isinstance(right, torch.Tensor | np.ndarray):
        return False
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list if isinstance(left, list) else tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(left == right or (left != left and right != right))


def assert_resumes(make_pipe: Callable[[], Any], *, seed: int = 0, limit: int = 200) -> list[Any]:
    """Stop a pipeline after each of its first `limit` outputs, and check that a fresh one gives the rest.

    `make_pipe` builds the pipeline anew. Returns the outputs of the undisturbed pass, or raises
    `AssertionError` with the first step that goes wrong.

    >>> from datapipes.iter import IterableWrapper
    >>> assert_resumes(lambda: IterableWrapper(range(5)).batch(2))
    [[0, 1], [2, 3], [4]]
    """

    def read(at: str, count: int) -> tuple[list[Any], list[str]]:
        pipe, owner = clone(make_pipe()), GlobalRngOwner()
        plan_stages(pipe)
        ctx = ReadContext(Seeds(seed, owner=owner), Reader(resumed=at != "null"))
        try:
            cursor = ctx.open(pipe, json.loads(at))
            outputs, positions = [], [json.dumps(cursor.position())]
            for output in islice(cursor.items, count):
                outputs.append(output)
                positions.append(json.dumps(cursor.position()))
            return outputs, [*positions, json.dumps(cursor.position())]
        finally:
            owner.release()
            ctx.close()

    def check(at: str, step: int, how: str) -> list[str]:
        rest, later = read(at, limit - step)
        for number, (got, wanted) in enumerate(zip(rest, expected[step:]), step):
            if not same(got, wanted):
                raise AssertionError(
                    f"{how} after {step} outputs, output {number} is {got!r}, not {wanted!r}."
                )
        if len(rest) != len(expected) - step:
            raise AssertionError(
                f"{how} after {step} outputs, {len(rest)} follow, not {len(expected) - step}."
            )
        return later

    expected, positions = read("null", limit)
    for step, at in enumerate(positions):
        step = min(step, len(expected))  # the last position is the one after the end
        later = check(at, step, "Resumed")
        for more in range(min(2, len(expected) - step + 1)):
            check(later[more], step + more, "Resumed twice")
    return expected
