"""Whether stages that are built from now on give torchdata 0.9's results where ours differ.

Only `dataloader2.compat.install()` switches it on, for the whole process. A stage reads it once, in its
constructor, so a pipeline keeps its meaning afterwards and in every worker.
"""

enabled = False


def applies() -> bool:
    return enabled
