"""Moves pipelines, batches and errors between processes."""
