"""Stages that make batches of a stream's items that are alike: by rank in a sort, or by size."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

from datapipes._core.base import length_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from datapipes._core.group_stage import Feed, GroupStage
from datapipes._core.item_stage import ItemStage
from datapipes._core.seeded import Shuffling
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._random.permutation import shuffled
from datapipes._random.seeds import derive
from datapipes._stages import old_behaviour
from datapipes._torch_shim import DataChunk

# A buffer that always gives its shortest item silts up with long ones and stops sorting. Emptying it after
# so many buffers' worth of input (at least the second number of items) cures that and bounds a resume.
_BUFFERS_PER_ROUND, _SHORTEST_ROUND = 4, 1000


def _reordered(items: Any, key: int) -> list[Any]:
    return [items[place] for place in shuffled(len(items), key).tolist()]


def _chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class InBatchShuffler(Shuffling, ItemStage[Any]):
    """Shuffle the items inside each batch. The batches keep their order.

    >>> [sorted(batch) for batch in InBatchShuffler([[1, 2, 3], [4, 5]])]
    [[1, 2, 3], [4, 5]]
    """

    _stage_name = "in_batch_shuffle"
    _traits = Traits(Kind.ITEM, takes_rng=True)

    def __init__(self, datapipe: Any) -> None:
        super().__init__(datapipe)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        return self._shuffle

    def _shuffle(self, batch: Any, rng: np.random.Generator) -> Any:
        if not isinstance(batch, list | tuple):
            raise TypeError(
                f"in_batch_shuffle() needs lists, got {type(batch).__name__}. "
                "Put it after batch() and before collate()."
            )
        return DataChunk(_reordered(batch, int(rng.bit_generator.random_raw()))) if self._enabled else batch


class BucketBatcher(Shuffling, GroupStage[Any]):
    """Make batches of similar items, such as texts of about one length.

    A pool of `bucket_num` buckets, each of `batch_num` batches, is shuffled. `sort_key` is given each bucket
    as a list and returns it sorted. The pool's batches then come in a random order. Only one batch of a
    pass can be short. `use_in_batch_shuffle` has an effect only after `dataloader2.compat.install()`.

    >>> sorted(BucketBatcher([5, 1, 4, 2], 2, sort_key=sorted))
    [[1, 2], [4, 5]]
    """

    _stage_name = "bucketbatch"
    _old_mixing: int | None = None  # for torchdata 0.9's order: how many sorted batches are shuffled together

    def __init__(
        self,
        datapipe: Any,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[list[Any]], Iterable[Any]] | None = None,
        use_in_batch_shuffle: bool = True,
    ) -> None:
        super().__init__(datapipe)
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.drop_last = drop_last
        self.batch_num = at_least(1, "batch_num", batch_num)
        self.bucket_num = at_least(1, "bucket_num", bucket_num)
        self.sort_key = None if sort_key is None else check_callable("sort_key", sort_key)
        self._traits = Traits(Kind.GROUP, user_code=sort_key is not None)
        if old_behaviour.applies() and sort_key is not None:
            self._old_mixing = bucket_num if use_in_batch_shuffle else batch_size * batch_num

    def _detail(self) -> str:
        return str(self.batch_size)

    def _settings(self) -> list[Any]:
        old = [] if self._old_mixing is None else [f"torchdata 0.9's order, in runs of {self._old_mixing}"]
        return [
            self.batch_size,
            bool(self.drop_last),
            self.batch_num,
            self.bucket_num,
            bool(self._enabled),
            *old,
        ]

    def __len__(self) -> int:
        full, rest = divmod(length_of(self.datapipe), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def group(self, feed: Feed) -> Iterable[Any]:
        bucket_size = self.batch_size * self.batch_num
        pool = feed.take(bucket_size * self.bucket_num)
        if self._old_mixing is not None:
            return map(DataChunk, self._as_in_torchdata(feed, pool, self._old_mixing))
        if self._enabled:
            pool = _reordered(pool, derive(feed._key, 0))
        if self.drop_last and (rest := len(pool) % self.batch_size):
            del pool[-rest:]  # before sorting, or it would always be the longest items
            feed.drop(rest)
        if self.sort_key is not None:
            pool = [item for bucket in _chunks(pool, bucket_size) for item in self._sorted(bucket)]
        batches = _chunks(pool, self.batch_size)
        if self._enabled and self.sort_key is not None:
            batches = _reordered(batches, derive(feed._key, 1))
        return map(DataChunk, batches)

    def _as_in_torchdata(self, feed: Feed, pool: list[Any], mixing: int) -> list[list[Any]]:
        """One bucket is not shuffled before its sort, and `drop_last` drops what the sort puts last."""
        if self._enabled and self.bucket_num > 1:
            pool = _reordered(pool, derive(feed._key, 0))
        buckets = map(self._sorted, _chunks(pool, self.batch_size * self.batch_num))
        batches = [batch for bucket in buckets for batch in _chunks(bucket, self.batch_size)]
        if self.drop_last and len(pool) % self.batch_size:
            feed.drop(len(batches.pop()))
        runs = enumerate(_chunks(batches, mixing if self._enabled else 1))
        return [batch for number, run in runs for batch in _reordered(run, derive(feed._key, 1, number))]

    def _sorted(self, bucket: list[Any]) -> list[Any]:
        assert self.sort_key is not None
        size, result = len(bucket), self.sort_key(bucket)
        ordered = list(result) if isinstance(result, Iterable) else []
        if len(ordered) != size:
            raise ValueError(
                f"sort_key was given a list of {size} items and must return them all, got {result!r:.80}. "
                "To sort by length, pass lambda bucket: sorted(bucket, key=len)."
            )
        return ordered


class MaxTokenBucketizer(GroupStage[Any]):
    """Make batches of at most `max_token_count` tokens, taking the shortest of `buffer_size` items first.

    With `include_padding`, a batch counts as its rows times its longest item. Items shorter than `min_len` or
    longer than `max_len` are dropped and counted; without `max_len`, one that fits no batch comes alone.
    The batches of a few buffers come from short to long, unless `shuffle` puts them in a random order.

    >>> list(MaxTokenBucketizer(["aaa", "b", "cc", "d"], 4))
    [['b', 'd', 'cc'], ['aaa']]
    """

    _stage_name = "max_token_bucketize"

    def __init__(
        self,
        datapipe: Any,
        max_token_count: int,
        len_fn: Callable[[Any], float] = len,
        min_len: int = 0,
        max_len: int | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
        *,
        shuffle: bool = False,
    ) -> None:
        super().__init__(datapipe)
        if not max_token_count > 0:
            raise ValueError(f"max_token_count must be positive, got {max_token_count!r}.")
        if not 0 <= min_len <= (max_token_count if max_len is None else max_len) <= max_token_count:
            raise ValueError(
                "0 <= min_len <= max_len <= max_token_count must hold, "
                f"got {min_len}, {max_len} and {max_token_count}."
            )
        self.max_token_count, self.min_len, self.max_len = max_token_count, min_len, max_len
        self.len_fn = check_callable("len_fn", len_fn)
        self.buffer_size = at_least(1, "buffer_size", buffer_size)
        self.include_padding, self.shuffles = include_padding, bool(shuffle)
        self._traits = Traits(Kind.GROUP, user_code=len_fn is not len)

    def _detail(self) -> str:
        return str(self.max_token_count)

    def _settings(self) -> list[Any]:
        sizes = [self.max_token_count, self.min_len, self.max_len, self.buffer_size]
        return [*sizes, self.include_padding, *["shuffle"] * self.shuffles]

    def group(self, feed: Feed) -> Iterable[Any]:
        if self.len_fn is len:
            _check_len_counts_tokens(feed.peek())
        return _reordered(list(self._batches(feed)), feed._key) if self.shuffles else self._batches(feed)

    def _batches(self, feed: Feed) -> Iterator[Any]:
        batch: list[Any] = []
        total = longest = 0.0

        def fits(size: float) -> bool:
            cost = (len(batch) + 1) * max(longest, size) if self.include_padding else total + size
            return cost <= self.max_token_count

        for size, _, item in self._shortest_first(feed):
            if batch and not fits(size):
                yield DataChunk(batch)
                batch, total, longest = [], 0, 0
            batch.append(item)
            total, longest = total + size, max(longest, size)
        # Fill up the round's last batch, so that rounds leave no short batches behind.
        while batch and (item := feed.peek(END)) is not END and fits(size := self.len_fn(item)):
            next(feed)
            if self._keeps(feed, size):
                batch.append(item)
                total, longest = total + size, max(longest, size)
        if batch:
            yield DataChunk(batch)

    def _shortest_first(self, feed: Feed) -> Iterator[tuple[float, int, Any]]:
        heap: list[tuple[float, int, Any]] = []
        for number, item in zip(range(max(_BUFFERS_PER_ROUND * self.buffer_size, _SHORTEST_ROUND)), feed):
            if self._keeps(feed, size := self.len_fn(item)):
                heapq.heappush(heap, (size, number, item))
                if len(heap) == self.buffer_size:
                    yield heapq.heappop(heap)
        yield from sorted(heap)

    def _keeps(self, feed: Feed, size: float) -> bool:
        # An epoch of an earlier release goes on without the items that fit no batch.
        limit = self.max_token_count if self._stage_plan.old_defaults else math.inf
        if math.isnan(size):
            raise ValueError("len_fn returned NaN. Give every item a size, or filter() such items out.")
        if self.min_len <= size <= (limit if self.max_len is None else self.max_len):
            return True
        feed.drop(1)
        return False


def _check_len_counts_tokens(item: Any) -> None:
    if isinstance(item, Mapping):
        example = "len(row['input_ids'])"
    elif isinstance(item, tuple) and not (
        all(isinstance(part, Number) for part in item) or all(isinstance(part, str) for part in item)
    ):
        example = "len(row[0])"
    else:
        return
    raise TypeError(
        f"max_token_bucketize() measures each {type(item).__name__} by len(), which counts its fields. "
        f"Pass len_fn=, such as lambda row: {example}."
    )
