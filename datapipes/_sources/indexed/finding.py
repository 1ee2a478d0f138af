"""Turns a path, a folder, a pattern, a URL or a list of them into files, in one order for all readers."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from datapipes._errors.errors import warn
from datapipes._errors.masking import mask, url_to_open
from datapipes._sources.listing import ShardExpander, as_path, local_files
from datapipes._store.codecs import CODECS, plain_name
from datapipes._store.data_file import DataFile, data_file, remote_file
from datapipes._store.storage import FileSystem, Options, storage_of
from datapipes._threads.daemons import DaemonExecutor
from datapipes._threads.watchdog import progress
from datapipes._torch_shim import PIPES

T = TypeVar("T")
U = TypeVar("U")

_THREADS = 8
_COMPRESSED = ("", *(suffix for codec in CODECS.values() for suffix in codec.suffixes))
# These stand beside data, and are never data themselves.
_COMPANIONS = (".idx", ".crc", ".md", ".md5", ".sha256")
_WILDCARD = re.compile(r"[*?\[]")


class Found(NamedTuple):
    files: list[DataFile]
    names: list[str]  # of each, without the folder that it shares with the others of its path or pattern


def on_threads(function: Callable[[T], U], items: Sequence[T], worth_it: bool = True) -> Iterator[U]:
    """`map`, for work that waits on servers or decompresses. Only a few results are held at a time."""

    def counted(item: T) -> U:
        progress()  # a time-out is for one item, not for all
        return function(item)

    if not worth_it or len(items) < 2:
        yield from map(counted, items)
        return
    with DaemonExecutor(_THREADS, "datapipes-fetch") as pool:
        for first in range(0, len(items), 8 * _THREADS):
            yield from pool.map(counted, items[first : first + 8 * _THREADS])


def check_paths(paths: Any) -> list[str]:
    if isinstance(paths, PIPES):
        raise TypeError("A source takes paths, not a pipe. Pass the folder or pattern itself, or list(pipe).")
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    listed = [url_to_open(as_path(path)).removeprefix("file://") for path in (paths if several else [paths])]
    if not listed or "" in listed:
        raise ValueError(f"A source needs a path, a folder, a pattern or a URL, got {paths!r:.100}.")
    return sorted(listed) if isinstance(paths, set | frozenset) else listed


def find_files(paths: list[str], extensions: Sequence[str], options: Options) -> Found:
    """`extensions` choose among the files of a folder: the first that some file has, compressed or not."""
    expanded = [each for path in paths for each in _expanded(path)]
    remote = any("://" in path for path in expanded)
    found = Found([], [])
    for files in on_threads(lambda path: _files_at(path, extensions, options), expanded, remote):
        names = [file.name.partition("?")[0].replace(os.sep, "/") for file in files]
        shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (commonpath spoils URLs)
        found.files.extend(files)
        found.names.extend(name[shared:] for name in names)
    return found


def _expanded(path: str) -> Iterable[str]:
    if os.path.exists(path):
        return [path]
    path = os.path.expanduser(path)
    return ShardExpander([path]) if "{" in path else [path]


def _files_at(path: str, extensions: Sequence[str], options: Options) -> list[DataFile]:
    storage = storage_of(path, options)
    if storage is None:
        if os.path.isfile(path):
            return [data_file(path, options)]
        is_pattern = not os.path.exists(path) and bool(_WILDCARD.search(path))
        roots = glob.glob(path, recursive=True) if is_pattern else [path]
        below = {name for root in roots for name in _walk(root)}
        return [data_file(name, options) for name in _chosen(path, path, is_pattern, below, extensions)]
    if not isinstance(storage, FileSystem):
        if "*" in plain_name(path) or plain_name(path).endswith("/"):
            raise ValueError(
                f"HTTP cannot list the files of {mask(path)}. Pass a list of URLs, or a range such as "
                "'https://host/part-{000..127}.jsonl'."
            )
        return [data_file(path, options)]
    try:
        return [data_file(path, options)]
    except (FileNotFoundError, IsADirectoryError) as error:
        is_pattern = isinstance(error, FileNotFoundError) and bool(_WILDCARD.search(path))
    root, statuses = storage.below(path)
    # A file system leaves the protocol, and some the host, out of its paths.
    before, _, after = path.rpartition(root.strip("/"))
    return [
        remote_file(before + name.lstrip("/") + after.lstrip("/"), statuses[name], storage)
        for name in _chosen(path, root, is_pattern, statuses, extensions)
    ]


def _walk(root: str) -> list[str]:
    if os.path.isdir(root):
        return [path for _, path in local_files(root, recursive=True, follow_symlinks=True)]
    return [root] if os.path.lexists(root) else []


def _is_hidden(name: str) -> bool:
    """As for Spark, whose `_SUCCESS` and `_temporary` are no data. `_key=value` is a partition."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _chosen(
    path: str, root: str, is_pattern: bool, found: Iterable[str], extensions: Sequence[str]
) -> list[str]:
    """The data among the files below a folder or pattern, sorted. `root` is as `found` spell it."""
    spelled = _parts(root)
    fixed = next((n for n, part in enumerate(spelled) if is_pattern and _WILDCARD.search(part)), len(spelled))
    asked = [part for part in spelled[fixed:] if _is_hidden(part)]
    names = [
        name
        for name in sorted(found, key=lambda name: name.replace(os.sep, "/"))
        if not name.lower().endswith(_COMPANIONS)
        and all(
            not _is_hidden(part) or any(fnmatchcase(part, each) for each in asked)
            for part in _parts(name)[fixed:]
        )
    ]
    if not names:
        raise FileNotFoundError(f"There is no data file at {mask(path)!r}. Check the path or pattern.")
    # A pattern that names the files says which kind is wanted.
    if not extensions or (is_pattern and "." in spelled[-1]):
        return names
    for extension in extensions:
        ends = tuple(extension.lower() + suffix for suffix in _COMPRESSED)
        if kept := [name for name in names if plain_name(name).endswith(ends)]:
            if others := sorted(set(names) - set(kept)):
                warn(
                    f"Of the files at {mask(path)!r} only those ending in {extension} are read, and not "
                    f"{len(others):,} more, such as {others[0]!r}. To choose, pass a pattern such as "
                    f"'*{extension}', or a list."
                )
            return kept
    if is_pattern:
        return names
    raise FileNotFoundError(
        f"No file in {mask(path)!r} ends in {' or '.join(extensions)}. To read others, such as "
        f"{names[0]!r}, pass a pattern: {mask(path).rstrip('/') + '/*'!r}."
    )


def _parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part]
