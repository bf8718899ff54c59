"""Building tensors and plain values from the calls in a `TorchArchive`, and leaving out all else."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from treadle.checkpointing.format.tensor_file import TORCH_DTYPES
from treadle.checkpointing.interop.torch_archive import PickledCall, PickledStorage, TorchArchive
from treadle.checkpointing.state.trees import dotted

_SKIP = object()
_MAPPINGS = {"collections.OrderedDict", "collections.defaultdict", "collections.Counter", "builtins.dict"}
_TENSORS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
# Calls that only decorate their first argument.
_WRAPPERS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.jit._pickle.restore_type_tag",
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "double", "bool", "tensor")),
}


class ValueBuilder:
    """Builds the values whose dotted paths start with one of `prefixes`, and notes what it cannot build."""

    def __init__(self, archive: TorchArchive, prefixes: tuple[str, ...], *, meta: bool) -> None:
        self.left_out: list[str] = []
        self._archive, self._prefixes, self._meta = archive, prefixes, meta
        # A pickle can refer to one list many times over, so that a small file unfolds without end.
        self._budget = 100_000 + 10 * archive.pickle_bytes

    def build(self) -> Any:
        value = self._value(self._archive.root, "")
        return {} if value is _SKIP else value

    def _value(self, node: Any, path: str) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise ValueError("its values repeat without end")
        wanted = path.startswith(self._prefixes)
        if not wanted and path and not any(prefix.startswith(path + ".") for prefix in self._prefixes):
            return _SKIP
        if isinstance(node, dict):
            return self._mapping(node.items(), path)
        if isinstance(node, list | tuple):
            # What is left out of a sequence becomes None, so that the rest keep their places.
            items = (self._value(item, dotted(path, index)) for index, item in enumerate(node))
            return type(node)(None if item is _SKIP else item for item in items)
        if isinstance(node, PickledCall):
            if node.name in _MAPPINGS:
                given = node.args[0] if node.args and isinstance(node.args[0], dict | list) else {}
                mapping = self._mapping([*dict(given).items(), *node.pairs], path)
                return Counter(mapping) if node.name == "collections.Counter" else mapping
            if node.name.startswith("__torch__.") and isinstance(node.state, dict):
                return self._mapping(node.state.items(), path)
            if node.name in _WRAPPERS:
                return self._value(node.args[0], path)
        if not wanted:
            return _SKIP
        value = self._leaf(node)
        if value is _SKIP:
            self.left_out.append(f"{path or 'the whole file'} ({getattr(node, 'name', type(node).__name__)})")
        return value

    def _mapping(self, pairs: Iterable[tuple[Any, Any]], path: str) -> dict[Any, Any]:
        mapping = {}
        for key, node in pairs:
            if not _is_plain(key):
                self.left_out.append(f"{dotted(path, '?')} (its key is not a plain value)")
            elif (value := self._value(node, dotted(path, key))) is not _SKIP:
                mapping[key] = value
        return mapping

    def _leaf(self, node: Any) -> Any:
        if _is_plain(node) or (isinstance(node, set | frozenset) and all(map(_is_plain, node))):
            return node
        if isinstance(node, type):
            return TORCH_DTYPES.get(getattr(node, "name", ""), _SKIP)
        if not isinstance(node, PickledCall):
            return _SKIP
        name, args = node.name.replace("numpy._core", "numpy.core"), node.args
        if name in _TENSORS:
            return self._tensor(name, args)
        if name == "torch._tensor._rebuild_from_type_v2" and args[0].name in _TENSORS:
            return self._tensor(args[0].name, args[2])
        if name == "torch.Size":
            return torch.Size(args[0])
        if name == "_codecs.encode":  # How protocol 2 spells bytes.
            return args[0].encode("latin1")
        if name == "builtins.bytes" and not args:
            return b""
        if name == "builtins.complex":
            return complex(*args)
        if name in ("builtins.set", "builtins.frozenset") and all(map(_is_plain, args[0])):
            return set(args[0]) if name == "builtins.set" else frozenset(args[0])
        if name == "numpy.core.multiarray.scalar":
            array = self._array(args[0], args[1], (), fortran=False)
            return array if array is _SKIP else array[()]
        if name == "numpy.core.multiarray._reconstruct":
            _, shape, dtype, fortran, data = node.state
            return self._array(dtype, data, shape, fortran=fortran)
        return _SKIP

    def _tensor(self, name: str, args: tuple[Any, ...]) -> Any:
        storage, offset, shape, stride = args[:4]
        if not isinstance(storage, PickledStorage) or storage.dtype is None:
            return _SKIP
        is_v3 = name.endswith("_v3")
        dtype = TORCH_DTYPES[args[6].name] if is_v3 else storage.dtype
        if self._meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        # as_strided refuses a view that reaches outside the storage.
        tensor = self._archive.read(storage).view(dtype).as_strided(shape, stride, offset)
        flags = next(iter(args[7 if is_v3 else 6 :]), None) or {}
        tensor = tensor.conj_physical() if flags.get("conj") else tensor
        return -tensor if flags.get("neg") else tensor

    def _array(self, dtype: PickledCall, data: Any, shape: tuple[int, ...], *, fortran: bool) -> Any:
        code, order = dtype.args[0], dtype.state[1]
        if code[0] not in "biufc":
            return _SKIP
        raw = data.encode("latin1") if isinstance(data, str) else self._leaf(data)
        return np.frombuffer(raw, np.dtype(order + code)).reshape(shape, order="F" if fortran else "C").copy()


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | bytes)
