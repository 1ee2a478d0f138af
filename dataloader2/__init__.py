"""What the training loop holds: a loader that gives the same batches anywhere and resumes exactly."""

# The names are imported at their first use, so that the command line can answer `--help` without torch.

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataloader2 import adapter, graph, utils
    from dataloader2 import random as random
    from dataloader2._describing import StateSummary, describe_state
    from dataloader2._drop_in.loader import DataLoader
    from dataloader2.adapter import ShuffleSpec
    from dataloader2.dataloader2 import DataLoader2, DataLoader2Iterator, PauseIteration
    from reading_service import (
        CheckpointableReadingServiceInterface,
        DistributedReadingService,
        InProcessReadingService,
        MultiProcessingReadingService,
        RayReadingService,
        ReadingServiceInterface,
        SequentialReadingService,
        ThreadedReadingService,
    )

# Without `random`, with which `import *` would replace Python's own.
__all__ = [
    "CheckpointableReadingServiceInterface",
    "DataLoader",
    "DataLoader2",
    "DataLoader2Iterator",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "PauseIteration",
    "RayReadingService",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "ShuffleSpec",
    "StateSummary",
    "ThreadedReadingService",
    "adapter",
    "describe_state",
    "graph",
    "utils",
]

_HOMES = {
    "DataLoader": "dataloader2._drop_in.loader",
    "DataLoader2": "dataloader2.dataloader2",
    "DataLoader2Iterator": "dataloader2.dataloader2",
    "PauseIteration": "dataloader2.dataloader2",
    "ShuffleSpec": "dataloader2.adapter",
    "StateSummary": "dataloader2._describing",
    "describe_state": "dataloader2._describing",
}

if not TYPE_CHECKING:  # which would let misspelt names pass

    def __getattr__(name: str) -> Any:
        if name in ("adapter", "graph", "random", "utils"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES.get(name, "reading_service")), name)

    def __dir__() -> list[str]:
        return [*__all__, "random"]
