"""Which split a file belongs to, by the names that Hugging Face's repositories give to files and folders."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

ALL = "all"
_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_USUAL = {word: split for split, words in _SPELLINGS.items() for word in words}
_WORD = re.compile(rf"(?<![^-._ 0-9])({'|'.join(_USUAL)})(?![^-._ 0-9])", re.I)
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}")


def usual_name(split: str) -> str:
    return _USUAL.get(split.lower(), split)


def is_split(name: str) -> bool:
    """Whether a folder has the name of a split, and nothing more."""
    return name.lower() in _USUAL


def split_in(name: str) -> str | None:
    """The split that the name of one file or folder states. That of a Hive partition states a column."""
    found = () if "=" in name else _WORD.findall(name.lower())
    return "_".join(dict.fromkeys(map(_USUAL.__getitem__, found))) or None


def training_names(name: str) -> list[str]:
    """What the training split's folder may be called beside that of another split."""
    if split_in(name) not in ("validation", "test"):
        return []
    return [_WORD.sub(word, name) for word in ("train", "training", "Train", "Training", "TRAIN")]


def splits_of(paths: Sequence[str]) -> list[str | None]:
    """The split of each of some files, which are given by their paths below one folder."""
    shards = [_SHARD.match(path.rpartition("/")[2]) for path in paths]
    names = [usual_name(shard[1]) for shard in shards if shard]
    if len(names) == len(paths) and len(set(names)) > 1:  # such shards may have splits of any name
        return list(names)
    return [next(filter(None, map(split_in, path.split("/"))), None) for path in paths]


def check_split(split: str | None) -> str | None:
    if not (split is None or (isinstance(split, str) and split)):
        raise TypeError(f"split must be a name such as 'train', or 'all', got {split!r}.")
    return split


def in_split(where: str, paths: Sequence[str], split: str | None, folder: str = "") -> list[bool]:
    """Which of the files at `where` to read. Without a `split`, they must all be of one."""
    if split == ALL:
        return [True] * len(paths)
    # A Hive partition is only a column, unless it is `split=...` and a split is asked for.
    splits = splits_of([f"/{path}".replace("/split=", "/") for path in paths] if split else paths)
    if not any(splits):  # the folder may be that of one split
        splits = [_USUAL.get(os.path.basename(folder.rstrip("/")).lower())] * len(paths)
    examples = dict(zip(splits[::-1], paths[::-1]))
    # As in `datasets`, files that name no split are the training split if all are so.
    if len(examples) == 1 and (split is None or (None in examples and usual_name(split) == "train")):
        return [True] * len(paths)
    if split is not None and (wanted := usual_name(split)) in examples:
        return [each == wanted for each in splits]
    named = sorted(filter(None, examples))
    has = ", ".join(f"{name!r} (as in {examples[name]})" for name in named[:10])
    has += f"{' and ' * bool(has)}files of no split (as in {examples.get(None)})" * (None in examples)
    first = "train" if "train" in named or not named else named[0]
    problem = "has several splits" if split is None else f"has no split {split!r}. It has"
    raise ValueError(f"{where} {problem}: {has}. Pass one, as in split={first!r}, or split='all' for all.")
