"""Carries an exception to another process with its type, arguments, notes and traceback."""

from __future__ import annotations

import os
import pickle
import traceback
from contextlib import suppress
from typing import Any

from reading_service._protocol.pickling import dumps_by_value


class WorkerTraceback(Exception):
    """The cause of an error that was raised in a worker: its traceback there, as text."""


class RemoteError:
    """Holds an exception, and can be pickled whatever that exception is."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        if isinstance(error.__cause__, WorkerTraceback):
            text = str(error.__cause__)
        else:
            text = f"in process {os.getpid()}\n" + "".join(traceback.format_exception(error)).rstrip()
        attributes = {name: _part(value) for name, value in vars(error).items()}
        arguments = [_part(value) for value in error.args]
        summary = traceback.format_exception_only(error)[0].strip()
        return _arrive, (_dumps(error), _dumps(type(error)), arguments, attributes, summary, text)


def _dumps(value: Any) -> bytes | None:
    with suppress(Exception):
        return dumps_by_value(value, {})
    return None


def _part(value: Any) -> tuple[bytes | None, str]:
    """A value, and the text that stands in for it if it cannot make the trip."""
    with suppress(Exception):
        return _dumps(value), repr(value)
    return _dumps(value), object.__repr__(value)


def _loads(blob: bytes | None, default: Any = None) -> Any:
    with suppress(Exception):
        return default if blob is None else pickle.loads(blob)
    return default


def _arrive(whole: Any, kind: Any, arguments: Any, attributes: Any, summary: str, text: str) -> RemoteError:
    error, kind = _loads(whole), _loads(kind)
    args = tuple(_loads(blob, spelt) for blob, spelt in arguments)
    try:
        if type(error) is not kind:  # its constructor does not take its own `args`
            error = kind.__new__(kind)
        # A constructor that formats its message has done so twice.
        BaseException.__setattr__(error, "args", args)
    except Exception:
        error = RuntimeError(summary)
    vars(error).update({name: _loads(*part) for name, part in attributes.items()})
    BaseException.__setattr__(error, "__cause__", WorkerTraceback(text))
    return RemoteError(error)
