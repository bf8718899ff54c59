from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.videotokenizer.kernels.elementwise import activate
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.attention import SpatialAttention, VideoAttention
from treadle.videotokenizer.networks.cosmos.blocks import CosmosResBlock, ImageResample, VideoDown, VideoUp
from treadle.videotokenizer.networks.cosmos.layers import LayerFactory
from treadle.videotokenizer.networks.cosmos.wavelets import Haar, InverseHaar
from treadle.videotokenizer.networks.interface import StreamState, is_first_chunk


class ResolutionLevel(nn.Module):
    """The residual blocks at one resolution. A stage that resamples their output is `downsample` or `upsample`."""

    def __init__(self, inputs: int, width: int, blocks: int, layers: LayerFactory) -> None:
        super().__init__()
        self.block = nn.ModuleList(CosmosResBlock(width if index else inputs, width, layers) for index in range(blocks))


class MiddleBlocks(nn.Module):
    """The attention at the lowest resolution, between two residual blocks."""

    def __init__(self, width: int, layers: LayerFactory) -> None:
        super().__init__()
        self.block_1 = CosmosResBlock(width, width, layers)
        self.attn_1 = (VideoAttention if layers.video else SpatialAttention)(width, layers)
        self.block_2 = CosmosResBlock(width, width, layers)


def _stages(groups: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for group in groups:
        for name, child in group.named_children():
            yield from child.children() if name == "block" else (child,)


class CosmosHalf(nn.Module):
    """The base of the encoder and the decoder: a convolution, a run of stages, a norm and a convolution."""

    conv_in: nn.Module
    norm_out: nn.Module
    conv_out: nn.Module
    checkpoint_activations = False

    def stages(self) -> Iterator[nn.Module]:
        """Yield the blocks, attention and resampling stages in running order."""
        raise NotImplementedError

    def run(self, x: Tensor, stream: StreamState | None) -> Tensor:
        # Recomputing a stage would advance a stream twice.
        recompute = self.checkpoint_activations and torch.is_grad_enabled() and stream is None
        x = self.conv_in(x, stream)
        for stage in self.stages():
            x = checkpoint(stage, x, use_reentrant=False) if recompute else stage(x, stream)
        y: Tensor = self.conv_out(activate(self.norm_out(x)), stream)
        return y


class CosmosEncoder(CosmosHalf):
    """Maps pixels (batch, 3, frames, height, width) to features (batch, frames', height', width', outputs)."""

    def __init__(self, config: Architecture, outputs: int, layers: LayerFactory) -> None:
        super().__init__()
        self.haar = Haar(config.patch_size, video=config.is_video)
        self.conv_in = layers.conv(self.haar.channels, config.channels)
        self.down = nn.ModuleList()
        width = config.channels
        for index, mult in enumerate(config.channels_mult):
            inputs, width = width, config.channels * mult
            level = ResolutionLevel(inputs, width, config.num_res_blocks, layers)
            if index < config.spatial_halvings:
                time = index < config.temporal_halvings
                level.downsample = VideoDown(width, temporal=time) if layers.video else ImageResample(width, up=False)
            self.down.append(level)
        self.mid = MiddleBlocks(width, layers)
        self.norm_out = layers.norm(width)
        self.conv_out = layers.conv(width, outputs)

    def stages(self) -> Iterator[nn.Module]:
        return _stages([*self.down, self.mid])

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        return self.run(self.haar(x, is_first_chunk(stream)), stream)


class CosmosDecoder(CosmosHalf):
    """Maps features (batch, frames', height', width', z_channels) to pixels (batch, 3, frames, height, width)."""

    def __init__(self, config: Architecture, layers: LayerFactory) -> None:
        super().__init__()
        self.haar = InverseHaar(config.patch_size, video=config.is_video)
        width = config.channels * config.decoder_mult[-1]
        self.conv_in = layers.conv(config.z_channels, width)
        self.mid = MiddleBlocks(width, layers)
        self.up = nn.ModuleList()  # Numbered from the finest level, which runs last.
        for step, mult in enumerate(reversed(config.decoder_mult)):
            inputs, width = width, config.channels * mult
            level = ResolutionLevel(inputs, width, config.num_res_blocks + 1, layers)
            if (upsample := _upsample(config, step, width)) is not None:
                level.upsample = upsample
            self.up.insert(0, level)
        self.norm_out = layers.norm(width)
        self.conv_out = layers.conv(width, self.haar.channels)

    def stages(self) -> Iterator[nn.Module]:
        return _stages([self.mid, *list(self.up)[::-1]])

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        y: Tensor = self.haar(self.run(x, stream), is_first_chunk(stream))
        return y


def _upsample(config: Architecture, step: int, width: int) -> nn.Module | None:
    """Return the upsampling stage, if any, that follows the `step`-th level that the decoder runs."""
    space, time = config.spatial_halvings, config.temporal_halvings
    if not config.is_video:
        return ImageResample(width, up=True) if step < space else None
    temporal = step < time if config.legacy_mode else 1 <= step <= time
    return VideoUp(width, temporal=temporal) if temporal or (step < space and space > time) else None
