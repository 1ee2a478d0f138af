"""Filters in pyarrow's spelling."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from datapipes._errors.checks import require
from datapipes._random.permutation import Places

_OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", "in", "not in")


def _is_test(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 3 and isinstance(value[0], str)


class Condition:
    """An expression; or tests that must all hold; or lists of such tests, of which one must."""

    def __init__(self, filters: Any) -> None:
        self._names: list[str] | None = None
        if isinstance(filters, require("pyarrow.compute", "parquet").Expression):
            self.expression = filters
            if "FieldPath(" in str(filters):
                raise ValueError(f"where() takes columns by name and not by number, got {filters}.")
        else:
            alternatives = _alternatives(filters)
            self._names = list(dict.fromkeys(test[0] for tests in alternatives for test in tests))
            self.expression = require("pyarrow.parquet", "parquet").filters_to_expression(alternatives)
        self.key = pickle.dumps(self.expression)  # its text leaves out the middle of a long list

    def __str__(self) -> str:
        return " ".join(str(self.expression).split())[:300]

    def names(self, known: Callable[[], Iterable[str]]) -> list[str]:
        """The columns to read. An expression does not list its own, so take the `known` ones in its text."""
        if self._names is not None:
            return self._names
        text, names = str(self.expression), list(dict.fromkeys(known()))
        found = [name for name in names if re.search(rf"(?<![\w\"]){re.escape(name)}(?![\w\"])", text)]
        return found or names[:1]

    def passing(self, table: Any, explain: Callable[[], str], type_fix: str) -> Places:
        """The rows of a table that pass. `explain` says which columns the source has."""
        arrow, acero = require("pyarrow", "parquet"), require("pyarrow.acero", "parquet")
        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([self.expression])),
        ]
        try:
            mask = acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)
            if not arrow.types.is_boolean(mask.type):
                raise arrow.ArrowTypeError(f"it gives {mask.type} values, and not true or false")
        except arrow.ArrowException as error:
            types = ", ".join(f"{field.name!r} holds {field.type}" for field in table.schema)
            why = str(error).partition("\n")[0]
            if isinstance(error, arrow.ArrowNotImplementedError):  # "no kernel matching input types"
                why = "the types do not fit"
            fix = explain() if why.startswith("No match") else type_fix
            raise ValueError(f"Cannot apply the filter {self}: {why}. {types}. {fix}") from error
        mask = mask.combine_chunks()  # pyarrow 25 crashes on one without chunks
        return np.asarray(require("pyarrow.compute", "parquet").indices_nonzero(mask)).view(np.int64)


def _alternatives(filters: Any) -> list[list[tuple[Any, ...]]]:
    listed = filters if isinstance(filters, list | tuple) and not _is_test(filters) else [filters]
    alternatives = [listed] if all(map(_is_test, listed)) else listed
    for tests in alternatives:
        if not (isinstance(tests, list | tuple) and tests and all(map(_is_test, tests))):
            raise TypeError(
                "where() takes tests such as [('lang', '==', 'en'), ('score', '>', 3)], or a pyarrow "
                f"expression, got {filters!r:.100}. For a function use filter(), and for a mask select()."
            )
        for name, operator, value in tests:
            if operator not in _OPERATORS:
                raise ValueError(f"The test of {name!r} needs one of {_OPERATORS}, got {operator!r}.")
            several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
            if several != operator.endswith("in"):
                wanted = "one value" if several else "a list of values"
                raise TypeError(f"The test {name!r} {operator} needs {wanted}, got {value!r:.100}.")
            if value is None:
                raise ValueError(
                    f"No value passes {name!r} {operator} None. Pass pyarrow.compute.field({name!r})"
                    ".is_valid(), or .is_null()."
                )
    return [list(map(tuple, tests)) for tests in alternatives]
