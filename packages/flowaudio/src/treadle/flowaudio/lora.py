"""LoRA adapters (Hu et al., arXiv 2106.09685), which add `(alpha / rank)·up·down` to frozen weights."""

import fnmatch
import hashlib
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from treadle.checkpointing import ModelCard, atomic_output, read_weights

ADAPTER_FILE = "adapter.safetensors"  # In a run folder.
_FORMAT_KEY = "treadle.flowaudio.adapter"
_VERSION = 1
_WRAPPED = ".parametrizations.weight."  # In the keys that torch gives an adapted layer.


class _LowRankUpdate(nn.Module):
    """A trainable update to one weight. It sees that as (outputs, everything else), so it serves convolutions too."""

    scale: Tensor

    def __init__(self, weight: Tensor, rank: int, alpha: float) -> None:
        super().__init__()
        # `down`, `up` and `scale` are the keys in checkpoints and adapter files.
        self.down = nn.Parameter(weight.new_empty(rank, weight[0].numel()))
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank))
        nn.init.kaiming_uniform_(self.down, a=math.sqrt(5))
        # A buffer, so that a checkpoint can be merged without its config.
        self.register_buffer("scale", weight.new_tensor(alpha / rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.scale * self.up @ self.down).view(weight.shape)


def add_lora(network: nn.Module, *, rank: int, alpha: float, targets: Sequence[str]) -> None:
    """Freeze `network`, and adapt each trainable linear or convolution layer whose name matches a glob in `targets`."""
    layers = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv1d) and module.weight.requires_grad
    }
    for pattern in targets:
        if not fnmatch.filter(layers, pattern):
            raise ValueError(f"lora.targets: {pattern!r} matches no trainable layer. Try '*.attn.qkv' or '*.ffn.*'.")
    network.requires_grad_(False)
    for name, layer in layers.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in targets):
            parametrize.register_parametrization(layer, "weight", _LowRankUpdate(layer.weight, rank, alpha))


def split_adapter(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split a state dict into the plain network's and the adapter's, which is empty if nothing was adapted."""
    base, adapter = {}, {}
    for key, tensor in state.items():
        layer, wrapped, rest = key.partition(_WRAPPED)
        if not wrapped:
            base[key] = tensor
        elif rest == "original":
            base[f"{layer}.weight"] = tensor
        else:
            adapter[f"{layer}.{rest.removeprefix('0.')}"] = tensor
    return base, adapter


def merge_adapter(base: Mapping[str, Tensor], adapter: Mapping[str, Tensor], scale: float = 1.0) -> dict[str, Tensor]:
    """Return `base` with `scale` times the adapter's updates added in."""
    merged = dict(base)
    for layer in sorted({key.rpartition(".")[0] for key in adapter}):
        if any(f"{layer}.{name}" not in adapter for name in ("scale", "up", "down")):
            raise ValueError(f"The adapter lacks one of {layer}.scale, .up and .down.")
        update = adapter[f"{layer}.scale"] * adapter[f"{layer}.up"] @ adapter[f"{layer}.down"]
        weight = base.get(f"{layer}.weight")
        if weight is None or weight.flatten(1).shape != update.shape:
            raise ValueError(f"The adapter's {layer} does not fit this model. Use the model that it was trained from.")
        merged[f"{layer}.weight"] = weight + scale * update.view(weight.shape).to(weight)
    return merged


def merged_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict from training under the plain network's keys, with its adapter, if any, added in."""
    return merge_adapter(*split_adapter(state))


def save_adapter(adapter: Mapping[str, Tensor], base: Mapping[str, Tensor], path: Path, *, base_name: str) -> None:
    """Write an adapter as one safetensors file, with the name and a digest of the model that it was trained on."""
    name = base_name.encode(errors="backslashreplace").decode()
    metadata = {_FORMAT_KEY: str(_VERSION), "base": _base_digest(adapter, base), "base_model": name}
    with atomic_output(path) as temporary:
        safetensors.torch.save_file(dict(adapter), temporary, metadata=metadata)


def _base_digest(adapter: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> str:
    """Hash the base weights of the adapted layers, in the order of their names."""
    digest = hashlib.sha256()
    for key in sorted({f"{key.rpartition('.')[0]}.weight" for key in adapter} & base.keys()):
        digest.update(base[key].detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def with_adapter(
    base: Mapping[str, Tensor], card: ModelCard, source: str | os.PathLike[str] | None, scale: float
) -> tuple[Mapping[str, Tensor], ModelCard]:
    """Return the weights and the card of a model to which an adapter, if there is one, has been added.

    Args:
        source: A file that `save_adapter` wrote, or the run folder that holds it. If it was trained on other weights
            than `base`, there is a warning.
    """
    if not math.isfinite(scale):
        raise ValueError(f"The adapter's scale must be a finite number, not {scale}.")
    if source is None:
        if scale != 1:
            raise ValueError(f"There is an adapter scale of {scale:g}, but no adapter. Name one, or leave it out.")
        return base, card
    path = Path(source).expanduser()
    path = path / ADAPTER_FILE if path.is_dir() else path
    adapter = read_weights(path)
    version = adapter.metadata.get(_FORMAT_KEY)
    if version is None:
        raise ValueError(f"{path} is not a flowaudio adapter. Give the {ADAPTER_FILE} of a LoRA run.")
    if version != str(_VERSION):
        raise ValueError(f"{path} is a version {version} adapter; this release reads version {_VERSION}. Upgrade.")
    advice = f" Its base model is {adapter.metadata['base_model']}." if "base_model" in adapter.metadata else ""
    try:
        merged = merge_adapter(base, adapter.tensors, scale)
    except ValueError as error:
        raise ValueError(f"{error}{advice}") from None
    if adapter.metadata.get("base") != _base_digest(adapter.tensors, base):
        warnings.warn(f"{path} was trained on another model's weights, and may not suit these.{advice}", stacklevel=3)
    return merged, card.after(f"Merged with a LoRA adapter, at a strength of {scale:g}.")
