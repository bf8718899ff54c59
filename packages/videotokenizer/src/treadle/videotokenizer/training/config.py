"""The keys of `videotokenizer train`. The defaults suit a laptop. Importing this does not import torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from treadle.trainloop.config import ConfigError, OptimizerConfig, RunConfig, check_choice, check_range, load_config
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.presets import from_settings, to_settings
from treadle.videotokenizer.video import ShardConfig

READY_CONFIGS = Path(__file__).parent / "configs"
DEFAULT_MODEL = Architecture()  # What `model` is when none of its keys is given.
_MAX_COUNT = 2**63 - 1  # For keys that take a huge number to mean "all" or "never".
_MAX_FACTOR = 1e30  # Losses and rates are float32, which ends at 3e38.
_HOW_NOT_TO_VALIDATE = "To train without validation, set clips.held_out_files=0 and give no val_data."


@dataclass
class ClipConfig:
    """How samples are cut from the files."""

    frames: int = 13
    crop: int = 64
    short_side: int | None = 256
    resize_chance: float = 0.9
    max_shrink: float = 2.5
    flip: bool = True
    reverse: bool = True
    image_share: float = 0.25
    held_out_frames: int = 17
    held_out_files: int = 8
    max_skipped: float = 0.1
    cache_mb: int = 1500
    crop_width: int | None = None
    fps: float | None = None
    turn: bool = False

    def __post_init__(self) -> None:
        if self.held_out_frames == 0:
            raise ConfigError(f"clips.held_out_frames is 0; it must be at least 1. {_HOW_NOT_TO_VALIDATE}")
        check_range(self, "frames", "held_out_frames", low=1, high=_MAX_COUNT, prefix="clips.")
        check_range(self, "max_shrink", low=1, high=_MAX_FACTOR, prefix="clips.")
        check_range(self, "crop", "crop_width", "short_side", low=8, high=8192, prefix="clips.")
        check_range(self, "fps", low=0.001, high=1000, prefix="clips.")
        check_range(self, "resize_chance", "image_share", "max_skipped", high=1, prefix="clips.")
        check_range(self, "held_out_files", "cache_mb", high=_MAX_COUNT, prefix="clips.")

    @property
    def size(self) -> tuple[int, int]:
        """A sample's height and width."""
        return self.crop, self.crop_width or self.crop


@dataclass
class LossWeight:
    """A loss weight that is constant between steps: 0 before `start`, then `weight`, then each of `later` in turn."""

    weight: float = 0.0
    start: int = 0
    later: dict[Any, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(str(step).isdecimal() and 0 <= weight <= _MAX_FACTOR for step, weight in self.later.items()):
            raise ConfigError(f"later is {self.later}; it must map whole steps to weights from 0 to {_MAX_FACTOR}.")
        self.later = {int(step): weight for step, weight in self.later.items()}  # A config file's keys arrive as text.

    def at(self, step: int) -> float:
        changes = {0: 0.0, self.start: self.weight} | self.later
        return changes[max(since for since in changes if since <= step)]

    def first_step(self) -> int | None:
        """Return the first step at which the weight is not 0, if there is one."""
        return min((step for step in (self.start, *self.later) if self.at(step)), default=None)


@dataclass
class LossConfig:
    """The weight of each term, and the terms' settings."""

    colour: LossWeight = field(default_factory=LossWeight)
    rms: LossWeight = field(default_factory=lambda: LossWeight(1.0))
    kl: LossWeight = field(default_factory=lambda: LossWeight(1e-6))
    quantizer: LossWeight = field(default_factory=lambda: LossWeight(1.0))
    perceptual: LossWeight = field(default_factory=LossWeight)
    gram: LossWeight = field(default_factory=LossWeight)
    flow: LossWeight = field(default_factory=LossWeight)
    consistency: LossWeight = field(default_factory=LossWeight)
    adversarial: LossWeight = field(default_factory=LossWeight)
    backbone: str = "timm/vgg16.tv_in1k"
    window_frames: int = 9
    window_step: int = 1
    expand_mask: int = 51

    def __post_init__(self) -> None:
        for name, term in self.weights().items():
            check_range(term, "weight", high=_MAX_FACTOR, prefix=f"losses.{name}.")
            check_range(term, "start", high=_MAX_COUNT, prefix=f"losses.{name}.")
        check_range(self, "expand_mask", low=1, high=_MAX_COUNT, prefix="losses.")
        check_range(self, "window_frames", low=2, high=_MAX_COUNT, prefix="losses.")
        check_range(self, "window_step", low=1, high=self.window_frames - 1, prefix="losses.")
        if self.expand_mask % 2 == 0:
            raise ConfigError(f"losses.expand_mask is {self.expand_mask}; it must be odd, and 1 turns it off.")
        pixel_terms = (self.colour, self.rms, self.perceptual)
        changes = {0, *(step for term in pixel_terms for step in (term.start, *term.later))}
        if idle := [step for step in changes if not any(term.at(step) for term in pixel_terms)]:
            raise ConfigError(f"At step {min(idle)}, none of losses.colour, losses.rms and losses.perceptual is on.")

    def weights(self) -> dict[str, LossWeight]:
        return {name: value for name, value in vars(self).items() if isinstance(value, LossWeight)}


@dataclass(kw_only=True)
class TokenizerOptimizer(OptimizerConfig):
    """The tokenizer's optimizer and its rate over time."""

    lr: float = 6e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.99])
    warmup: int = 20
    name: str = "muon"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = check_choice("optimizer.name", self.name, ("muon", "soap", "adamw"))


@dataclass
class TokenizerEMAConfig:
    """The average of the weights that is validated, exported, and written as the final model."""

    decay: float = 0.99

    def __post_init__(self) -> None:
        check_range(self, "decay", high=0.999999, prefix="ema.")


@dataclass
class DiscriminatorConfig:
    """The patch discriminator, which exists only if `losses.adversarial` has a weight."""

    channels: int = 32
    layers: int = 3
    lr: float = 4e-4

    def __post_init__(self) -> None:
        check_range(self, "channels", low=1, high=2**16, prefix="discriminator.")
        check_range(self, "layers", low=1, high=64, prefix="discriminator.")
        check_range(self, "lr", high=_MAX_FACTOR, prefix="discriminator.")


@dataclass
class ExportConfig:
    """Exports of the averaged weights with each checkpoint. No formats means no exports."""

    formats: list[str] = field(default_factory=list)
    shape: list[int] | None = None
    precision: str = "fp32"
    device: str = "cpu"
    strict: bool = True

    def __post_init__(self) -> None:
        formats = ("folder", "pt2", "jit", "diffusers")
        self.formats = [check_choice("export.formats", name, formats) for name in self.formats]
        self.precision = check_choice("export.precision", self.precision, ("fp32", "bf16"))
        if not all(1 <= size < 2**31 for size in self.shape or ()):
            raise ConfigError(f"export.shape is {self.shape}; each size must be from 1 to {2**31 - 1}.")


@dataclass(kw_only=True)
class TrainConfig(RunConfig):
    """Everything that `train` takes.

    `model` describes a Cosmos network and `wan` a Wan one, unless `init_from` or `preset` does.
    """

    run_dir: str = "runs/videotokenizer"
    steps: int = 2500
    global_batch: int = 2
    validate_every: int = 500
    checkpoint_every: int = 100
    preset: str | None = None
    model: Architecture = field(default_factory=Architecture)
    init: str = "linear"
    clips: ClipConfig = field(default_factory=ClipConfig)
    shards: ShardConfig = field(default_factory=ShardConfig)
    losses: LossConfig = field(default_factory=LossConfig)
    optimizer: TokenizerOptimizer = field(default_factory=TokenizerOptimizer)
    discriminator: DiscriminatorConfig = field(default_factory=DiscriminatorConfig)
    ema: TokenizerEMAConfig = field(default_factory=TokenizerEMAConfig)
    checkpoint_activations: bool = False
    compile_after: int = 0
    export: ExportConfig = field(default_factory=ExportConfig)
    wan: WanArchitecture | None = None

    def __post_init__(self) -> None:
        if self.validate_every == 0:
            raise ConfigError(f"validate_every is 0; it must be at least 1. {_HOW_NOT_TO_VALIDATE}")
        super().__post_init__()
        self.init = check_choice("init", self.init, ("linear", "random"))
        check_range(self, "compile_after", high=_MAX_COUNT)
        if self.compile_after and self.compile is None:
            raise ConfigError("compile_after says when to compile. Add compile=inductor to do so.")
        losses, frames = self.losses, self.clips.frames
        spare = frames - losses.window_frames
        if losses.consistency.first_step() is not None and (spare <= 0 or spare % losses.window_step):
            raise ConfigError(
                f"The consistency loss needs clips.frames ({frames}) to be losses.window_frames "
                f"({losses.window_frames}) plus a multiple of losses.window_step ({losses.window_step})."
            )
        side = min(self.clips.size)
        if losses.adversarial.first_step() is not None and side < 2**self.discriminator.layers:
            key = "crop" if side == self.clips.crop else "crop_width"
            raise ConfigError(f"clips.{key} is {side}, too small for that many discriminator.layers.")

    @classmethod
    def from_arguments(cls, *arguments: str) -> "TrainConfig":
        """Build a config as the command does, from YAML files, names of ready configs and `key=value`."""
        config = load_config(cls, arguments, ready=READY_CONFIGS)
        return replace(config, **to_settings(architecture_of(config)))


def architecture_of(config: TrainConfig) -> NetworkConfig:
    """Return the architecture that a config's `preset`, `model` or `wan` names."""
    return from_settings(config.preset, config.model, config.wan)
