"""`index`: stores the indexes beside the data."""

from __future__ import annotations

from argparse import Namespace

from dataloader2._cli.datasets import each_split
from dataloader2._cli.report import Report


def run(options: Namespace) -> Report:
    files = items = 0
    for _, info, source in each_split(options):
        source.build_index()
        files, items = files + len(info.files), items + len(source)
    return Report({"files": files, "items": items}, f"Indexed {items:,} items in {files:,} files.")
