"""A running average of a model's weights: what `EMA` and `PostHocEMA` both keep."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.callbacks.arguments import find_modules, listed
from treadle.callbacks.gradients.norms import is_sharded, local
from treadle.trainloop import Run

_WIDEN_AT_ONCE = 2**26
"""Elements of half-precision weights that are copied to float32 for one fused update."""

_WIDEST_SIGMA_REL = 12**-0.5
"""That of the plain mean over all steps, whose exponent is 0."""


def power_exponent(sigma_rel: float) -> float:
    """The γ for which weighing step t by t^γ has a deviation of `sigma_rel` × the run's length (Karras et al.)."""
    if not 0 < sigma_rel < _WIDEST_SIGMA_REL:
        raise ValueError(f"sigma_rel is {sigma_rel!r}; it must lie between 0 and {_WIDEST_SIGMA_REL:.4f}.")
    precision = sigma_rel**-2
    return float(np.roots([1, 7, 16 - precision, 12 - precision]).real.max())


def power_decay(count: int, exponent: float) -> float:
    """The share of the average that is kept at update `count`, from 1."""
    return float((count / (count + 1)) ** (exponent + 1))


class Average:
    """Float32 (or wider) shadows of the parameters that can train, and of floating-point buffers if asked.

    Each shadow is sharded as its parameter is. Whatever has no shadow is the same in the averaged model as in the live
    one: frozen parameters, counters, and masks that hold infinities.

    Attributes:
        weights: The shadows under the whole model's state-dict keys. Tied keys share one tensor.
    """

    def __init__(self, run: Run, modules: str | Sequence[str], buffers: bool) -> None:
        names = [modules] if isinstance(modules, str) else modules
        chosen = nn.ModuleList(found for name in names for found in find_modules(run.model, name))
        keys: dict[Tensor, list[str]] = {}
        for key, value in run.model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor):
                keys.setdefault(value, []).append(key)

        groups = [group for optimizer in run.optimizers.values() for group in optimizer.param_groups]
        optimized = {parameter for group in groups for parameter in group["params"]}
        self._parameters: list[Tensor] = [
            each for each in chosen.parameters() if each.requires_grad or (each in optimized and _is_float(each))
        ]
        if not self._parameters:
            raise ValueError(f"There is nothing to average: {modules or 'the model'!r} has no parameter that trains.")
        if any(nn.parameter.is_lazy(each) or each not in keys for each in self._parameters):
            raise ValueError("Each averaged parameter must be in the model's state dict. Run lazy modules once first.")
        # A module may replace a buffer at any step, so it is the place that is remembered.
        places = {
            buffer: (owner, name)
            for owner in chosen.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if buffers and buffer in keys and _is_float(buffer) and local(buffer).isfinite().all()
        }
        self._places = list(places.values())

        self._is_main = run.is_main
        self._shadows = [each.detach().to(_wide(each), copy=True) for each in self._live()]
        self.weights = {
            key: shadow for each, shadow in zip(self._live(), self._shadows, strict=True) for key in keys[each]
        }
        self._keys = [keys[each][0] for each in self._live()]

    def _live(self) -> list[Tensor]:
        return [*self._parameters, *(getattr(owner, name) for owner, name in self._places)]

    @torch.no_grad()
    def restart(self) -> None:
        """Make the average equal to the model."""
        for shadow, live in zip(self._shadows, self._live(), strict=True):
            local(shadow).copy_(local(live))

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """average += (1 − decay) × (weights − average), in few kernels."""
        shadows: list[Tensor] = []
        targets: list[Tensor] = []
        widened = 0
        for shadow, live in zip(map(local, self._shadows), map(local, self._live()), strict=True):
            if widened > _WIDEN_AT_ONCE:
                torch._foreach_lerp_(shadows, targets, 1 - decay)
                shadows, targets, widened = [], [], 0
            if live.dtype != shadow.dtype:
                live, widened = live.to(shadow.dtype), widened + live.numel()
            shadows.append(shadow)
            targets.append(live)
        torch._foreach_lerp_(shadows, targets, 1 - decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model holds the average inside, and its own bits again afterwards, whatever is raised."""
        with ExitStack() as undo:
            # Autocast remembers its half-precision copies by parameter, not by value.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            with torch.no_grad():
                for shadow, live in zip(self._shadows, self._live(), strict=True):
                    if is_sharded(live):  # FSDP gathers from its own view of the shard, so the values must move.
                        part = local(live).detach()
                        undo.callback(part.copy_, part.clone())
                        part.copy_(local(shadow))
                    else:
                        undo.callback(setattr, live, "data", live.data)
                        live.data = shadow.to(live.dtype)
            yield

    @torch.no_grad()
    def load(self, stored: Mapping[str, Any]) -> None:
        """Take back `weights`. The model must be loaded first: a key that is new starts from its value there."""
        for key, shadow in self.weights.items():
            if key in stored and stored[key].shape != shadow.shape:
                shapes = f"{tuple(stored[key].shape)}, but the model has {tuple(shadow.shape)}"
                raise ValueError(f"The stored average of {key} has shape {shapes}.")
        if self._is_main and (changed := sorted(stored.keys() ^ self.weights.keys())):
            warnings.warn(
                f"The weights to average have changed; these lose their past: {listed(changed)}.", stacklevel=2
            )
        for key, shadow, live in zip(self._keys, self._shadows, self._live(), strict=True):
            shadow.copy_(stored.get(key, live))


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
