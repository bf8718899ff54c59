"""Choosing parameters by name: optimizer groups, and freezing."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from treadle.trainloop.checks import check_number


def parameter_groups(
    model: nn.Module, *, weight_decay: float, rates: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Return parameter groups for an optimizer, with no weight decay on norms, biases and other vectors.

    Frozen parameters are left out. Each group has a `"name"`, under which its learning rate is logged.

    Args:
        model: The model whose parameters are grouped.
        weight_decay: The weight decay of all other parameters.
        rates: Learning rates, by the name of a module or a parameter, or by a pattern such as `"blocks.*.attention"`.
            The first match wins. Parameters with no match get the optimizer's own learning rate.

    Raises:
        ValueError: If a name in `rates` matches no parameter.
    """
    rates = rates or {}
    check_number("weight_decay", weight_decay)
    for name, value in rates.items():
        check_number(f"The rate of {name!r}", value)
    _check_names(model, rates)
    norms = {each for module in model.modules() if _is_norm(module) for each in module.parameters(recurse=False)}
    groups: dict[tuple[str | None, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        pattern = next((pattern for pattern in rates if _matches(name, pattern)), None)
        decays = parameter.ndim > 1 and parameter not in norms and not name.endswith("bias")
        if (pattern, decays) not in groups:
            label = ("" if pattern is None else f"{pattern}/") + ("decay" if decays else "no_decay")
            rate = {} if pattern is None else {"lr": rates[pattern]}
            groups[pattern, decays] = {"name": label, "params": [], "weight_decay": weight_decay * decays, **rate}
        groups[pattern, decays]["params"].append(parameter)
    return list(groups.values())


def freeze(model: nn.Module, names: Iterable[str]) -> None:
    """Set `requires_grad` to False for the named modules or parameters. Their train or eval mode is not changed.

    Args:
        model: The model, which is changed in place.
        names: Names of modules or parameters, or patterns such as `"blocks.*.attention"`.

    Raises:
        ValueError: If a name matches no parameter.
    """
    names = [names] if isinstance(names, str) else list(names)
    _check_names(model, names)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if any(_matches(name, pattern) for pattern in names):
            parameter.requires_grad_(False)


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.removesuffix("d").rstrip("123").endswith("Norm")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _check_names(model: nn.Module, patterns: Iterable[str]) -> None:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            known = [*names, *(name for name, _ in model.named_modules() if name)]
            nearest = "".join(f" The nearest is {name!r}." for name in difflib.get_close_matches(pattern, known, 1, 0))
            raise ValueError(f"The model has no parameters under the name {pattern!r}.{nearest}")
