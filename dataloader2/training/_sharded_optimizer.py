"""An optimizer whose state is divided among the ranks, on top of torch's ZeroRedundancyOptimizer.

There are up to three optimizers. ``ShardedOptimizer`` has all the parameters, and its options are the
true ones. ``_local`` is the user's class on this rank's share. ``_zero`` deals out the shares, steps
``_local`` and broadcasts the result; with one rank there is none. Holding it rather than deriving from
it keeps its import (which warns) lazy, and step hooks from firing twice.
"""

from __future__ import annotations

import copy
import inspect
import io
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.optim import LBFGS, Optimizer

if TYPE_CHECKING:
    from torch.distributed.checkpoint.stateful import Stateful

_FORMAT_VERSION = 1


class ShardedOptimizer(Optimizer):
    """Run ``optimizer_class(params, **defaults)`` with each rank keeping only its share of the state.

    Whole tensors are dealt out. Each rank steps its own and broadcasts them, so the weights equal the
    unsharded optimizer's. Averaging the gradients remains DDP's job. Without a process group this is
    the plain optimizer.

    Args:
        params: Parameters, named parameters or parameter groups, the same on every rank.
        optimizer_class: An optimizer class, or any function of ``(groups, **defaults)`` that returns an
            optimizer or a wrapper of one. It must update each tensor independently of the others.
        process_group: The ranks to divide the state among; by default the world.
        parameters_as_bucket_view: Pack each rank's parameters into one buffer, for one broadcast per
            rank instead of one per tensor.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = ShardedOptimizer([weight], torch.optim.SGD, lr=0.5)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.data
    tensor([0.5000, 0.5000])
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Any],
        *,
        process_group: dist.ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        **defaults: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(
                "optimizer_class must be a class such as torch.optim.Adam, or a function that builds an "
                f"optimizer; got an instance of {type(optimizer_class).__name__}"
            )
        if LBFGS in getattr(optimizer_class, "__mro__", ()):
            raise _coupled(LBFGS)
        if defaults.pop("overlap_with_ddp", False):
            raise ValueError("overlap_with_ddp=True would make step() do nothing; leave it out")
        self._local: Any = None
        self._zero: Any = None
        self._consolidated: dict[torch.Tensor, Any] | None = None
        self._consolidated_on: int | None = None  # the rank that has it, which all ranks know
        self._fresh = True  # no step or load has given it a state
        self._share_is_enough = False  # for the next `state_dict()`, which is Accelerate's
        super().__init__(params, dict(defaults))

        groups = [_unnamed(group) for group in self.param_groups]
        if dist.is_available() and dist.is_initialized() and dist.get_world_size(process_group) > 1:
            self._zero = _zero_class()(
                groups, optimizer_class, process_group, parameters_as_bucket_view, **defaults
            )
            self._local = self._zero.optim
        else:
            self._local = optimizer_class(groups, **defaults)

        closure = inspect.signature(self._local.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise _coupled(type(self._local))
        self._takes_closure = closure is not None
        # Schedulers look here for options that the user left out, such as OneCycleLR for "betas".
        self.defaults.update(getattr(self._local, "defaults", {}))
        self._mirror_local()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the parameters on all ranks, and return this rank's loss if there is a closure.

        A closure works even when the inner optimizer's ``step`` takes none. Other keywords are passed on.
        """
        self._consolidated = self._consolidated_on = None
        self._fresh, loss = False, None
        if closure is not None and self._takes_closure:
            kwargs["closure"] = closure
        elif closure is not None:
            with torch.enable_grad():
                loss = closure()
        inner = self._zero or self._local
        _copy_options(self.param_groups, inner.param_groups)
        result = inner.step(**kwargs)
        self._mirror_local()
        return result if loss is None else loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group. Call it on all ranks; tensors already dealt out stay where they are."""
        super().add_param_group(param_group)
        if self._local is not None:  # The base constructor calls this too.
            self._consolidated = self._consolidated_on = None
            (self._zero or self._local).add_param_group(_unnamed(self.param_groups[-1]))

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collect the whole state on rank ``to`` of the group, for ``state_dict()``. Call it on all ranks."""
        ranks = self._zero.world_size if self._zero else 1
        if not 0 <= to < ranks:
            raise ValueError(f"to={to!r} is not a rank of the group; pass one from 0 to {ranks - 1}")
        if self._zero is None:
            return
        self._consolidated, self._consolidated_on = None, to
        self._zero.consolidate_state_dict(to)
        if self._zero.rank == to:
            params = _parameters(self)
            # On the CPU this rank's own entries are the live tensors, and would run ahead of the rest.
            self._consolidated = {
                params[index]: copy.deepcopy(entry) if params[index] in self.state else entry
                for index, entry in self._zero.state_dict()["state"].items()
            }
            self._zero._all_state_dicts = []  # Or its copy would stay in memory after the next step.

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state, in the plain optimizer's format. This does not communicate.

        With several ranks it raises unless ``consolidate_state_dict`` has brought the state to this
        rank since the last step. ``dataloader2.accelerate.prepare`` has that done for ``save_state``.
        """
        enough, self._share_is_enough = self._share_is_enough, False
        if self._zero is None or enough or (self._fresh and not self.state and self._consolidated_on is None):
            return super().state_dict()
        if self._consolidated is None:
            raise RuntimeError(
                f"Rank {self._zero.rank} does not hold the present state of the other ranks. Call "
                f"consolidate_state_dict(to={self._zero.rank}) on all ranks after the last step(), "
                "or give optimizer.shards() to torch.distributed.checkpoint. Under Accelerate, give the "
                "optimizer to dataloader2.accelerate.prepare."
            )
        own, self.state = self.state, self._consolidated  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy this rank's share out of a whole state, which stays unchanged. Call it on all ranks.

        The state may come from any number of ranks, or from the plain optimizer.
        """
        super().load_state_dict({**state_dict, "state": {}})  # Checks the groups and takes their options.
        self._consolidated = self._consolidated_on = None
        self._fresh = self._fresh and not state_dict["state"]
        saved_ids = (index for group in state_dict["param_groups"] for index in group["params"])
        id_of = dict(zip(_parameters(self), saved_ids, strict=True))
        groups = [
            {**_unnamed(group), "params": [id_of[param] for param in share["params"]]}
            for group, share in zip(self.param_groups, self._local.param_groups, strict=True)
        ]
        saved = state_dict["state"]
        state = {i: copy.deepcopy(saved[i]) for group in groups for i in group["params"] if i in saved}
        self._local.load_state_dict({"state": state, "param_groups": groups})
        self._mirror_local()

    def shards(self) -> Stateful:
        """Return the object to give ``torch.distributed.checkpoint`` in place of the optimizer.

        Each rank writes and reads only the state that it owns, so nothing is consolidated and the
        number of ranks may change between ``save`` and ``load``.
        """
        return _Shards(self)

    def _mirror_local(self) -> None:
        _copy_options(self._local.param_groups, self.param_groups)
        self.state = getattr(self._local, "state", self.state)


class _Shards:
    """One opaque leaf per owned parameter, under its index among all the parameters.

    The checkpoint loader fills in only the keys that the fresh object lists. A fresh optimizer has no
    moments yet, so a parameter's state must be one leaf that exists even while it is empty.
    """

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._optimizer
        own = Optimizer.state_dict(optimizer)
        return {
            "version": _FORMAT_VERSION,
            "param_groups": _to_bytes(own["param_groups"]),
            "state": {str(index): _to_bytes(own["state"].get(index, {})) for index in self._owned()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != _FORMAT_VERSION:
            raise ValueError(
                f"The optimizer shards have format version {state_dict.get('version')!r} and this release "
                f"reads {_FORMAT_VERSION}. Load them with the release that saved them."
            )
        if missing := [index for index in self._owned() if str(index) not in state_dict["state"]]:
            raise ValueError(
                f"These shards lack parameters {missing}, which this rank owns. "
                "Save and load optimizer.shards() with torch.distributed.checkpoint."
            )
        entries = {index: _from_bytes(state_dict["state"][str(index)]) for index in self._owned()}
        state = {index: entry for index, entry in entries.items() if entry}
        groups = _from_bytes(state_dict["param_groups"])
        self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _owned(self) -> list[int]:
        owned = set(_parameters(self._optimizer._local))
        return [index for index, param in enumerate(_parameters(self._optimizer)) if param in owned]


def _zero_class() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit")  # torch's own use of a deprecated API.
        from torch.distributed.optim import ZeroRedundancyOptimizer
    return ZeroRedundancyOptimizer


def _coupled(optimizer_class: type) -> ValueError:
    return ValueError(
        f"{optimizer_class.__name__} cannot be sharded: it searches over all parameters together, so each "
        "rank would run a different algorithm on its share. Use it without ShardedOptimizer."
    )


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _unnamed(group: dict[str, Any]) -> dict[str, Any]:
    """Copy a group without its names, which would not line up with a share of its parameters."""
    return {key: value for key, value in group.items() if key != "param_names"}


def _copy_options(sources: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(_unnamed(source), params=target["params"])


def _to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
