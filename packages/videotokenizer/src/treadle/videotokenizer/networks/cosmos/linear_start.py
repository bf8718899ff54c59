"""Starting a new tokenizer as a linear codec fitted to a few clips.

From torch's default weights, a small tokenizer spends minutes on finding a path from pixels to pixels. Here that path
is laid at once. Every residual branch starts at zero, which leaves a chain of linear layers, and each in turn is set to
keep the few mixtures of its inputs that best predict the pixels beneath them. Two things stand in the way:

- The final norms divide by each frame's deviation. Two channels of each group hold large constants, which steady it.
- SiLU follows them. The signal reaches it as pairs (x, −x), and silu(x) − silu(−x) = x.

As in the networks, signals are (batch, frames, height, width, channels).
"""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.elementwise import doubled
from treadle.videotokenizer.kernels.plain import with_past
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.attention import SpatialAttention, TemporalAttention, VideoAttention
from treadle.videotokenizer.networks.cosmos.blocks import CosmosResBlock, ImageResample, VideoDown, VideoUp
from treadle.videotokenizer.networks.cosmos.halves import CosmosDecoder, CosmosEncoder, CosmosHalf
from treadle.videotokenizer.networks.quantizers import VQ, Quantizer

_CONSTANT = 8.0
_MOST_SIGNALS = 48  # More would not be fitted well by so few clips.
_RIDGE = 1e-3
_SPARE_SCALE = 0.3  # Channels that carry no signal keep this much of their random weights.
_BRANCH_GAINS = (2.0, 0.3)  # Of a block's two norms. A small second one makes the branch grow in gently.
_LOG_VARIANCE = -8.0

Conv = nn.Conv2d | nn.Conv3d
Bottleneck = tuple[nn.Module, Quantizer | None, nn.Module]


@torch.no_grad()
def fit_linear_start(
    config: Architecture, encoder: CosmosEncoder, bottleneck: Bottleneck, decoder: CosmosDecoder, video: Tensor
) -> None:
    """Set the weights of a new model from (batch, 3, frames, height, width) clips that fill whole tokens."""
    quant_conv, quantizer, post_quant_conv = bottleneck
    if config.channels // config.num_groups < 4:
        raise ValueError("init=linear needs at least 4 channels in each group of a norm. Set init=random.")
    for module in (*encoder.modules(), *decoder.modules()):
        _start_as_identity(module)
    bands = encoder.haar(video, True)

    fit = _LinearFit(bands, config.num_groups)
    fit.set_half(encoder)
    fit.set_conv(encoder.conv_out, first=config.z_channels)
    # A quantizer gives every channel the same few levels, so each should fill them.
    fit.set_conv(quant_conv, first=config.latent_channels, even=config.is_discrete)
    if config.bottleneck == "vae":
        _bias(quant_conv)[config.latent_channels :] = _LOG_VARIANCE
        fit.readout = fit.readout[:, : config.latent_channels]
    if quantizer is not None:
        count = fit.signal.shape[4]
        latents = F.pad(fit.signal, (0, config.latent_channels - count))
        if isinstance(quantizer, VQ):
            book, seen = quantizer.embedding.weight, latents.flatten(0, 3)
            book.copy_(seen[torch.randint(len(seen), (len(book),))] + 0.05 * torch.randn_like(book))
        fit.signal = quantizer(latents).codes[..., :count]

    fit.set_conv(post_quant_conv, first=config.z_channels)
    fit.set_half(decoder)
    features = _seen_3x3(fit.signal)
    fit.store(_first_conv(decoder.conv_out), _least_squares(features.flatten(4), bands), features, None)


class _LinearFit:
    """The state of the fit, which sets layers one after another and follows the clips through those set so far.

    `signal` is the few mixtures of the pixels that have come through. The matrix `readout` gets them from the channels.
    """

    def __init__(self, bands: Tensor, groups: int) -> None:
        self.signal, self._bands, self._groups = bands, bands, groups
        self.readout = torch.eye(bands.shape[4])
        self._last: Conv | None = None

    def set_half(self, half: CosmosHalf) -> None:
        """Set the layers of the encoder or the decoder, up to its final norm."""
        stages = [stage for stage in half.stages() if not isinstance(stage, SpatialAttention | VideoAttention)]
        # The last layer outside the residual branches makes the pairs (x, −x) for the final SiLU.
        trunk = [conv for stage in stages for conv in _convs(getattr(stage, "nin_shortcut", stage))]
        self._last = trunk[-1] if trunk else _first_conv(half.conv_in)
        self.set_conv(half.conv_in)
        for before, stage in zip([half.conv_in, *stages], stages, strict=False):
            if isinstance(stage, CosmosResBlock):
                self._set_norm(stage.norm1, _BRANCH_GAINS[0])
                if not isinstance(stage.nin_shortcut, nn.Identity):
                    self.set_conv(stage.nin_shortcut)
            else:
                # Large constants would swamp the gradients of a layer with no norm before it.
                self._add_constants(_convs(cast(CosmosResBlock, before).conv2)[-1], -_CONSTANT)
                self._resample(stage)
        for module in half.modules():
            if isinstance(module, SpatialAttention | TemporalAttention):
                self._set_norm(module.norm, 1.0)
        self._set_norm(half.norm_out, 1.0)

    def _resample(self, stage: nn.Module) -> None:
        if isinstance(stage, ImageResample):
            self.set_conv(stage.conv, _seen_3x3(doubled(self.signal, 3, 2)) if stage.up else _seen_2x2(self.signal))
        elif isinstance(stage, VideoDown):
            self._replace_skip(stage.conv1, _seen_2x2(self.signal), [[[0.25, 0.25, 0], [0.25, 0.25, 0], [0, 0, 0]]])
            if stage.conv2 is not None:
                self._replace_skip(stage.conv2, _seen_over_time(self.signal, step=2), [[[0]], [[0.5]], [[0.5]]])
            self.set_conv(stage.conv3)
        elif isinstance(stage, VideoUp):
            if stage.conv1 is not None:
                self._replace_skip(stage.conv1, _seen_over_time(doubled(self.signal, 1)[:, 1:]), [[[0]], [[0]], [[1]]])
            self._replace_skip(stage.conv2, _seen_3x3(doubled(self.signal, 3, 2)), [[[0, 0, 0], [0, 1, 0], [0, 0, 0]]])
            self.set_conv(stage.conv3)

    def _replace_skip(self, layer: nn.Module, features: Tensor, skip: list[list[list[float]]]) -> None:
        """Fit a layer whose output is added to a fixed filter of its input, and subtract that filter from it."""
        conv = _first_conv(layer)
        self.set_conv(conv, features, constant=False)
        conv.weight -= torch.eye(len(conv.weight))[:, :, None, None, None] * torch.tensor(skip)

    def set_conv(
        self, layer: nn.Module, seen: Tensor | None = None, *, first: int = 0, even: bool = False, constant: bool = True
    ) -> None:
        """Make a layer give the best few mixtures of what it sees: `seen`, or else the signal at one position.

        They go to the channels that hold no constant, or with `first` to that many first channels.
        """
        features = self.signal[..., None, None, None] if seen is None else seen
        conv = _first_conv(layer)
        width = len(conv.weight)
        slots = torch.eye(width)[:first] if first else torch.eye(width)[~self._is_constant(width)]
        if conv is self._last:
            slots = slots[: len(slots) - 1 : 2] - slots[1::2]
        rows = features.flatten(4)
        slots = slots[: min(_MOST_SIGNALS, rows.shape[4])]
        mixtures = _best_mixtures(rows, self._pixels_under(rows), len(slots), even=even)
        self.store(conv, mixtures, features, slots)
        if not first:
            conv.weight[self._is_constant(width)] = 0
            self._add_constants(conv, _CONSTANT * constant)
        self.signal, self.readout = rows @ mixtures.T, slots

    def store(self, conv: Conv, mixtures: Tensor, features: Tensor, slots: Tensor | None) -> None:
        """Store (signals, flattened features) `mixtures` as weights. `slots` (signals, outputs) places the signals."""
        slots = torch.eye(len(mixtures)) if slots is None else slots
        weight = conv.weight if conv.weight.ndim == 5 else conv.weight.unsqueeze(2)
        kernel = torch.einsum("so,sitrc,ij->ojtrc", slots, mixtures.unflatten(1, features.shape[4:]), self.readout)
        weight *= (_SPARE_SCALE * (slots == 0).all(0))[:, None, None, None, None]
        _bias(conv).zero_()
        # Features of one position belong at the kernel's centre, and those of a 2×2 block at its top left.
        (frames, rows, columns), (top, left) = kernel.shape[2:], ((weight.shape[3] - kernel.shape[3]) // 2,) * 2
        weight[:, :, -frames:, top : top + rows, left : left + columns] += kernel

    def _pixels_under(self, signal: Tensor) -> Tensor:
        """Return the wavelet bands, with all those beneath one position of `signal` gathered in its channels."""
        bands = self._bands
        time = (bands.shape[1] - 1) // (signal.shape[1] - 1) if signal.shape[1] > 1 else 1
        space = bands.shape[2] // signal.shape[2]
        bands = torch.cat([bands[:, :1].expand(-1, time - 1, -1, -1, -1), bands], dim=1)
        return bands.unfold(1, time, time).unfold(2, space, space).unfold(3, space, space).flatten(4)

    def _is_constant(self, width: int) -> Tensor:
        return torch.arange(width) % (width // self._groups) < 2

    def _add_constants(self, conv: Conv, value: float) -> None:
        _bias(conv).view(self._groups, -1)[:, :2] += torch.tensor([value, -value])

    def _set_norm(self, layer: nn.Module, gain: float) -> None:
        """Make a norm multiply the signal by `gain`, and drop the constants."""
        norm = _norm(layer)
        deviation = _CONSTANT * math.sqrt(2 * self._groups / norm.num_channels)
        norm.weight.copy_(gain * deviation * ~self._is_constant(norm.num_channels))


def _start_as_identity(module: nn.Module) -> None:
    """Zero the last layer of a residual branch, and make a convolution over time pass on its newest frame."""
    if isinstance(module, CosmosResBlock):
        _bias(module.conv1).zero_()
        _norm(module.norm2).weight.fill_(_BRANCH_GAINS[1])
    end = module.conv2 if isinstance(module, CosmosResBlock) else getattr(module, "proj_out", None)
    if end is not None:
        _first_conv(end).weight.zero_()
        _bias(end).zero_()
    if isinstance(module, nn.Conv3d) and module.kernel_size[0] == 3:
        module.weight.zero_()[:, :, 2, 0, 0] = torch.eye(module.out_channels)
        _bias(module).zero_()


def _best_mixtures(features: Tensor, targets: Tensor, count: int, *, even: bool) -> Tensor:
    """Return the `count` uncorrelated mixtures of the features that best explain the targets, by regression.

    The first has a root mean square of 0.8. The others are smaller by the fourth root of what they explain, halfway to
    white, which trained fastest; with `even` they are all alike.
    """
    x, y = features.flatten(0, 3), targets.flatten(0, 3)
    whiten = torch.linalg.inv(torch.linalg.cholesky(_moments(x)))
    explained = whiten @ (x.T @ y).double() / len(x)
    energies, directions = torch.linalg.eigh(explained @ explained.T)
    energies, directions = energies.flip(0)[:count], directions.flip(1)[:, :count]
    sizes = 0.8 * (energies / energies[0].clamp_min(1e-12)).clamp_min(1e-6) ** (0 if even else 0.25)
    mixtures: Tensor = sizes[:, None] * directions.T @ whiten
    return mixtures.float()


def _least_squares(features: Tensor, targets: Tensor) -> Tensor:
    x, y = features.flatten(0, 3), targets.flatten(0, 3)
    solution: Tensor = torch.linalg.solve(_moments(x), (x.T @ y).double() / len(x))
    return solution.T.float()


def _moments(x: Tensor) -> Tensor:
    moments = x.double().T @ x.double() / len(x)
    return moments + torch.diag(_RIDGE * moments.diag() + 1e-6)


# What a kernel sees at each position, as (..., channels, frames, rows, columns).
def _seen_2x2(signal: Tensor) -> Tensor:
    return signal.unsqueeze(5).unfold(2, 2, 2).unfold(3, 2, 2)


def _seen_3x3(signal: Tensor) -> Tensor:
    return F.pad(signal, (0, 0, 1, 1, 1, 1)).unsqueeze(5).unfold(2, 3, 1).unfold(3, 3, 1)


def _seen_over_time(signal: Tensor, step: int = 1) -> Tensor:
    return with_past(signal, None).unfold(1, 3, step)[..., None, None]


def _convs(layer: nn.Module) -> list[Conv]:
    return [module for module in layer.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)]


def _first_conv(layer: nn.Module) -> Conv:
    return _convs(layer)[0]


def _bias(layer: nn.Module) -> Tensor:
    return _first_conv(layer).get_parameter("bias")


def _norm(layer: nn.Module) -> nn.GroupNorm:
    return next(module for module in layer.modules() if isinstance(module, nn.GroupNorm))
