"""Python's versions lay the same statements out differently."""

from contextlib import suppress

import pytest

from datapipes._samples.bytecode import updated_outside_loops


def before_the_items(self):
    self.epoch += 1
    yield from self.items


def after_the_items(self):
    yield from self.items
    self.epoch += 1


def after_a_loop(self):
    for item in self.items:
        self.seen += 1
        yield item
    self.epoch = self.epoch + 1


def by_another_attribute(self):
    self.epoch += self.step
    return iter(self.items)


def after_handlers(self):
    with suppress(OSError):
        self.open()
    try:
        yield from self.items
    except OSError:
        self.close()
    self.epoch += 1
    yield from self.rest


def counts_errors_too(self):
    self.epoch += 1
    while self.items:
        try:
            yield self.items.pop()
        except OSError:
            self.errors += 1


def at_the_very_end(self):
    try:
        yield from self.items
    finally:
        self.epoch += 1


def sets_others(self):
    self.position = 0
    self.size = self.step
    self.epoch += 1


def resets_a_count_of_items(self):
    self.epoch += 1
    self.seen, self.errors = 0, self.allowed
    for item in self.items:
        self.seen += 1
        yield item


@pytest.mark.parametrize(
    "function",
    [
        before_the_items,
        after_the_items,
        after_a_loop,
        by_another_attribute,
        after_handlers,
        counts_errors_too,
        at_the_very_end,
        sets_others,
        resets_a_count_of_items,
    ],
)
def test_only_the_count_of_passes_is_updated_outside_loops(function):
    assert set(updated_outside_loops(function.__code__)) == {"epoch"}
