"""WebDataset's rule: the members whose names agree up to the first dot are one sample."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

from datapipes._formats.tar import Member
from datapipes._store.members import inner_name

# A file or folder at the top of a shard, such as `__meta__`, that describes the shard.
_ABOUT_THE_SHARD = re.compile(r"__[^/]*__(/|$)")


def split_name(path: str, name: str = "") -> tuple[str, str] | None:
    """The key and the extension of the file at `path`, or None if it belongs to no sample.

    `name` is the member's name inside its archive.

    >>> split_name("a.tar/x/1.seg.png"), split_name("a.tar/.DS_Store")
    (('a.tar/x/1', '.seg.png'), None)
    """
    if "__" in name and _ABOUT_THE_SHARD.match(name.removeprefix("./")):
        return None
    path = path.replace("\\", "/")
    start = path.rfind("/") + 1
    dot = path.find(".", start)
    return (path[:dot], path[dot:]) if dot > start else None


def group_members(archive: str, members: Iterable[Member]) -> list[list[Member]]:
    """The members of each sample, wherever in the archive they are, in the order of each sample's first."""
    samples: dict[str, list[Member]] = {}
    for member in members:
        name = member.name
        with suppress(ValueError):  # a name that is refused fails when its sample is read
            name = inner_name(archive, name)
        if parts := split_name(name, name):
            samples.setdefault(parts[0], []).append(member)
    return list(samples.values())


def repeated_member(name: str, archive: str | None = None) -> ValueError:
    where = "in a row" if archive is None else f"in {archive!r}"
    return ValueError(
        f"The member {name!r} comes twice {where}. Give each sample its own name, or leave this one out with "
        'on_error="skip".'
    )
