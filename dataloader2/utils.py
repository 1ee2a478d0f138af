"""For users' own reading services that start their own workers and iterate a pipe in each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data.graph_settings import apply_sharding

from dataloader2.graph import list_dps, set_datapipes_seed, set_graph_random_seed, traverse_dps
from datapipes._core.graph import clone, walk
from datapipes._plan.points import idle_after_dispatch
from datapipes._random.global_rng import seed_all
from datapipes._torch_shim import SHARDING_PRIORITIES
from datapipes._torchdata.old_modules import add_old_modules
from datapipes.iter import Prefetcher
from reading_service._hooks import WorkerInfo, call_hook
from reading_service.seed_generator import SeedGenerator

__all__ = ["WorkerInfo", "process_init_fn", "process_reset_fn"]


def process_init_fn(
    datapipe: Any,
    worker_info: WorkerInfo,
    custom_init_fn: Callable[..., Any] | None = None,
    worker_prefetch_cnt: int = 0,
    dispatching_req_queue: Any = None,
    dispatching_res_queue: Any = None,
) -> Any:
    """Shard a worker's copy of a pipe, apply `custom_init_fn`, and add prefetching.

    >>> from datapipes.iter import IterableWrapper
    >>> list(process_init_fn(IterableWrapper(range(5)).sharding_filter(), WorkerInfo(2, 1)))
    [1, 3]
    """
    if dispatching_req_queue is not None or dispatching_res_queue is not None:
        raise ValueError(
            "There is no dispatching process to give queues to. Use MultiProcessingReadingService, which "
            "reads the head of sharding_round_robin_dispatch() in the training process."
        )
    if any(idle_after_dispatch(pipe) is not pipe for pipe in walk(datapipe)):  # torch refuses two points
        datapipe = clone(datapipe, idle_after_dispatch)
    apply_sharding(
        datapipe, worker_info.num_workers, worker_info.worker_id, SHARDING_PRIORITIES.MULTIPROCESSING
    )
    datapipe = call_hook(custom_init_fn, datapipe, worker_info)
    return Prefetcher(datapipe, worker_prefetch_cnt) if worker_prefetch_cnt else datapipe


def process_reset_fn(
    datapipe: Any,
    worker_info: WorkerInfo,
    seed_generator: SeedGenerator,
    distributed_shared_seed: bool = False,
    iter_reset_fn: Callable[[Any], Any] | None = None,
    custom_reset_fn: Callable[..., Any] | None = None,
) -> Any:
    """Seed a worker's global generators and its pipe for one epoch, then apply the two functions."""
    draw = seed_generator.generate_shared_seed if distributed_shared_seed else seed_generator.generate_seed
    seed_all(draw(), 0)
    if distributed_shared_seed:
        set_datapipes_seed(list_dps(traverse_dps(datapipe)), seed_generator, distributed_shared=True)
    else:
        set_graph_random_seed(datapipe, seed_generator)
    return call_hook(custom_reset_fn, call_hook(iter_reset_fn, datapipe), worker_info, seed_generator)


add_old_modules(__name__)
