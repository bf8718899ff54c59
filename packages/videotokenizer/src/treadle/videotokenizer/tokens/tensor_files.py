"""Writing safetensors files piece by piece, and opening them under any path."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.videotokenizer.input_files import printable

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int32: "I32",
}


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class TensorWriter:
    """Writes a safetensors file as its tensors come. The library needs them all at once, but its format does not.

    Args:
        header_bytes: The room that is left for the header, which `finish` fills in. A multiple of 8.
    """

    def __init__(self, file: BinaryIO, header_bytes: int) -> None:
        self._file, self._header_bytes, self._end = file, header_bytes, 0
        self._table: dict[str, Any] = {}
        file.seek(8 + header_bytes)

    def append(self, name: str, tensor: Tensor) -> None:
        """Write a new tensor, or lengthen the last one along its first axis."""
        empty = {"dtype": _DTYPES[tensor.dtype], "shape": [0, *tensor.shape[1:]], "data_offsets": [self._end] * 2}
        entry = self._table.setdefault(name, empty)
        self._end += self._file.write(raw_bytes(tensor))
        entry["shape"][0] += len(tensor)
        entry["data_offsets"][1] = self._end

    def finish(self, metadata: Mapping[str, str]) -> None:
        text = json.dumps({"__metadata__": metadata, **self._table}).encode()
        if len(text) > self._header_bytes:
            raise ValueError(f"The header takes {len(text)} bytes, and there is room for {self._header_bytes}.")
        self._file.seek(0)
        self._file.write(self._header_bytes.to_bytes(8, "little") + text.ljust(self._header_bytes))


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a safetensors file. The library takes only UTF-8 paths, so any other is reached through its descriptor."""
    with path.open("rb") as file:
        name = str(path) if printable(path) == str(path) else f"/dev/fd/{file.fileno()}"
        with safe_open(name, "pt") as tensors:
            yield tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Return all the metadata of a safetensors file."""
    with opened(path) as file:
        return dict(file.metadata() or {})


def metadata_or_none(path: Path) -> dict[str, str] | None:
    """Return the metadata, or None if `path` is not a whole safetensors file."""
    try:
        return read_metadata(path) if path.is_file() else None
    except SafetensorError:
        return None
