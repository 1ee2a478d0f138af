"""A job for torchrun, which saves after each step. Arguments: a folder, and a step to kill rank 1 at."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from rank_helpers import load, shuffled, wanted, with_draw


def build():
    return shuffled().sharding_filter().random_map(with_draw).filter(wanted).batch(2)


def main(folder, last_step):
    dist.init_process_group("gloo")
    checkpoint, trained = folder / "checkpoint.pt", []
    with load(build(), workers=1, seed=None, uneven="pad") as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint, weights_only=True)
            loader.load_state_dict(saved["loader"])
            trained = saved["trained"]
        for step, batch in enumerate(loader):
            if step == last_step and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            batches = [None] * dist.get_world_size()
            dist.all_gather_object(batches, [] if loader.is_padding else list(batch))
            trained += [sample for batch in batches for sample in batch]
            if dist.get_rank() == 0:
                torch.save({"loader": loader.state_dict(), "trained": trained}, folder / "next.pt")
                os.replace(folder / "next.pt", checkpoint)
            dist.barrier()
    if dist.get_rank() == 0:
        (folder / "result.json").write_text(json.dumps([loader.initial_seed, trained]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else None)
