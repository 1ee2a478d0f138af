"""Checks that files are one dataset, as far as their names can show."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from glob import escape, glob

from datapipes._store.codecs import CODECS, plain_name
from datapipes._store.data_file import DataFile

_PLAIN_ENDS = {end: "" for codec in CODECS.values() for end in codec.suffixes} | {
    end: ".tar" for codec in CODECS.values() for end in codec.tar_suffixes
}
# `datasets` once put a hash of the contents after the number.
_NUMBERED = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d+)((?:-[0-9a-f]{16})?)([^/]*)")
# The zeros before the last number in a file's name, unless that is a fraction, as in `0.05`.
_PADDING = re.compile(r"(?<!\d)(?<!\d\.)0+(?=\d+[^\d/]*$)")
# For each table format a path that only its folders have, and how to get the files that it now consists of.
_TABLES = {
    "_delta_log/*": ("a Delta", "deltalake.DeltaTable(path).file_uris()"),
    "metadata/*.metadata.json": ("an Iceberg", "[task.file.file_path for task in table.scan().plan_files()]"),
    ".hoodie/*": ("a Hudi", "the base files of hudi.HudiTable(path).get_file_slices()"),
}


def unpacked_name(name: str) -> str:
    """A file's name without the extension of its compression."""
    stem, end = os.path.splitext(name)
    return stem + _PLAIN_ENDS.get(end.lower(), end)


def check_no_table(where: str, paths: Iterable[str], local_folder: str | None) -> None:
    """Such a folder keeps the files of earlier versions. `paths` are below it; it may be a table's part."""
    listed = "\n".join(["", *paths, ""]).replace("\n", "\n/")
    above = [] if local_folder is None else [os.path.abspath(local_folder)]
    while above and os.path.dirname(above[-1]) != above[-1]:
        above.append(os.path.dirname(above[-1]))
    for mark, (kind, call) in _TABLES.items():
        below = re.search("/" + re.escape(mark).replace(r"\*", "[^/\n]+") + "\n", listed)
        if below or any(glob(os.path.join(escape(folder), mark)) for folder in above):
            raise ValueError(
                f"{where} has the files of {kind} table, among which are replaced and deleted rows. Pass the "
                f"list of its live files, {call}. If it marks single rows as deleted, compact it first."
            )


def _two_copies(where: str, one: str, other: str) -> ValueError:
    return ValueError(
        f"{where} has {one} and {other}, which are of two copies of the data. Remove one copy, or pass a "
        "pattern or a list that fits the other."
    )


def check_complete(where: str, paths: Sequence[str], pattern: str) -> None:
    """A shard's number has one spelling, and of `00002-of-00004` all that fit `pattern` are there once.

    Those count from 0 or 1.
    """
    spelled: dict[str, str] = {}
    sets: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for path in paths:
        stem, end = os.path.splitext(unpacked_name(path))
        if (other := spelled.setdefault(_PADDING.sub("", stem) + end, path)) != path:
            raise _two_copies(where, other, path)
        if ("of-" in path or "of_" in path) and (found := _NUMBERED.fullmatch(path)):
            sets[found[1], unpacked_name(found[6])].append(found)
    for first, *others in sets.values():
        total, numbers = int(first[4]), {int(first[2]): first[0]}
        for shard in others:
            if int(shard[4]) != total or int(shard[2]) in numbers:
                raise _two_copies(where, numbers.get(int(shard[2]), first[0]), shard[0])
            numbers[int(shard[2])] = shard[0]
        start = int(total in numbers and 0 not in numbers)
        for number in range(start, start + min(total, len(numbers) + 100_000)):
            name = first[1] + str(number).zfill(len(first[2])) + "".join(first.groups()[2:])
            if number not in numbers and fnmatchcase(name.rpartition("/")[2], pattern):
                raise FileNotFoundError(
                    f"{where} has {len(numbers):,} of {total:,} numbered shards, and lacks {name}. Fetch "
                    "the rest, or pass a list of the files to read only those."
                )


def check_each_once(files: Sequence[DataFile], packed_twins: bool) -> None:
    real_folder, plain = functools.cache(os.path.realpath), unpacked_name if packed_twins else str
    seen: dict[str, DataFile] = {}
    for file in files:
        if file.is_remote:
            end = len(plain_name(file.path))  # of the URL without its query
            keys = [plain(file.path[:end]) + file.path[end:]]
        else:
            folder, name = os.path.split(file.path)
            path = os.path.join(real_folder(folder), name)
            keys = [plain(path), plain(os.path.realpath(path))] if os.path.islink(path) else [plain(path)]
        for key in keys:
            if (earlier := seen.setdefault(key, file)) is not file:
                twice = "is named twice" if earlier.name == file.name else f"is also there as {earlier.name}"
                raise ValueError(
                    f"{file.name} {twice}, so its items would come twice. Pass a pattern or a list that has "
                    "it once. To repeat items on purpose, use select(), concat() or blend()."
                )
