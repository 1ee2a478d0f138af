"""The outside of every saved state: a format version, and values that are each one string, "checksum:JSON".

`torch.distributed.checkpoint` stores a string whole, while it would take a nested dict apart and fit it to
the shape of a fresh loader's state. It also wants the very keys of a fresh state, so a new format version
must not add or drop any.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from zlib import crc32

to_json = json.JSONEncoder(separators=(",", ":")).encode

# A key that only that class's states have.
_SAVED_BY = {
    "position": "DataLoader2",
    "data_loader": "DataLoader",
    "_num_yielded": "StatefulDataLoader",
    "_snapshot": "StatefulDataLoader",
}


def sealed(text: str) -> str:
    return f"{crc32(text.encode()):08x}:{text}"


def seal(value: Any) -> str:
    return sealed(to_json(value))


def damaged(why: str) -> ValueError:
    return ValueError(f"The loader state is damaged: {why}. Load an earlier checkpoint.")


def check_version(what: str, version: Any, newest: int) -> None:
    if type(version) is int and version > newest:
        raise ValueError(
            f"{what} has format version {version}, and this release reads up to {newest}. "
            "Upgrade dataloader2."
        )


def saved_by(state: Mapping[str, Any]) -> str | None:
    return next((name for key, name in _SAVED_BY.items() if key in state), None)


@dataclass(frozen=True)
class Envelope:
    """The states of one class: the version that is written, and the keys beside "format_version"."""

    owner: str
    version: int
    keys: tuple[str, ...]

    def close(self, *values: str) -> dict[str, Any]:
        """A state of these sealed values."""
        return {"format_version": self.version, **dict(zip(self.keys, values, strict=True))}

    @contextmanager
    def open(self, state: Any) -> Iterator[list[Any]]:
        """Gives the version and the values. If the block finds them of the wrong shape, they are damaged."""
        if not isinstance(state, Mapping):
            raise TypeError(f"Expected what {self.owner}.state_dict() returned, got {state!r:.100}.")
        if "format_version" not in state and isinstance(state.get("serialized_datapipe"), bytes):
            raise ValueError(
                "This state was saved by torchdata. It is a pickle and holds no position, so it is not "
                "loaded. Build the pipeline again and call loader.set_epoch(epoch)."
            )
        if (other := saved_by(state)) not in (None, self.owner):
            raise ValueError(
                f"This state was saved by {other}, and only that class can continue it. Finish the run with "
                "it, or start at an epoch with set_epoch()."
            )
        version = state.get("format_version")
        check_version("The state", version, self.version)
        if set(state) != {"format_version", *self.keys} or type(version) is not int or version < 1:
            raise damaged(f"it has the keys {list(state)!r:.300} and format version {version!r:.20}")
        try:
            yield [version, *(_unseal(state, key) for key in self.keys)]
        except (TypeError, KeyError, AttributeError, json.JSONDecodeError) as error:
            raise damaged(f"a part has the wrong shape ({error!r})") from error


def _unseal(state: Mapping[str, Any], key: str) -> Any:
    checksum, _, text = state[key].partition(":") if isinstance(state[key], str) else ("", "", "")
    if checksum != f"{crc32(text.encode(errors='replace')):08x}":
        raise damaged(f"its {key!r} does not match its checksum")
    return json.loads(text)
