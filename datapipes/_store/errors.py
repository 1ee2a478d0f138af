"""The errors for a file that is damaged or too large."""

from __future__ import annotations

from typing import Any


def unreadable(name: str, reason: object) -> OSError:
    return OSError(f"Cannot read {name!r}: {str(reason).rstrip('.')}. Fetch or write the file again.")


def too_long(what: str, name: Any, max_size: int) -> ValueError:
    return ValueError(
        f"{what} of {name} is longer than max_size={max_size}. If it is right, raise max_size=."
    )


def too_large(what: str, limit: int, argument: str = "max_size") -> ValueError:
    return ValueError(
        f"{what} takes more than the limit of {limit:,} bytes. If it is right, raise {argument}=."
    )
