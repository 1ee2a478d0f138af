"""The disk cache: the stages between `on_disk_cache` and `end_caching` run only for what is missing.

`end_caching` takes those stages out of the graph and runs them on one item at a time. So it is an ordinary
expanding stage over the cache's input, which keeps the order and shards and resumes like any other.
"""

from __future__ import annotations

import filecmp
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from datapipes._core.base import kind_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.graph import clone, inputs, walk
from datapipes._core.pipe import as_pipe
from datapipes._core.position import Position
from datapipes._core.skips import OnError
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import check_callable
from datapipes._samples.copying import shallow_copy
from datapipes._sources.wrappers import IterableWrapper
from datapipes._stages.cache.disk_entry import OWNER, Entry, Input
from datapipes._stages.files.http import HttpReader
from datapipes._stages.files.saving import check_write_mode, path_for
from datapipes._store.atomic import atomic
from datapipes._store.items import pair
from datapipes._store.reading import chunks
from datapipes._torch_shim import IterPipe

_WITH_SECRETS = ("auth", "cert", "cookies", "headers", "params")


@dataclass(frozen=True, eq=False)
class _Rules:
    """Where an item's entry is, and which files are acceptable."""

    filepath_fn: Callable[[Any], Any] | None
    hashes: dict[str, str] | None
    hash_type: str
    extra_check_fn: Callable[[str], bool] | None

    def mismatch(self, path: str, contents: str) -> str | None:
        """How the file `contents` differs from what `hash_dict` says of `path`, if it does."""
        if self.hashes is None:
            return None
        if (expected := self.hashes.get(os.path.abspath(path))) is None:
            raise ValueError(f"hash_dict has no entry for {path!r}. Its keys are the cached files' paths.")
        digest = hashlib.new(self.hash_type)
        for piece in chunks(open(contents, "rb")):  # noqa: SIM115
            digest.update(piece)
        found = digest.hexdigest()
        return (
            None
            if found == expected
            else f"{digest.name} of the data for {path!r} is {found}, not {expected}"
        )

    def hit(self, entry: Entry, made_from: Input) -> list[str] | None:
        """The entry's files, if they are whole and right for the item. A hash outranks their origin."""
        if (paths := entry.files()) is None:
            return None
        if self.hashes is not None:
            if any(self.mismatch(path, path) for path in paths):
                return None
        elif (note := entry.made_from()) is None:
            with suppress(OSError):  # a full cache may be read-only
                entry.note_input(made_from.note)
        elif made_from.is_another_than(note):
            raise ValueError(
                f"The cache entry {entry.path!r} was made from another input. Give on_disk_cache() a "
                "filepath_fn that tells the two apart, or delete the entry's file if it is old."
            )
        elif made_from.has_changed_since(note):
            return None
        if self.extra_check_fn is not None and os.path.exists(entry.path):
            return paths if self.extra_check_fn(entry.path) else None
        return paths


class OnDiskCacheHolder(Stage[Any]):
    """Start a cached section, which `end_caching` ends. It is skipped for items whose entry is on disk.

    `filepath_fn(item)` is the entry's path, and two items with one path are an error. An entry is made again
    if a local file that the item names has changed, if a file's digest is not the one that `hash_dict` has
    for its path, or if `extra_check_fn(path)` is false.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pipe = OnDiskCacheHolder(["a", "b"], lambda name: f"{folder}/{name}.txt")
    ...     pipe = pipe.map(lambda name: (name, name.upper())).end_caching("w", same_filepath_fn=True)
    ...     [os.path.basename(path) for path in pipe]
    ['a.txt', 'b.txt']
    """

    _stage_name = "on_disk_cache"
    _traits = Traits(Kind.GROUP)

    def __init__(
        self,
        source_datapipe: Any,
        filepath_fn: Callable[[Any], Any] | None = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(source_datapipe)
        if hash_dict is not None and hash_type not in ("sha256", "md5"):
            raise ValueError(f"hash_type must be 'sha256' or 'md5', got {hash_type!r}.")
        hashes = {os.path.abspath(path): digest.lower() for path, digest in (hash_dict or {}).items()}
        for name, function in (("filepath_fn", filepath_fn), ("extra_check_fn", extra_check_fn)):
            if function is not None:
                check_callable(name, function)
        self._rules = _Rules(filepath_fn, None if hash_dict is None else hashes, hash_type, extra_check_fn)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        raise RuntimeError("on_disk_cache() starts a cached section. End it with end_caching().")


class _SectionInput(IterableWrapper[Any]):
    """Stands for the cache's input inside a section."""

    def _detail(self) -> str:
        return "the cached item"


@dataclass(frozen=True)
class _Section:
    """The cached stages. Being no pipe, it hides them from walks of the graph."""

    template: IterPipe

    @classmethod
    def cut(cls, last: Any, holder: OnDiskCacheHolder) -> _Section:
        def detach(pipe: IterPipe) -> IterPipe:
            is_start = isinstance(pipe, OnDiskCacheHolder) and pipe._rules is holder._rules
            return _SectionInput([], deepcopy=False) if is_start else pipe

        template = clone(last, detach)
        for pipe in walk(template):
            foreign = not inputs(pipe) and not isinstance(pipe, _SectionInput)
            if foreign or kind_of(pipe) in (Kind.SHARD, Kind.COUNT):
                raise ValueError(
                    f"{label(pipe)} cannot be between on_disk_cache() and end_caching(), where the stages "
                    "see one item at a time. Move it before or after them."
                )
        return cls(template)

    def logs_in(self) -> bool:
        """Whether a download in it sends something that may be a secret."""
        readers = [pipe for pipe in walk(self.template) if isinstance(pipe, HttpReader)]
        return any(each._options.get(name) for each in readers for name in _WITH_SECRETS)

    def over(self, item: Any) -> IterPipe:
        return clone(
            self.template,
            lambda pipe: _SectionInput([item], False) if isinstance(pipe, _SectionInput) else pipe,
        )


class EndOnDiskCacheHolder(ExpandStage[str]):
    """End a cached section: save each `(name, data)` at `filepath_fn(name)`, and yield the paths in order.

    The data may be bytes, text (saved as UTF-8) or a stream, whatever `mode` and `skip_read` say. With
    `same_filepath_fn`, the function of `on_disk_cache` names the files. One process writes an entry while
    the others wait up to `timeout` seconds. An entry in which `on_error` skipped anything is not kept.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     parts = OnDiskCacheHolder([f"{folder}/a"]).flatmap(lambda a: [(a + "1", b"x"), (a + "2", b"y")])
    ...     [os.path.basename(path) for path in EndOnDiskCacheHolder(parts)]
    ['a1', 'a2']
    """

    _stage_name = "end_caching"
    _unit = "file"
    _ctx: ReadContext  # only on the copy that one pass works with

    def __init__(
        self,
        datapipe: Any,
        mode: str = "wb",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float = 300,
        on_error: OnError = "raise",
    ) -> None:
        if filepath_fn is not None and same_filepath_fn:
            raise ValueError("Pass filepath_fn or same_filepath_fn=True, not both.")
        check_write_mode(mode)
        holders = [pipe for pipe in walk(as_pipe(datapipe)) if isinstance(pipe, OnDiskCacheHolder)]
        if not holders:
            raise RuntimeError("end_caching() needs an on_disk_cache() before it that is not ended yet.")
        holder = holders[-1]
        super().__init__(holder.datapipe, on_error=on_error)
        self._entries, self._section = holder._rules, _Section.cut(datapipe, holder)
        self.filepath_fn = holder._rules.filepath_fn if same_filepath_fn else filepath_fn
        if self.filepath_fn is not None:
            check_callable("filepath_fn", self.filepath_fn)
        self.timeout = _seconds(timeout)

    def set_timeout(self, timeout: float) -> None:
        """Set how many seconds to wait for another process's entry, here and in the caches inside."""
        self.timeout = _seconds(timeout)
        self._section = replace(self._section, template=clone(self._section.template))
        for pipe in walk(self._section.template):
            if isinstance(pipe, EndOnDiskCacheHolder):
                pipe.set_timeout(timeout)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        twin = shallow_copy(self)
        twin._ctx = ctx
        return ExpandStage._cursor(twin, ctx, at)

    def expand(self, item: Any) -> Iterator[str]:
        rules = self._entries
        entry = Entry(path_for(item, rules.filepath_fn))
        made_from = Input(item, entry.path)
        paths = rules.hit(entry, made_from)
        if paths is None:
            # Nothing is yielded under the lock, so a slow consumer never keeps others waiting.
            with entry.locked(self.timeout):
                paths = rules.hit(entry, made_from) or self._fill(entry, item, made_from)
        return iter(paths)

    def _fill(self, entry: Entry, item: Any, made_from: Input) -> list[str]:
        paths: dict[str, Any] = {}
        ctx, is_new = ReadContext(), entry.is_new()
        mode = OWNER if self._section.logs_in() else made_from.mode()
        try:
            for output in ctx.open(self._section.over(item)):
                name, data = pair(output, "(name, data) pairs before end_caching()")
                path = path_for(name, self.filepath_fn)
                if path in paths:
                    raise _shared_output(f"{paths[path]!r} and {name!r} would both be cached as {path!r}")
                foreign = is_new and path != entry.path and self._entries.hashes is None
                with atomic(path, entry.tag, mode) as file:
                    file.writelines(each.encode() if isinstance(each, str) else each for each in chunks(data))
                    file.flush()
                    if wrong := self._entries.mismatch(path, file.name):
                        raise RuntimeError(
                            f"The {wrong}, so it was not cached. Check the source and hash_dict."
                        )
                    if foreign and os.path.isfile(path) and not filecmp.cmp(path, file.name, shallow=False):
                        entry.forget(paths)
                        raise _shared_output(f"{name!r} would replace {path!r}, which has other contents")
                    if not paths:
                        entry.begin()
                        entry.note_input(made_from.note, entry.tag)
                paths[path] = name
        finally:
            ctx.close()
        skipped = sum(count.skipped for count in ctx.meters.tally.values())
        self._ctx.meter(self).count.skipped += skipped
        return entry.finish(list(paths)) if paths and not skipped else list(paths)


def _shared_output(problem: str) -> ValueError:
    return ValueError(f"{problem}. Leave one out, or give end_caching() a filepath_fn that tells them apart.")


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 or more, got {timeout!r}.")
    return timeout
