"""What the data is: composable pipes that know nothing of processes or ranks."""

from datapipes import iter as iter
from datapipes import map as map
from datapipes import utils
from datapipes._core.declared import no_global_draws
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.group_stage import GroupStage
from datapipes._core.item_stage import ItemStage
from datapipes._core.pipe import functional_datapipe
from datapipes._sources.describing import DatasetInfo
from datapipes._sources.indexed.source import Source
from datapipes._torch_shim import DataChunk
from datapipes._torchdata.old_modules import add_old_modules as _add_old_modules

# Without `iter` and `map`, with which `import *` would replace Python's own.
__all__ = [
    "DataChunk",
    "DatasetInfo",
    "ExpandStage",
    "GroupStage",
    "ItemStage",
    "Source",
    "functional_datapipe",
    "no_global_draws",
    "utils",
]

_add_old_modules(__name__)
