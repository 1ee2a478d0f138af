"""What the data is: composable pipes that know nothing of processes or ranks."""

from datapipes import iter, map, utils
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.group_stage import GroupStage
from datapipes._core.item_stage import ItemStage
from datapipes._core.pipe import functional_datapipe
from datapipes._util.torch_shim import DataChunk

__all__ = [
    "DataChunk",
    "ExpandStage",
    "GroupStage",
    "ItemStage",
    "functional_datapipe",
    "iter",
    "map",
    "utils",
]
