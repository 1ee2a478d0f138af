"""The stages that a pipeline starts with."""
