"""A module path of torchdata 0.9."""

from dataloader2.adapter import ShuffleSpec

__all__ = ["ShuffleSpec"]
