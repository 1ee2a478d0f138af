"""Programs written for a release keep working: its names, arguments, defaults and module paths stay."""

import importlib

import pytest

from released import interface

# What the first release's README, docs and examples import or name.
MODULES = [
    "dataloader2",
    "dataloader2.compat",
    "dataloader2.lightning",
    "dataloader2.nodes",
    "dataloader2.training",
    "datapipes",
    "datapipes.iter",
    "datapipes.map",
    "datapipes.testing",
    "datapipes.utils",
    "reading_service",
]
# Where programs for torchdata 0.9 find PrefetchTimeoutError, which the docs name.
MODULES.append("datapipes.iter.util.distributed")
# The changes that were made on purpose. CHANGELOG.md has each one that a program can notice.
CHANGED = [
    "PrototypeMultiProcessingReadingService",
    ".read_from_gdrive(positional)",  # any such argument was a TypeError
    ".lines_to_paragraphs(joiner): Parameter default",  # None now stands for the same function
    ".map(fn): Parameter default",  # likewise
    "(apply_exif_orientation): Parameter default",
    "(prefetch_next_epoch): Parameter default",
    "(retries): Parameter default",
    "(split): Parameter default",
    "(uneven): Parameter default",
]


@pytest.mark.parametrize("module", MODULES)
def test_documented_modules_import(module):
    assert importlib.import_module(module).__file__  # a folder left behind would import, without a file


def test_the_released_interface_is_kept():
    released = interface.with_inherited(interface.stored())
    assert "datapipes.iter.Shuffler.batch" in released
    names = [name for name in released if "bases" not in released.get(name.rpartition(".")[0], ())]
    found = interface.breakages(released, interface.describe(names))
    found = [line for line in found if not any(change in line for change in CHANGED)]
    # A change in a base class is reported for each subclass, so the base's comes first.
    found.sort(key=lambda line: "DataPipe." not in line)
    assert not found, "\n".join([f"{len(found)} breaking changes:", *found[:40]])


@pytest.mark.parametrize(
    "new, words",
    [
        ({}, "f: Public object was removed"),
        ({"f": {"arguments": ["a"]}}, "f(b): Parameter was removed"),
        ({"f": {"arguments": ["a", "b=2"]}}, "f(b): Parameter default was changed"),
        ({"f": {"arguments": ["a", ":b=1"]}}, "f(b): Parameter kind was changed"),
        ({"f": {"arguments": ["a", "b=1", ":c"]}}, "f(c): Parameter was added as required"),
        ({"f": {"arguments": ["a", "b=1", ":c=0", "**keyword"]}, "g": {}}, ""),
    ],
)
def test_what_counts_as_a_break(new, words):
    assert "".join(interface.breakages({"f": {"arguments": ["a", "b=1"]}}, new)) == words
