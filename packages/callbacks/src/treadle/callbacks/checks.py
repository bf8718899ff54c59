import difflib
import fnmatch
import logging
import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

from torch import nn

log = logging.getLogger("treadle.callbacks")

_MAX_NAMES = 10
_LARGEST = 2**63 - 1


def check_integer(name: str, value: int, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} is {value!r}; it must be a whole number, at least {minimum}.")
    if value > _LARGEST:
        raise ValueError(f"{name} is {value!r}; it must be at most {_LARGEST}.")
    return int(value)


def check_positive(name: str, value: float, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= maximum:
        bound = f", and at most {maximum:g}" if maximum < math.inf else ""
        raise ValueError(f"{name} is {value!r}; it must be a number above 0{bound}.")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {list(choices)}.")


def find_modules(model: nn.Module, pattern: str) -> list[nn.Module]:
    """Return the submodules that match a dotted name. "" is the model, and `*` matches within one part of a name."""
    named, parts = dict(model.named_modules(remove_duplicate=False)), pattern.split(".")
    if pattern in named:
        return [named[pattern]]
    found = [
        module
        for name, module in named.items()
        if name and name.count(".") + 1 == len(parts) and all(map(fnmatch.fnmatchcase, name.split("."), parts))
    ]
    if not found:
        near = difflib.get_close_matches(pattern, named) or [name for name, _ in model.named_children()]
        raise ValueError(f"The model has no submodule {pattern!r}. Its names include {near}.")
    return found


def join_names(names: Sequence[str]) -> str:
    """Return the first few names with commas between them, for a message, and say how many more there are."""
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
