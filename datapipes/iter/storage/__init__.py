"""Stages for archives, remote stores, caches and writing."""

__all__: list[str] = []
