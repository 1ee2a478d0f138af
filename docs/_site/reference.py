"""A MkDocs hook that writes the API reference: each name in test/public_names.txt, on its task's page."""

import inspect
import pkgutil
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from datapipes.iter import IterDataPipe
from datapipes.map import MapDataPipe

NAMES = (Path(__file__).resolve().parents[2] / "test/public_names.txt").read_text().split()
OURS = ("dataloader2", "datapipes", "reading_service")
# A name goes to the task with the longest prefix of its public path or of the module that defines it.
TASKS = {
    "The loader": ["dataloader2"],
    "Reading services": ["reading_service"],
    "Pipes and their methods": ["datapipes.iter.IterDataPipe"],
    "Sources": ["datapipes._sources"],
    "Changing items": ["datapipes._stages.transform"],
    "Shuffling, splitting and counting": ["datapipes._stages.order"],
    "Sharding": ["datapipes._stages.shard"],
    "Batches": ["datapipes._stages.batch", "datapipes._stages.sized", "datapipes.DataChunk"],
    "Joining, mixing and branching": ["datapipes._stages.combine"],
    "Tokens": ["datapipes._stages.tokens"],
    "Images, audio and video": [
        "datapipes._stages.images",
        "datapipes._stages.audio",
        "datapipes._stages.video",
        "datapipes.utils.media_type",
    ],
    "Files and storage": [
        "datapipes._stages.files",
        "datapipes._formats",
        "datapipes._store",
        "datapipes.iter.TFRecordExample",
    ],
    "Caches": ["datapipes._stages.cache"],
    "Devices and reading ahead": ["datapipes._stages.device", "datapipes.utils.pin_memory_fn"],
    "Map-style pipes": [name for name in NAMES if name.startswith("datapipes.map.")],
    "Your own stages": ["datapipes._core", "datapipes.testing"],
    "Graphs and adapters": ["dataloader2.graph", "dataloader2.adapter", "datapipes.utils.to_graph"],
    "Training": ["dataloader2.training"],
    "Other frameworks": ["dataloader2.compat", "dataloader2.nodes"],
    "Trainers": ["dataloader2.accelerate", "dataloader2.lightning", "dataloader2.transformers"],
    "Other names": [""],
    "Retired names": ["datapipes._torchdata.retired"],
}
# What these classes have from private bases.
LOADER = (
    "epoch step set_epoch state_dict load_state_dict keep_states abandon_pass use_global_generators profile"
)
INHERITED = {
    "dataloader2.DataLoader": LOADER,
    "dataloader2.DataLoader2": LOADER,
    "datapipes.Source": "__getitem__ fields column select where split_by build_index",
}
PAGES = {task: f"reference/{re.sub(r'[^a-z]+', '-', task.lower())}.md" for task in TASKS}


@dataclass
class Entry:
    name: str
    value: Any
    aliases: list[str] = field(default_factory=list)

    @property
    def module(self) -> str | None:
        """Where a class or function is defined. Constants and type aliases do not say."""
        return (
            self.value.__module__ if inspect.isclass(self.value) or inspect.isfunction(self.value) else None
        )

    @property
    def task(self) -> str:
        paths = (self.name, self.module or "")
        fitting = {prefix: task for task in TASKS for prefix in TASKS[task] if prefix_of_any(prefix, paths)}
        return fitting[max(fitting, key=len)]


def prefix_of_any(prefix: str, paths: tuple[str, ...]) -> bool:
    return any(path.startswith(prefix) for path in paths)


def find_entries() -> list[Entry]:
    """One entry for each public object, under the shortest of its names."""
    entries: dict[Any, Entry] = {}
    for name in sorted(NAMES, key=lambda name: (name.count("."), len(name))):
        module, _, last = name.rpartition(".")
        # transformers is in an environment of its own, and mkdocstrings needs only the source.
        absent = module == "dataloader2.transformers"
        entry = Entry(name, object() if absent else pkgutil.resolve_name(f"{module}:{last}"))
        if inspect.ismodule(entry.value):
            continue
        first = entries.setdefault((id(entry.value), last), entry)
        if first is not entry:
            first.aliases.append(name)
    return sorted(entries.values(), key=lambda entry: entry.name.rpartition(".")[2].lower())


ENTRIES = find_entries()


def method_forms(entry: Entry) -> list[str]:
    """The methods of pipes whose docstrings say that they build this stage."""
    base = MapDataPipe if entry.name.startswith("datapipes.map.") else IterDataPipe
    mention = f"`{entry.name.removeprefix('datapipes.').removeprefix('iter.')}`."
    return [
        name
        for name, method in inspect.getmembers(base, inspect.isfunction)
        if (method.__doc__ or "").rstrip().endswith(mention)
    ]


def markdown_of(entry: Entry) -> str:
    if entry.module is None or entry.module.startswith(OURS):
        is_base = entry.value is IterDataPipe or entry.value is MapDataPipe
        options = "{inherited_members: true, members_order: alphabetical}" if is_base else "{}"
        if inherited := INHERITED.get(entry.name):
            options = f"{{inherited_members: [{', '.join(inherited.split())}]}}"
        parts = [f"::: {entry.name}\n    options: {options}"]
    else:
        original = f"{entry.module}.{entry.value.__qualname__}"
        parts = [f"## `{entry.name}` {{#{entry.name}}}", f"The same object as `{original}`."]
    if forms := method_forms(entry):
        parts.append(f"As a method: {', '.join(f'`pipe.{name}(...)`' for name in forms)}.")
    if entry.aliases:
        parts.append(f"Also importable as {', '.join(f'`{name}`' for name in entry.aliases)}.")
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    index, nav = ["# API reference", "Every public name, by task."], ["reference/index.md"]
    for task, uri in PAGES.items():
        if entries := [entry for entry in ENTRIES if entry.task == task]:
            text = "\n\n".join([f"# {task}", *map(markdown_of, entries)])
            files.append(File.generated(config, uri, content=text))
            nav.append(uri)
            links = [f"[`{entry.name.rpartition('.')[2]}`][{entry.name}]" for entry in entries]
            index += [f"## [{task}]({Path(uri).name})", ", ".join(links)]
    files.append(File.generated(config, nav[0], content="\n\n".join(index)))
    config.nav.append({"Reference": nav})
    return files


def on_page_content(html: str, page: Page, **_: Any) -> str:
    """Check that the page has all its entries, and link each public class that any page mentions."""
    here = [entry for entry in ENTRIES if PAGES[entry.task] == page.file.src_uri]
    if missing := [entry.name for entry in here if f'id="{entry.name}"' not in html]:
        raise PluginError(f"The reference lacks {missing}. Does each have a docstring?")
    # Of two classes with one name, the one on this page is meant, or else the one in `datapipes.iter`.
    ranked = sorted(ENTRIES, key=lambda entry: not entry.name.startswith("datapipes.map.")) + here
    classes = {entry.name.rpartition(".")[2]: entry.name for entry in ranked if inspect.isclass(entry.value)}

    def link(found: re.Match[str]) -> str:
        name = classes.get(found["name"])
        return f'<autoref identifier="{name}">{found[0]}</autoref>' if name else found[0]

    return re.sub(r"(?s)<(a|autoref|h\d|pre)\b.*?</\1>|<code>(?P<name>\w+)</code>", link, html)
