"""Keeping a scheduler's lists, which have an item for each of its optimizer's groups, in step with those groups."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from treadle.checkpointing.errors import CheckpointWarning
from treadle.checkpointing.state.parameters import Match

_PER_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
_INNER = "_schedulers"  # Of SequentialLR and ChainedScheduler.


def scheduler_notes(scheduler: Any) -> dict[str, Any]:
    """Note which groups of each `LambdaLR` share a function, since the functions themselves cannot be stored."""
    functions = [list(map(id, each.lr_lambdas)) for each in _with_functions(scheduler)]
    return {"functions": [[ids.index(each) for each in ids] for ids in functions]} if functions else {}


def backup_functions(scheduler: Any) -> Callable[[], None]:
    saved = [(each, each.lr_lambdas) for each in _with_functions(scheduler)]

    def restore() -> None:
        for each, functions in saved:
            each.lr_lambdas = functions

    return restore


def fit(name: str, scheduler: Any, state: Any, notes: Mapping[str, Any], found: Match) -> Any:
    """Give the scheduler a function for each group, and return `state` with its lists in the live groups' order."""
    for each, shared in zip(_with_functions(scheduler), notes.get("functions", ()), strict=False):
        functions = each.lr_lambdas[: len(found.kept)]
        known = {shared[at]: function for at, function in zip(found.kept, functions, strict=False) if at < len(shared)}
        for at in found.added:
            if at < len(shared) and shared[at] not in known:
                raise ValueError(
                    f"The saved run added group {at} to the optimizer, and to {name!r} a function for it, which cannot "
                    "be stored. Add both before loading."
                )
            functions += [known[shared[at]]] if at < len(shared) else []
        if functions != each.lr_lambdas:
            each.lr_lambdas = functions
    order = found.kept + found.added
    return state if order == sorted(order) else _reordered(name, scheduler, state, order)


def _reordered(name: str, scheduler: Any, state: Any, order: list[int]) -> Any:
    if not isinstance(state, Mapping):
        return state
    changed = dict(state)
    for key, items in state.items():
        own = getattr(scheduler, str(key), None)
        if not isinstance(items, list):
            continue
        moved = [items[at] for at in order if at < len(items)]
        if key == _INNER:
            changed[key] = [_reordered(name, *pair, order) for pair in zip(own or (), items, strict=True)]
        elif key in _PER_GROUP or (len(items) == len(order) and repr(moved) == repr(own)):
            changed[key] = moved
        elif len(items) == len(order) and repr(items) not in (repr(own), repr(moved)):
            message = f"The optimizer's groups are in another order, and {key!r} of {name!r} may follow the old one."
            warnings.warn(message, CheckpointWarning, stacklevel=2)
    return changed


def _with_functions(scheduler: Any) -> list[Any]:
    """Return the schedulers, this one or those inside it, that have a function for each group."""
    attributes = getattr(scheduler, "__dict__", {})
    inner = [each for child in attributes.get(_INNER, ()) for each in _with_functions(child)]
    return [scheduler, *inner] if isinstance(attributes.get("lr_lambdas"), list) else inner
