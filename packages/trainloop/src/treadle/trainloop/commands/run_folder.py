import dataclasses
import itertools
import json
import logging
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from treadle.trainloop.optimization.precision import fast_kernels
from treadle.trainloop.resume.saver import CheckpointerProtocol
from treadle.trainloop.trainer import Trainer

if TYPE_CHECKING:  # The methods import it when they need it, as OmegaConf takes a fifth of a second.
    from treadle.trainloop.config import RunConfig

log = logging.getLogger("treadle.trainloop")

Config = TypeVar("Config", bound="RunConfig")

CONFIG_FILE = "config.yaml"
CHECKPOINTS_FOLDER = "checkpoints"
MODEL_FOLDER = "model"
SUMMARY_VERSION = 1


class RunFolder(Generic[Config]):
    """The folder `config.run_dir`, in which a `train` command keeps its checkpoints, its config and its results.

    Use it in a `with` statement, which locks the folder so that a second job is refused before it writes anything.
    Under torchrun, call `Ranks()` first, and enter the folder on every rank.

    Args:
        config: A `RunConfig`, or an instance of a subclass.
        checkpointer_class: Usually `treadle.checkpointing.Checkpointer`. It is called with the checkpoint folder and
            `keep_last=`, and returns a `CheckpointerProtocol`.

    Attributes:
        path: The folder's path.
        checkpointer: The checkpointer to pass to `Trainer`.
    """

    def __init__(self, config: Config, checkpointer_class: Callable[..., CheckpointerProtocol]) -> None:
        self._config, self._tf32 = config, config.tf32
        self.path = Path(config.run_dir).expanduser()
        self.checkpointer = checkpointer_class(self.path / CHECKPOINTS_FOLDER, keep_last=config.keep_last)

    def __enter__(self) -> Self:
        """Lock the folder for this job.

        Raises:
            FileExistsError: If the folder holds a trained model but no checkpoint, as a new run would replace the
                model.
        """
        checkpoints = self.path / CHECKPOINTS_FOLDER
        self._new_folders = [folder for folder in (checkpoints, *checkpoints.parents) if not folder.exists()]
        try:
            self.checkpointer.claim()
            self._refuse_to_replace_a_model()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _refuse_to_replace_a_model(self) -> None:
        # A model in the folder itself would stay, and go on being loaded in place of the run's.
        found = [*self.path.glob(f"{MODEL_FOLDER}/*"), *self.path.glob("model.safetensors")]
        if found and not self.checkpointer.steps():
            raise FileExistsError(
                f"{self.path} holds a trained model, and no checkpoint to go on from. Choose a new run_dir, and to "
                f"train this model further, add init_from={self.path}."
            )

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
        """Check that `config` can resume the folder's run. If there is nothing to resume, it does nothing.

        It warns if `init_from` has changed, since the checkpoint takes precedence. A resumed run also keeps its saved
        `tf32`, so that an updated ready config cannot change its arithmetic.

        Args:
            config: The config that the run is about to use.
            fixed: The keys or whole sections that must not change, such as `"model"` or `"clips.crop"`.

        Raises:
            ValueError: If one of the `fixed` keys differs from the saved config.
        """
        if (saved := self.saved_config()) is None:
            return
        changed = [name for key in fixed for name in _changed_keys(key, *map(attrgetter(key), (saved, config)))]
        if changed:
            raise ValueError(
                f"{self.path} has a checkpoint of a run with another {', '.join(changed)}. Go on with its own config, "
                f"{self.path / CONFIG_FILE}, or choose a new run_dir and name this one as init_from."
            )
        if config.init_from not in (None, saved.init_from):
            message = f"init_from={config.init_from} does nothing, as {self.path} has a checkpoint to go on from."
            warnings.warn(f"{message} To start from that model, choose a new run_dir.", stacklevel=2)
        self._tf32 = saved.tf32
        if config.tf32 != saved.tf32:
            message = "A resumed run keeps its tf32=%s. To change that, set the key in %s."
            log.warning(message, str(saved.tf32).lower(), self.path / CONFIG_FILE)

    def fit(self, trainer: Trainer, data: Iterable[Any], validation: Iterable[Any] | None) -> None:
        """Call `trainer.fit` with the config's `steps` and `new_data`, under its `tf32` and `cudnn_benchmark`.

        It warns if the run is already past `steps`.
        """
        steps = self._config.steps
        with fast_kernels(tf32=self._tf32, cudnn_benchmark=self._config.cudnn_benchmark):
            run = trainer.fit(data, validation, steps=steps, new_data=self._config.new_data)
        if run.step > steps and run.is_main:
            log.warning("The run is at step %d, past steps=%d, so nothing was trained.", run.step, steps)

    def write_config(self, config: Config) -> None:
        """Write `config` to the folder's `config.yaml`. Call it on rank 0 only.

        The best place is a callback's `on_fit_start`, because a resume that the trainer refuses then leaves the old
        file in place. A `config.yaml` that no run wrote is kept as `config.1.yaml`.
        """
        from treadle.trainloop.config import to_yaml

        if config.tf32 != self._tf32:
            config = dataclasses.replace(config, tf32=self._tf32)
        path, text = self.path / CONFIG_FILE, to_yaml(config)
        first_key = text.partition(":")[0].encode()
        if path.is_file() and not path.read_bytes().startswith(first_key):  # No run wrote this one.
            copies = (path.with_name(f"config.{number}.yaml") for number in itertools.count(1))
            copy = shutil.copy(path, next(each for each in copies if not each.exists()))
            log.warning("The run keeps its settings in %s. The file that was there is now %s.", path, copy)
        self._write(CONFIG_FILE, text)

    def write_json(self, name: str, record: Any) -> None:
        """Write `record` atomically to the file `name` in the folder, such as `"summary.json"`. Call it on rank 0."""
        self._write(name, json.dumps(record, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        from treadle.trainloop.config import remove_unfinished_writes, write_atomically

        remove_unfinished_writes(self.path / name)
        write_atomically(self.path / name, text)

    @staticmethod
    def summary(step: int, before: Any, after: Any) -> dict[str, Any]:
        """Return the record for `summary.json`, with its format version.

        Args:
            step: The number of steps that the run has done.
            before: The validation scores before training.
            after: The scores of the last validation.
        """
        return {"version": SUMMARY_VERSION, "step": step, "before": before, "after": after}


def _changed_keys(key: str, old: Any, new: Any) -> Iterator[str]:
    """Yield the dotted name of each value under `key` that differs."""
    if dataclasses.is_dataclass(old) and new is not None:
        for field in dataclasses.fields(old):
            yield from _changed_keys(f"{key}.{field.name}", getattr(old, field.name), getattr(new, field.name))
    elif (sorted(old) != sorted(new)) if key == "freeze" else (old != new):
        yield key
