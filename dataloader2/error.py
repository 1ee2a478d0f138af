"""A module path of torchdata 0.9."""

from dataloader2.dataloader2 import PauseIteration

__all__ = ["PauseIteration"]
