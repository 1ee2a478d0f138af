"""Only a pass that is known to be shuffled may drop samples without being asked to."""

import pytest
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from datapipes._stages.order.stability import is_shuffled
from datapipes.iter import IterableWrapper


@pytest.mark.parametrize("shuffle", [False, True])
def test_samplers_and_stages(shuffle):
    sampler = (RandomSampler if shuffle else SequentialSampler)(range(4))
    for source in sampler, BatchSampler(sampler, 2, False), DistributedSampler(range(4), 1, 0, shuffle):
        assert is_shuffled(IterableWrapper(source).random_map(max)) is shuffle
    assert is_shuffled(IterableWrapper(range(4)).shuffle().set_shuffle(shuffle)) is shuffle


@pytest.mark.slow
def test_a_hugging_face_stream_takes_an_epoch_whether_or_not_it_shuffles():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"n": range(4)}).to_iterable_dataset()
    assert not is_shuffled(IterableWrapper(stream.map(dict)))
    assert is_shuffled(IterableWrapper(stream.shuffle(0).map(dict)))
