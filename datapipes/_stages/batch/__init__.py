"""Stages that make batches."""
