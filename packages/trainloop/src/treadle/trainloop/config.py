"""Configs: dataclasses filled from a YAML file and `key=value` arguments, and checked before any work."""

import dataclasses
import glob
import itertools
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from treadle.trainloop.commands.config_text import ConfigError, checked, parse_file, parse_override
from treadle.trainloop.distributed.launcher import place_in_job

__all__ = [
    "ConfigError",
    "OptimizerConfig",
    "RunConfig",
    "check_choice",
    "check_range",
    "from_mapping",
    "load_config",
    "read_config",
    "save_config",
    "to_yaml",
]

T = TypeVar("T")

_LOG = logging.getLogger(__name__)
_VERSION_KEY = "config_version"
_VERSION = 1
_LARGEST_FACTOR = 1e30  # torch's optimizers convert their factors to float32, which ends at 3e38.


@dataclass(kw_only=True)
class RunConfig:
    """The keys that every `train` command takes. A subclass adds its own keys, and may change the defaults.

    Args:
        data: The training data, such as a folder of media files or a pattern of tar shards. Without it, both model
            commands train on the sample media that come with Treadle.
        val_data: The validation data. Without it, both model commands hold out a part of `data`.
        run_dir: The folder for the run's checkpoints, logs and results. If it holds a checkpoint, the run resumes.
        steps: The total number of optimizer updates. A larger value extends a finished run.
        global_batch: The number of samples in a step, over all ranks and accumulated batches. It must be a multiple of
            the number of ranks × `accumulate`.
        accumulate: The number of batches into which each rank splits its part of `global_batch`. Raise it to use less
            memory.
        init_from: A trained model to start from. A checkpoint in `run_dir` takes precedence, with a warning if the run
            began from another model.
        freeze: The modules or parameters that do not train, as names or as patterns with `*`.
        new_data: Resume even if the data or the seed differs from the checkpoint's. The run then starts a new epoch.
        seed: The seed of the run's random numbers, such as the order of the data and the augmentations.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU if there is one.
        precision: `fp32`, or `bf16` or `fp16` for mixed precision. The weights stay in float32.
        strategy: How several ranks train the model: `ddp` keeps all of it on each rank, and `fsdp` shards it.
        replicas: With `strategy=fsdp`, divide the ranks into this many groups, and shard the model within each group.
            It may change on a resume.
        deterministic: Use only deterministic kernels, which an exact resume needs on CUDA.
        tf32: Let Ampere and later GPUs round the inputs of float32 matrix products to TF32, which has 10 bits of
            mantissa. False leaves torch's own setting. A resumed run keeps its saved value.
        cudnn_benchmark: Let cuDNN time its kernels for each new shape and use the fastest. `deterministic=true` turns
            it off. It may change on a resume.
        compile: The `torch.compile` backend to compile with, such as `inductor`. With `null`, nothing is compiled.
        workers: The number of data-loading processes on each rank. With 0, the training process reads the data itself.
        log_every: Report the training metrics every this many steps.
        validate_every: Validate every this many steps.
        checkpoint_every: Save a checkpoint every this many steps.
        keep_last: How many of the newest checkpoints to keep. `null` keeps all of them.
        debug: Log every step, and show the traceback of every error.
    """

    data: str | None = None
    val_data: str | None = None
    run_dir: str = "runs/default"
    steps: int = 1000
    global_batch: int = 8
    accumulate: int = 1
    init_from: str | None = None
    freeze: list[str] = field(default_factory=list)
    new_data: bool = False
    seed: int = 0
    device: str = "auto"
    precision: str = "fp32"
    strategy: str = "ddp"
    replicas: int = 1
    deterministic: bool = False
    tf32: bool = False
    cudnn_benchmark: bool = False
    compile: str | None = None
    workers: int = 0
    log_every: int = 10
    validate_every: int = 200
    checkpoint_every: int = 100
    keep_last: int | None = 3
    debug: bool = False

    def __post_init__(self) -> None:
        check_range(self, "log_every", "validate_every", "checkpoint_every", "keep_last", low=1)
        check_range(self, "global_batch", "accumulate", "replicas", low=1, high=2**24)
        check_range(self, "steps")
        check_range(self, "workers", high=1024)
        check_range(self, "seed", low=-(2**63), high=2**64 - 1)  # What torch's generators take.
        self.precision = check_choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        self.strategy = check_choice("strategy", self.strategy, ("ddp", "fsdp"))
        if self.replicas > 1 and self.strategy != "fsdp":
            raise ConfigError(f"replicas is {self.replicas}, which needs strategy=fsdp. Under DDP every rank is one.")
        if self.compile is not None:
            import torch

            if self.compile not in torch.compiler.list_backends(exclude_tags=()):
                raise ConfigError(f"compile is {self.compile!r}, which is no backend. Try compile=inductor, or null.")

    def batch_size(self) -> int:
        """Return the batch size for each rank's `Loader`: `global_batch` divided by the ranks and by `accumulate`.

        Raises:
            ConfigError: If `global_batch` does not divide evenly.
        """
        ranks = place_in_job().world_size
        if self.global_batch % (ranks * self.accumulate):
            raise ConfigError(
                f"global_batch is {self.global_batch}, which does not divide among {ranks} ranks with "
                f"accumulate={self.accumulate}. Make it a multiple of {ranks * self.accumulate}."
            )
        return self.global_batch // (ranks * self.accumulate)

    def trainer_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Trainer` that this config sets, as in `Trainer(..., **options)`.

        They include `checkpoint_every`, so the trainer also needs a checkpointer.
        """
        keys = ("accumulate", "seed", "device", "precision", "strategy", "replicas", "deterministic")
        options = {key: getattr(self, key) for key in (*keys, "validate_every", "checkpoint_every")}
        return {**options, "log_every": 1 if self.debug else self.log_every}


@dataclass(kw_only=True)
class OptimizerConfig:
    """The keys under `optimizer` that every `train` command takes.

    Args:
        lr: The full learning rate, which the schedule scales. A resumed run keeps its checkpoint's value.
        betas: Adam's two decay rates, for the first and the second moment. A resumed run keeps its checkpoint's values.
        eps: The small number that Adam adds to its denominator. A resumed run keeps its checkpoint's value.
        weight_decay: The weight decay. A resumed run keeps its checkpoint's value.
        clip_norm: Clip the gradient to this norm. 0 turns clipping off.
        warmup: The number of steps over which the learning rate rises linearly to `lr`.
        decay: How the learning rate changes after the warm-up: `constant`, `polynomial`, `cosine` or `step`.
        power: With `decay=polynomial`, the exponent. 1 gives a linear decay.
        milestones: With `decay=step`, the steps at which the rate is multiplied by `gamma`. They count the warm-up too.
        gamma: With `decay=step`, the factor that is applied at each milestone.
    """

    lr: float = 1e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    warmup: int = 0
    decay: str = "polynomial"
    power: float = 1.0
    milestones: list[int] = field(default_factory=list)
    gamma: float = 0.1

    def __post_init__(self) -> None:
        check_range(self, "lr", "eps", "weight_decay", "gamma", high=_LARGEST_FACTOR, prefix="optimizer.")
        check_range(self, "clip_norm", "warmup", "power", prefix="optimizer.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"optimizer.betas is {self.betas}; give two numbers, each at least 0 and under 1.")
        self.decay = check_choice("optimizer.decay", self.decay, ("constant", "polynomial", "cosine", "step"))
        if self.decay == "step" and not self.milestones:
            raise ConfigError("optimizer.decay is 'step', which needs optimizer.milestones.")
        if any(step < 0 for step in self.milestones):
            raise ConfigError(f"optimizer.milestones is {self.milestones}; none may be negative.")

    def resumed(self, saved: Self, *more: str) -> Self:
        """Return the settings that a resumed run really uses, and warn if they differ from this config.

        Loading the optimizer's state restores `lr`, `betas`, `eps` and `weight_decay`, whatever the config says.

        Args:
            saved: The settings that the checkpoint was trained with.
            *more: The names of a subclass's own keys that the optimizer's state also restores.
        """
        keys = ("lr", "betas", "eps", "weight_decay", *more)
        if kept := {key: getattr(saved, key) for key in keys if getattr(saved, key) != getattr(self, key)}:
            settings = ", ".join(f"optimizer.{key}={value}" for key, value in kept.items())
            _LOG.warning("A resumed run keeps its %s. To change that, start a new run_dir with init_from.", settings)
        return dataclasses.replace(self, **kept)

    def schedule_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `schedule` that this config sets, and warn of a key that has no effect.

        They do not include `steps`, which you pass yourself.
        """
        defaults = {"power": type(self).power, "milestones": [], "gamma": type(self).gamma}
        for key, decay in (("power", "polynomial"), ("milestones", "step"), ("gamma", "step")):
            if self.decay != decay and getattr(self, key) != defaults[key]:
                warnings.warn(f"optimizer.{key} does nothing without optimizer.decay={decay}.", stacklevel=1)
        return {key: getattr(self, key) for key in ("decay", "warmup", "power", "milestones", "gamma")}


def check_range(section: object, *keys: str, low: float = 0, high: float = math.inf, prefix: str = "") -> None:
    """Check that numeric keys of a config are in a range. Call it in the config's `__post_init__`.

    Args:
        section: The config, or the nested dataclass that has the keys.
        *keys: The names of the keys. A key whose value is None passes.
        low: The lowest value allowed.
        high: The highest value allowed.
        prefix: Put before a key's name in the error, such as `"optimizer."`.

    Raises:
        ConfigError: If a value is outside the range, or is not finite.
    """
    for key in keys:
        value = getattr(section, key)
        # A whole number can be too large for a float, and is then as good as infinite.
        if value is not None and not (low <= value <= high and abs(value) <= sys.float_info.max):
            allowed = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ConfigError(f"{prefix}{key} is {value}; it must be {allowed}.")


def check_choice(key: str, value: str, choices: Sequence[str]) -> str:
    """Return the one of `choices` that equals `value`, ignoring letter case.

    Raises:
        ConfigError: If there is none. The message calls the value `key`, and lists the choices.
    """
    for choice in choices:
        if choice.casefold() == value.casefold():
            return choice
    raise ConfigError(f"{key} is {value!r}; choose one of {', '.join(choices)}.")


def load_config(schema: type[T], arguments: Sequence[str] = (), *, ready: Path | None = None) -> T:
    """Build a config from command-line arguments: YAML files, and `key=value` with dots for nesting.

    Later files override earlier ones, and `key=value` overrides files. Text is taken as it is typed: nothing is
    interpolated, and `run_dir=007` is a folder called 007.

    Args:
        schema: The dataclass to build. Its fields are the keys, and their annotations are the types.
        arguments: The arguments, such as `sys.argv[1:]`.
        ready: A folder of ready-made configs. The argument `NAME` then stands for the file `NAME.yaml` in it.

    Raises:
        ConfigError: If a file is missing or malformed, a key is unknown, or a value has the wrong type or range.
    """
    overrides = [text for text in arguments if re.match(r"[\w.-]+=", text) and not os.path.isfile(text)]  # noqa: PTH113
    _warn_of_expanded_braces(overrides)
    paths = [_find(argument, ready) for argument in arguments if argument not in overrides]
    layers = [(f"{path}: ", _without_version(parse_file(path, schema), path)) for path in paths]
    return _build(schema, layers + [("", parse_override(text, schema)) for text in overrides])


def _warn_of_expanded_braces(overrides: Sequence[str]) -> None:
    """A shell turns data=set/{0..9}.tar into ten arguments, of which only the last would count."""
    pairs = [text.split("=", 1) for text in overrides]
    for key, run in itertools.groupby(pairs, lambda pair: pair[0]):
        files = {value for _, value in run if "://" in value or os.path.isfile(value)}  # noqa: PTH113
        if len(files) > 1:
            warnings.warn(
                f"{key}= is given {len(files)} files, and only the last counts. Put a pattern in braces in quotes.",
                stacklevel=3,
            )


def from_mapping(schema: type[T], values: Mapping[str, Any]) -> T:
    """Build the dataclass `schema` from a nested dict of plain values, with the same checks as `load_config`."""
    return _build(schema, [("", values)])


def read_config(path: str | Path) -> dict[str, Any]:
    """Return the nested dict of plain values in a file that `save_config` wrote. `from_mapping` takes the result."""
    return _without_version(parse_file(Path(path), Any), Path(path))


def to_yaml(config: Any) -> str:
    """Return every key of the dataclass `config` with its value, as YAML that `load_config` can read."""
    return yaml.safe_dump({_VERSION_KEY: _VERSION, **dataclasses.asdict(config)}, sort_keys=False, allow_unicode=True)


def save_config(config: Any, path: str | Path) -> None:
    """Write `to_yaml(config)` to `path` atomically, creating missing folders."""
    write_atomically(Path(path), to_yaml(config))


def write_atomically(path: Path, text: str) -> None:
    """Write `text` beside `path`, and move it there once it is on disk. Missing folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def remove_unfinished_writes(path: Path) -> None:
    """Remove what `write_atomically` left beside `path` when it was killed. Nothing may be writing it now."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*"):
        if leftover.suffix[1:].isdecimal():
            leftover.unlink(missing_ok=True)


def _find(argument: str, ready: Path | None) -> Path:
    known = {} if ready is None else {path.stem: path for path in sorted(ready.glob("*.yaml"))}
    if Path(argument).is_file():
        return Path(argument)
    if (found := known.get(argument.removesuffix(".yaml"))) is not None:
        return found
    hint = f" The ready configs are {', '.join(known)}." if known else ""
    raise ConfigError(f"{argument!r} is neither a config file nor key=value (with no spaces around the =).{hint}")


def _without_version(values: dict[str, Any], path: Path) -> dict[str, Any]:
    if (version := str(values.pop(_VERSION_KEY, _VERSION))) != str(_VERSION):
        raise ConfigError(f"{path} has {_VERSION_KEY} {version}; this release reads {_VERSION}. Upgrade Treadle.")
    return values


def _build(schema: type[T], layers: Sequence[tuple[str, Mapping[str, Any]]]) -> T:
    config, source = OmegaConf.structured(schema), ""
    try:
        for source, values in layers:  # noqa: B007
            config = OmegaConf.merge(config, checked(values, schema))
        source = ""
        return cast(T, OmegaConf.to_object(config))
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        raise ConfigError(f"{source}{key}{str(error).splitlines()[0]}") from None
    except ConfigError as error:
        raise ConfigError(f"{source}{error}") from None
