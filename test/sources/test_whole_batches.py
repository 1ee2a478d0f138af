"""A batch that is taken from columns is what torch's default_collate makes of its rows."""

import datetime
import decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conformance import check_promises
from ranks import run_ranks
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from dataloader2 import DataLoader2, DistributedReadingService, MultiProcessingReadingService
from datapipes._core.meters import Meter
from datapipes.iter import IterableWrapper
from datapipes.map import SequenceWrapper

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
ROWS = 23


def identical(left, right):
    """Stricter than equality: every container has the same type, and every tensor the same dtype."""
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return (
            left.dtype == right.dtype
            and left.shape == right.shape
            and str(left.tolist()) == str(right.tolist())
        )
    if isinstance(left, dict):
        return list(left) == list(right) and identical(list(left.values()), list(right.values()))
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(identical, left, right))
    return left == right


def grid(dtype, *shape):
    return torch.arange(ROWS * int(np.prod(shape))).reshape(ROWS, *shape).to(dtype)


def pairs():
    return TensorDataset(grid(torch.float32, 3), grid(torch.int64))


COLUMNS = {
    "small": np.arange(ROWS, dtype=np.int8),
    "unsigned": np.arange(ROWS, dtype=np.uint64),
    "single": np.linspace(0, 1, ROWS, dtype=np.float32),
    "flag": np.arange(ROWS) % 3 == 0,
    "text": [f"row {n}" for n in range(ROWS)],
}
NESTED = {"ids": [[n, n + 1] for n in range(ROWS)], "meta": [{"a": n, "b": str(n)} for n in range(ROWS)]}
NUMBERS = {name: values for name, values in COLUMNS.items() if name != "text"}


def frame():
    more = {"kind": pd.Categorical(["a", "b"] * 11 + ["a"]), "gap": [np.nan, *range(ROWS - 1)]}
    return pd.DataFrame({**COLUMNS, **NESTED, **more, "masked": pd.array(range(ROWS), "Int32")}).iloc[::-1]


def table():
    return pa.table(
        {**COLUMNS, **NESTED, "bytes": [b"x"] * ROWS, "kind": pa.array(COLUMNS["text"]).dictionary_encode()}
    )


def hub(columns=COLUMNS):
    return datasets.Dataset.from_dict(columns)


def memory_map(folder):
    np.arange(ROWS * 4, dtype=np.int16).tofile(folder / "map")
    return np.memmap(folder / "map", np.int16, "r", shape=(ROWS, 4))


GATHERED = {
    "tensor": lambda _: grid(torch.float32, 2, 3),
    "large rows": lambda _: grid(torch.int32, 4000),
    "scalars": lambda _: grid(torch.uint8),
    "bfloat16": lambda _: grid(torch.bfloat16, 2),
    "transposed": lambda _: grid(torch.int64, 2, 3).transpose(1, 2),
    "array": lambda _: grid(torch.float16, 3).numpy(),
    "array of scalars": lambda _: grid(torch.float32).numpy(),
    "reversed array": lambda _: grid(torch.int32, 3).numpy()[::-1],
    "booleans": lambda _: COLUMNS["flag"],
    "memory map": memory_map,
    "TensorDataset": lambda _: pairs(),
    "Subset": lambda _: Subset(Subset(pairs(), range(2, 22)), [9, 3, 3, 0, 19, 7, 1]),
    "Subset by a tensor": lambda _: Subset(pairs(), torch.arange(ROWS).flip(0)),
    "ConcatDataset": lambda _: ConcatDataset([pairs(), Subset(pairs(), range(5)), pairs()]),
    "StackDataset": lambda _: StackDataset(x=pairs(), y=TensorDataset(grid(torch.int8))),
    "map-style": lambda _: (
        SequenceWrapper(pairs()).zip(grid(torch.int8)).concat(SequenceWrapper(pairs()).zip(grid(torch.int8)))
    ),
    "DataFrame": lambda _: frame(),
    "Table": lambda _: table(),
    "Table in chunks": lambda _: pa.concat_tables([table().slice(0, 9), table().slice(9)]),
    "RecordBatch": lambda _: table().to_batches()[0].slice(2),
    "Hugging Face": lambda _: hub(),
    "shuffled, some columns": lambda _: hub().shuffle(seed=0).with_format(None, columns=["text", "small"]),
    "torch format": lambda _: hub(NUMBERS).with_format("torch"),
    "nested, torch format": lambda _: hub({**COLUMNS, **NESTED}).with_format("torch"),
    "numpy format": lambda _: hub().remove_columns("unsigned").with_format("numpy"),
    "transform": lambda _: hub().with_transform(lambda batch: {"twice": [2 * n for n in batch["small"]]}),
}


def rows_of(data):
    if isinstance(data, pd.DataFrame):
        return data.to_dict("records")
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data.to_pylist()
    if isinstance(data, datasets.Dataset):  # as torch's loader asks for them
        return data.__getitems__(range(len(data)))
    return [data[index] for index in range(len(data))]


def by_torch(rows, shape=lambda pipe: pipe.shuffle().sharding_filter().batch(5)):
    numbers = DataLoader2(shape(IterableWrapper(range(len(rows)))), seed=0)
    return [default_collate([rows[number] for number in batch]) for batch in numbers]


@pytest.fixture
def gathered(monkeypatch):
    """Notes for each attempt in this process whether it gave a batch."""
    found, timed = [], Meter.timed_batches

    def spy(meter, fetch):
        def noted(*arguments):
            found.append(False)  # stays if it raises
            place, batch = len(found) - 1, fetch(*arguments)
            found[place] = batch is not None
            return batch

        return timed(meter, noted)

    monkeypatch.setattr(Meter, "timed_batches", spy)
    return found


@pytest.mark.parametrize("name", GATHERED)
def test_whole_batches_equal_collated_rows(name, tmp_path, gathered):
    data = GATHERED[name](tmp_path)
    pipe = IterableWrapper(data).shuffle().sharding_filter().batch(5).collate()
    wanted = by_torch(rows_of(data))
    assert identical(list(DataLoader2(pipe, seed=0)), wanted)
    assert gathered and all(gathered)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(1, "fork"), seed=0) as loader:
        assert identical(list(loader), wanted)


class Doubling(TensorDataset):
    def __getitem__(self, index):
        return 2 * self.tensors[0][index]


@pytest.mark.parametrize(
    "data",
    [
        Doubling(grid(torch.int64)),
        Subset(Doubling(grid(torch.int64)), range(9)),
        Subset(pairs(), [-1, -2, 3]),
        ConcatDataset([TensorDataset(grid(torch.int8)), TensorDataset(grid(torch.float32))]),
        np.array(COLUMNS["text"]),
        grid(torch.float32, 2).requires_grad_(),
    ],
)
def test_what_cannot_be_gathered_is_read_by_row(data):
    pipe = IterableWrapper(data).shuffle().sharding_filter().batch(5).collate()
    assert identical(list(DataLoader2(pipe, seed=0)), by_torch(rows_of(data)))


def test_rules_that_the_user_has_taught_torch_hold(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, collate_fn_map: len(batch))
    assert list(DataLoader2(IterableWrapper(grid(torch.int8)).batch(20).collate())) == [20, 3]


def test_stages_that_only_move_rows_keep_whole_batches(gathered):
    def shape(left, right):
        part = left.random_split({"a": 3, "b": 1}, seed=1, target="a")
        both = part.zip(right).concat(left.zip(right)).shuffle().cycle(2).header(61)
        return both.sharding_filter().batch(4, drop_last=True).collate()

    loader = DataLoader2(shape(IterableWrapper(table()), IterableWrapper(pairs())).map(tuple), seed=0)
    got = list(loader)
    assert (
        gathered
        and all(gathered)
        and (loader.stats().dropped, loader.stats().stages[-2].items_out) == (1, 15)
    )
    by_row = shape(IterableWrapper(table().to_pylist()), IterableWrapper(rows_of(pairs())))
    assert identical(got, list(DataLoader2(by_row.map(tuple), seed=0)))


@pytest.mark.slow
def test_the_promises_hold():
    for data in pairs(), frame().drop(columns="gap"):
        check_promises(lambda: IterableWrapper(data).shuffle().sharding_filter().batch(6).collate(), epochs=1)  # noqa: B023


@pytest.mark.slow
def test_ranks_that_split_a_batch_gather_their_parts():
    def read(rank):
        pipe = IterableWrapper(grid(torch.int64)).sharding_filter().batch(5).collate()
        service = DistributedReadingService(20, ranks_per_replica=2, split=True)
        return [batch.tolist() for batch in DataLoader2(pipe, reading_service=service, seed=0)]

    assert run_ranks(read, 2) == [
        [part.tensor_split(2)[rank].tolist() for part in grid(torch.int64).split(5)] for rank in range(2)
    ]


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table])
@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, None, 3], "Int64"),
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        [decimal.Decimal(1)] * 3,
        [[1], [2, 3], []],
        np.array([1, 2**63, 3], np.uint64),
    ],
)
def test_a_column_that_cannot_be_collated_is_named(make, values):
    source = IterableWrapper(data := make({"fine": [1, 2, 3], "odd": values}))
    assert identical(list(source), rows_of(data))
    with pytest.raises(Exception) as raised:
        list(DataLoader2(source.batch(3).collate()))
    assert "field 'odd' cannot be collated" in " ".join(raised.value.__notes__)


@pytest.mark.parametrize("make", [frame, table])
def test_a_table_gives_rows_wherever_it_is_taken(make):
    data = make()
    for rows in (
        IterableWrapper(data),
        DataLoader2(data),
        SequenceWrapper(data),
        SequenceWrapper(data).shuffle().set_shuffle(False),
    ):
        assert str(list(rows)) == str(rows_of(data))
    assert (
        SequenceWrapper(data)[-1]["text"] == rows_of(data)[-1]["text"]
        and SequenceWrapper(data).sequence is data
    )
    with pytest.raises(TypeError, match="looked up by row number, got 'text'"):
        SequenceWrapper(data)["text"]


def test_a_repeated_column_name_is_refused():
    with pytest.raises(ValueError, match="repeats the column name 'a'"):
        IterableWrapper(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_changing_a_row_leaves_the_frame_alone():
    data = frame()
    for row in IterableWrapper(data):
        row["ids"].clear()
    assert all(data["ids"].map(len) == 2)


def test_a_state_is_refused_for_a_table_in_another_order():
    loader = DataLoader2(frame())
    next(iter(loader))
    with pytest.raises(ValueError, match="other data"):
        DataLoader2(frame().iloc[::-1]).load_state_dict(loader.state_dict())
