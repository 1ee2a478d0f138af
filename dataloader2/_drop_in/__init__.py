"""`dataloader2.DataLoader`: torch's arguments and torch's order, on the engine's workers.

torch's loader has no graph to plan, so this layer only says what the workers do and in which order. The
epochs, the state's envelope, the scheduler, the processes and the collation are shared with `DataLoader2`.
From the top down:

- `loader`: the class and its iterator. `arguments`: what it was given.
- `driver`: how each epoch starts, is saved and is loaded. `saved`: that state. `seeds`: the epoch's seeds.
- `passes` and `worker_passes`: one epoch. `workers`: the link to the pool.
- `fetching`: what makes a batch, here or in a `torch_worker`.
- `stream`: one pass over a sampler's `keys` or an `IterableDataset`, and how to get back to a place in it: by
  the `source`'s own state, or by a replay with the same `draws` from the global generators.
"""
