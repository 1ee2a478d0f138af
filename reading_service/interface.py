"""What a reading service is, and how several are chained."""

from __future__ import annotations

import base64
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from datapipes._torch_shim import PIPES
from datapipes.iter import IterableWrapper
from reading_service.seed_generator import SeedGenerator

PipeFunction = Callable[[Any], Any]


class ReadingServiceInterface(ABC):
    """A pipe-to-pipe step that a loader applies. Subclass it for a service of your own.

    >>> class FirstTwo(ReadingServiceInterface):
    ...     def initialize(self, datapipe):
    ...         return datapipe.header(2)
    """

    @abstractmethod
    def initialize(self, datapipe: Any) -> Any:
        """Called once, before the first pass. Returns the pipe, or any iterable, that the loader reads."""

    def finalize(self) -> None:  # noqa: B027
        """Called when the loader is shut down."""

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: PipeFunction | None = None
    ) -> PipeFunction | None:
        """Called before each pass. May return a function, which is applied to the pipe for that pass."""
        return iter_reset_fn

    def finalize_iteration(self) -> None:  # noqa: B027
        """Called after each pass."""


class CheckpointableReadingServiceInterface(ReadingServiceInterface):
    """A service with a state of its own, which the loader saves beside its position."""

    @abstractmethod
    def checkpoint(self) -> bytes:
        """Return the state."""

    @abstractmethod
    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        """Called in place of `initialize` when a state was loaded."""


def checkpoint_of(service: ReadingServiceInterface) -> bytes | None:
    """The service's own state, or None if it has none."""
    if isinstance(service, SequentialReadingService) and not service._stateful():
        return None
    return service.checkpoint() if isinstance(service, CheckpointableReadingServiceInterface) else None


def start_service(service: ReadingServiceInterface, datapipe: Any, state: bytes | None) -> Any:
    if state is not None and isinstance(service, CheckpointableReadingServiceInterface):
        return _served(service.restore(datapipe, state), f"{type(service).__name__}.restore")
    return _served(service.initialize(datapipe), f"{type(service).__name__}.initialize")


def start_iteration(service: ReadingServiceInterface, seed_generator: SeedGenerator) -> PipeFunction | None:
    """The service's change to the pipe for one pass, if it has one."""
    return _serving(service, service.initialize_iteration(seed_generator))


def _serving(service: ReadingServiceInterface, change: PipeFunction | None) -> PipeFunction | None:
    if change is None:
        return None
    name = f"The function from {type(service).__name__}.initialize_iteration"
    return lambda datapipe: _served(change(datapipe), name)


def _served(result: Any, name: str) -> Any:
    """A service may return any iterable, such as torch's `DataLoader`. It stays the service's own object."""
    if isinstance(result, PIPES):
        return result
    if not isinstance(result, Iterable) and not hasattr(type(result), "__getitem__"):
        raise TypeError(f"{name} returned {result!r:.100}. It must return the pipe, or another iterable.")
    return IterableWrapper(result, deepcopy=False)


def members_of(service: ReadingServiceInterface) -> list[ReadingServiceInterface]:
    if isinstance(service, SequentialReadingService):
        return [leaf for member in service.reading_services for leaf in members_of(member)]
    return [service]


def check_service(service: Any) -> ReadingServiceInterface:
    if not isinstance(service, ReadingServiceInterface):
        raise TypeError(
            f"Expected a reading service, such as MultiProcessingReadingService(4), got {service!r}."
        )
    return service


class SequentialReadingService(CheckpointableReadingServiceInterface):
    """Applies several services in order: usually a distributed one, then one with workers.

    >>> from reading_service import DistributedReadingService, MultiProcessingReadingService
    >>> service = SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(4))
    """

    def __init__(self, *reading_services: ReadingServiceInterface) -> None:
        self.reading_services = tuple(map(check_service, reading_services))

    def initialize(self, datapipe: Any) -> Any:
        for service in self.reading_services:
            datapipe = start_service(service, datapipe, None)
        return datapipe

    def finalize(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize()

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: PipeFunction | None = None
    ) -> PipeFunction | None:
        for service in self.reading_services:
            if len(inspect.signature(service.initialize_iteration).parameters) > 1:
                iter_reset_fn = _serving(service, service.initialize_iteration(seed_generator, iter_reset_fn))
            else:
                iter_reset_fn = chained(iter_reset_fn, start_iteration(service, seed_generator))
        return iter_reset_fn

    def finalize_iteration(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize_iteration()

    def _stateful(self) -> list[CheckpointableReadingServiceInterface]:
        return [
            member for member in members_of(self) if isinstance(member, CheckpointableReadingServiceInterface)
        ]

    def checkpoint(self) -> bytes:
        return json.dumps(
            [base64.b64encode(member.checkpoint()).decode() for member in self._stateful()]
        ).encode()

    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        states = [base64.b64decode(text) for text in json.loads(serialized_state)]
        if len(states) != len(self._stateful()):
            raise ValueError(
                f"The state is of {len(states)} checkpointable services, and this chain has "
                f"{len(self._stateful())}. Use the services that it was saved with."
            )
        saved = dict(zip(map(id, self._stateful()), states))
        for service in members_of(self):
            datapipe = start_service(service, datapipe, saved.get(id(service)))
        return datapipe


def chained(first: PipeFunction | None, second: PipeFunction | None) -> PipeFunction | None:
    if first is None or second is None:
        return first or second
    return lambda datapipe: second(first(datapipe))
