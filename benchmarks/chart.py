"""Draw saved results: a panel for each workload, with every loader's speed as a ratio to the reference."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import number
from benchmarks.results import Results, load
from benchmarks.rows import LOADERS, OURS, ROWS

_COLUMNS = 3
_OURS, _PEER, _REFERENCE = "#1f6fc4", "#b9bec6", "#70767f"


def _panel(axes: Any, results: Results, name: str, slots: int) -> None:
    row = ROWS[name]
    loaders = [loader for loader in (*OURS, *LOADERS) if (name, loader) in results.cells]
    loaders = list(dict.fromkeys(loaders))
    widest = max([1, *(ratio for each in loaders for ratio in results.ratios(name, each))])
    for place, loader in enumerate(loaders):
        ratios, status = results.ratios(name, loader), results.cells[name, loader]["status"]
        text = "no reference" if status == "ok" else status
        if ratios:
            middle = statistics.median(ratios)
            colour = _OURS if loader in OURS else _REFERENCE if loader == row.reference else _PEER
            axes.barh(place, middle, height=0.72, color=colour)
            axes.plot([min(ratios), max(ratios)], [place, place], color="black", linewidth=0.8)
            text = f"{number(middle) if middle >= 1 else f'{middle:.2f}'}×"
        axes.text(
            max(ratios, default=0) + 0.02 * widest,
            place,
            text,
            va="center",
            weight="bold" if loader in OURS else "normal",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
        )
    labels = dict(LOADERS)
    if row.data == "tar":
        labels["torch"] = "webdataset"
    if not row.workers:
        labels |= {"ours-processes": "Ours, in process", "nodes-threads": "nodes"}
    axes.set_title(name, loc="left", weight="bold", size=11)
    axes.set_yticks(range(len(loaders)), [labels[loader] for loader in loaders])
    axes.set(xlim=(0, 1.25 * widest), ylim=(slots - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: Results, path: Path) -> None:
    rows = [
        name for name in results.speed_rows if ROWS[name].deepcopy and not ROWS[name].declared
    ] or results.speed_rows
    columns = min(_COLUMNS, len(rows))
    bands = [rows[start : start + columns] for start in range(0, len(rows), columns)]
    slots = [max(sum(cell[0] == row for cell in results.cells) for row in band) for band in bands]
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "benchmarks"}):
        height = 0.8 + 0.21 * sum(slots) + 0.5 * len(bands)
        figure = Figure(figsize=(max(7.5, 3.7 * columns), height), layout="constrained")
        grid = figure.add_gridspec(len(bands), columns, height_ratios=slots, hspace=0.08)
        for place, row in enumerate(rows):
            band, column = divmod(place, columns)
            _panel(figure.add_subplot(grid[band, column]), results, row, slots[band])
        warning = " (a quick run: the timings mean nothing)" if results.quick else ""
        figure.suptitle(f"Samples per second, relative to the dark grey bar{warning}", size=12, weight="bold")
        note = (
            "Longer is faster. Each panel has its own scale. Bars are medians; black lines span the rounds."
        )
        figure.supxlabel("\n".join([note, *results.machines]), size=8, color=_REFERENCE)
        figure.savefig(path, dpi=120, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE.json")
    parser.add_argument("out", type=Path, metavar="OUT.svg", help="or .png")
    options = parser.parse_args(argv)
    results = Results(load(options.file))
    if not results.speed_rows:
        parser.error(f"{options.file} holds no speed measurements")
    draw(results, options.out)


if __name__ == "__main__":
    main()
