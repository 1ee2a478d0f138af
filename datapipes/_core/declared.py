"""Users' word that their code draws nothing from the global generators, and which stages that covers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datapipes._core.base import is_stage, label, traits_of
from datapipes._core.graph import is_built_in
from datapipes._samples.holdings import own_attributes
from datapipes._torch_shim import IterPipe

T = TypeVar("T")

_MARK = "_no_global_draws"


def no_global_draws(code: T) -> T:
    """Declare that a function, a dataset or a class never uses the generators of `random`, NumPy and torch.

    A loader then saves the time that it takes to seed them. Batches and states stay the same. It checks a
    few batches, and warns if the code does draw. A subclass or a wrapper needs its own declaration.

    Use the result: it is `code` itself, or a wrapper for a method or a built-in function.

    >>> @no_global_draws
    ... def double(number):
    ...     return 2 * number
    >>> double(2), no_global_draws(abs)(-2)
    (4, 2)
    """
    try:
        if isinstance(code, type):
            setattr(code, _MARK, True)
            return code
        if isinstance(getattr(code, "__dict__", None), dict) and not isinstance(code, MethodType):
            vars(code)[_MARK] = _mark_for(code)
            return code
    except TypeError:  # a built-in class
        pass
    if not callable(code):
        raise TypeError(
            f"no_global_draws cannot mark this {type(code).__name__}, which takes no attributes. Give it the "
            "class of your dataset. A list or an array needs no declaration."
        )
    wrapper: Any = functools.partial(code)
    return no_global_draws(wrapper)


def _mark_for(code: object) -> object:
    """A function's mark is its own code, because `functools.wraps` copies it to a wrapper that may draw."""
    return code.__code__ if isinstance(code, FunctionType) else True


def is_declared(code: object) -> bool:
    """Whether a function or a dataset, or else each part of a `Subset` or `ConcatDataset`, is declared."""
    own = vars(code) if isinstance(code, type) else own_attributes(code)
    if own.get(_MARK) == _mark_for(code) or _MARK in vars(type(code)):
        return True
    if isinstance(code, MethodType):
        return is_declared(code.__func__)
    if type(code) is functools.partial:  # its arguments may be functions that draw
        return is_declared(code.func) and not any(map(callable, [*code.args, *code.keywords.values()]))
    if type(code) is Subset:
        return is_declared(code.dataset)
    return type(code) is ConcatDataset and all(map(is_declared, code.datasets))


def _only_slices(dataset: object) -> bool:
    """Whether this is torch's own dataset of tensors, or some of its rows, which needs no declaration."""
    if type(dataset) is TensorDataset:
        return all(type(tensor) is Tensor for tensor in dataset.tensors)
    return type(dataset) is Subset and _only_slices(dataset.dataset)


def declared_names(stages: Iterable[IterPipe]) -> str | None:
    """The stages to check, if all the users' code that these call is free of draws. Otherwise None."""
    names = []
    for stage in stages:
        if callable(on_error := vars(stage).get("on_error")) and not is_declared(on_error):
            return None
        if traits_of(stage).user_code:
            code = stage._users_code() if is_stage(stage) and is_built_in(stage) else stage
            if not (_only_slices(code) or is_declared(code)):
                return None
            names.append("" if _only_slices(code) else label(stage))
    return " or ".join(filter(None, names)) if names else None
