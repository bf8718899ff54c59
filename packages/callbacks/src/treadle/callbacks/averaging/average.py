"""The running average of a model's weights that `EMA` and `PostHocEMA` both keep."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.callbacks.checks import find_modules, join_names
from treadle.callbacks.sharding import is_dtensor, local_shard
from treadle.trainloop import Run

VERSION = 1  # Of stored averages, in checkpoints and in snapshots.
_MAX_UPCAST_ELEMENTS = 2**26  # Bounds the memory that float32 copies of half-precision weights take in an update.
_WIDEST_SIGMA_REL = 12**-0.5  # The width of the plain mean over all steps, whose exponent is 0.


def check_version(stored: Mapping[str, Any], what: str) -> None:
    if (version := stored["version"]) > VERSION:
        raise ValueError(f"{what} has version {version}; this reads {VERSION}. Upgrade treadle-callbacks.")


def power_exponent(sigma_rel: float) -> float:
    """Return the γ for which weighting step t by t^γ has a standard deviation of `sigma_rel` × the run's length."""
    if not 0 < sigma_rel < _WIDEST_SIGMA_REL:
        raise ValueError(f"sigma_rel is {sigma_rel!r}; it must lie between 0 and {_WIDEST_SIGMA_REL:.4f}.")
    precision = sigma_rel**-2
    return float(np.roots([1, 7, 16 - precision, 12 - precision]).real.max())


def power_decay(count: int, exponent: float) -> float:
    """Return the share of a power-function average that update number `count` keeps. The first is number 1."""
    return float((count / (count + 1)) ** (exponent + 1))


class WeightAverage:
    """An average of a model's trainable parameters, and of its floating-point buffers if asked, in float32 or wider.

    Each tensor's average is sharded as that tensor is. Frozen parameters, counters and masks that hold infinities are
    not averaged: the averaged model shares them with the live one.
    """

    def __init__(self, run: Run, modules: str | Sequence[str], average_buffers: bool) -> None:
        patterns = [modules] if isinstance(modules, str) else modules
        chosen = nn.ModuleList(module for pattern in patterns for module in find_modules(run.model, pattern))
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
        # A module may replace a buffer at any step, so we remember its owner and name, and not the tensor.
        buffers = {
            buffer: (owner, name)
            for owner in chosen.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if average_buffers and buffer in keys and _is_float(buffer) and local_shard(buffer).isfinite().all()
        }
        self._buffer_places = list(buffers.values())

        self._is_main = run.is_main
        sources = [each.detach() for each in (*self._parameters, *buffers)]
        self._averages = [each.to(torch.promote_types(each.dtype, torch.float32), copy=True) for each in sources]
        self._keys = [keys[live][0] for _, live in self._pairs()]
        # The averages, under the whole model's state-dict keys. Tied keys share one tensor.
        self.weights = {key: average for average, live in self._pairs() for key in keys[live]}

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Return each average together with the model's live tensor that it follows."""
        buffers = [getattr(owner, name) for owner, name in self._buffer_places]
        return zip(self._averages, self._parameters + buffers, strict=True)

    @torch.no_grad()
    def reset(self) -> None:
        """Make the average equal to the model."""
        for average, live in self._pairs():
            local_shard(average).copy_(local_shard(live))

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Move the average towards the model: average += (1 − decay) × (weights − average)."""
        averages: list[Tensor] = []
        targets: list[Tensor] = []
        upcast_elements = 0
        for average, live in self._pairs():
            if upcast_elements > _MAX_UPCAST_ELEMENTS:
                torch._foreach_lerp_(averages, targets, 1 - decay)
                averages, targets, upcast_elements = [], [], 0
            target = local_shard(live)
            if target.dtype != average.dtype:
                target = target.to(average.dtype)
                upcast_elements += target.numel()
            averages.append(local_shard(average))
            targets.append(target)
        torch._foreach_lerp_(averages, targets, 1 - decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the average into the model, and give the model its own weights back on leaving, whatever is raised."""
        with ExitStack() as undo:
            # Autocast caches its half-precision copies by parameter, and would not notice the new values.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            with torch.no_grad():
                for average, live in self._pairs():
                    if is_dtensor(live):  # FSDP gathers from its own view of the shard, so the values must be copied.
                        shard = local_shard(live).detach()
                        undo.callback(shard.copy_, shard.clone())
                        shard.copy_(local_shard(average))
                    else:
                        undo.callback(setattr, live, "data", live.data)
                        live.data = average.to(live.dtype)
            yield

    @torch.no_grad()
    def load(self, stored: Mapping[str, Any]) -> None:
        """Load stored `weights`. Load the model first: a key that was not stored starts from the model's value."""
        for key, average in self.weights.items():
            if key in stored and stored[key].shape != average.shape:
                shapes = f"{tuple(stored[key].shape)}, but the model has {tuple(average.shape)}"
                raise ValueError(f"The stored average of {key} has shape {shapes}.")
        if self._is_main and (changed := join_names(sorted(stored.keys() ^ self.weights.keys()))):
            warnings.warn(f"The weights to average have changed; these lose their past: {changed}.", stacklevel=2)
        for key, (average, live) in zip(self._keys, self._pairs(), strict=True):
            average.copy_(stored.get(key, live))


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
