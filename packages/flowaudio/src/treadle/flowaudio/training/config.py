"""The keys of `flowaudio train`. The defaults suit a laptop. Imports no torch."""

import re
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path

from treadle.flowaudio.generation.request import MAX_GUIDANCE, MAX_STEPS
from treadle.flowaudio.model_config import CodecConfig, ModelConfig, is_custom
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
    """A further training set, beside `data`.

    Args:
        path: A feature store, a media folder or tar shards.
        weight: How often each of its clips is sampled, relative to a clip of `data`.
    """

    path: str
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_range(self, "weight", high=_MAX_FACTOR, prefix="more_data.")


@dataclass
class ObjectiveConfig:
    """The settings of the flow-matching loss.

    Args:
        t_mean: The mean of the Gaussian whose sigmoid is a clip's training time. A negative mean trains more near the
            noise, where the prompt decides what the sound is.
        t_std: The standard deviation of that Gaussian.
        drop_video: The chance of hiding a clip's video, so that the model learns what classifier-free guidance needs.
        drop_text: The chance of hiding a clip's caption. It is drawn independently of `drop_video`.
    """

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
    """Random changes to each training clip, which keep a model from learning a small set by heart. 0 turns one off.

    Args:
        gain_db: The largest change of level in dB, up or down. It needs the codec `bands`.
        tilt_db: The largest change of spectral slope. The highest band moves by up to this many dB, and the lowest
            band moves the other way. It needs the codec `bands`.
        shift_bands: The largest change of pitch in bands, up or down. With 80 bands at 16 kHz, one band is about a
            semitone in the middle range. It needs the codec `bands`.
        drop_words: The chance of leaving out each token of the caption.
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
    """The settings of fused AdamW and its learning-rate schedule. Norms and biases have no weight decay.

    Args:
        rates: Learning rates by module name or pattern, for the modules that should not use `lr`.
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
    """The settings of the exponential moving averages (EMA) of the weights.

    An average is given by its width relative to the length of the run (Karras et al., arXiv 2312.02696), which must be
    under 0.2886. A wider one reaches further back.

    Args:
        sigma_rel: The width of the average that is validated, sampled from, and written as the final model.
        tracked: The widths of the averages that are saved as snapshots. From the snapshots, `flowaudio export
            --sigma-rel` builds an average of any width after the run. An empty list turns the snapshots off.
        snapshot_every: The number of steps between snapshots.
        update_every: The number of steps between updates of the `tracked` averages.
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
    """The settings of LoRA, which freezes the model of `init_from` and trains low-rank updates of some layers.

    Args:
        rank: The rank of the updates. Setting it turns LoRA on.
        alpha: The updates are scaled by `alpha / rank`. By default `alpha` equals the rank.
        targets: Glob patterns for the names of the linear and convolution layers to adapt. The default is each block's
            attention and MLP.
    """

    rank: int | None = None
    alpha: float | None = None
    targets: list[str] = field(default_factory=lambda: ["*.attn.qkv", "*.linear1", "*.ffn.*"])

    def __post_init__(self) -> None:
        check_range(self, "rank", low=1, high=1 << 16, prefix="lora.")
        check_range(self, "alpha", high=_MAX_FACTOR, prefix="lora.")


@dataclass
class SamplingConfig:
    """How previews and periodic inference generate their sound.

    Args:
        guidance: The strength of classifier-free guidance. The default depends on the codec, as in `generate`.
        steps: How many steps the solver takes.
        solver: `euler`, `midpoint`, `multistep`, `corrector` or `adaptive`.
    """

    guidance: float | None = None
    steps: int = 25
    solver: str = "euler"

    def __post_init__(self) -> None:
        check_range(self, "guidance", low=-MAX_GUIDANCE, high=MAX_GUIDANCE, prefix="sampling.")
        check_range(self, "steps", low=1, high=MAX_STEPS, prefix="sampling.")


@dataclass
class PreviewConfig:
    """The settings of previews: the real and the generated sound of a few clips, logged to TensorBoard.

    Args:
        every: The number of steps between previews. There is also one before the first step and one after the last.
        count: How many training clips, and how many held-out clips, to preview. 0 turns previews off.
    """

    every: int = 500
    count: int = 2

    def __post_init__(self) -> None:
        check_range(self, "every", low=1, high=_MAX_COUNT, prefix="previews.")
        check_range(self, "count", high=_MAX_COUNT, prefix="previews.")


@dataclass
class InferenceConfig:
    """The settings of periodic inference, which generates and scores sound for the held-out clips during training.

    Args:
        every: The number of steps between passes. There is also one after the last step. `null` turns inference off.
        limit: The most held-out clips to take, evenly spread. `null` takes them all.
        videos: How many of the clips are also written as videos with their generated sound.
        keep: Write each pass to a folder of its own under `inference/`, instead of replacing `inference/latest`.
        embedder: The hub id or folder of a `transformers` audio model, for the scores that compare distributions. By
            default they use log-mel statistics.
        media: If the held-out clips come from a feature store, the media that it was extracted from. It supplies the
            videos and the real sound.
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
    """The settings of a training run: the keys of `RunConfig`, which both `train` commands share, and flowaudio's own.

    Build one with `from_arguments`.

    Args:
        data: The training set: a feature store, a media folder or tar shards. By default the run trains on the sample
            media that come with the package.
        val_data: The validation set, in any form that `data` takes. By default `val_fraction` of `data` is held out.
        init_from: The model to fine-tune: any source that `FlowAudio.from_pretrained` takes. Its settings become the
            defaults of the keys under `model`.
        captions: The caption table of `data`, if `data` is a media folder or tar shards. By default the media's own
            captions are used.
        more_data: Further training sets, such as `[{path: sounds, weight: 2}]`.
        video_weight: How often a clip with video is sampled, relative to a clip of sound alone.
        val_fraction: The share of the source files to hold out if there is no `val_data`, 0.9 at most. At most 1,000
            videos and 1,000 sounds are held out. With 0, or with only one clip, the run has no validation.
        init: How a new network is initialised. `random` is MMAudio's way. `pass_through` starts the latents' input
            projection near a linear map, which shortens a small run.
        frame_batch: How many frames go through a video encoder at once while media is extracted.
        shards: The cache of remote or compressed tar shards.
        model: The network's size, the codec and the encoders.
        objective: The training times, and how often the video and the caption are hidden.
        optimizer: AdamW, its learning-rate schedule, and gradient clipping.
        ema: The moving averages of the weights.
        lora: Low-rank fine-tuning, which is off unless `lora.rank` is set.
        sampling: How previews and periodic inference generate their sound.
        previews: The sounds and spectrograms that are logged during the run.
        inference: The scoring of generated sound during the run.
        text_gain: A factor on the initial weights of the layer that reads the prompt's mean token. A large one lets a
            short prompt count from the first step. It has no effect with `init_from`.
        augment: Random changes to the level, pitch and caption of training clips.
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
        """Build a config from the arguments that `flowaudio train` takes.

        With `init_from`, the keys under `model` default to that model's values.

        Args:
            *arguments: Names of ready configs such as `"foley"`, paths of YAML files, and settings such as
                `"optimizer.lr=1e-4"`. A later file wins over an earlier one, and a setting wins over every file.

        Raises:
            ConfigError: A key is unknown, or a value is not allowed.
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
        # A ready config's codec keys do not apply to a custom codec, and may not even be valid beside its sample rate.
        defaults = replace(model, codec=CodecConfig()) if is_custom(model.codec) else model
        default = [("model", ModelConfig, field(default_factory=lambda: defaults))]
        schema = make_dataclass(cls.__name__, default, bases=(cls,))
        config = cls(**vars(load_config(schema, arguments, ready=READY_CONFIGS)))
        return replace(config, model=replace(config.model, codec=model.codec)) if is_custom(model.codec) else config
