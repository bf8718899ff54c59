import dataclasses
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from treadle.trainloop.resume.saver import CheckpointerProtocol
from treadle.trainloop.trainer import Trainer

if TYPE_CHECKING:  # The methods import it when they need it, as OmegaConf takes a fifth of a second.
    from treadle.trainloop.config import RunConfig

log = logging.getLogger("treadle.trainloop")

Config = TypeVar("Config", bound="RunConfig")

CONFIG_FILE = "config.yaml"
CHECKPOINTS_FOLDER = "checkpoints"
SUMMARY_VERSION = 1


class RunFolder(Generic[Config]):
    """The folder `config.run_dir`, where a `train` command keeps its checkpoints, its config and its results.

    Entering it claims the folder, so that a second job is refused before it writes anything. Under torchrun every rank
    enters, after `Ranks()` has joined them. As `checkpointer_class`, pass `treadle.checkpointing.Checkpointer`.

    Attributes:
        path: The folder.
        checkpointer: The one to give the `Trainer`.
    """

    def __init__(self, config: Config, checkpointer_class: Callable[..., CheckpointerProtocol]) -> None:
        self._config = config
        self.path = Path(config.run_dir).expanduser()
        self.checkpointer = checkpointer_class(self.path / CHECKPOINTS_FOLDER, keep_last=config.keep_last)

    def __enter__(self) -> Self:
        checkpoints = self.path / CHECKPOINTS_FOLDER
        self._new_folders = [folder for folder in (checkpoints, *checkpoints.parents) if not folder.exists()]
        self.checkpointer.claim()
        return self

    def __exit__(self, *exception: object) -> None:
        self.checkpointer.close()
        # A command that was refused before it wrote anything leaves no empty folders.
        with suppress(OSError):
            for folder in self._new_folders:
                folder.rmdir()

    def saved_config(self) -> Config | None:
        """Return the config that the folder's checkpoints were trained with, or None if there is nothing to resume."""
        from treadle.trainloop.config import from_mapping, read_config

        if not (self.checkpointer.steps() and (self.path / CONFIG_FILE).is_file()):
            return None
        return from_mapping(type(self._config), read_config(self.path / CONFIG_FILE))

    def check_resume(self, config: Config, fixed: Iterable[str]) -> None:
        """Refuse to resume if `config` differs from the saved one in any of the `fixed` keys or sections."""
        if (saved := self.saved_config()) is None:
            return
        changed = [name for key in fixed for name in _changed_keys(key, *map(attrgetter(key), (saved, config)))]
        if changed:
            raise ValueError(
                f"{self.path} has a checkpoint of a run with another {', '.join(changed)}. Go on with its own config, "
                f"{self.path / CONFIG_FILE}, or choose a new run_dir and name this one as init_from."
            )

    def fit(self, trainer: Trainer, data: Iterable[Any], validation: Iterable[Any] | None) -> None:
        """Train to the config's `steps`, and warn if the run is past them already."""
        steps = self._config.steps
        run = trainer.fit(data, validation, steps=steps, new_data=self._config.new_data)
        if run.step > steps and run.is_main:
            log.warning("The run is at step %d, past steps=%d, so nothing was trained.", run.step, steps)

    def write_config(self, config: Config) -> None:
        """Write `config.yaml`. Call it on rank 0 in `on_fit_start`, so that a resume that is refused leaves the old."""
        from treadle.trainloop.config import save_config

        save_config(config, self.path / CONFIG_FILE)

    def write_json(self, name: str, record: Any) -> None:
        """Write the file `name`, such as "summary.json", whole or not at all. Call it on rank 0."""
        from treadle.trainloop.config import write_atomically

        write_atomically(self.path / name, json.dumps(record, indent=2) + "\n")

    @staticmethod
    def summary(step: int, before: Any, after: Any) -> dict[str, Any]:
        """Return what `summary.json` holds, given the validation scores before training and at the last validation."""
        return {"version": SUMMARY_VERSION, "step": step, "before": before, "after": after}


def _changed_keys(key: str, old: Any, new: Any) -> Iterator[str]:
    """Yield the dotted name of each value under `key` that differs."""
    if dataclasses.is_dataclass(old):
        for field in dataclasses.fields(old):
            yield from _changed_keys(f"{key}.{field.name}", getattr(old, field.name), getattr(new, field.name))
    elif (sorted(old) != sorted(new)) if key == "freeze" else (old != new):
        yield key
