"""The dataset that a command's PATH names, and the media files in its items."""

from __future__ import annotations

import glob
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from dataloader2._cli.report import UsageError
from datapipes import DatasetInfo
from datapipes.utils import media_type


def each_split(options: Namespace) -> Iterator[tuple[str | None, DatasetInfo, Any]]:
    """The name, the listing and the source of each split that was asked for, or of all the files."""
    path, arguments = options.path, dict(options.set)
    if not (os.path.exists(path) or glob.has_magic(path) or "://" in path or "{" in path):
        raise UsageError(f"There is no file or folder {path!r}.")
    if "on_error" in arguments:
        raise UsageError("The commands skip nothing, so leave on_error out. `verify` names each bad item.")
    storage_options = arguments.pop("storage_options", None)
    whole = DatasetInfo(path, None, storage_options)
    if options.split not in (None, "all", *whole.splits):
        raise UsageError(
            f"There is no split {options.split!r}. The splits are: {', '.join(whole.splits) or 'none'}."
        )
    for split in [options.split] if options.split or len(whole.splits) < 2 else whole.splits:
        info = DatasetInfo(path, split, storage_options) if split else whole
        try:
            source = info.source(**arguments)
        except TypeError as error:
            raise UsageError(f"--set does not fit {info.code}: {error}") from error
        yield split, info, source


def fields(item: Any, paths: bool) -> Iterator[tuple[str, Any, str | None]]:
    """Each field's name and value, and its media type if it is a file to decode.

    A path counts as a file only with `paths`, since a table could name any file of this machine.
    """
    if not isinstance(item, Mapping):
        item = dict(enumerate(item)) if isinstance(item, tuple) else {"value": item}
    for name, value in item.items():
        if isinstance(value, bytes):
            file = item.get("path") if name == "bytes" else name
            yield str(name), value, media_type(str(file), value)
        elif isinstance(value, str):
            yield str(name), value, media_type(value) if paths else None
        elif isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):  # as Hugging Face has it
            yield str(name), value["bytes"], media_type(str(value.get("path")), value["bytes"])
        elif isinstance(value, list) and value and isinstance(value[0], bytes | Mapping):
            yield from fields({f"{name}[{place}]": each for place, each in enumerate(value)}, paths)
        else:
            yield str(name), value, None
