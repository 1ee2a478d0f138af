"""Stages for sequences of tokens."""
