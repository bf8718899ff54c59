"""Walking a state's nested dicts and sequences. A value in them that is no such container is a leaf."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def map_leaves(value: Any, template: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Copy the containers of `value`, with each leaf replaced by `change(leaf, what template has at its path)`."""
    if isinstance(value, dict):
        others = template if isinstance(template, Mapping) else {}
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_leaves(item, others.get(key), change)
        return changed
    if type(value) in (list, tuple, deque):
        peers = iter(template if isinstance(template, list | tuple | deque) else ())
        items = [map_leaves(item, next(peers, None), change) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return change(value, template)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, None, lambda leaf, _: found.append(leaf))
    return found


def is_optimizer_state(value: Any) -> bool:
    """Return whether `value` is laid out as torch's own optimizers lay out their state."""
    if not isinstance(value, Mapping) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, Mapping) and "params" in group for group in groups)


def dotted(path: str, key: Any) -> str:
    """Return the path of `key` in the container at `path`, as in "model.0.weight"."""
    return f"{path}.{key}" if path else str(key)


def as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return entry names or path prefixes as a tuple. A bare string is one name, not its letters."""
    return (names,) if isinstance(names, str) else tuple(names)
