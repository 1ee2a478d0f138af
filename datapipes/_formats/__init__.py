"""File formats, as functions of bytes and streams. No pipes."""
