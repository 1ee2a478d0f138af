"""What the fork server of ranks.py imports once, to save each rank seconds."""

import gc

import cloudpickle  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # optimizers and DDP import it
import torch.distributed.checkpoint  # noqa: F401

import dataloader2  # noqa: F401

gc.freeze()  # or each rank's first full collection would copy the pages of all these
