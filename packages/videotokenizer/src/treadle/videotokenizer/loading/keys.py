"""The ways that checkpoints spell the same weights, and how a set of weights differs from a model's."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

_WRAPPERS = re.compile(r"^module\.|_orig_mod[.-]")
# Buffers that follow from the architecture: NVIDIA's, and ours, which TorchScript exports hold.
_CONSTANTS = re.compile(
    r"\.((un)?patcher(3d)?|haar)\.|^inv_quant\.|^quantizer\.(.*\.)?(_?levels|_basis|radix|implicit_codebook)$"
)


def published(state: Mapping[str, Tensor], *, ema: bool) -> dict[str, Tensor]:
    """Return the learned weights under their published keys, from a plain state dict or NVIDIA's training one."""
    weights = {_WRAPPERS.sub("", key).removeprefix("model."): value for key, value in state.items()}
    if any(key.startswith("network.") for key in weights):
        # The rest of such a checkpoint is its losses and optimizer. Frozen weights have no average.
        averages = _under("ema.network-", weights) if ema else {}
        weights = _under("network.", weights) | {key.replace("-", "."): value for key, value in averages.items()}
    return {key: value for key, value in weights.items() if not _CONSTANTS.search(key)}


def _under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def first_few(names: Sequence[str], limit: int = 5) -> str:
    """Return the first few names, and how many more there are."""
    return (", ".join(names[:limit]) or "none") + (f" and {len(names) - limit} more" if len(names) > limit else "")


def mismatches(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Return the keys that are "missing", "unknown" or "misshapen". It is empty if the weights fit."""
    found = {
        "missing": [key for key in expected if key not in weights],
        "unknown": [key for key in weights if key not in expected],
        "misshapen": [
            f"{key} ({list(weights[key].shape)}, not {list(value.shape)})"
            for key, value in expected.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }
    return {kind: names for kind, names in found.items() if names}


def describe(mismatched: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{kind} {first_few(names)}" for kind, names in mismatched.items())
