"""Stages that reorder, split or count a stream."""
