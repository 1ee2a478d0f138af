"""Stages that list, open and parse files."""

__all__: list[str] = []
