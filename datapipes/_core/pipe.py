"""The base classes of pipes, and the registry of their method forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch.utils.data import get_worker_info

from datapipes._core.base import Pipe, has_method
from datapipes._core.context import ReadContext
from datapipes._core.graph import input_fields, walk
from datapipes._core.late import stages
from datapipes._core.meters import unless_all_failed
from datapipes._core.methods import IterMethods, MapMethods
from datapipes._core.seeded import Seeded
from datapipes._core.traits import Kind
from datapipes._torch_shim import AnyPipe, TorchIterDataPipe, TorchMapDataPipe

T_co = TypeVar("T_co", covariant=True)
C = TypeVar("C", bound=type)


class IterDataPipe(IterMethods[T_co], Pipe[T_co]):
    """A description of a stream of items. Subclass it with an `__iter__` for a stage of your own.

    A loader resumes such a stage by replaying it. `ItemStage`, `ExpandStage` and `GroupStage` resume quickly.

    >>> from datapipes.iter import IterableWrapper
    >>> class Twice(IterDataPipe):
    ...     def __init__(self, source):
    ...         self.source = source
    ...     def __iter__(self):
    ...         for item in self.source:
    ...             yield from (item, item)
    >>> list(Twice(IterableWrapper("ab")))
    ['a', 'a', 'b', 'b']
    """

    _is_child_datapipe = False  # spares torch's hook a failing look-up per item
    # On a loader's private copy of a user's subclass, what `super().__iter__()` does.
    _inherited_iter: Callable[[IterDataPipe[Any]], Iterator[Any]] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(IterDataPipe)]
        cls._kind = cls._traits.kind
        if any("__iter__" in vars(each) or "__next__" in vars(each) for each in earlier):
            cls._kind = Kind.OPAQUE

    def state_settings(self) -> Mapping[str, Any]:
        """Override it to name the arguments that decide which outputs your stage gives, as JSON values.

        A state that was saved inside an epoch is refused if one of them has changed.

        >>> from datapipes import GroupStage
        >>> class SortRuns(GroupStage):
        ...     def __init__(self, datapipe, size):
        ...         super().__init__(datapipe)
        ...         self.size = size
        ...     def state_settings(self):
        ...         return {"size": self.size}
        ...     def group(self, feed):
        ...         return sorted(feed.take(self.size))
        """
        return {}

    def __getstate__(self) -> Any:
        # With this hook set, torch is looking for inputs by pickling. Spare it the data and the lambdas.
        if TorchIterDataPipe.getstate_hook is not None:
            return input_fields(self)
        return vars(self)

    @classmethod
    def register_function(cls, function_name: str, function: Callable[..., Any]) -> None:
        """Make `pipe.function_name(...)` call `function(pipe, ...)`, in place of any earlier meaning."""
        _register(IterDataPipe, TorchIterDataPipe, function_name, function)

    @classmethod
    def register_datapipe_as_function(
        cls, function_name: str, cls_to_register: Any, enable_df_api_tracing: bool = False
    ) -> None:
        """Make `pipe.function_name(...)` build `cls_to_register(pipe, ...)`."""
        cls.register_function(function_name, cls_to_register)

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[T_co]: ...


def _iterate(self: IterDataPipe[Any]) -> Iterator[Any]:
    if has_method(self, "__next__"):
        return cast(Iterator[Any], self)
    return _plain_pass(self) if self._inherited_iter is None else self._inherited_iter(self)


def _plain_pass(pipe: IterDataPipe[Any]) -> Iterator[Any]:
    if get_worker_info() is not None:
        for stage in walk(pipe):
            if isinstance(stage, Seeded):
                stage._keep_seeded()
    ctx = ReadContext()
    ctx.links.shared["plain root"] = pipe
    try:
        yield from unless_all_failed(pipe._cursor(ctx, None).without_holes(), pipe, ctx.meters)
    finally:
        ctx.close()


# Set after the class is made, so that torch's metaclass does not wrap it in its per-item hook.
IterDataPipe.__iter__ = _iterate  # type: ignore[method-assign]


if TYPE_CHECKING:  # what method forms return, since the core cannot name a stage's class

    class ShufflingPipe(IterDataPipe[T_co]):
        def set_shuffle(self, shuffle: bool = True) -> ShufflingPipe[T_co]: ...

        def set_seed(self, seed: int) -> ShufflingPipe[T_co]: ...

    class ShardingPipe(IterDataPipe[T_co]):
        def apply_sharding(
            self, num_of_instances: int, instance_id: int, sharding_group: Any = ...
        ) -> None: ...


class MapDataPipe(MapMethods[T_co], TorchMapDataPipe[T_co]):
    """A description of items that are looked up by index. Subclass it with `__getitem__` and `__len__`.

    >>> class Squares(MapDataPipe):
    ...     def __getitem__(self, index):
    ...         return index * index
    ...     def __len__(self):
    ...         return 4
    >>> list(Squares())
    [0, 1, 4, 9]
    """

    def __iter__(self) -> Iterator[T_co]:
        if isinstance(self, Sized):
            yield from self.to_iter_datapipe()
            return
        for index in count():  # Python's own rule for an object with only `__getitem__`
            try:
                item = self[index]
            except IndexError:
                return
            yield item

    def __getstate__(self) -> Any:
        return input_fields(self) if TorchMapDataPipe.getstate_hook is not None else vars(self)

    @classmethod
    def register_function(cls, function_name: str, function: Callable[..., Any]) -> None:
        """Make `pipe.function_name(...)` call `function(pipe, ...)`, in place of any earlier meaning."""
        _register(MapDataPipe, TorchMapDataPipe, function_name, function)

    @classmethod
    def register_datapipe_as_function(cls, function_name: str, cls_to_register: Any) -> None:
        """Make `pipe.function_name(...)` build `cls_to_register(pipe, ...)`."""
        cls.register_function(function_name, cls_to_register)


def _register(ours: Any, torchs: Any, name: str, function: Callable[..., Any]) -> None:
    @functools.wraps(function, assigned=("__doc__",), updated=())
    def method(pipe: AnyPipe, /, *args: Any, **kwargs: Any) -> Any:
        return function(pipe, *args, **kwargs)

    earlier = getattr(ours, name, None)
    setattr(ours, name, method)
    if torchs.functions.get(name, earlier) is earlier:  # torch's own pipes keep torch's own names
        torchs.functions[name] = method


def functional_datapipe(name: str, enable_df_api_tracing: bool = False) -> Callable[[C], C]:
    """Give a pipe class a method form. Registering a name again replaces it.

    >>> from datapipes.iter import IterableWrapper
    >>> from datapipes import ItemStage
    >>> @functional_datapipe("negate")
    ... class Negate(ItemStage):
    ...     def process(self, item):
    ...         return -item
    >>> list(IterableWrapper([1, 2]).negate())
    [-1, -2]
    """

    def register(cls: C) -> C:
        if not (isinstance(cls, type) and issubclass(cls, TorchIterDataPipe | TorchMapDataPipe)):
            raise TypeError(
                f"functional_datapipe({name!r}) needs an IterDataPipe or MapDataPipe, got {cls!r}."
            )
        base = IterDataPipe if issubclass(cls, TorchIterDataPipe) else MapDataPipe
        base.register_function(name, cls)
        return cls

    return register


def as_pipe(source: Any) -> IterDataPipe[Any]:
    """`source` if it is an iterable pipe, ours or torch's; otherwise an `IterableWrapper` around it."""
    if isinstance(source, TorchIterDataPipe):
        return source  # type: ignore[return-value]
    return stages.IterableWrapper(source)
