"""The base classes of pipes, and the registry of their method forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sized
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch.utils.data import get_worker_info

from datapipes._core.cursor import Cursor, Index, Position
from datapipes._core.graph import Facts, Kind, input_fields, walk
from datapipes._core.run import Run
from datapipes._core.seeds import derive
from datapipes._core.torch_shim import TorchIterDataPipe, TorchMapDataPipe
from datapipes._methods.core import CoreMethods
from datapipes._methods.devices import DeviceMethods
from datapipes._methods.indexed import MapMethods
from datapipes._methods.ranks import RankMethods
from datapipes._methods.readers import ReaderMethods
from datapipes._methods.shaping import ShapingMethods
from datapipes._methods.storage import StorageMethods

T_co = TypeVar("T_co", covariant=True)
C = TypeVar("C", bound=type)


class IterDataPipe(
    CoreMethods[T_co],
    ShapingMethods[T_co],
    DeviceMethods[T_co],
    RankMethods[T_co],
    ReaderMethods,
    StorageMethods,
    TorchIterDataPipe[T_co],
):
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

    _stage_kind: ClassVar[Kind] = Kind.OPAQUE
    _stage_name: ClassVar[str]  # in messages and in saved states, so it never changes
    _user_code: bool = False  # calls functions that may draw from the global generators
    _replayed: bool = False  # resumes by replaying its input from the start of the pass
    _after_workers: bool = False  # with no sharding point, workers may run the stages before it
    _read_once: bool = False  # must not be read by several workers
    _is_child_datapipe = False  # spares torch's hook a failing look-up per item
    _facts: Facts
    _bound: Run  # set on the private copy of a user's subclass, for `super().__iter__()`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(IterDataPipe)]
        mixins = [base for base in earlier if not issubclass(base, IterDataPipe)]
        if any("__iter__" in vars(each) or "__next__" in vars(each) for each in (cls, *mixins)):
            cls._stage_kind = Kind.OPAQUE

    def _cursor(self, run: Run, at: Position) -> Cursor:
        """Start a pass at `at`, which is None or what an earlier cursor's `position()` returned."""
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def _indexed(self, run: Run) -> Index | None:
        """Random access, if this stage and its inputs allow it. Must be cheap: plans call it often."""
        return None

    def _detail(self) -> str:
        """What messages show between the stage's parentheses."""
        return ""

    def _settings(self) -> list[Any]:
        """The plain values that give a saved position its meaning, such as a buffer size."""
        return []

    def _planned(self, consumers: list[Any]) -> None:
        """Called on a loader's private copy of the stage. The place to refuse or warn of a wrong order."""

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


def _iterate(self: Any) -> Iterator[Any]:
    if hasattr(type(self), "__next__"):
        return self
    if "_bound" in vars(self):
        from datapipes._core.opaque import open_inherited

        return open_inherited(self)
    return _plain_pass(self)


def _keep_seeded(pipe: IterDataPipe[Any]) -> None:
    """torch's DataLoader seeds its workers alike for one pass. They must agree on further passes too."""
    for stage in walk(pipe):
        own = vars(stage)
        if "_next_seed" not in own and "_last_seed" in own:
            own["_next_seed"] = derive(own["_last_seed"])
        if "_next_seed" in own:
            own["_last_seed"] = own["_next_seed"]


def _plain_pass(pipe: IterDataPipe[Any]) -> Iterator[Any]:
    if get_worker_info() is not None:
        _keep_seeded(pipe)
    run = Run()
    try:
        yield from pipe._cursor(run, None).without_holes()
    finally:
        run.close()


# Set after the class is made, so that torch's metaclass does not wrap it in its per-item hook.
IterDataPipe.__iter__ = _iterate  # type: ignore[method-assign]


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
    def method(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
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


def _share_with_torch() -> None:
    """Let torch's own pipes chain into our stages, under the names that torch has not taken."""
    for torchs, groups in (
        (
            TorchIterDataPipe,
            (CoreMethods, ShapingMethods, DeviceMethods, RankMethods, ReaderMethods, StorageMethods),
        ),
        (TorchMapDataPipe, (MapMethods,)),
    ):
        for group in groups:
            for name, method in vars(group).items():
                if not name.startswith("_"):
                    torchs.functions.setdefault(name, method)


_share_with_torch()


def as_pipe(source: Any) -> IterDataPipe[Any]:
    """`source` if it is an iterable pipe, ours or torch's; otherwise an `IterableWrapper` around it."""
    if isinstance(source, TorchIterDataPipe):
        return source  # type: ignore[return-value]
    from datapipes.iter.sources import IterableWrapper

    return IterableWrapper(source)


def length_of(pipe: Any) -> int:
    """`len(pipe)`, with a `TypeError` that says what to do where it is unknown."""
    if not hasattr(type(pipe), "__len__"):
        raise unknown_length(pipe)
    return len(pipe)


def unknown_length(pipe: Any) -> TypeError:
    return TypeError(
        f"The length of {type(pipe).__name__} is unknown until it is read. If you know it, add set_length(n)."
    )


class Stage(IterDataPipe[T_co]):
    """A built-in stage with one input, `datapipe`."""

    def __init__(self, datapipe: Any) -> None:
        self.datapipe = as_pipe(datapipe)

    @property
    def source_datapipe(self) -> IterDataPipe[Any]:
        return self.datapipe

    @source_datapipe.setter
    def source_datapipe(self, datapipe: IterDataPipe[Any]) -> None:
        self.datapipe = datapipe


class Seeded:
    """For stages that make random choices. A loader seeds them itself."""

    def set_seed(self, seed: int) -> Any:
        """Fix the seed of the next plain pass. Otherwise each pass draws one from torch's generator."""
        self._next_seed = seed
        return self


class Shuffling(Seeded):
    """For stages that the `Shuffle` adapter and torch's `DataLoader(shuffle=...)` switch."""

    _enabled = True

    def set_shuffle(self, shuffle: bool = True) -> Any:
        """Switch shuffling on or off."""
        self._enabled = shuffle
        return self
