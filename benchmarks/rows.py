"""What is measured. This module imports nothing heavy, since the driver reads it too."""

from __future__ import annotations

from dataclasses import dataclass, replace

OURS = ("ours-processes", "ours-threads")
LOADERS = {
    "torch": "DataLoader",
    "nodes-threads": "nodes, threads",
    "nodes-processes": "nodes, processes",
    "grain": "Grain",
    "spdl": "SPDL",
    "legacy": "torchdata 0.9",
    "ours-processes": "Ours, processes",
    "ours-threads": "Ours, threads",
}
SHARDS = 8  # files of the tar and text rows
SHUFFLE_BUFFER = 1000  # samples, on those rows


@dataclass(frozen=True)
class Row:
    """One measurement, made with each loader that can do it."""

    name: str
    data: str
    samples: int  # per epoch; whole batches for every worker, so that all loaders give equally many
    batch: int | None
    workers: int = 2
    task: str = "speed"  # a function of `tasks`
    cheap: bool = True  # samples come straight from memory, so that having no workers may be best
    reference: str = "torch"
    loaders: tuple[str, ...] = tuple(LOADERS)
    group: str | None = None  # the name for `--only`, if it is not the row's own
    repeats: int = 1  # measurements per round
    declared: bool = False  # the dataset is marked with `no_global_draws`, where a loader knows of that
    deepcopy: bool = True  # False spares our copy of each sample, which no peer makes
    persistent: bool = True  # whether workers stay between epochs
    step: float = 0.0  # seconds that the consumer takes for each batch
    seconds: float = 0.4  # whole epochs are timed until this much has passed

    @property
    def steps(self) -> int:
        return self.samples // (self.batch or 1)

    def sized(self, scale: float, quick: bool) -> Row:
        """The row with `scale` times the work, or with just enough to show that it runs."""
        if quick:
            row = replace(self, repeats=1, seconds=0.0)
            scale = 1 / 1000 if self.task == "resume" else 1 / 16
        else:
            row = replace(self, seconds=self.seconds * scale)
            scale = 1 if self.task == "resume" else scale
        unit = (row.batch or 1) * (SHARDS if row.data in ("tar", "text") else max(1, row.workers))
        return replace(row, samples=max(1, round(self.samples * scale / unit)) * unit)


_TEXT = ("legacy", *OURS)
_BESIDE_TORCH = ("torch", *OURS)
_PROCESSES = ("torch", "ours-processes")
_RESUMABLE = ("torch", "nodes-threads", "grain", *OURS)

# An epoch takes the reference about half a second on two cores, which keeps the whole run short.
ROWS = {
    row.name: row
    for row in [
        Row("images", "images", 1024, 64),
        Row("tokens", "tokens", 6144, 16),
        Row("rows", "rows", 32768, 64),
        Row("images-uncopied", "images", 1024, 64, loaders=_BESIDE_TORCH, group="images", deepcopy=False),
        Row("tokens-uncopied", "tokens", 6144, 16, loaders=_BESIDE_TORCH, group="tokens", deepcopy=False),
        Row("rows-uncopied", "rows", 32768, 64, loaders=_BESIDE_TORCH, group="rows", deepcopy=False),
        Row("jpeg", "jpeg", 320, 32, cheap=False),
        Row("latency", "latency", 3072, 32, workers=32, cheap=False),
        Row("ints", "ints", 65536, 64, workers=0),
        Row("ints-declared", "ints", 65536, 64, workers=0, declared=True),
        Row("unbatched", "rows", 1024, None),
        Row("unbatched-declared", "rows", 1024, None, declared=True, deepcopy=False),
        Row("uneven", "uneven", 4096, 16, cheap=False),
        Row("tar", "tar", 4096, 64, loaders=_BESIDE_TORCH),
        Row("text", "text", 65536, 64, workers=0, reference="legacy", loaders=_TEXT),
        Row("text-workers", "text", 65536, 64, reference="legacy", loaders=_TEXT),
        # In these two the consumer is the slower side, as in training, so the loaders fill their buffers.
        Row("gap", "brief", 192, 16, task="gap", cheap=False, step=0.01),
        Row(
            "gap-fresh",
            "brief",
            192,
            16,
            task="gap",
            step=0.01,
            loaders=_PROCESSES,
            group="gap",
            persistent=False,
        ),
        Row("memory", "images", 512, 64, task="memory", step=0.05),
        Row("resume", "ints", 20_000_000, 64, task="resume", loaders=_RESUMABLE),
        # No peer starts workers for its resume, so this is our figure to compare with theirs.
        Row("resume-alone", "ints", 20_000_000, 64, 0, task="resume", loaders=OURS[:1], group="resume"),
        Row("scale-1x", "rows", 40960, 64, task="memory", loaders=OURS, group="scale"),
        Row("scale-10x", "rows", 409600, 64, task="memory", loaders=OURS, group="scale"),
        Row("stats-on", "rows", 32768, 64, loaders=OURS[:1], group="stats", repeats=3),
        Row("stats-off", "rows", 32768, 64, task="unmetered", loaders=OURS[:1], group="stats", repeats=3),
    ]
}
GROUPS = list(dict.fromkeys(row.group or row.name for row in ROWS.values()))

# For each task, the figure that picks a loader's best set-up, and whether more of it is better.
SCORES = {
    "speed": ("rate", True),
    "unmetered": ("rate", True),
    "gap": ("gap", False),
    "memory": ("pss", False),
    "resume": ("resume", False),
}
