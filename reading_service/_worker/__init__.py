"""Runs the body of a pipeline: the same code in every kind of worker and in the training process."""
