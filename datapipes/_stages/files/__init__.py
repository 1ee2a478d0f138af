"""Stages that open, parse and write files."""
