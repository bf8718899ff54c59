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
    """The keys under `clips`, which say how samples are cut from the files.

    Args:
        frames: The number of frames in a training sample. Shorter videos are skipped. Images are padded, and padding
            does not count in the loss.
        crop: The height of a sample in pixels, and its width unless `crop_width` is set. Smaller files are padded.
        short_side: Shrink larger files to this short side before cropping, in validation too. `null` keeps their size.
        resize_chance: The probability that a sample is cut from a larger region and shrunk to the crop size.
        max_shrink: The largest factor by which such a region is shrunk.
        flip: Mirror half of the samples from left to right.
        reverse: Play half of the samples backwards.
        image_share: The fraction of samples that are images, when the data has both videos and images. It does not
            apply to tar shards.
        held_out_frames: How many frames of each file are validated. Without `val_data`, these are the last frames of a
            training video, which are kept out of training. With `val_data` or tar shards, they are the first frames.
        held_out_files: Without `val_data`, how many videos give frames for validation. One image in ten, or one sample
            in ten of tar shards, is also held out whole, up to this many. 0 turns validation off.
        max_skipped: Stop the run if more than this fraction of the files, and more than one file, is unreadable or too
            short. 0 allows none.
        cache_mb: The memory for decoded frames on each rank, in MiB. If all the files fit, each is decoded once.
            Otherwise each clip is read from disk, so set `workers`.
        crop_width: The width of a sample in pixels, for a crop that is not square.
        fps: Drop frames from faster videos and their masks to reach this frame rate, in validation too. The first frame
            of each 1/`fps` seconds is kept. Slower videos keep all their frames, and none is repeated. `frames` and
            `held_out_frames` count the frames that are kept.
        turn: Rotate each sample by a random multiple of 90 degrees, or of 180 degrees if the crop is not square.
    """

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
    """The weight of one loss term, which may change at given steps.

    Args:
        weight: The term's weight from step `start` on. 0 turns the term off.
        start: The step at which the term turns on.
        later: Further changes of the weight, as a mapping from step to weight, such as `{500000: 0.073}`.
    """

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
    """The keys under `losses`. Every term respects the loss mask, and is logged unweighted under its own name.

    Args:
        colour: The L1 error of the pixels, as in NVIDIA's recipe.
        rms: The root-mean-square error of each clip's pixels. It raises PSNR fastest.
        kl: A VAE's KL divergence from a unit Gaussian.
        quantizer: The commitment, codebook and entropy terms of the bottlenecks `vq` and `lfq`.
        perceptual: The L1 distance between the `backbone` features of the input and the reconstruction.
        gram: The squared difference between the Gram matrices of those features, taken over the whole clip.
        flow: The L1 distance between the optical flows of the input and the reconstruction, at half size and in both
            directions.
        consistency: The disagreement between overlapping windows of a clip that are reconstructed separately: the L1
            distance between their pixels, and between their latents for the same frames. The other terms then see the
            average of the windows.
        adversarial: A hinge loss against a patch discriminator, which the `discriminator` keys describe.
        backbone: The feature network for `perceptual` and `gram`. It is VGG-16 as a hub id, folder or file, or any
            `transformers` backbone, such as `microsoft/resnet-50`.
        window_frames: The number of frames in each window of the consistency loss.
        window_step: The number of frames from one such window's start to the next. `clips.frames` must be
            `window_frames` plus a multiple of this.
        expand_mask: Widen loss masks with a max-pool of this many pixels. It must be odd, and 1 turns the widening off.
    """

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
    """The keys under `optimizer`: the tokenizer's optimizer and its learning-rate schedule.

    Args:
        name: `muon`, `soap` or `adamw`. Muon updates convolution kernels with orthogonalised momentum. SOAP runs Adam
            in the eigenbases of each kernel's gradients, and learns more in a step. It keeps two moments and three
            pairs of square matrices for each kernel, which FSDP does not shard. Both use AdamW for all other
            parameters.
    """

    lr: float = 6e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.99])
    warmup: int = 20
    name: str = "muon"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = check_choice("optimizer.name", self.name, ("muon", "soap", "adamw"))


@dataclass
class TokenizerEMAConfig:
    """The keys under `ema`. The averaged weights are validated, exported, and written as the final model.

    Args:
        decay: The decay of the exponential moving average of the weights, per step.
    """

    decay: float = 0.99

    def __post_init__(self) -> None:
        check_range(self, "decay", high=0.999999, prefix="ema.")


@dataclass
class DiscriminatorConfig:
    """The keys under `discriminator`. The patch discriminator exists only if `losses.adversarial` has a weight.

    Args:
        channels: The width of the discriminator's first layer. Each further layer doubles it, up to eight times this.
        layers: The number of layers. Each halves the height and width.
        lr: The learning rate of the discriminator's own AdamW optimizer.
    """

    channels: int = 32
    layers: int = 3
    lr: float = 4e-4

    def __post_init__(self) -> None:
        check_range(self, "channels", low=1, high=2**16, prefix="discriminator.")
        check_range(self, "layers", low=1, high=64, prefix="discriminator.")
        check_range(self, "lr", high=_MAX_FACTOR, prefix="discriminator.")


@dataclass
class ExportConfig:
    """The keys under `export`, which export the averaged weights with each checkpoint, to `exports/` in the run folder.

    Args:
        formats: What to export: any of `folder`, `pt2`, `jit` and `diffusers`, as for `videotokenizer export`. With
            none, nothing is exported.
        shape: The shape of the pixels that the `pt2` and `jit` programs take. The default is that of
            `videotokenizer export`.
        precision: The precision of the exported weights: `fp32` or `bf16`.
        device: The device that the programs are traced for.
        strict: Passed to `torch.export.export` and `torch.jit.trace`.
    """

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
    """The settings of `videotokenizer train` and of `train`. The defaults suit a laptop.

    It adds these keys to those of `RunConfig`. The architecture comes from `init_from`, `preset`, the `model` keys or
    the `wan` keys.

    Args:
        data: The videos and images to train on: a folder, a glob, a list file, one file, or WebDataset tar shards on
            disk or at a URL. The default is the sample clips that come with the package.
        init_from: The model to fine-tune, as anything that `Tokenizer.from_pretrained` loads. It sets the architecture.
        freeze: The modules that do not train, as names or as patterns with `*`. `encoder` and `decoder` each include
            their side of the bottleneck, so `freeze=encoder` keeps the tokens the same.
        preset: The name of an architecture in `PRESETS`, such as `CV8x8x8-720p`. It gives no weights: `init_from` does.
        model: The architecture of a Cosmos network.
        init: How new weights start. `linear` makes the network a linear codec, fitted to a few training clips by least
            squares, with every residual branch at zero. `random` is torch's default initialisation, and the only choice
            for a Wan VAE or a custom network.
        clips: How samples are cut from the files, and which frames are validated.
        shards: How tar shards are shuffled and cached.
        losses: The loss terms and their weights.
        optimizer: The optimizer and its learning-rate schedule.
        discriminator: The discriminator of the adversarial loss.
        ema: The exponential moving average of the weights.
        checkpoint_activations: Save memory by recomputing each block's activations in the backward pass.
        compile_after: With `compile` set, the step from which the encoder, decoder, loss networks and discriminator are
            compiled. Validation is never compiled.
        export: What to export with each checkpoint.
        wan: The architecture of a Wan VAE. Setting any `wan` key trains a Wan VAE in place of a Cosmos network.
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
        """Build a config from the arguments that `videotokenizer train` takes.

        Args:
            *arguments: Names of ready configs, paths of YAML files and `key=value` settings. Later files override
                earlier ones, and settings override files.

        Raises:
            ConfigError: If a key is unknown, or a value is not allowed.
        """
        config = load_config(cls, arguments, ready=READY_CONFIGS)
        return replace(config, **to_settings(architecture_of(config)))


def architecture_of(config: TrainConfig) -> NetworkConfig:
    """Return the architecture that a config's `preset`, `model` or `wan` names."""
    return from_settings(config.preset, config.model, config.wan)
