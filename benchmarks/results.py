"""Results as a list of cells, one for each row and loader, and their JSON file."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.rows import ROWS

Cell = dict[str, Any]
_FORMAT = 1


def load(path: Path) -> list[Cell]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read results from {path}: {error}")
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        sys.exit(f"{path} was not written by `python -m benchmarks --json`. Name another file.")
    return content["cells"]


def save(path: Path, cells: list[Cell]) -> None:
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps({"format": _FORMAT, "cells": cells}, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def merge(*runs: list[Cell]) -> list[Cell]:
    """Later cells replace earlier ones, except that a missing loader does not erase its figures."""
    merged: dict[tuple[str, str], Cell] = {}
    for cells in runs:
        for cell in cells:
            key = cell["row"], cell["loader"]
            if cell["status"] != "missing" or key not in merged:
                merged[key] = cell
    return list(merged.values())


class Results:
    """Looks figures up by row and loader."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = {(cell["row"], cell["loader"]): cell for cell in cells}
        self.rows = [name for name in ROWS if any(cell["row"] == name for cell in cells)]
        self.speed_rows = [
            name for name in self.rows if ROWS[name].task == "speed" and ROWS[name].group != "stats"
        ]
        self.quick = any(cell["run"]["quick"] for cell in cells)
        self.machines = list(dict.fromkeys(cell["run"]["machine"] for cell in cells))

    def values(self, row: str, loader: str, key: str) -> list[float]:
        cell = self.cells.get((row, loader))
        return [each[key] for each in cell["rounds"]] if cell and cell["status"] == "ok" else []

    def median(self, row: str, loader: str, key: str) -> float | None:
        values = self.values(row, loader, key)
        return statistics.median(values) if values else None

    def ratios(self, row: str, loader: str) -> list[float]:
        """The speed in each round, over the reference's median."""
        reference = self.median(row, ROWS[row].reference, "rate")
        return [rate / reference for rate in self.values(row, loader, "rate")] if reference else []
