"""Stages that change each item."""
