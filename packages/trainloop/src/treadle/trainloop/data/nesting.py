"""Looking inside the user's data, where loaders, samplers and datasets wrap one another."""

from collections.abc import Iterator
from typing import Any

from treadle.trainloop.resume import names

# Where torch's wrappers keep what they wrap. Other libraries' wrappers and `Mix` use the same names.
_HOLDS_ONE = ("dataset", "sampler", "batch_sampler")
_HOLDS_SEVERAL = ("datasets", "samplers")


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


def fingerprints(data: Any) -> dict[str, str]:
    """Return the `fingerprint` of each dataset that has one, as settings."""
    found = {path: getattr(part, "fingerprint", None) for path, part in parts(data).items()}
    return {names.FINGERPRINT + path: each for path, each in found.items() if isinstance(each, str)}
