"""Stages with several inputs or outputs."""
