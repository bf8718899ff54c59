"""The keys of `flowaudio train`. The defaults suit a laptop. Imports no torch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path

from treadle.flowaudio.model_config import ModelConfig
from treadle.trainloop.config import ConfigError, RunConfig, load_config

_PRESETS = Path(__file__).parent / "configs"
_MODEL_KEY = re.compile(r"model\.[\w.]+=")


def _require(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ConfigError(f"{key} is {value}; it must be {bounds}.")


@dataclass
class MoreData:
    """A further store or media folder. Each of its clips is drawn `weight` times as often as one of `data`."""

    path: str
    weight: float = 1.0

    def __post_init__(self) -> None:
        _require("more_data.weight", self.weight, 0)


@dataclass
class ObjectiveConfig:
    """`t` is the sigmoid of a Gaussian. Each item loses its video, and independently its text, with these chances."""

    t_mean: float = 0.0
    t_std: float = 1.0
    drop_video: float = 0.1
    drop_text: float = 0.1

    def __post_init__(self) -> None:
        _require("objective.t_std", self.t_std, 0)
        _require("objective.drop_video", self.drop_video, 0, 1)
        _require("objective.drop_text", self.drop_text, 0, 1)


@dataclass
class OptimizerConfig:
    """AdamW and its schedule.

    Attributes:
        rates: Learning rates by module name or pattern, for the modules that should not have `lr`.
        decay: After the warm-up: "constant", "polynomial", "cosine" or "step".
        milestones: The steps, warm-up included, at which "step" multiplies the rate by `gamma`.
    """

    lr: float = 1.5e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 1e-6
    rates: dict[str, float] = field(default_factory=dict)
    clip_norm: float = 1.0
    warmup: int = 30
    decay: str = "polynomial"
    power: float = 0.9
    milestones: list[int] = field(default_factory=list)
    gamma: float = 0.1

    def __post_init__(self) -> None:
        for key in ("lr", "eps", "weight_decay", "warmup", "power", "gamma"):
            _require(f"optimizer.{key}", getattr(self, key), 0)
        if len(self.betas) != 2:
            raise ConfigError(f"optimizer.betas is {self.betas}; it must be two numbers.")
        if self.decay not in ("constant", "polynomial", "cosine", "step"):
            raise ConfigError(f"optimizer.decay is {self.decay!r}; choose constant, polynomial, cosine or step.")
        if self.decay == "step" and not self.milestones:
            raise ConfigError("optimizer.decay is 'step', which needs optimizer.milestones.")


@dataclass
class EMAConfig:
    """Averages of the weights, by the relative width of their profiles (Karras et al., arXiv 2312.02696).

    Attributes:
        sigma_rel: Of the average that is validated, sampled from, and written as the final model.
        tracked: Of the averages that are kept as snapshots, from which any other can be made afterwards.
            Empty turns the snapshots off.
    """

    sigma_rel: float = 0.05
    tracked: list[float] = field(default_factory=lambda: [0.05, 0.1])
    snapshot_every: int = 500
    update_every: int = 1


@dataclass
class LoRAConfig:
    """With a `rank`, only low-rank updates of the `targets` layers train. `alpha` defaults to the rank."""

    rank: int | None = None
    alpha: float | None = None
    targets: list[str] = field(default_factory=lambda: ["*.attn.qkv", "*.linear1", "*.ffn.*"])

    def __post_init__(self) -> None:
        _require("lora.rank", self.rank, 1)
        _require("lora.alpha", self.alpha, 0)


@dataclass
class SamplingConfig:
    """How previews and periodic inference are generated. `guidance` defaults to the codec's own."""

    guidance: float | None = None
    steps: int = 25
    solver: str = "euler"


@dataclass
class PreviewConfig:
    """Every so many steps, and at the end, `count` held-out and `count` training clips go to TensorBoard."""

    every: int = 500
    count: int = 2

    def __post_init__(self) -> None:
        _require("previews.every", self.every, 1)
        _require("previews.count", self.count, 0)


@dataclass
class InferenceConfig:
    """Generating and scoring the held-out set during training.

    Attributes:
        every: In steps; null turns it off.
        limit: Take at most this many clips.
        videos: How many are also muxed into their videos.
        keep: Write each step's output to a folder of its own, instead of replacing the last.
        embedder: Hub id or folder of the audio model behind the distribution scores; by default log-mel statistics.
        media: The folder that a held-out store was extracted from, for its videos and its true sound.
    """

    every: int | None = 1000
    limit: int | None = 64
    videos: int = 4
    keep: bool = False
    embedder: str | None = None
    media: str | None = None

    def __post_init__(self) -> None:
        _require("inference.every", self.every, 1)
        _require("inference.limit", self.limit, 1)
        _require("inference.videos", self.videos, 0)


@dataclass
class TrainConfig(RunConfig):
    """Everything that decides a run.

    Attributes:
        captions: The caption table of `data`, if that is a media folder that does not hold its own.
        video_weight: A clip with video is drawn this many times as often as one of sound alone.
        val_fraction: Without `val_data`, this share of the source files is held out.
        init: Of a new network: "recipe" is MMAudio's; "pass_through" changes one projection, to learn sooner.
        compile: A `torch.compile` backend, such as "inductor", for the training and the validation function.
        frame_batch: Frames that go through an encoder at a time, when a media folder is extracted.
    """

    run_dir: str = "runs/flowaudio"
    validate_every: int = 250
    captions: str | None = None
    more_data: list[MoreData] = field(default_factory=list)
    video_weight: float = 5.0
    val_fraction: float = 0.1
    init: str = "pass_through"
    compile: str | None = None
    frame_batch: int = 16
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    ema: EMAConfig = field(default_factory=EMAConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    previews: PreviewConfig = field(default_factory=PreviewConfig)
    inference: InferenceConfig = field(default_factory=InferenceConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require("video_weight", self.video_weight, 0)
        _require("val_fraction", self.val_fraction, 0.001, 0.9)
        _require("frame_batch", self.frame_batch, 1)
        if self.init not in ("pass_through", "recipe"):
            raise ConfigError(f"init is {self.init!r}; choose pass_through or recipe.")
        if self.lora.rank is not None and self.init_from is None:
            raise ConfigError("lora.rank adapts a trained model, so it needs init_from.")


def load_train_config(arguments: Sequence[str], model: ModelConfig | None = None) -> TrainConfig:
    """Read YAML files, ready configs and `key=value`.

    With `init_from`, the keys under `model` default to those of `model`. Until that is given they
    cannot be checked yet, and are left out.
    """
    config = load_config(TrainConfig, [each for each in arguments if not _MODEL_KEY.match(each)], presets=_PRESETS)
    if config.init_from is None:
        return load_config(TrainConfig, arguments, presets=_PRESETS)
    if model is None:
        return config
    default = [("model", ModelConfig, field(default_factory=lambda: model))]
    schema: type[TrainConfig] = make_dataclass("TrainConfig", default, bases=(TrainConfig,))
    return load_config(schema, arguments, presets=_PRESETS)
