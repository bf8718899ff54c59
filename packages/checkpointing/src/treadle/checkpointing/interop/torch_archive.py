"""Opening `torch.save` files and TorchScript archives without importing or calling anything that they name.

Every class or function in the pickle becomes a `PickledCall`, which only notes what would have been done with it.
"""

import io
import pickle
import struct
import zipfile
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, Self

import torch

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK_BYTES = 1 << 22
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class PickledCall:
    """A call of the class or function `name` that was not made, and all that the pickle then put into its result."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    pairs: list[tuple[Any, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        call = super().__new__(cls)
        call.args, call.state, call.pairs = args, None, []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def __call__(self, *args: Any) -> Self:
        return self

    def append(self, value: Any) -> None:
        self.pairs.append((len(self.pairs), value))

    add = append


@dataclass(frozen=True, slots=True)
class PickledStorage:
    """A reference to the bytes behind some tensors. `dtype` is None for kinds that are not read, such as quantised."""

    key: str
    dtype: torch.dtype | None
    count: int


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, PickledStorage] = {}

    def find_class(self, module: str, name: str) -> type[PickledCall]:
        module = "builtins" if module == "__builtin__" else module
        return type("PickledCall", (PickledCall,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # Old files keep a module's source beside its class.
            return pid[1]
        _, kind, key, _, count, *_ = pid
        storage = PickledStorage(str(key), _STORAGE_DTYPES.get(kind.name.rpartition(".")[2]), int(count))
        self.storages[storage.key] = storage
        return storage


class TorchArchive:
    """An open `torch.save` file. `root` is its tree of plain values and calls, and `read` fetches tensors' bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._zip: zipfile.ZipFile | None = None
        self._starts: dict[str, int] = {}
        self._loaded: dict[str, torch.Tensor] = {}
        is_zip = file.read(4) == b"PK\x03\x04"
        self._file_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        self.root, self.pickle_bytes = self._open_zip() if is_zip else self._open_legacy()

    def _open_zip(self) -> tuple[Any, int]:
        self._zip = zipfile.ZipFile(self._file)
        names = self._zip.namelist()
        self._top = next((n.removesuffix("data.pkl") for n in names if n.split("/")[1:] == ["data.pkl"]), "")
        if not self._top:
            raise ValueError("it is a zip file with no data.pkl")
        if self._top + "byteorder" in names and self._open_member("byteorder").read() != b"little":
            raise ValueError("it was saved on a big-endian machine")
        data = self._open_member("data.pkl").read()
        return _InertUnpickler(io.BytesIO(data)).load(), len(data)

    def _open_member(self, name: str) -> Any:
        assert self._zip is not None
        info = self._zip.getinfo(self._top + name)
        if info.file_size > 100 * self._file_bytes + (1 << 26):
            raise ValueError(f"{name} unpacks to over 100 times the size of the file")
        if getattr(info, "CRC", None) == 0:
            del info.CRC  # torch can be told to write no checksums; zipfile checks one only if it is there.
        return self._zip.open(info)

    def _open_legacy(self) -> tuple[Any, int]:
        """Read the format before torch 1.6: five pickles in a row, then each storage after its 8-byte length."""
        if (
            self._file.read(1) != pickle.PROTO
            or self._file.seek(0)
            or _InertUnpickler(self._file).load() != _LEGACY_MAGIC
        ):
            raise ValueError("it is not a safetensors file, a torch.save file or a TorchScript archive")
        for _ in ("protocol", "system"):
            _InertUnpickler(self._file).load()
        unpickler = _InertUnpickler(self._file)
        root = unpickler.load()
        keys = _InertUnpickler(self._file).load()
        position = pickle_bytes = self._file.tell()
        for key in keys:
            dtype = unpickler.storages[key].dtype
            self._file.seek(position)
            (count,) = struct.unpack("<q", self._file.read(8))
            self._starts[key] = position + 8
            position += 8 + count * (dtype.itemsize if dtype else 1)
        return root, pickle_bytes

    def read(self, storage: PickledStorage) -> torch.Tensor:
        """Return the storage's bytes, read once however many tensors share them."""
        if storage.key in self._loaded:
            return self._loaded[storage.key]
        assert storage.dtype is not None
        size = storage.count * storage.dtype.itemsize
        if self._zip is not None:
            source = self._open_member(f"data/{storage.key}")
            available = self._zip.getinfo(f"{self._top}data/{storage.key}").file_size
        else:
            source = self._file
            available = self._file_bytes - source.seek(self._starts[storage.key])
        if size > available:
            raise ValueError("it is cut short")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        view = data.numpy().data
        for start in range(0, size, _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            if source.readinto(chunk) != len(chunk):
                raise ValueError("it is cut short")
        self._loaded[storage.key] = data
        return data
