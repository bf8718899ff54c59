"""Weights files of the published parts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from treadle.checkpointing import atomic_output


def matching_preset(presets: Mapping[str, Any], file: Path, what: str, **sizes: int | None) -> str:
    """The name of the preset that has these sizes, which were read from the tensors of `file`."""
    for name, shape in presets.items():
        if all(getattr(shape, key) == size for key, size in sizes.items()):
            return name
    raise ValueError(f"{file} does not hold the weights of {what}.")


def size_of(state: Mapping[str, Tensor], key: str, axis: int) -> int | None:
    return state[key].shape[axis] if key in state else None


def write_weights(folder: Path, name: str, state: Mapping[str, Tensor]) -> str:
    """Write `NAME.safetensors`, and return its path as a model folder's config gives it."""
    with atomic_output(folder / f"{name}.safetensors") as temporary:
        save_file({key: value.cpu().contiguous() for key, value in state.items()}, temporary)
    return f"./{name}.safetensors"
