"""Streams, local files, downloads and atomic writes. No pipes."""
