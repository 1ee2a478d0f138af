"""Helpers that know nothing of pipes: errors, checks, copies, seeds and random generators."""
