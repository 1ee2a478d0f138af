"""The one retry loop."""

import pickle
import random

import numpy as np
import pytest
import torch

from datapipes._errors.retry import retry
from datapipes.iter import IterableWrapper


@pytest.fixture
def slept(monkeypatch):
    monkeypatch.setattr("datapipes._errors.retry.time.sleep", (seconds := []).append)
    return seconds


def failing(times, error=OSError):
    left = [error(number) for number in range(times)]

    def action(*arguments):
        if left:
            raise left.pop(0)
        return "done"

    return action


def test_pauses_double_up_to_a_limit_and_the_last_error_is_raised(slept):
    with pytest.raises(OSError, match=r"^5$") as caught:
        retry(failing(9), 5, pauses=(1, 4))
    assert caught.value.__context__ is None
    assert all(most / 2 <= took <= most for took, most in zip(slept, [1, 2, 4, 4, 4], strict=True))


def test_the_error_decides_whether_and_how_long_to_wait(slept):
    with pytest.raises(FileNotFoundError):
        retry(failing(1, FileNotFoundError), 3, lambda error: None)
    assert not slept
    assert retry(failing(1), 3, lambda error: 100) == "done"
    assert 100 < slept[0] < 101


def test_jitter_neither_follows_nor_moves_the_global_generators(slept):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    for _ in range(2):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        before = states()
        assert list(IterableWrapper([0]).map(failing(1), retries=1)) == ["done"]
        assert states() == before
    assert slept[0] != slept[1]
