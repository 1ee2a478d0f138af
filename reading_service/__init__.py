"""Where a pipeline runs. Swapping one service for another never changes the data."""

from reading_service.distributed import DistributedReadingService
from reading_service.in_process import InProcessReadingService
from reading_service.interface import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
    SequentialReadingService,
)
from reading_service.multi_processing import MultiProcessingReadingService
from reading_service.ray_service import RayReadingService
from reading_service.threaded import ThreadedReadingService

__all__ = [
    "CheckpointableReadingServiceInterface",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "RayReadingService",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "ThreadedReadingService",
]
