"""Configs: dataclasses filled from a YAML file and `key=value` arguments, and checked before any work."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from treadle.trainloop.config_text import ConfigError, checked, parse_file, parse_override

__all__ = ["ConfigError", "RunConfig", "from_mapping", "load_config", "read_config", "save_config"]

T = TypeVar("T")

_VERSION_KEY = "config_version"
_VERSION = 1


@dataclass
class RunConfig:
    """The keys that every `train` command takes. A subclass adds its own, and may change the defaults."""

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
    deterministic: bool = False
    workers: int = 0
    log_every: int = 10
    validate_every: int = 200
    checkpoint_every: int = 100
    keep_last: int | None = 3
    debug: bool = False

    def __post_init__(self) -> None:
        least = dict.fromkeys(("global_batch", "accumulate", "log_every", "validate_every", "checkpoint_every"), 1)
        for key, bound in {**least, "steps": 0, "workers": 0, "keep_last": 1}.items():
            if (value := getattr(self, key)) is not None and value < bound:
                raise ConfigError(f"{key} is {value}; it must be at least {bound}.")
        for key, choices in {"precision": ("fp32", "bf16", "fp16"), "strategy": ("ddp", "fsdp")}.items():
            if getattr(self, key) not in choices:
                raise ConfigError(f"{key} is {getattr(self, key)!r}; choose one of {', '.join(choices)}.")

    def batch_size(self) -> int:
        """The share of `global_batch` that one rank takes at a time."""
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        if self.global_batch % (ranks * self.accumulate):
            raise ConfigError(
                f"global_batch is {self.global_batch}, which does not divide among {ranks} ranks with "
                f"accumulate={self.accumulate}. Make it a multiple of {ranks * self.accumulate}."
            )
        return self.global_batch // (ranks * self.accumulate)

    def trainer_options(self) -> dict[str, Any]:
        """The keyword arguments of `Trainer` that these keys settle."""
        keys = ("accumulate", "seed", "device", "precision", "strategy", "deterministic", "validate_every")
        options = {key: getattr(self, key) for key in (*keys, "checkpoint_every")}
        return {**options, "log_every": 1 if self.debug else self.log_every}


def load_config(schema: type[T], arguments: Sequence[str] = (), *, presets: Path | None = None) -> T:
    """Build the dataclass `schema` from a command's arguments: YAML files, and `key=value` with dots for nesting.

    Later files win over earlier ones, and `key=value` over files. Text is taken as it is typed: nothing is
    interpolated, and `run_dir=007` is a folder called 007. `NAME` may stand for `presets/NAME.yaml`.
    """
    overrides = [text for text in arguments if re.match(r"[\w.-]+=", text) and not os.path.isfile(text)]  # noqa: PTH113
    paths = [_find(argument, presets) for argument in arguments if argument not in overrides]
    layers = [(f"{path}: ", _without_version(parse_file(path, schema), path)) for path in paths]
    return _build(schema, layers + [("", parse_override(text, schema)) for text in overrides])


def from_mapping(schema: type[T], values: Mapping[str, Any]) -> T:
    """Build the dataclass `schema` from nested plain values, with the same checks as `load_config`."""
    return _build(schema, [("", values)])


def read_config(path: str | Path) -> dict[str, Any]:
    """The plain values in a file that `save_config` wrote."""
    return _without_version(parse_file(Path(path), Any), Path(path))


def save_config(config: Any, path: str | Path) -> None:
    """Write a dataclass as YAML that `load_config` reads back. The file appears whole or not at all."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    values = {_VERSION_KEY: _VERSION, **dataclasses.asdict(config)}
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    with aside.open("w", encoding="utf-8") as file:
        yaml.safe_dump(values, file, sort_keys=False, allow_unicode=True)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


def _find(argument: str, presets: Path | None) -> Path:
    known = {} if presets is None else {path.stem: path for path in sorted(presets.glob("*.yaml"))}
    if Path(argument).is_file():
        return Path(argument)
    if (preset := known.get(argument.removesuffix(".yaml"))) is not None:
        return preset
    ready = f" The ready configs are {', '.join(known)}." if known else ""
    raise ConfigError(f"{argument!r} is neither a config file nor key=value (with no spaces around the =).{ready}")


def _without_version(values: dict[str, Any], path: Path) -> dict[str, Any]:
    if (version := values.pop(_VERSION_KEY, _VERSION)) != _VERSION:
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
