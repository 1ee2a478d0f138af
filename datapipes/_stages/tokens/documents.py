"""What `pack_indexed` knows of its documents before it loads them. It holds for every order of them.

A source offers their lengths with `document_lengths()`. It may also have `_lengths_key()`, which returns all
that decides them, and `_parts(ctx, places, starts, stops)`, which is `Index.select` for a part of each.
"""

from __future__ import annotations

import hashlib
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import has_method, kind_of, label, wrapped_by
from datapipes._core.datasets import CONTAINERS
from datapipes._core.traits import Kind
from datapipes._errors.errors import blame
from datapipes._formats.index_file import Arrays
from datapipes._random.global_rng import state_access
from datapipes._random.permutation import Places
from datapipes._stages.sized.inputs import Lookup, PlannedInput, offered
from datapipes._stages.sized.tables import by_segment, shared_table
from datapipes._stages.tokens.best_fit import BestFit, best_fit
from datapipes._stages.tokens.examples import tokens_of
from datapipes._stages.tokens.rows import RowFormat
from datapipes._torch_shim import IterPipe


class Documents:
    """One pass over the lengths, which are those `given` or else the sources' own. `who` labels errors."""

    def __init__(self, source: PlannedInput, form: RowFormat, given: Any, who: str) -> None:
        self._form, self._given, self._room = form, given, form.length - form.ends
        self._found: Lookup | None = None
        self._unlabelled: list[int] = []  # places in the base, of what truncating would leave without a label
        if form.too_long == "truncate":
            self._unlabelled = self._find_unlabelled(source)
        if given is None and not self._unlabelled and has_method(source.base, "_lengths_key"):
            key = "totals", cast(Any, source.base)._lengths_key(), form.length
            totals = shared_table(source.count, key, lambda: self._totals(source))
        else:
            totals = self._totals(source)
        histogram, self.digest = totals["histogram"], totals["digest"].tobytes().hex()
        self.tokens = int(totals["tokens"][0] + form.ends * (source.count - histogram[0]))
        over = int(histogram[self._room + 1 :].sum())
        self.left_out = over if form.too_long == "drop" else len(self._unlabelled)
        self.plan: BestFit | None = None
        if not form.split:
            if over and form.too_long == "raise":
                place = self._too_long(source)[:1]
                error = form.too_long_error(int(self.sizes(source, place)[0]))
                raise blame(error, who, source.origin_in_base(int(place[0])))
            sizes = np.zeros(form.length + 1, np.int64)
            sizes[1 + form.ends :] = histogram[1 : self._room + 1]
            sizes[-1] += over * (form.too_long == "truncate")
            sizes[0] = source.count - sizes.sum()
            self.plan = best_fit(sizes, form.length)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": None}  # a worker maps the lengths again

    def sizes(self, source: PlannedInput, places: Places) -> Places:
        """Of the documents at these places of the base, with their end tokens."""
        lengths = self._lengths(source, places)
        return lengths + (lengths > 0) if self._form.ends else lengths

    def _lengths(self, source: PlannedInput, places: Places) -> Places:
        """An example that is left out counts as empty."""
        if self._found is None:
            self._found = _find_lengths(source, self._given)
        found = self._found(places).astype("<i8", copy=False)
        return np.where(np.isin(places, self._unlabelled), 0, found) if self._unlabelled else found

    def _totals(self, source: PlannedInput) -> Arrays:
        """The histogram's last entry counts all the documents that are longer than a row."""
        over = self._form.length + 1

        def of_segment(places: Places) -> tuple[int, Places, bytes]:
            found = self._lengths(source, places)
            histogram = np.bincount(np.minimum(found, over), minlength=over + 1)
            return int(found.sum()), histogram, hashlib.sha256(found.data).digest()

        tokens, histogram, digest = np.zeros(1, np.int64), np.zeros(over + 1, np.int64), hashlib.sha256()
        for its_tokens, its_histogram, its_digest in by_segment(source.count, of_segment):
            tokens, histogram = tokens + its_tokens, histogram + its_histogram
            digest.update(its_digest)
        return {"tokens": tokens, "histogram": histogram, "digest": np.frombuffer(digest.digest(), "u1", 12)}

    def _too_long(self, source: PlannedInput, move: Lookup = np.asarray) -> Places:
        """The places of the examples that fit no row. `move` takes a place to the base."""
        found = by_segment(source.count, lambda each: each[self._lengths(source, move(each)) > self._room])
        return np.concatenate(list(found))

    def _find_unlabelled(self, source: PlannedInput) -> list[int]:
        """The number of rows depends on these, so the examples that are too long are loaded to see."""
        if not len(places := self._too_long(source, source.in_base)):
            return []
        form, fetch, found, generators = self._form, source.index.select(places), [], state_access()
        state = generators.save()
        try:
            for turn, place in enumerate(source.in_base(places).tolist()):
                if (spoilt := form.loses_all_targets(form.example(*fetch(turn, turn + 1)))) is None:
                    break  # the examples have no labels
                found += [place] * spoilt
        finally:
            generators.load(state)
        return found


def _own_lengths(pipe: IterPipe) -> NDArray[Any] | None:
    if has_method(pipe, "document_lengths"):
        return cast(Any, pipe).document_lengths()
    if not isinstance(data := wrapped_by(pipe), CONTAINERS) or kind_of(pipe) is not Kind.SOURCE:
        return None
    try:
        return np.array([len(tokens_of(each, "")) for each in data], np.int64)
    except (TypeError, ValueError):  # a map has yet to make tokens of them
        return None


def _find_lengths(source: PlannedInput, given: Any) -> Lookup:
    base = label(source.base)
    if given is None:
        if (found := offered(source.base, _own_lengths)) is None:
            raise TypeError(
                f"pack_indexed() cannot tell how many tokens the documents of {base} have. Pass lengths=, "
                "with one number for each, or use pack()."
            )
        return found
    lengths = source.values("lengths", given)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise TypeError(f"lengths must be one integer for each document, got {lengths!r:.100}.")
    if lengths.min(initial=0) < 0:
        raise ValueError(f"lengths[{lengths.argmin()}] is {lengths.min()}, and a length cannot be negative.")
    if not source.mapped and (own := offered(source.base, _own_lengths)) is not None:
        for wrong in by_segment(source.count, lambda places: places[own(places) != lengths[places]][:1]):
            if len(wrong):
                raise ValueError(
                    f"lengths[{wrong[0]}] is {lengths[wrong[0]]:,}, and that document of {base} has "
                    f"{own(wrong)[0]:,} tokens. Leave lengths= out, since the source knows them."
                )
    return lengths.__getitem__
