"""The ranges of numeric arguments."""

import math
from typing import Any

_LARGEST = 2**63 - 1


def check_number(name: str, value: Any, least: float = 0, most: float = _LARGEST) -> None:
    """Raise unless `value` is a number from `least` to `most`. So infinity is one only if `most` allows it."""
    if not _is_in_range(value, least, most):
        raise ValueError(f"{name} is {value!r}; it must be a number, {_describe(value, least, most)}.")


def check_count(name: str, value: Any, least: int = 1, most: float = _LARGEST) -> None:
    """Raise unless `value` is a whole number from `least` to `most`. A float such as 1e5 is one."""
    if not _is_in_range(value, least, most) or (value < math.inf and value != int(value)):
        raise ValueError(f"{name} is {value!r}; it must be a whole number, {_describe(value, least, most)}.")


def _is_in_range(value: Any, least: float, most: float) -> bool:
    try:
        return not isinstance(value, bool) and bool(least <= value <= most)  # NumPy's and torch's scalars pass too.
    except TypeError:
        return False


def _describe(value: Any, least: float, most: float) -> str:
    is_too_large = _is_in_range(value, most, math.inf)
    return f"from {least:g} to {most:g}" if most < _LARGEST or is_too_large else f"at least {least:g}"
