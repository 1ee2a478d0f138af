"""Errors, warnings, checks of arguments, and trying again."""
