"""The pipe, dataset or loader that `FILE.py:NAME` stands for, and the places where it can run."""

from __future__ import annotations

import importlib.util
import inspect
import os
import random
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dataloader2 import DataLoader, DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from dataloader2._cli.report import UsageError
from datapipes.iter import IterableWrapper, IterDataPipe

# Not `__main__`, so that the file's training loop stays behind its guard.
_MODULE = "__checked__"
_SERVICES = {"threads": ThreadedReadingService, "processes": MultiProcessingReadingService}


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load(program: str) -> Any:
    """A pipe, or a loader with torch's interface. The file runs afresh, as it would after a restart."""
    path, _, name = program.rpartition(":")
    spec = importlib.util.spec_from_file_location(_MODULE, path) if os.path.isfile(path) else None
    if spec is None or spec.loader is None:
        raise UsageError(
            f"Expected a Python file that exists and a name, as in train.py:pipe, got {program!r}."
        )
    if (folder := os.path.dirname(os.path.abspath(path))) not in sys.path:
        sys.path.insert(0, folder)
    module = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [path]
    seed_globally(0)
    try:
        sys.modules[_MODULE] = module  # where dataclasses look
        spec.loader.exec_module(module)
        found = vars(module).get(name)
        found = found() if inspect.isfunction(found) or inspect.isclass(found) else found
    except Exception as error:
        raise UsageError(f"{program} could not be built.\n{traceback.format_exc().rstrip()}") from error
    finally:
        sys.argv = arguments
        del sys.modules[_MODULE]  # so that its functions travel to spawned workers by value
    if isinstance(found, DataLoader2):
        return found.datapipe
    if isinstance(found, torch.utils.data.DataLoader | DataLoader | IterDataPipe):
        return found
    if isinstance(found, str) or not (hasattr(found, "__getitem__") or hasattr(found, "__iter__")):
        names = ", ".join(each for each in vars(module) if not each.startswith("_"))
        raise UsageError(
            f"{name!r} in {path} gives {found!r:.60}, and no pipe, dataset or loader. It has: {names}."
        )
    return IterableWrapper(found).sharding_filter()


def rebuilt(loader: Any, kind: Any, workers: int, **changes: Any) -> Any:
    """A loader of the class `kind` with the dataset, samplers and functions of `loader`."""
    options = {
        name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn", "generator")
    }
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
    elif loader.batch_sampler is None:
        options.update(batch_size=None, sampler=loader.sampler)
    else:
        options.update(batch_sampler=loader.batch_sampler)
    return kind(num_workers=workers, **options | changes)


@dataclass(frozen=True)
class Place:
    """Where the work runs."""

    workers: int = 0
    kind: str = "processes"

    def __str__(self) -> str:
        if self.workers == 1:
            return "1 process" if self.kind == "processes" else "1 thread"
        return f"{self.workers} {self.kind}" if self.workers else "in process"

    def loader(self, program: Any) -> Any:
        if not isinstance(program, IterDataPipe):
            return rebuilt(program, DataLoader, self.workers)
        service = _SERVICES[self.kind](self.workers) if self.workers else None
        return DataLoader2(program, reading_service=service, seed=0)

    def line(self, program: Any) -> str:
        """The Python that makes `loader`."""
        if not isinstance(program, IterDataPipe):
            return f"DataLoader(dataset, ..., num_workers={self.workers})"
        service = f", reading_service={_SERVICES[self.kind].__name__}({self.workers})" * bool(self.workers)
        return f"DataLoader2(pipe{service})"


def close(loader: Any) -> None:
    """End a `DataLoader2`'s workers. The other loader's end with their pass."""
    if isinstance(loader, DataLoader2):
        loader.shutdown()
