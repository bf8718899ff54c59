"""Buffers that a module resizes, replaces or sets from None as it runs, as queues, caches and observers do."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from treadle.checkpointing.state.history import first_sight
from treadle.checkpointing.state.shards import is_dtensor
from treadle.checkpointing.state.wrappers import stored_name

# A buffer's shape and dtype, or None while it is None. The dtype is None if it is that of the module's parameters, so
# that casting the whole module changes no form.
_Form = tuple[tuple[int, ...], torch.dtype | None] | None


def buffer_notes(module: nn.Module, *, loading: bool = False) -> dict[str, Any]:
    """Return what a checkpoint notes of the buffers: those that have `changed` their form, and those that are `unset`.

    `complete` says that the module has been watched from before training, so that no other buffer has changed.
    """
    changed, unset, complete, usual = [], [], True, _usual_dtype(module)[1]
    for prefix, layer in _layers(module):
        forms = {name: _form(buffer, usual) for name, buffer in _persistent(layer).items()}
        first = first_sight(layer, forms, loading=loading)
        complete &= first.before_training
        changed += [prefix + name for name, form in forms.items() if form != first.form.get(name)]
        unset += [prefix + name for name, form in forms.items() if form is None]
    return {"changed": changed, "unset": unset, "complete": complete}


def fit_changed_buffers(module: nn.Module, state: Mapping[str, Any], notes: Mapping[str, Any]) -> bool:
    """Give the buffers that are known to change the form that they have in `state`. Return whether any was replaced.

    They changed in the run that saved, or have in this one, which is going back to an earlier step.
    """
    changed_here = set(buffer_notes(module)["changed"])
    changed = changed_here | set(notes.get("changed", ()))
    layers = dict(_layers(module))
    if not changed and not any(layer._buffers for layer in layers.values()):
        return False
    fitter = _Fitter(module, state)
    for key in sorted(changed):
        path, dot, name = key.rpartition(".")
        if (layer := layers.get(path + dot)) is None or (name not in layer._buffers and hasattr(layer, name)):
            continue
        if key in state and fitter.differs(layer, name, key):
            fitter.replace(layer, name, key)
        elif key not in state and name in layer._buffers and (key in changed_here or key in notes.get("unset", ())):
            fitter.unset(layer, name)
    fitter.mend_what_copying_would_lose()
    return fitter.has_replaced


def fit_other_buffers(module: nn.Module, state: Mapping[str, Any]) -> tuple[bool, list[str]]:
    """Fit the buffers to a `state` that does not say which have changed. Return whether any was, and the guesses.

    One that is None, empty or a scalar on either side was waiting to be filled. A norm's statistics are its width.
    """
    fitter, guesses = _Fitter(module, state), []
    for prefix, layer in _layers(module):
        for name, buffer in _persistent(layer).items():
            stored = state.get(prefix + name)
            if not isinstance(stored, Tensor) or (buffer is not None and buffer.shape == stored.shape):
                continue
            if not isinstance(layer, _NormBase):
                fitter.replace(layer, name, prefix + name)
                if buffer is not None and all(each.ndim and each.numel() for each in (buffer, stored)):
                    guesses.append(f"{prefix}{name} from {tuple(buffer.shape)} to {tuple(stored.shape)}")
    return fitter.has_replaced, guesses


def backup_buffers(module: nn.Module) -> Callable[[], None]:
    """Return the function that gives each layer the very buffers that it has now."""
    saved = [(layer._buffers, dict(layer._buffers)) for _, layer in _layers(module)]

    def restore() -> None:
        for buffers, contents in saved:
            buffers.clear()
            buffers.update(contents)

    return restore


class _Fitter:
    """Replaces a module's buffers with copies of those in a stored state."""

    def __init__(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        self.has_replaced = False
        self._module, self._state = module, state
        key, self._usual = _usual_dtype(module)
        self._usual_stored = getattr(state.get(key), "dtype", self._usual)

    def differs(self, layer: nn.Module, name: str, key: str) -> bool:
        stored = self._state[key]
        own = _form(layer._buffers.get(name), self._usual)
        return isinstance(stored, Tensor) and own != _form(stored, self._usual_stored)

    def replace(self, layer: nn.Module, name: str, key: str) -> None:
        stored, own = self._state[key], layer._buffers.get(name)
        nearby = chain(layer.parameters(), layer.buffers(), self._module.parameters(), self._module.buffers())
        like = own if own is not None else next(nearby, stored)
        if not is_dtensor(own) and not like.is_meta:
            dtype = self._usual if stored.dtype == self._usual_stored else stored.dtype
            layer._buffers[name], self.has_replaced = stored.to(like.device, dtype, copy=True), True

    def unset(self, layer: nn.Module, name: str) -> None:
        layer._buffers[name], self.has_replaced = None, True

    def mend_what_copying_would_lose(self) -> None:
        """Replace a buffer of whole numbers that has become fractions, or one that has stopped sharing its memory."""
        owners: dict[int, tuple[Tensor, Any]] = {}  # By address: a live tensor, and the value that it is to get.
        for kind in ("_parameters", "_buffers"):
            for prefix, layer in _layers(self._module):
                for name, own in tuple(getattr(layer, kind).items()):
                    stored: Any = self._state.get(prefix + name)
                    if not (_is_plain(own) and _is_plain(stored) and own.shape == stored.shape and own.numel()):
                        continue
                    first, value = owners.setdefault(own.data_ptr(), (own, stored))
                    has_parted = value is not stored and first.shape == own.shape and not value.equal(stored)
                    is_cut = stored.is_floating_point() and not (own.is_floating_point() or own.is_complex())
                    if kind == "_buffers" and (has_parted or (is_cut and not stored.equal(stored.round()))):
                        self.replace(layer, name, prefix + name)


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each layer with the prefix of its stored keys. A wrapper has the prefix of the layer inside it."""
    for path, layer in nn.Module.named_modules(module, remove_duplicate=False):
        if isinstance(layer._buffers, dict):  # TorchScript keeps them elsewhere.
            yield stored_name(f"{path}." if path else "", module), layer


def _persistent(layer: nn.Module) -> dict[str, Tensor | None]:
    buffers = (pair for pair in layer._buffers.items() if pair[0] not in layer._non_persistent_buffers_set)
    return {name: each for name, each in buffers if each is None or not nn.parameter.is_lazy(each)}


def _usual_dtype(module: nn.Module) -> tuple[str, torch.dtype | None]:
    """Return the key and the dtype of the first parameter that has fractions."""
    found = ((key, each.dtype) for key, each in nn.Module.named_parameters(module) if each.is_floating_point())
    key, dtype = next(found, ("", None))
    return stored_name(key, module), dtype


def _form(buffer: Tensor | None, usual: torch.dtype | None) -> _Form:
    return None if buffer is None else (tuple(buffer.shape), None if buffer.dtype == usual else buffer.dtype)


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta
