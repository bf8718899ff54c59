"""The live objects in a `state` mapping: taking their state, giving them another, and undoing that."""

import copy
import random
import warnings
from collections import deque
from collections.abc import Callable, Container, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.checkpointing.errors import CheckpointWarning
from treadle.checkpointing.state import buffers, optimizers, shards, subclasses, wrappers
from treadle.checkpointing.state.trees import leaves, map_leaves

_STATE_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "get_extra_state",
    "set_extra_state",
)
_STATE_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


@dataclass
class PerRank:
    """Marks an entry whose state differs between ranks, so that every rank saves and loads its own.

    Use it for a random generator or a position in the data: `{"noise": PerRank(generator)}`. An object of your own
    class can have the attribute `per_rank = True` instead.

    On another number of ranks, `load` leaves the entry unchanged and warns. If the object has a method
    `load_rank_states(states)`, `load` calls that instead, with a list of every saved rank's state.

    Attributes:
        value: Anything that can be an entry. Loading restores it in place, or replaces it if it is immutable.
        per_rank: Always True. The checkpointer recognises a per-rank entry by this attribute.
    """

    value: Any
    per_rank: ClassVar[bool] = True


@dataclass
class Stored:
    """An entry of one checkpoint on its way into another, with what the first one says of it."""

    value: Any
    per_rank: bool
    notes: dict[str, Any]


def target_of(given: Any) -> Any:
    return given.value if isinstance(given, PerRank | Stored) else given


class Entry:
    """One named object of a `state` mapping, with its state at the moment that this is made.

    `target` is the object, without any `PerRank`. `state` holds its live tensors, with no wrappers' prefixes.
    """

    def __init__(self, owner: Mapping[str, Any], name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"The names in a state must be text, not {name!r}.")
        self.name, self._owner, self._given = name, owner, owner[name]
        self.per_rank = getattr(self._given, "per_rank", False) is True
        self.target = target_of(self._given)
        self._own = _get_state(self.target)  # The state exactly as the object gave it.
        if isinstance(self.target, nn.Module):
            self.state = wrappers.unwrap_module_state(self._own, self.target)
        else:
            self.state = self._own if isinstance(self.target, Optimizer) else wrappers.unwrap_state(self._own)

    def load(self, state: Any, notes: Mapping[str, Any]) -> None:
        """Give the object a state that was read from a checkpoint, with the `notes` that were stored beside it."""
        if isinstance(self.target, nn.Module):
            self._load_module(state, notes)
        elif isinstance(self.target, Optimizer):
            optimizers.load_optimizer(self.target, state)
        else:
            self._set(wrappers.rewrap_state(map_leaves(state, self.state, _to_device_of), self._own))

    def _load_module(self, state: Any, notes: Mapping[str, Any]) -> None:
        module, is_mapping = self.target, isinstance(state, Mapping)
        has_new_buffers = is_mapping and buffers.fit_changed_buffers(module, state, notes)
        try:
            self._fill_module(state, module.state_dict() if has_new_buffers else self._own)
        except RuntimeError:
            # Only now, since a module may have its own way with a buffer that does not fit.
            if not is_mapping or notes.get("complete"):
                raise
            has_new_buffers, guesses = buffers.fit_other_buffers(module, state)
            if not has_new_buffers:
                raise
            self._fill_module(state, module.state_dict())
            if guesses:
                warnings.warn(
                    f"Loading {self.name!r} resized {len(guesses)} of its buffers, such as {guesses[0]}. "
                    "The checkpoint does not say whether its run did that, or its model was another.",
                    CheckpointWarning,
                    stacklevel=9,
                )

    def _fill_module(self, state: Any, own: Any) -> None:
        state = wrappers.rewrap_module_state(state, own, self.target)
        if _loads_by_copying(self.target, own, state):
            for key, tensor in own.items():
                tensor.copy_(state[key].detach())
        else:
            self.target.load_state_dict(state)
            self.check_filled(state)

    def check_filled(self, keys: Container[str]) -> None:
        """Raise if a module's tensor among `keys` is still on the meta device. torch only warns that it skipped it."""
        if any(_is_meta(leaf) for leaf in leaves(self._own)):
            for key, value in self.target.state_dict().items():
                if key in keys and _is_meta(value):
                    raise ValueError(f"{key} of {self.name!r} is on the meta device. Call `to_empty` before loading.")

    def backup(self, keep: Callable[[Tensor], Callable[[], Tensor]]) -> Callable[[], None]:
        """Have `keep` copy the state's tensors, as `copy_to_host` does. Return the function that puts them back."""
        if optimizers.is_stock(self.target):  # These replace their tensors rather than write to them.
            return lambda: optimizers.load_optimizer(self.target, self._own)
        if self._own is self.target and not isinstance(self.target, Tensor | np.ndarray):
            return self._backup_plain()
        saved = map_leaves(self._own, None, lambda leaf, _: _keep_leaf(leaf, keep))
        on_host = isinstance(self.target, nn.Module)  # A module copies into its own tensors, from any device.
        restore_buffers = buffers.backup_buffers(self.target) if on_host else lambda: None

        def restore() -> None:
            restore_buffers()
            self._set(map_leaves(saved, self._own, lambda fetch, own: _from_host(fetch(), own, on_host)))

        return restore

    def _backup_plain(self) -> Callable[[], None]:
        """Back up a plain value. Loading it replaces its items and writes to none, so they need no copy."""
        contents = copy.copy(self.target) if isinstance(self.target, dict | set | list | deque) else self.target

        def restore() -> None:
            self._set(contents)
            self._replace(self.target)

        return restore

    def _set(self, state: Any) -> None:
        target = self.target
        if hasattr(target, "load_state_dict"):
            target.load_state_dict(state)
        elif isinstance(target, torch.Generator | np.random.RandomState):
            target.set_state(state)
        elif isinstance(target, np.random.Generator):
            target.bit_generator.state = state
        elif isinstance(target, random.Random):
            target.setstate(state)
        elif isinstance(target, Tensor | np.ndarray):
            self._copy(state)
        elif isinstance(target, dict | set) and isinstance(state, dict if isinstance(target, dict) else set):
            target.clear()
            target.update(state)
        elif isinstance(target, list | deque) and isinstance(state, list | deque):
            target.clear()
            target.extend(state)
        elif hasattr(target, "state_dict"):
            raise TypeError(f"state[{self.name!r}] has state_dict but no load_state_dict.")
        else:
            self._replace(state)

    def _replace(self, state: Any) -> None:
        if isinstance(self._given, PerRank):
            self._given.value = state
        elif isinstance(self._owner, MutableMapping):
            self._owner[self.name] = state
        else:
            raise TypeError(f"state[{self.name!r}] can only be loaded by replacing it. Give the state as a dict.")

    def _copy(self, state: Any) -> None:
        shape = tuple(self.target.shape)
        if getattr(state, "shape", None) != shape:
            found = f"shape {tuple(state.shape)}" if hasattr(state, "shape") else f"a {type(state).__name__}"
            raise ValueError(f"state[{self.name!r}] has shape {shape}, but the checkpoint has {found}.")
        if isinstance(self.target, Tensor):
            with torch.no_grad():
                self.target.copy_(state)
        else:
            self.target[...] = state


def _get_state(target: Any) -> Any:
    if hasattr(target, "state_dict"):
        return target.state_dict()
    if isinstance(target, torch.Generator | np.random.RandomState):
        return target.get_state()
    if isinstance(target, np.random.Generator):
        return target.bit_generator.state
    if isinstance(target, random.Random):
        return target.getstate()
    return target


def _loads_by_copying(module: nn.Module, own: Any, state: Any) -> bool:
    """Return whether `load_state_dict` would do nothing but copy each tensor.

    It is then skipped, since it filters all keys once for each child, which is quadratic in a long `Sequential`.
    """
    layers = list(module.modules())
    for kind in {type(layer) for layer in layers}:
        if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _STATE_METHODS):
            return False
    for layer in layers:
        if any(getattr(layer, name) for name in _STATE_HOOKS) or not vars(layer).keys().isdisjoint(_STATE_METHODS):
            return False
    return (
        isinstance(state, Mapping)
        and state.keys() == own.keys()
        and all(
            type(mine) is type(state[key]) is Tensor and mine.shape == state[key].shape and not mine.is_meta
            for key, mine in own.items()
        )
    )


def _is_meta(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_meta


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not torch.nn.parameter.is_lazy(leaf) and not leaf.is_meta


def _to_device_of(leaf: Any, own: Any) -> Any:
    return leaf.to(own.device) if isinstance(leaf, Tensor) and _has_values(own) else leaf


def copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Copy a tensor to host memory, and return the function that gives that copy."""
    # A subclass's own `to` may ignore `copy`, as torchao's do.
    kept = subclasses.map_inner(tensor, lambda plain: plain.detach().to("cpu", copy=True))
    return lambda: kept


def _keep_leaf(leaf: Any, keep: Callable[[Tensor], Callable[[], Tensor]]) -> Callable[[], Any]:
    if _has_values(leaf):
        with torch.no_grad():
            local = leaf.to_local() if shards.is_dtensor(leaf) else leaf
        return keep(local)
    kept = copy.copy(leaf) if isinstance(leaf, np.ndarray | set | bytearray) else leaf
    return lambda: kept


def _from_host(leaf: Any, own: Any, on_host: bool) -> Any:
    if shards.is_dtensor(own):
        return shards.from_local(leaf, own, tuple(own.shape))
    return leaf if on_host else _to_device_of(leaf, own)
