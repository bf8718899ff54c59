"""Which parameters train. The script decides that, and callbacks may change it during the run."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

_MAX_NAMES = 5


class Trainable:
    """Tells what a run has frozen or unfrozen from what its script has.

    A resume runs the script again but not the steps. So the run's changes are restored, and the script's are obeyed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._by_script: dict[str, bool] = {}  # Each parameter's `requires_grad`, without the run's changes.
        self._when_stopped: dict[str, bool] = {}  # And with them, when training last stopped in this process.
        self._loaded: Mapping[str, Any] | None = None

    def start(self) -> list[str]:
        """Note the script's choice, and restore a state that was loaded. Describe how the two differ."""
        self._by_script |= {name: each for name, each in self._flags().items() if each != self._when_stopped.get(name)}
        if self._loaded is not None:  # The checkpointer may have unfrozen some already, with their optimizer group.
            frozen = set(self._loaded["frozen"])
            self._by_script |= {name: name in frozen for name in self._loaded["changed"]}
        return self.restore()

    def stop(self) -> None:
        self._when_stopped = self._flags()

    def restore(self) -> list[str]:
        """Repeat the changes that the loaded run had made. Describe what still differs from it."""
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return []
        frozen, changed = set(loaded["frozen"]), set(loaded["changed"])
        for name, parameter in self._parameters().items():
            trains = name not in frozen if name in changed else self._by_script.get(name, parameter.requires_grad)
            parameter.requires_grad_(trains)
        flags = self._flags()
        differences = {
            "were frozen and are now trainable": [name for name in flags if flags[name] and name in frozen],
            "were trainable and are now frozen": [name for name in flags if not flags[name] and name not in frozen],
        }
        return [f"these parameters {what}: {join_names(names)}" for what, names in differences.items() if names]

    def state_dict(self) -> Mapping[str, Any]:
        flags = self._flags()
        return self._loaded or {
            "frozen": [name for name, trains in flags.items() if not trains],
            "changed": [name for name, trains in flags.items() if trains != self._by_script.get(name, trains)],
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Keep the state for `start` or `restore`. An older checkpoint has none."""
        self._loaded = state

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name): parameter for name, parameter in self._model.named_parameters()}

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters().items()}


def plain_name(name: str) -> str:
    """Return a dotted name without what compiling and activation checkpointing add, which a resume may change."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def join_names(names: Sequence[str]) -> str:
    """Return the first few names, for a message, and say how many more there are."""
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
