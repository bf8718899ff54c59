"""Finding the keys that a config sets and that do nothing beside its other keys. Imports no torch."""

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path

from treadle.flowaudio.data.media import MediaFile
from treadle.flowaudio.training.config import READY_CONFIGS, TrainConfig
from treadle.trainloop.config import load_config


def without_shards(files: Iterable[MediaFile]) -> dict[str, str]:
    """Return the `reasons` for `unused_keys` if none of these files lies in a shard."""
    keys = ["shards.cache_dir", "shards.cache_gb"] if all(isinstance(file.path, Path) for file in files) else []
    return dict.fromkeys(keys, "the data is not in tar shards")


def unused_keys(config: TrainConfig, reasons: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return a sentence for each such key. `reasons` adds why further keys do nothing for this data."""
    unused, default = {**dict(_reasons(config)), **(reasons or {})}, TrainConfig()
    values = {key: value for key in unused if (value := attrgetter(key)(config)) != attrgetter(key)(default)}
    ready = [load_config(TrainConfig, [str(path)]) for path in READY_CONFIGS.glob("*.yaml")] if values else []
    return {
        key: f"{key}={value} does nothing, as {unused[key]}."
        for key, value in values.items()
        if value not in map(attrgetter(key), ready)  # The user did not ask for a ready config's value.
    }


def _reasons(config: TrainConfig) -> Iterator[tuple[str, str]]:
    """Yield each key that this config leaves unused, whether it is set or not, and why."""
    model, inference = config.model, config.inference
    samples = config.previews.count > 0 or inference.every is not None
    rules = [
        (config.data is None, "captions", "there is no data, and the samples have their own"),
        (True, "shards.window", "shards are extracted in order, and training shuffles the whole store"),
        (config.val_data is not None, "val_fraction", "val_data is given"),
        (config.lora.rank is None, "lora.alpha lora.targets", "lora.rank is not set"),
        (not config.ema.tracked, "ema.snapshot_every ema.update_every", "ema.tracked is empty"),
        (config.previews.count == 0, "previews.every", "previews.count is 0"),
        (
            inference.every is None,
            "inference.limit inference.videos inference.keep inference.embedder",
            "inference.every is null",
        ),
        (config.sampling.solver == "adaptive", "sampling.steps", "the adaptive solver chooses its own"),
        (not samples, "sampling.guidance sampling.steps sampling.solver inference.media", "the run makes no sound"),
        (model.codec.kind != "vae", "model.codec.vae model.codec.vocoder", f"model.codec.kind is {model.codec.kind}"),
        (model.codec.kind != "bands", "augment.gain_db augment.tilt_db augment.shift_bands", "the codec is not bands"),
        (config.init_from is not None, "text_gain", "init_from gives the weights"),
        (model.codec.kind == "vae", "model.codec.channels", "model.codec.kind is vae"),
    ]
    for role in ("clip", "sync", "text"):
        rules.append((getattr(model, role).kind == "small", f"model.{role}.source", f"model.{role}.kind is small"))
    for applies, keys, reason in rules:
        if applies:
            yield from ((key, reason) for key in keys.split())
