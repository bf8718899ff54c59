"""The copy that a save takes, in buffers that the next save reuses, and its way from there to storage."""

from __future__ import annotations

import contextlib
import json
import mmap
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from treadle.checkpointing.format.codec import Piece
from treadle.checkpointing.format.manifest import Part, checksum
from treadle.checkpointing.format.tensor_file import DTYPE_NAMES, Slot, Spec, lay_out
from treadle.checkpointing.load.verify import PIECE_BYTES
from treadle.checkpointing.storage.journal import file_names
from treadle.checkpointing.storage.local import Bytes, Storage

_MADV_WIPEONFORK = 18


class Buffer:
    """Host memory that holds one tensor file's data, laid out as in the file."""

    def __init__(self) -> None:
        self.header = b""
        self.slots: dict[str, Slot] = {}
        self._specs: dict[str, Spec] = {}
        self._views: dict[str, Tensor] = {}
        self._memory: Tensor | None = None
        self._unpin: Any = None

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Copy the tensors. When this returns, the caller may change them."""
        specs = {key: (piece.tensor.dtype, tuple(piece.tensor.shape)) for key, piece in pieces.items()}
        devices = {piece.tensor.device for piece in pieces.values() if piece.tensor.is_cuda}
        with torch.inference_mode(False), torch.no_grad():
            if specs != self._specs:
                self._arrange(specs)
            if devices and self._unpin is None:
                self._pin()
            for key, (tensor, _) in pieces.items():
                self._views[key].copy_(tensor, non_blocking=tensor.is_cuda)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()

    def data(self) -> memoryview:
        assert self._memory is not None
        return self._memory.numpy().data

    def _arrange(self, specs: dict[str, Spec]) -> None:
        self._specs, self._views = {}, {}
        self.header, self.slots = lay_out(specs, {})
        base = len(self.header)
        size = max(slot.stop for slot in self.slots.values()) - base
        if self._memory is None or not len(self._memory) // 2 <= max(size, mmap.PAGESIZE) <= len(self._memory):
            if self._unpin is not None:
                self._unpin()
            self._memory = self._unpin = None  # Free the old one first: memory never holds two copies.
            self._memory = _allocate(max(size, mmap.PAGESIZE))
        for key, (dtype, shape, start, stop) in self.slots.items():
            self._views[key] = self._memory[start - base : stop - base].view(dtype).view(shape)
        self._specs = specs

    def _pin(self) -> None:
        """Pin the memory where it lies. torch's pinned allocator would round its size up to a power of two."""
        assert self._memory is not None
        runtime: Any = torch.cuda.cudart()
        portable = 1  # Pinned for every device.
        torch.cuda.check_error(int(runtime.cudaHostRegister(self._memory.data_ptr(), len(self._memory), portable)))
        self._unpin = weakref.finalize(self, lambda memory: runtime.cudaHostUnregister(memory.data_ptr()), self._memory)
        self._unpin.atexit = False


def _allocate(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Huge pages make the first copy cheaper. Without the second advice, each loader worker that forks
        # would keep its own stale copy of the buffer, and the next save would fault on every page.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)


@dataclass(frozen=True)
class StagedPart:
    """One rank's copy of one entry. `index` starts with the entry's tree, on the ranks that write it."""

    entry: str
    stem: str
    index: dict[str, Any]
    buffer: Buffer | None
    offsets: dict[str, tuple[int, ...]]

    def write(self, storage: Storage, folder: str, tag: str, rank: int) -> Part:
        """Write the part's files, durably."""
        index_file, tensor_file = file_names(self.stem, tag)
        index, size = {**self.index, "tensors": {}}, 0
        if self.buffer is not None:
            header = self.buffer.header
            index["header"] = {"start": 0, "stop": len(header), "xxh3": checksum(header)}
            storage.write(f"{folder}/{tensor_file}", self._pieces(self.buffer, index["tensors"]))
            size = max(slot.stop for slot in self.buffer.slots.values())
        data = json.dumps(index, separators=(",", ":"), allow_nan=False).encode()
        storage.write(f"{folder}/{index_file}", [data])
        return Part(rank, index_file, len(data), checksum(data), tensor_file if size else None, size)

    def _pieces(self, buffer: Buffer, rows: dict[str, Any]) -> Iterator[Bytes]:
        """Yield the file's bytes, hashing each just before it is written, and add a row for each tensor."""
        yield buffer.header
        data, base = buffer.data(), len(buffer.header)
        written = end = 0
        for key, (dtype, shape, start, stop) in buffer.slots.items():
            hasher = xxhash.xxh3_64()
            for at in range(start - base, stop - base, PIECE_BYTES):
                end = min(at + PIECE_BYTES, stop - base)
                hasher.update(data[at:end])
                if end - written >= PIECE_BYTES:
                    yield data[written:end]
                    written = end
            row = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "start": start, "stop": stop}
            rows[key] = row | {"xxh3": hasher.hexdigest()}
            if key in self.offsets:
                rows[key]["offset"] = self.offsets[key]
        yield data[written:end]
