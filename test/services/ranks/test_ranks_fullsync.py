"""`fullsync`, with and without the distributed service."""

import pickle

import pytest
import torch.distributed as dist
from rank_helpers import error_of, heard, load, numbers, steps, train_step
from ranks import run_ranks
from torch.utils.data import DataLoader

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import FullSync, IterableWrapper
from datapipes.iter.util.distributed import PrefetchTimeoutError


def test_all_ranks_stop_with_the_shortest():
    def job(rank):
        pipe = IterableWrapper(range(5 - rank)).map(abs).fullsync(20)
        workers = MultiProcessingReadingService(1, "fork")
        readers = [pipe, pipe.prefetch(2), DataLoader2(pipe), DataLoader2(pipe, reading_service=workers)]
        with heard():
            for reader in readers:
                for _ in range(2):
                    assert [(number, train_step()) for number in reader] == [(n, None) for n in range(3)]
                    assert next(iter(reader)) == 0
            loader = DataLoader2(pipe)
            next(iter(loader))
            loader.load_state_dict(loader.state_dict())
            assert list(loader) == [1, 2]
        assert list(zip(pipe, pipe)) == [(0, 0), (1, 1), (2, 2)]
        assert list(DataLoader(numbers(8).fullsync(20), batch_size=None)) == [rank, rank + 3]

        errors = [error_of(list, IterableWrapper([1, rank - 1]).map(lambda n: 1 / n).fullsync(20))]
        in_worker = DataLoader(pipe, num_workers=1, multiprocessing_context="fork")
        errors.append(error_of(list, in_worker))
        errors.append(error_of(list, FullSync(range(3), 0.3)) if rank == 0 else None)
        dist.barrier()
        return errors, steps(load(numbers(4).batch(1).fullsync(), uneven="pad"))

    errors, padded = zip(*run_ranks(job, 3))
    assert ["rank 1 raised" in each[0] for each in errors] == [True, False, True]
    assert errors[1][0].startswith("ZeroDivisionError")
    assert all("IterableWrapper(loader).fullsync()" in each[1] for each in errors)
    assert errors[0][2].startswith("PrefetchTimeoutError: fullsync waited 0.3 s")
    assert padded[:2] == ([([0], False), ([3], False)], [([1], False), ([1], True)])


def test_in_one_process():
    pipe = IterableWrapper(range(3)).fullsync()
    assert (list(pipe), len(pipe), pipe.is_replicable()) == ([0, 1, 2], 3, False)
    assert pickle.loads(pickle.dumps(PrefetchTimeoutError(7))).timeout == 7
    with pytest.raises(ValueError, match="positive number of seconds, got 0"):
        pipe.fullsync(0)
