"""What the training loop holds: a loader that gives the same batches anywhere and resumes exactly."""

from dataloader2 import adapter, graph, utils
from dataloader2 import random as random
from dataloader2._drop_in.loader import DataLoader
from dataloader2.adapter import ShuffleSpec
from dataloader2.dataloader2 import DataLoader2, DataLoader2Iterator, PauseIteration
from datapipes._torchdata.old_modules import add_old_modules as _add_old_modules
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
    "ThreadedReadingService",
    "adapter",
    "graph",
    "utils",
]

_add_old_modules(__name__)
