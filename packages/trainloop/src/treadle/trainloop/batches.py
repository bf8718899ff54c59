"""Looks into batches of any nesting: tuples, lists, mappings and dataclasses of tensors."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """A batch of the same types with `function` applied to each tensor, and to each other object that has `.to`."""
    if isinstance(batch, Tensor):
        return function(batch)
    if type(batch) in (tuple, list):
        return type(batch)([map_tensors(function, item) for item in batch])
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, item in batch.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, item) for key, item in batch.items()}
    if isinstance(batch, PackedSequence):  # Its batch sizes must stay on the CPU.
        return function(batch)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(map_tensors(function, item) for item in batch))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, map_tensors(function, getattr(batch, field.name)))
        return clone
    return function(batch) if callable(getattr(batch, "to", None)) else batch


def batch_size(batch: Any) -> int:
    """The length of the first tensor that has one. With no such tensor, a list's length, or else 1."""
    if type(batch) in (tuple, list) and batch and type(batch[0]) is Tensor and batch[0].ndim:
        return batch[0].size(0)
    if (length := _first_length(batch)) is not None:
        return length
    return len(batch) if isinstance(batch, list) else 1


def _first_length(batch: Any) -> int | None:
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.ndim else None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if isinstance(batch, tuple | list):
        items: Any = batch
    elif isinstance(batch, Mapping):
        items = batch.values()
    elif dataclasses.is_dataclass(batch):
        items = (getattr(batch, field.name) for field in dataclasses.fields(batch))
    else:
        return None
    for item in items:
        if (length := _first_length(item)) is not None:
            return length
    return None
