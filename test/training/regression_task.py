"""Linear regression whose gradient noise scale is known in closed form, and a clock that a test drives."""

import torch
from torch import nn

DIMENSIONS = 20
LABEL_NOISE = 2.0


def noise_scale(offset):
    """The exact value for weights at distance ``offset`` from the optimum, which is 0."""
    return DIMENSIONS + 1 + DIMENSIONS * LABEL_NOISE**2 / offset**2


def make_model(offset=1.0, dtype=torch.float64):
    model = nn.Linear(DIMENSIONS, 1, bias=False, dtype=dtype)
    nn.init.constant_(model.weight, offset / DIMENSIONS**0.5)
    return model


def make_samples(count, seed=0, dtype=torch.float64):
    """Each row is the inputs and then the label."""
    rows = torch.randn(count, DIMENSIONS + 1, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    rows[:, -1] *= LABEL_NOISE
    return rows


def endless_chunks(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from make_samples(64 * size, int(torch.randint(2**31, (), generator=generator))).split(size)


def loss_of(model, rows):
    return (model(rows[:, :-1]).squeeze(1) - rows[:, -1]).square().mean() / 2


class Clock:
    """Virtual time: a step costs ``fixed``, a micro-batch ``per_pass`` and a sample ``per_sample``."""

    def __init__(self, fixed=0.0, per_pass=0.0, per_sample=0.0):
        self.now, self.fixed, self.per_pass, self.per_sample = 0.0, fixed, per_pass, per_sample

    def __call__(self):
        return self.now


def train(adapt, model, optimizer, loader, clock=None, stop=lambda steps: False):
    """Run the documented loop, and return each step's plan and micro-batches."""
    clock = clock or Clock()
    history = []
    for step in adapt.steps(loader):
        optimizer.zero_grad()
        batches = []
        for batch in step:
            (loss_of(model, batch) * step.weight).backward()
            clock.now += clock.per_pass + clock.per_sample * len(batch)
            batches.append(batch)
        optimizer.step()
        clock.now += clock.fixed
        history.append((adapt.plan, batches))
        if stop(len(history)):
            break
    return history
