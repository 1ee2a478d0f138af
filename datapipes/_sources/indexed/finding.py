"""Turns a path, a folder, a pattern, a URL or a list of them into files, by one rule for all sources.

A file that is named is read. Of a folder's or a pattern's files, hidden ones, writers' bookkeeping and other
formats are left out. Where a file may or may not be data, the folder is refused.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from datapipes._errors.masking import mask, url_to_open
from datapipes._sources.indexed.one_dataset import (
    check_complete,
    check_each_once,
    check_no_table,
    unpacked_name,
)
from datapipes._sources.indexed.splits import ALL, in_split
from datapipes._sources.listing import ShardExpander, as_path, is_hidden, local_files
from datapipes._store.codecs import plain_name
from datapipes._store.data_file import DataFile, data_file, files_below
from datapipes._store.side_by_side import on_threads
from datapipes._torch_shim import PIPES

_WILDCARD = re.compile(r"[*?\[]")
# What Spark, Hadoop and Python leave among data, as a file or as a folder.
_BOOKKEEPING = re.compile(
    r"_(SUCCESS|temporary|logs|(common_|spark_)?metadata|(started|committed)_.*|_pycache__)"
)
# What describes a dataset: on the Hub, and from `datasets`, Mosaic, open_clip and img2dataset.
_DESCRIPTIONS = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst|html|pdf))?"
    r"|(config|dataset_(infos?|dict)|state|index|sizes|\d+_stats)\.json",
    re.I,
)
# What describes another file: from Megatron, datatrove and Hadoop, and checksums.
_SIDECARS = (".idx", ".index", ".loss", ".metadata", ".crc", ".md", ".md5", ".sha256", ".dvc", ".lock")
_OTHER_SPELLINGS = {
    ".parq": ".parquet",
    ".pq": ".parquet",
    ".ndjson": ".jsonl",
    ".hdf5": ".h5",
    ".tab": ".tsv",
}


class Found(NamedTuple):
    files: list[DataFile]
    names: list[str]  # of each, without the folder that it shares with the others of its path or pattern


@dataclass(frozen=True)
class Listed:
    """What one path stands for, before any choice."""

    path: str
    files: dict[str, DataFile | str]  # sorted, by their paths below the folder. A local one is its path
    pattern: Sequence[str] = ()  # its parts, from the first with a wildcard
    folder: str | None = None  # that the paths are below. None if `path` names one file

    @property
    def name(self) -> str:
        return repr(mask(self.path))

    @property
    def last(self) -> str:
        """The pattern that the files' own names fit."""
        return self.pattern[-1] if self.pattern else "*"

    def file(self, path: str) -> DataFile:
        found = self.files[path]
        return data_file(found, {}) if isinstance(found, str) else found

    def visible(self) -> list[str]:
        """The files that are neither hidden nor bookkeeping, unless the pattern spells those out."""
        asked = [part for part in self.pattern if part.startswith((".", "_"))]

        def is_shown(part: str) -> bool:
            hidden = is_hidden(part) or _BOOKKEEPING.fullmatch(part)
            return not hidden or any(fnmatchcase(part, each) for each in asked)

        return [
            path
            for path in self.files
            if self.folder is None or not re.search("(^|/)[._]", path) or all(map(is_shown, path.split("/")))
        ]


def check_paths(paths: Any) -> list[str]:
    if isinstance(paths, PIPES):
        raise TypeError("A source takes paths, not a pipe. Pass the folder or pattern itself, or list(pipe).")
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    listed = [url_to_open(as_path(path)).removeprefix("file://") for path in (paths if several else [paths])]
    if not listed or "" in listed:
        raise ValueError(f"A source needs a path, a folder, a pattern or a URL, got {paths!r:.100}.")
    return sorted(listed) if isinstance(paths, set | frozenset) else listed


def list_paths(paths: list[str], options: dict[str, Any]) -> list[Listed]:
    expanded = [each for path in paths for each in _expanded(path)]
    remote = any("://" in path for path in expanded)
    return list(on_threads(lambda path: _listed(path, options), expanded, remote))


def find_files(
    listings: list[Listed], extensions: Sequence[str], split: str | None, loose: bool = False
) -> Found:
    """The data files. With `loose`, each is an item whatever it holds, so few count as sidecars."""
    named = [plain_name(each.path) for each in listings if each.folder is None]
    wanted = iter(in_split("The list of files", below_shared(named), split or ALL) if named else ())
    found = Found([], [])
    for listed in listings:
        if listed.folder is None:
            paths = list(listed.files) if next(wanted) else []
        else:
            paths = data_paths(listed, extensions, loose)
            kept = in_split(listed.name, paths, split or (ALL if listed.pattern else None), listed.folder)
            paths = [path for path, keep in zip(paths, kept) if keep]
        found.files.extend(files := list(map(listed.file, paths)))
        found.names.extend(below_shared([file.name.partition("?")[0] for file in files]))
        if listed.folder is not None and not loose:
            check_each_once(files, packed_twins=True)
            check_complete(listed.name, paths, listed.last)
    if loose or len(listings) > 1:
        check_each_once(found.files, packed_twins=not loose)
    return found


def below_shared(paths: list[str]) -> list[str]:
    paths = [path.replace(os.sep, "/") for path in paths]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath spoils URLs)
    return [path[shared:] for path in paths]


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _expanded(path: str) -> Iterable[str]:
    if os.path.exists(path):
        return [path]
    path = os.path.expanduser(path)
    return ShardExpander([path]) if "{" in path else [path]


def _listed(path: str, options: dict[str, Any]) -> Listed:
    if "://" not in path:
        return _listed_here(path)
    if is_http(path):
        return _listed_by_http(path, options)
    try:
        return Listed(path, {_parts(path)[-1]: data_file(path, options)})
    except (FileNotFoundError, IsADirectoryError) as error:
        is_pattern = isinstance(error, FileNotFoundError)
    root, files = files_below(path, options)
    parts = _parts(root)
    fixed = next((n for n, part in enumerate(parts) if is_pattern and _WILDCARD.search(part)), len(parts))
    below = {"/".join(_parts(name)[fixed:]): file for name, file in files.items()}
    folder = path.rstrip("/").rsplit("/", len(parts) - fixed)[0]
    return Listed(path, dict(sorted(below.items())), parts[fixed:], folder)


def _listed_by_http(url: str, options: dict[str, Any]) -> Listed:
    name = plain_name(url).rpartition("/")[2]
    if name and "*" not in plain_name(url):
        file = data_file(url, options)
        # A server answers a folder's URL with a web page.
        if "." in name or not file.read(0, 64).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            return Listed(url, {name: file})
    raise ValueError(
        f"HTTP cannot list the files of {mask(url)}. Pass a list of URLs, or a range such as "
        "'https://host/part-{000..127}.jsonl'."
    )


def _listed_here(path: str) -> Listed:
    if os.path.isfile(path):
        return Listed(path, {os.path.basename(path): path})
    # The pattern begins after the folders that exist, so their names may have brackets.
    folder = path
    pattern: list[str] = []
    while not os.path.isdir(folder or ".") and _WILDCARD.search(folder):
        folder, last = os.path.split(folder)
        pattern[:0] = [last] * bool(last)
    roots = glob.glob(os.path.join(glob.escape(folder), *pattern), recursive=True) if pattern else [path]
    found = [root for root in roots if not os.path.isdir(root) and os.path.lexists(root)]
    for root in filter(os.path.isdir, roots):
        found += [each for _, each in local_files(root, recursive=True, follow_symlinks=True)]
    below = {"/".join(_parts(each[len(folder) :])): each for each in found}
    return Listed(path, dict(sorted(below.items())), pattern, folder)


def _parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part]


def kind_of_file(path: str) -> str:
    """A file's extension under any compression, in its usual spelling."""
    extension = os.path.splitext(unpacked_name(path))[1].lower()
    return _OTHER_SPELLINGS.get(extension, extension)


def data_paths(listed: Listed, extensions: Sequence[str], loose: bool = False) -> list[str]:
    """The data among the files of a folder or a pattern, of all its splits."""
    last, ends = listed.last, tuple(each.lower() for each in extensions)
    sidecars = () if loose else tuple(end for end in _SIDECARS if not (end in ends or last.endswith(end)))
    paths = [
        path
        for path in listed.visible()
        if not path.lower().endswith(sidecars)
        and (path.endswith(last) or not _DESCRIPTIONS.fullmatch(path if loose else path.rpartition("/")[2]))
    ]
    if ".parquet" in ends and listed.folder is not None:
        check_no_table(listed.name, listed.files, None if "://" in listed.path else listed.folder)
    if not paths:
        raise FileNotFoundError(
            f"There is no data file at {listed.name}. Check the path, or end a prefix with *."
        )
    if not ends or "." in last:  # such a pattern says which kind is wanted
        return paths
    fitting = [
        path for path in paths if path.lower().endswith(ends) or unpacked_name(path).lower().endswith(ends)
    ]
    if not fitting and not listed.pattern:
        raise FileNotFoundError(
            f"No file in {listed.name} ends in {' or '.join(extensions)}. If others, such as {paths[0]!r}, "
            f"have that format, pass a pattern: {_pattern_for(listed, paths[0])!r}."
        )
    if not loose:
        _check_one_kind(listed, fitting or paths, paths)
    return fitting or paths


def _check_one_kind(listed: Listed, data: list[str], paths: list[str]) -> None:
    """Refuse what may be more data: another kind, `a.jsonl.1`, `part-0001`, or what Spark would hide."""
    kind, chosen = kind_of_file(data[0]), set(data)
    for path in paths:
        name = path.rpartition("/")[2].lower()
        if path in chosen:
            hidden = not listed.pattern and any(
                part[0] == "_" and "=" not in part for part in path.split("/")
            )
            unsure = hidden or kind_of_file(path) != kind
        else:
            is_numbered = "." not in name and any(map(str.isdigit, name))
            unsure = is_numbered or (f"{kind}." in name and not name.endswith(".json"))
        if unsure:
            usual = next((each for each in data if each != path), path)
            raise ValueError(
                f"{listed.name} has {path!r} beside {usual!r}, and it may or may not be part of the data. "
                f"Say which files to read, with a list or a pattern such as {_pattern_for(listed, usual)!r}."
                + " In a pattern, [!_]* leaves out the names that begin with an underscore."
                * ("/_" in "/" + path)
            )


def _pattern_for(listed: Listed, path: str) -> str:
    """A pattern for the files that end as this one does."""
    plain = unpacked_name(path)
    end = path[len(plain) - len(os.path.splitext(plain)[1]) :]
    return mask(os.path.join(listed.folder or "", "**/" * ("/" in path) + "*" + end))
