"""`dataloader2.DataLoader`: torch's arguments and torch's order, on the engine's workers.

torch's loader has no graph to plan, so this layer only says what the workers do and in which order. The
processes, their replacement, the transport and the collation are the engine's. From the top down:

- `loader`: the class and its iterator. `run`: its epochs and seeds. `saved` and `checks`: its state.
- `passes` and `worker_passes`: one epoch. `workers`: the link to the pool, and `pinning`.
- `fetching`: what makes a batch, here or in a `torch_worker`.
- `keys`: the batches of indices that were read from a sampler and are not delivered yet.
  `orders` makes those of the two default samplers quickly.
- `stream`: one pass over a sampler or an `IterableDataset`, and how to get back to a place in it.
- `memory` and `draws`: what decides such a pass: the object's own attributes, and the global generators.
"""
