"""Selection among the items of a table, a container or a map-style dataset in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import Subset

from datapipes._core.base import label
from datapipes._core.context import ReadContext
from datapipes._core.index import Index
from datapipes._errors.checks import require
from datapipes._random.permutation import Places
from datapipes._samples.copying import shallow_copy
from datapipes._sources.selection import fields
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.selectable import Block, Chosen, Selectable
from datapipes._sources.tables import TableRows, is_instance
from datapipes._torch_shim import TorchIterDataPipe, derives

T_co = TypeVar("T_co", covariant=True)


class SelectableWrapper(Selectable[T_co]):
    """A base of `IterableWrapper`. Its selections wrap the chosen items, so nothing else has to know."""

    iterable: Any

    def _own_index(self) -> Index:
        index = None if derives(self.iterable, TorchIterDataPipe) else self._indexed(ReadContext())
        if index is None:
            raise TypeError(
                f"{label(self)} wraps no table, list or map-style dataset, so its items cannot be looked up "
                "or selected. Use filter(), or wrap a list of them."
            )
        return index

    def _whole_index(self, ctx: ReadContext) -> Index:
        return self._own_index()

    def _field_names(self) -> Iterator[str]:
        table = self._arrow_table(None)
        return super()._field_names() if table is None else fields.schema_names(table.schema)

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        if (table := self._arrow_table(names)) is None:
            return super()._blocks(names, places, condition)
        fields.check_known(label(self), names, fields.schema_names(table.schema))
        return iter([(0, fields.project(table, names))])

    def _arrow_table(self, names: list[str] | None) -> Any:
        """The wrapped data as an Arrow table with at least these columns, if that needs no reading by row."""
        arrow, data = require("pyarrow", "parquet"), self.iterable
        table: Any = data.table if isinstance(data, TableRows) else None
        if is_instance(table, "pandas", "DataFrame"):
            if names is None or not set(names) <= set(table.columns):
                return None
            try:
                return arrow.Table.from_pandas(table[names], preserve_index=False)
            except arrow.ArrowException:  # reading by row names the column
                return None
        whole: Any = data.dataset if type(data) is Subset else data
        if names and is_instance(whole, "datasets", "Dataset") and whole.format["type"] != "custom":
            wanted = {name: None for each in names for name in (each, each.partition(".")[0])}
            if kept := [name for name in whole.column_names if name in wanted]:  # which spares the decoding
                table = whole.select_columns(kept).with_format("arrow")[:]
                return table if whole is data else table.take(arrow.array(data.indices, arrow.int64()))
        return None if table is None else arrow.table(table)

    def _with_places(self, places: Places) -> Any:
        twin, data = shallow_copy(self), self.iterable
        if isinstance(data, TableRows):
            twin.iterable = TableRows(data.table.take(places), [*data.chosen, Chosen(places).digest])
        elif isinstance(data, list | tuple):
            twin.iterable = [data[place] for place in places.tolist()]
        else:
            twin.iterable = Subset(data, places.tolist())
        return twin
