"""`cache`: what the machine's cache holds."""

from __future__ import annotations

import time
from argparse import Namespace
from collections import defaultdict

from dataloader2._cli.report import Report, size, table
from datapipes.utils import clear_cache, list_cache


def run(options: Namespace) -> Report:
    folder, limit, entries = list_cache()
    entries = clear_cache() if options.clear else entries
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.kind, entry.description].append(entry)
    rows = [("Kind", "Files", "Size", "Last used", "Made by")]
    for (kind, description), own in groups.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(entry.last_used for entry in own)))
        rows.append((kind, f"{len(own):,}", size(sum(entry.size for entry in own)), used, description))
    total = sum(entry.size for entry in entries)
    title = (
        f"Removed {size(total)} from {folder}."
        if options.clear
        else f"{folder} holds {size(total)} of {size(limit)}."
    )
    facts = {
        "folder": folder,
        "limit": limit,
        "bytes": total,
        "entries": [entry._asdict() for entry in entries],
    }
    return Report(facts, f"{title}\n{table(rows)}" if entries and not options.clear else title)
