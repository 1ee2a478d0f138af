"""Finds every stage of the library, so that a test can say which ones it has left out."""

import importlib
import pkgutil

import dataloader2
import datapipes
import reading_service
from dataloader2.graph import list_dps, traverse_dps
from datapipes.iter import IterDataPipe
from datapipes.map import MapDataPipe

PACKAGES = (datapipes, reading_service, dataloader2)
# Stages that run, but that no pipeline's graph shows.
UNSEEN = {
    "DataLoader": "the drop-in DataLoader starts its workers with it; it has no outputs of its own",
    "idle": "a plan puts it in place of a sharding point after a dispatch",
    "on_disk_cache": "end_caching takes it out of the graph; disk_cache uses it",
    "read_from_gdrive": "it is retired, and raises at its first item",
    "reading_service": "every built-in service adds it",
    "wait": "every loader puts it before the tail",
}


def descendants(cls):
    return {found for child in cls.__subclasses__() for found in (child, *descendants(child))}


def is_retired(cls):
    try:
        cls()
    except NotImplementedError as error:
        return "retired" in str(error)
    except Exception:
        pass
    return False


def stages_missing_from(pipes):
    """The full names of the stages that none of these pipelines uses."""
    for package in PACKAGES:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name != "dataloader2.transformers":  # it has no stages, and an environment of its own
                importlib.import_module(module.name)
    ours = {
        cls
        for cls in descendants(IterDataPipe) | descendants(MapDataPipe)
        if cls.__module__.partition(".")[0] in [package.__name__ for package in PACKAGES]
    }
    used = {type(stage) for pipe in pipes for stage in list_dps(traverse_dps(pipe))}
    # Map-style stages have no name of their own, so the exported classes count as well.
    exported = [getattr(each, name) for each in (datapipes.iter, datapipes.map) for name in each.__all__]
    stages = {cls for cls in ours if "_stage_name" in vars(cls) or cls in exported}
    assert len(stages) >= 90
    missing = [cls for cls in stages - used if vars(cls).get("_stage_name") not in UNSEEN]
    return sorted(f"{cls.__module__}.{cls.__name__}" for cls in missing if not is_retired(cls))
