"""Stages that reshape, group, branch and mix items."""

__all__: list[str] = []
