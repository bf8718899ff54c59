"""Looking inside the user's data, where loaders, samplers and datasets wrap one another."""

import copy
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Subset

from treadle.trainloop.resume import names

# Where torch's wrappers keep what they wrap. Other libraries' wrappers and `Mix` use the same names.
_HOLDS_ONE = ("dataset", "sampler", "batch_sampler", "loader", "dataloader")
_HOLDS_SEVERAL = ("datasets", "samplers")
_ROWS_COMPARED = 16

# The epoch that each object was last told, by its id. Training and validation data may wrap the same dataset.
_epochs_told: dict[int, int] = {}


def parts(data: Any) -> dict[str, Any]:
    """Return `data` and all that it wraps, each once and inner ones first, by paths such as "data.dataset"."""
    seen: set[int] = set()

    def visit(path: str, part: Any) -> Iterator[tuple[str, Any]]:
        if part is None or id(part) in seen:
            return
        seen.add(id(part))
        attributes = getattr(part, "__dict__", {})  # Not `getattr`, which might run a property that loads something.
        for name in _HOLDS_ONE:
            yield from visit(f"{path}.{name}", attributes.get(name))
        for name in _HOLDS_SEVERAL:
            if isinstance(several := attributes.get(name), list | tuple):
                for index, inner in enumerate(several):
                    yield from visit(f"{path}.{name}[{index}]", inner)
        yield path, part

    return dict(visit("data", data))


class EpochSetter:
    """Calls `set_epoch` on everything in the data that has it. A wrapper comes last, and so has the last word."""

    def __init__(self, data: Any) -> None:
        self.listeners = [part for part in parts(data).values() if hasattr(part, "set_epoch")]
        self.epoch: int | None = None

    def set(self, epoch: int) -> None:
        """Tell the epoch to those that do not have it: at first all, and later any that a validation has changed."""
        for part in self.listeners:
            if epoch != self.epoch or epoch != _epochs_told.get(id(part)):
                part.set_epoch(epoch)
                _epochs_told[id(part)] = epoch
        self.epoch = epoch


def fingerprints(data: Any) -> dict[str, str]:
    """Return the `fingerprint` of each dataset that has one, as settings."""
    found = {path: getattr(part, "fingerprint", None) for path, part in parts(data).items()}
    return {names.FINGERPRINT + path: each for path, each in found.items() if isinstance(each, str)}


def inferred_fingerprints(data: Any) -> dict[str, str]:
    """Return, as settings, what can be told of datasets that do not say what they are. It is enough for a warning."""
    found = {}
    for path, part in parts(data).items():
        if isinstance(part, Subset) and (indices := np.asarray(part.indices)).dtype != object:
            found[f"{path}.indices"] = indices.tobytes()  # An unseeded `random_split` gives others each time.
        elif hasattr(type(part), "from_parquet") and isinstance(getattr(part, "num_rows", None), int) and len(part):
            # A Hugging Face dataset. Its own fingerprint is random if a function given to `map` cannot be pickled.
            rows = np.linspace(0, len(part) - 1, min(len(part), _ROWS_COMPARED), dtype=int).tolist()
            stored = copy.copy(part)  # `with_format` would make a deep copy of the user's transform.
            stored.set_format("arrow")
            found[f"some rows of {path}"] = repr(stored[rows].to_pylist()).encode()
    return {names.FINGERPRINT + path: hashlib.blake2b(each, digest_size=8).hexdigest() for path, each in found.items()}
