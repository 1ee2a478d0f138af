"""The stage that reads TFRecord files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datapipes._core.base import unknown_length
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Failure
from datapipes._formats.limits import MAX_RECORD
from datapipes._formats.tfrecord import bad_record, decode_example, records
from datapipes._store.items import named_stream, opened

TFRecordExample = dict[str, Any]
TFRecordExampleSpec = Mapping[str, tuple[Sequence[int] | None, torch.dtype | None] | None]


def _shaped(value: Any, shape: Sequence[int] | None, dtype: Any, is_sequence: bool) -> Any:
    steps = value if is_sequence else [value]
    if any(isinstance(step, torch.Tensor) for step in steps) or isinstance(dtype, torch.dtype):
        if shape is None and not isinstance(dtype, torch.dtype):
            return value
        if any(isinstance(step, list) and step for step in steps):
            raise ValueError("it holds bytes, whose dtype is None")
        tensors = [torch.as_tensor(step) for step in steps]
        value = (torch.stack(tensors) if tensors else torch.empty(0)) if is_sequence else tensors[0]
        value = value if shape is None else value.reshape(tuple(shape))
        return value.to(dtype) if isinstance(dtype, torch.dtype) else value
    if shape is None:
        return value
    return np.array([part for step in steps for part in step], object).reshape(tuple(shape)).tolist()


class TFRecordLoader(ExpandStage[TFRecordExample]):
    r"""Yield a dict for each `Example` or `SequenceExample` in each `(name, stream)`, checksums verified.

    Numbers become tensors and strings lists of bytes. `spec` maps the keys to keep to `(shape, dtype)`,
    where either may be None. `on_error` skips one damaged record, or all that follow a damaged header.

    >>> record = bytes.fromhex("0e00000000000000c5e5693f0a0c0a0a0a017812051a030a010798993925")
    >>> list(TFRecordLoader([("a.tfrecord", record)], {"x": ((), torch.float32)}))
    [{'x': tensor(7.)}]
    """

    _stage_name = "load_from_tfrecord"
    _traits = Traits(Kind.EXPAND)
    _unit = "record"

    def __init__(
        self,
        datapipe: Any,
        spec: TFRecordExampleSpec | None = None,
        length: int = -1,
        *,
        max_size: int = MAX_RECORD,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        if spec is not None and not (
            isinstance(spec, Mapping)
            and all(
                form is None or (isinstance(form, tuple | list) and len(form) == 2) for form in spec.values()
            )
        ):
            raise TypeError(f"spec must map each key to (shape, dtype) or None, got {spec!r:.200}.")
        self.spec = spec
        self.length = at_least(-1, "length", length)
        self.max_size = at_least(1, "max_size", max_size)

    def __len__(self) -> int:
        if self.length < 0:
            raise unknown_length(self)
        return self.length

    def expand(self, item: Any) -> Iterator[Any]:
        name, stream = named_stream(item)
        with opened(stream) as source:
            for number, record in enumerate(records(name, source.file, self.max_size), 1):
                try:
                    example = record if isinstance(record, Failure) else self._example(record)
                except ValueError as error:
                    example = bad_record(name, number, error)
                yield example

    def _example(self, data: bytes) -> TFRecordExample:
        try:
            features, sequences = decode_example(data, self.spec)
        except ValueError as error:
            raise ValueError(f"it is no Example or SequenceExample, since {error}") from error
        if both := features.keys() & sequences.keys():
            raise ValueError(f"{min(both)!r} is both a feature and a feature list")
        example = {**features, **sequences}
        for key, form in (self.spec or {}).items():
            if key not in example:
                raise ValueError(f"it lacks {key!r}, which spec= asks for")
            try:
                example[key] = _shaped(example[key], *(form or (None, None)), key in sequences)
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"{key!r} does not fit {form} of spec=: {error}") from error
        return example
