"""Stages that have batches ready before the accelerator needs them."""
