"""Print saved results as Markdown tables. Of several files, the later ones' figures win."""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.results import Cell, Results, load, merge, save
from benchmarks.rows import LOADERS, OURS, ROWS

_NONE = "–"
_LEGEND = (
    "Figures are medians. ± is half the range of the rounds, and a figure without it was measured once. "
    f"{_NONE} means that the loader has no such set-up or was not asked for."
)


def number(value: float) -> str:
    """Three significant digits, or all of them before the point."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}"


def _figure(values: list[float], unit: float = 1.0) -> str:
    middle = statistics.median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 and middle else ""
    return number(middle * unit) + spread


def _table(title: str, header: list[str], lines: list[list[str]]) -> list[str]:
    if not lines:
        return []
    rule = ["---", *["---:"] * (len(header) - 1)]
    return [f"### {title}", "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])]


class _Report(Results):
    def __init__(self, cells: list[Cell]) -> None:
        super().__init__(cells)
        self.loaders = [name for name in LOADERS if any(cell["loader"] == name for cell in cells)]
        self.names = [LOADERS[name] for name in self.loaders]

    def line(self, row: str, show: Callable[[Cell], str], loaders: list[str] | None = None) -> list[str]:
        cells = [self.cells.get((row, loader)) for loader in loaders or self.loaders]
        return [
            _NONE if not cell else show(cell) if cell["status"] == "ok" else cell["status"] for cell in cells
        ]

    def figures(self, row: str, key: str, unit: float = 1.0, loaders: list[str] | None = None) -> list[str]:
        return self.line(row, lambda cell: _figure(self.values(row, cell["loader"], key), unit), loaders)

    def ratio(self, cell: Cell) -> str:
        row = cell["row"]
        if not (ratios := self.ratios(row, cell["loader"])):
            return "no reference"
        return _figure(ratios) + "†" * (self.cells[row, ROWS[row].reference]["run"] != cell["run"])

    def verdict(self, row: str) -> list[str]:
        rates = {name: self.median(row, name, "rate") or 0.0 for name in LOADERS}
        ours = max(rates[name] for name in OURS)
        peer = max(rate for name, rate in rates.items() if name not in OURS)
        return [number(ours / peer) if ours and peer else _NONE]

    def speed(self) -> list[str]:
        lines = [[row, *self.line(row, self.ratio), *self.verdict(row)] for row in self.speed_rows]
        header = ["Workload", *self.names, "Ours ÷ best peer"]
        parts = _table("Speed, as a ratio to DataLoader", header, lines)
        notes = ["The last column takes the faster of our two services."]
        if "tar" in self.rows:
            notes.append("On tar, DataLoader runs `webdataset`.")
        if any(ROWS[row].reference == "legacy" for row in self.rows):
            notes.append("Ratios on text are to torchdata 0.9.")
        if idle := [row for row in self.speed_rows if not ROWS[row].workers]:
            notes.append(f"With no workers ({', '.join(idle)}), ours runs in the training process.")
        if any("†" in entry for line in lines for entry in line):
            notes.append("† The reference was measured in another run.")
        parts += [" ".join(notes)] if lines else []
        for title, key, unit in [
            ("Thousands of samples per second", "rate", 1e-3),
            ("Time to the first batch, ms", "first", 1e3),
            ("CPU time of the training thread per batch, µs", "cpu", 1e6),
        ]:
            lines = [[row, *self.figures(row, key, unit)] for row in self.speed_rows]
            parts += _table(title, ["Workload", *self.names], lines)
        return parts

    def costs(self) -> list[str]:
        lines = []
        if "gap" in self.rows:
            lines.append(["Gap between epochs, ms", *self.figures("gap", "gap", 1e3)])
            lines.append(["The same with fresh workers, ms", *self.figures("gap-fresh", "gap", 1e3)])
        if "memory" in self.rows:
            lines.append(["Peak memory on images, MiB", *self.figures("memory", "pss", 2**-20)])
        if "resume" in self.rows:
            lines.append(["Resume at 90%, ms", *self.figures("resume", "resume", 1e3)])
            if "resume-alone" in self.rows:
                lines.append(["The same with no workers, ms", *self.figures("resume-alone", "resume", 1e3)])
            sizes = self.line("resume", lambda cell: f"{cell['rounds'][0]['samples']:,}")
            lines.append(["Samples in the resumed epoch", *sizes])
        parts = _table("Epochs, memory and resuming", ["Measure", *self.names], lines)
        if "resume" in self.rows:
            parts.append(
                "DataLoader resumes as `StatefulDataLoader`. It and nodes replay the sampler, so they get a "
                "tenth of the samples to cap their cost; their figures are not scaled up. No peer starts "
                "workers on this row."
            )
        return parts

    def scale(self) -> list[str]:
        lines = []
        for loader in OURS:
            for row in "scale-1x", "scale-10x":
                if cell := self.cells.get((row, loader)):
                    time = self.figures(row, "epoch", 1e3, [loader])
                    memory = self.figures(row, "pss", 2**-20, [loader])
                    lines.append([LOADERS[loader], f"{cell['samples']:,}", *time, *memory])
        return _table("Ten times the samples", ["Loader", "Samples", "Epoch, ms", "Peak memory, MiB"], lines)

    def stats(self) -> list[str]:
        lines = []
        for loader in OURS:
            if ("stats-on", loader) in self.cells:
                rows = "stats-on", "stats-off"
                on, off = (self.median(row, loader, "rate") for row in rows)
                rates = [self.figures(row, "rate", 1e-3, [loader])[0] for row in rows]
                lines.append([LOADERS[loader], *rates, f"{off / on - 1:.1%}" if on and off else _NONE])
        header = ["Loader", "Thousands of rows per second", "Without metering", "Cost"]
        return _table("The cost of `stats()`", header, lines)

    def setups(self) -> list[str]:
        chosen = [cell for cell in self.cells.values() if len(cell.get("tried", ())) > 1]
        loaders = [name for name in self.loaders if any(cell["loader"] == name for cell in chosen)]
        rows = [row for row in self.rows if any(cell["row"] == row for cell in chosen)]
        lines = [[row, *self.line(row, lambda cell: cell["setup"], loaders)] for row in rows]
        return _table("The best of several set-ups", ["Workload", *map(LOADERS.get, loaders)], lines)

    def problems(self) -> list[str]:
        found: dict[tuple[str, str], list[str]] = {}
        for (row, loader), cell in self.cells.items():
            for problem in cell["problems"]:
                who = LOADERS[loader] + (f" ({problem['setup']})" if "setup" in problem else "")
                what = f"{problem['status']}: {' '.join(problem['detail'].split())[:200]}"
                found.setdefault((who, what), []).append(row)
        lines = [f"- {who} on {', '.join(rows)}: {what}" for (who, what), rows in found.items()]
        return ["### Missing and failed", "\n".join(lines)] if lines else []


def render(cells: list[Cell]) -> str:
    report = _Report(cells)
    versions = ", ".join(dict.fromkeys(cell["version"] for cell in cells if cell["version"]))
    parts = ["**A quick run: the timings mean nothing.**"] if report.quick else []
    parts += [f"{'; '.join(report.machines)}. {versions}.", _LEGEND]
    for section in report.speed, report.costs, report.scale, report.stats, report.setups, report.problems:
        parts += section()
    return "\n\n".join(parts)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the merged results")
    options = parser.parse_args(argv)
    cells = merge(*map(load, options.files))
    if options.json:
        save(options.json, cells)
    print(render(cells))


if __name__ == "__main__":
    main()
