"""Decides how a pipeline runs, from its stages' traits alone, and records what it decided."""
