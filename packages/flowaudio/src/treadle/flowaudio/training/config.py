"""The keys of `flowaudio train`. The defaults suit a laptop. Imports no torch."""

import re
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path

from treadle.flowaudio.generation.request import MAX_GUIDANCE, MAX_STEPS
from treadle.flowaudio.model_config import ModelConfig
from treadle.trainloop.config import ConfigError, OptimizerConfig, RunConfig, check_choice, check_range, load_config
from treadle.videotokenizer.video import ShardConfig

READY_CONFIGS = Path(__file__).parent / "configs"
SNAPSHOTS_FOLDER = "ema"  # Inside the run folder: the snapshots of the post-hoc EMA.
_MODEL_KEY = re.compile(r"model\.[\w.]+=")
_MAX_COUNT = 2**63 - 1  # For counts and intervals, where a huge number is a way to say "all" or "never".
_MAX_FACTOR = 1e9
_MAX_SIGMA_REL = 12**-0.5  # The relative width of a plain mean over all steps.


@dataclass
class MoreData:
    """A further store or set of media. Each of its clips is sampled `weight` times as often as one of `data`."""

    path: str
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_range(self, "weight", high=_MAX_FACTOR, prefix="more_data.")


@dataclass
class ObjectiveConfig:
    """The loss's settings: the Gaussian whose sigmoid is `t`, and the chances of dropping an item's video and text."""

    t_mean: float = 0.0
    t_std: float = 1.0
    drop_video: float = 0.1
    drop_text: float = 0.1

    def __post_init__(self) -> None:
        check_range(self, "t_mean", low=-1000, high=1000, prefix="objective.")
        check_range(self, "t_std", high=1000, prefix="objective.")
        check_range(self, "drop_video", "drop_text", high=1, prefix="objective.")


@dataclass
class AugmentConfig:
    """The largest random changes to a training clip. The first three need the codec "bands".

    Attributes:
        gain_db: Of its level, up or down.
        tilt_db: Of the level of its highest band. The lowest goes the other way.
        shift_bands: Of its pitch, up or down. With 80 bands at 16 kHz, one is about a semitone in the middle range.
        drop_words: The chance of leaving out each token of its caption.
    """

    gain_db: float = 0.0
    tilt_db: float = 0.0
    shift_bands: float = 0.0
    drop_words: float = 0.0

    def __post_init__(self) -> None:
        check_range(self, "gain_db", "tilt_db", "shift_bands", high=60, prefix="augment.")
        check_range(self, "drop_words", high=1, prefix="augment.")


@dataclass(kw_only=True)
class FlowOptimizer(OptimizerConfig):
    """The settings of AdamW and its schedule.

    Attributes:
        rates: Learning rates by module name or pattern, for the modules that should not have `lr`.
    """

    lr: float = 1.5e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    weight_decay: float = 1e-6
    warmup: int = 30
    power: float = 0.9
    rates: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= rate <= _MAX_FACTOR for rate in self.rates.values()):
            raise ConfigError(f"optimizer.rates is {self.rates}; each must be from 0 to {_MAX_FACTOR:g}.")


@dataclass
class FlowEMAConfig:
    """The settings of the weight averages, each given by its relative width (Karras et al., arXiv 2312.02696).

    Attributes:
        sigma_rel: The width of the average that is validated, sampled from, and written as the final model.
        tracked: The widths of those kept as snapshots, from which any other can be made afterwards.
            Empty turns the snapshots off.
    """

    sigma_rel: float = 0.05
    tracked: list[float] = field(default_factory=lambda: [0.05, 0.1])
    snapshot_every: int = 500
    update_every: int = 1

    def __post_init__(self) -> None:
        for key, widths in (("sigma_rel", [self.sigma_rel]), ("tracked", self.tracked)):
            if not all(0 < width < _MAX_SIGMA_REL for width in widths):
                raise ConfigError(
                    f"ema.{key} is {getattr(self, key)}; a width lies between 0 and {_MAX_SIGMA_REL:.4f}."
                )
        check_range(
            self, "snapshot_every", "update_every", low=1 if self.tracked else 0, high=_MAX_COUNT, prefix="ema."
        )


@dataclass
class LoRAConfig:
    """LoRA's settings. With a `rank`, only updates of the `targets` layers train. `alpha` defaults to the rank."""

    rank: int | None = None
    alpha: float | None = None
    targets: list[str] = field(default_factory=lambda: ["*.attn.qkv", "*.linear1", "*.ffn.*"])

    def __post_init__(self) -> None:
        check_range(self, "rank", low=1, high=1 << 16, prefix="lora.")
        check_range(self, "alpha", high=_MAX_FACTOR, prefix="lora.")


@dataclass
class SamplingConfig:
    """The solver's settings for previews and periodic inference. `guidance` defaults to the codec's own."""

    guidance: float | None = None
    steps: int = 25
    solver: str = "euler"

    def __post_init__(self) -> None:
        check_range(self, "guidance", low=-MAX_GUIDANCE, high=MAX_GUIDANCE, prefix="sampling.")
        check_range(self, "steps", low=1, high=MAX_STEPS, prefix="sampling.")


@dataclass
class PreviewConfig:
    """The previews' settings: `count` held-out and `count` training clips go to TensorBoard `every` so many steps."""

    every: int = 500
    count: int = 2

    def __post_init__(self) -> None:
        check_range(self, "every", low=1, high=_MAX_COUNT, prefix="previews.")
        check_range(self, "count", high=_MAX_COUNT, prefix="previews.")


@dataclass
class InferenceConfig:
    """The settings for generating and scoring the held-out set during training.

    Attributes:
        every: How many steps apart; null turns it off.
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
        check_range(self, "every", "limit", low=1, high=_MAX_COUNT, prefix="inference.")
        check_range(self, "videos", high=_MAX_COUNT, prefix="inference.")


@dataclass(kw_only=True)
class TrainConfig(RunConfig):
    """The settings of a training run: those that both models share, and flowaudio's own.

    Attributes:
        captions: The caption table of `data`, if that is a media folder that does not hold its own.
        video_weight: A clip with video is sampled this many times as often as one of sound alone.
        val_fraction: Without `val_data`, this share of the source files is held out. 0 trains on them all.
        init: How a new network starts: "random" as MMAudio's, or "pass_through", which learns sooner.
        text_gain: A new network starts out this many times as sensitive to the prompt as with MMAudio's start.
        frame_batch: Frames that go through an encoder at a time, when a media folder is extracted.
    """

    run_dir: str = "runs/flowaudio"
    validate_every: int = 250
    captions: str | None = None
    more_data: list[MoreData] = field(default_factory=list)
    video_weight: float = 5.0
    val_fraction: float = 0.1
    init: str = "pass_through"
    frame_batch: int = 16
    shards: ShardConfig = field(default_factory=ShardConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optimizer: FlowOptimizer = field(default_factory=FlowOptimizer)
    ema: FlowEMAConfig = field(default_factory=FlowEMAConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    previews: PreviewConfig = field(default_factory=PreviewConfig)
    inference: InferenceConfig = field(default_factory=InferenceConfig)
    text_gain: float = 1.0
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "video_weight", high=_MAX_FACTOR)
        check_range(self, "text_gain", high=1000)
        check_range(self, "val_fraction", high=0.9)
        check_range(self, "frame_batch", low=1, high=_MAX_COUNT)
        self.init = check_choice("init", self.init, ("pass_through", "random"))
        if self.lora.rank is not None and self.init_from is None:
            raise ConfigError("lora.rank adapts a trained model, so it needs init_from.")

    @classmethod
    def from_arguments(cls, *arguments: str) -> "TrainConfig":
        """Build a config as the command does, from YAML files, names of ready configs and `key=value`.

        With `init_from`, the keys under `model` default to that model's, so only those that are given change it.
        """
        # Until those defaults are known, the given keys cannot be checked.
        first = load_config(cls, [each for each in arguments if not _MODEL_KEY.match(each)], ready=READY_CONFIGS)
        if first.init_from is None:
            return load_config(cls, arguments, ready=READY_CONFIGS)
        from treadle.checkpointing import Checkpointer
        from treadle.flowaudio.loading.sources import find_model_config
        from treadle.trainloop import RunFolder

        saved = RunFolder(first, Checkpointer).saved_config()
        model = saved.model if saved else find_model_config(first.init_from)
        default = [("model", ModelConfig, field(default_factory=lambda: model))]
        schema = make_dataclass(cls.__name__, default, bases=(cls,))
        return cls(**vars(load_config(schema, arguments, ready=READY_CONFIGS)))
