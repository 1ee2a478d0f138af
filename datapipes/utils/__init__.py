"""Helpers around pipes."""
