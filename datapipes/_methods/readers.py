"""Method forms of the stages that list, open and parse files."""

from __future__ import annotations


class ReaderMethods:
    """Mixed into `IterDataPipe`."""
