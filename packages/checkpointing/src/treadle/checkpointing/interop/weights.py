"""Reading any tool's weight files without running their code, and writing plain safetensors files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from treadle.checkpointing.errors import is_out_of_memory, reading_into_memory
from treadle.checkpointing.format import tensor_file
from treadle.checkpointing.interop.torch_file import TorchArchive, ValueBuilder
from treadle.checkpointing.state.shards import is_dtensor
from treadle.checkpointing.state.subclasses import can_flatten
from treadle.checkpointing.state.trees import as_tuple, dotted


@dataclass(frozen=True)
class Weights:
    """The contents of a weight file, as `read_weights` returns them.

    Attributes:
        content: The values, nested as they were saved. A TorchScript module becomes a dict of its attributes.
        tensors: Every tensor of `content` by its dotted path, such as "model.network.conv.weight".
        left_out: The path and class of each object that was skipped because rebuilding it would run its code.
        metadata: The text metadata of a safetensors file. It is empty for other files.
    """

    content: Any
    tensors: dict[str, Tensor]
    left_out: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)


def read_weights(path: str | os.PathLike[str], *, prefix: str | tuple[str, ...] = "", meta: bool = False) -> Weights:
    """Read a safetensors file, a `torch.save` file or a TorchScript archive, without running any code from it.

    The kind of file is recognised by its content. Nothing that the file names is imported or called. Tensors are
    copied into CPU memory with their stored dtype, and keys stay as they are in the file.

    Args:
        path: The file.
        prefix: Read only the values whose dotted path starts with this text. A tuple gives several prefixes.
        meta: Return tensors on the meta device and read no tensor data, to see only the keys, shapes and dtypes.

    Raises:
        ValueError: The file is damaged or of another kind.
        MemoryError: The tensors do not fit in memory.
    """
    prefixes = as_tuple(prefix)
    with Path(path).expanduser().open("rb") as file, reading_into_memory(path):
        start = file.read(64)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        try:
            if start[8:9] == b"{" and not start.startswith(b"PK\x03\x04"):
                # The library takes only paths that are UTF-8.
                name = file.name if file.name.isprintable() else f"/dev/fd/{file.fileno()}"
                return _read_safetensors(name, prefixes, meta=meta)
            builder = ValueBuilder(TorchArchive(file), prefixes, meta=meta)
            content = builder.build()
            return Weights(content, flatten_tensors(content), tuple(builder.left_out))
        except Exception as error:  # A damaged pickle can raise nearly anything.
            if is_out_of_memory(error):
                raise
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise ValueError(f"Cannot read weights from {path}: {reason}. Is the file complete?") from error


def _read_safetensors(path: str, prefixes: tuple[str, ...], *, meta: bool) -> Weights:
    tensors = {}
    with safe_open(path, framework="pt") as file:
        for key in file.offset_keys():
            if key.startswith(prefixes):
                mapped = file.get_tensor(key)  # A view of the file, which may be replaced while the tensor lives.
                tensors[key] = torch.empty_like(mapped, device="meta") if meta else mapped.clone()
        return Weights(dict(tensors), tensors, metadata=file.metadata() or {})


def flatten_tensors(value: Any, path: str = "") -> dict[str, Tensor]:
    """Return every tensor inside nested mappings and sequences, by dotted path."""
    if isinstance(value, Tensor):
        return {path or "tensor": value}
    found: dict[str, Tensor] = {}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            inner = flatten_tensors(item, dotted(path, key))
            if clash := next((name for name in inner if name in found), None):
                raise ValueError(f"two tensors have the path {clash}")
            found.update(inner)
    return found


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file one tensor at a time, so that tied, strided and CUDA tensors are not all copied."""
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in tensor_file.DTYPE_NAMES or tensor.is_meta:
            raise ValueError(f"{key} is not a tensor that a safetensors file can hold.")
        if tensor.layout is not torch.strided:
            raise ValueError(f"{key} is sparse, and a safetensors file holds only dense tensors.")
        if is_dtensor(tensor):
            raise ValueError(f"{key} is sharded. Gather the weights first.")
        if can_flatten(type(tensor)):
            raise ValueError(f"{key} is a {type(tensor).__name__}, and a safetensors file holds only plain tensors.")
    header, slots = tensor_file.lay_out({key: (t.dtype, tuple(t.shape)) for key, t in tensors.items()}, metadata)
    with path.open("wb") as file:
        file.write(header)
        for key in slots:
            tensor = tensors[key].detach().to("cpu").resolve_conj().resolve_neg()
            file.write(tensor_file.bytes_of(tensor.clone(memory_format=torch.contiguous_format)))
