"""A state of the first release finishes its epoch, although these stages now give more items.

The fixture holds, for each pipeline, that release's state after two outputs and the outputs that followed.
"""

import json
from pathlib import Path

import pytest

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

DOCUMENTS = IterableWrapper([[n] * (1 + n % 7) for n in range(1, 16)])


def ids(row):
    return row["input_ids"].tolist()


PIPELINES = {
    "pack_indexed, then a shuffle": DOCUMENTS.pack_indexed(8).shuffle().sharding_filter().map(ids),
    "pack, then a shuffle": DOCUMENTS.sharding_filter().pack(8).shuffle().map(ids),
    "max_token_bucketize": DOCUMENTS.sharding_filter().max_token_bucketize(6, shuffle=True).map(list),
}


@pytest.mark.filterwarnings("ignore:shuffle")
@pytest.mark.parametrize("name", PIPELINES)
def test_the_epoch_ends_as_it_would_have_and_the_next_loses_nothing(name):
    stored = json.loads((Path(__file__).parent / "fixtures/last_rows.json").read_text())[name]
    first, second = DataLoader2(PIPELINES[name]), DataLoader2(PIPELINES[name])
    first.load_state_dict(stored["state"])
    one = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [one, *second] == stored["rest"]
    assert len(list(second)) > 2 + len(stored["rest"])
