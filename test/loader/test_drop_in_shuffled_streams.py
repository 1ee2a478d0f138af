"""A shuffled Hugging Face stream resumes exactly, although its own state lacks its buffer."""

import pytest

from dataloader2 import DataLoader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_the_samples_in_the_buffer_are_not_lost(workers):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(4)
        return DataLoader(stream.shuffle(0, buffer_size=5).map(dict), 3, num_workers=workers)

    loader, resumed = make(), make()
    loader.set_epoch(1)
    steps = [(batch["n"].tolist(), loader.state_dict()) for batch in loader]
    resumed.load_state_dict(steps[2][1])
    assert [batch["n"].tolist() for batch in resumed] == [batch for batch, _ in steps[3:]]
