"""Building a module around a state dict, without the cost of a random initialisation."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
Preset = TypeVar("Preset")


def preset_named(presets: Mapping[str, Preset], name: str) -> Preset:
    if name not in presets:
        raise ValueError(f"There is no preset {name!r}; choose from {', '.join(presets)}.")
    return presets[name]


def preset_with(presets: Mapping[str, object], problem: str, **sizes: int | None) -> str:
    """Return the name of the preset that has these sizes, or raise a ValueError that says `problem`."""
    for name, shape in presets.items():
        if all(getattr(shape, key) == size for key, size in sizes.items()):
            return name
    raise ValueError(problem)


def size_of(state: Mapping[str, Tensor], key: str, axis: int) -> int | None:
    return state[key].shape[axis] if key in state else None


def build_with_weights(build: Callable[[], Module], state: Mapping[str, Tensor]) -> Module:
    """Build a module that holds `state`, in float32, on the CPU and in eval mode.

    Tensors that are already float32 on the CPU are shared with `state`, not copied.
    """
    with torch.device("meta"):
        module = build()
    expected = module.state_dict()
    problems = {
        "missing": [key for key in expected if key not in state],
        "unknown": [key for key in state if key not in expected],
        "of the wrong shape": [
            f"{key} is {list(state[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in state and state[key].shape != tensor.shape
        ],
    }
    if found := [f"{len(keys)} {kind} ({_first_few(keys)})" for kind, keys in problems.items() if keys]:
        raise ValueError(f"These weights do not fit this {type(module).__name__}. Keys: {'; '.join(found)}.")
    module.load_state_dict({key: value.detach().to("cpu", torch.float32) for key, value in state.items()}, assign=True)
    return module.eval()


def _first_few(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (", ..." if len(keys) > 8 else "")
