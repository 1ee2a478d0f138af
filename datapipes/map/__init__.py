"""Pipes that are looked up by index."""

from datapipes._core.pipe import MapDataPipe

__all__ = ["MapDataPipe"]
