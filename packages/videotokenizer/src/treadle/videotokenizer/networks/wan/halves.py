from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.videotokenizer.kernels.elementwise import add_skip
from treadle.videotokenizer.networks.interface import StreamState, is_first_chunk
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.networks.wan.blocks import FrameAttention, Head, WanResBlock
from treadle.videotokenizer.networks.wan.layers import CausalConv
from treadle.videotokenizer.networks.wan.resampling import AveragingShortcut, Downsample, RepeatingShortcut, Upsample

Shortcut = Callable[[Tensor, bool], Tensor]


class ShortcutLevel(nn.Module):
    """A level of Wan 2.2: its stages, which Wan keeps under `name`, and the shortcut around them, if it has one."""

    def __init__(self, name: str, stages: Sequence[nn.Module], shortcut: Shortcut | None) -> None:
        super().__init__()
        self.add_module(name, nn.ModuleList(stages))
        self.shortcut = shortcut


class WanHalf(nn.Module):
    """The base of the encoder and the decoder, which runs their stages."""

    checkpoint_activations = False

    def run(self, stages: Iterable[nn.Module], x: Tensor, stream: StreamState | None) -> Tensor:
        # Recomputing a stage would advance a stream twice.
        recompute = self.checkpoint_activations and torch.is_grad_enabled() and stream is None
        for stage in stages:
            if isinstance(stage, ShortcutLevel):
                y = self.run(next(stage.children()).children(), x, stream)
                x = y if stage.shortcut is None else add_skip(y, stage.shortcut(x, is_first_chunk(stream)))
            else:
                x = checkpoint(stage, x, use_reentrant=False) if recompute else stage(x, stream)
        return x


class WanEncoder(WanHalf):
    """Maps pixels (batch, 3, frames, height, width) to features (batch, frames', height', width', outputs)."""

    def __init__(self, config: WanArchitecture) -> None:
        super().__init__()
        self.patch_size, width = config.patch_size, config.channels
        self.conv1 = CausalConv(3 * config.patch_size**2, width)
        self.downsamples = nn.ModuleList()
        for mult, temporal in zip(config.channels_mult, (*config.halves_time, None), strict=True):
            inputs, width = width, config.channels * mult
            stages = _blocks(inputs, width, config.num_res_blocks)
            if temporal is not None:
                stages.append(Downsample(width, temporal=temporal))
            if config.level_shortcuts:
                factors = {"time": 2 if temporal else 1, "space": 1 if temporal is None else 2}
                stages = [ShortcutLevel("downsamples", stages, AveragingShortcut(inputs, width, **factors))]
            self.downsamples.extend(stages)
        self.middle = _middle(width)
        self.head = Head(width, 2 * config.latent_channels)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        patches = x.unflatten(4, (-1, self.patch_size)).unflatten(3, (-1, self.patch_size))
        x = patches.permute(0, 2, 3, 5, 1, 6, 4).flatten(4).contiguous()  # By colour, then column, then row.
        return self.run([self.conv1, *self.downsamples, *self.middle, self.head], x, stream)


class WanDecoder(WanHalf):
    """Maps features (batch, frames', height', width', latent_channels) to pixels (batch, 3, frames, height, width)."""

    def __init__(self, config: WanArchitecture) -> None:
        super().__init__()
        self.patch_size, width = config.patch_size, config.decoder_channels * config.channels_mult[-1]
        self.conv1 = CausalConv(config.latent_channels, width)
        self.middle = _middle(width)
        self.upsamples = nn.ModuleList()
        for mult, temporal in zip(config.channels_mult[::-1], (*config.halves_time[::-1], None), strict=True):
            inputs, width = width, config.decoder_channels * mult
            stages, shortcut = _blocks(inputs, width, config.num_res_blocks + 1), None
            if temporal is not None and config.level_shortcuts:
                stages.append(Upsample(width, width, temporal=temporal))
                shortcut = RepeatingShortcut(inputs, width, time=2 if temporal else 1)
            elif temporal is not None:
                stages.append(Upsample(width, width // 2, temporal=temporal))
                width //= 2
            self.upsamples.extend([ShortcutLevel("upsamples", stages, shortcut)] if config.level_shortcuts else stages)
        self.head = Head(width, 3 * config.patch_size**2)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        x = self.run([self.conv1, *self.middle, *self.upsamples, self.head], x, stream)
        patches = torch.unflatten(x, 4, (3, self.patch_size, self.patch_size))
        return patches.permute(0, 4, 1, 2, 6, 3, 5).flatten(5).flatten(3, 4).contiguous()


def _blocks(inputs: int, width: int, count: int) -> list[nn.Module]:
    return [WanResBlock(width if index else inputs, width) for index in range(count)]


def _middle(width: int) -> nn.ModuleList:
    return nn.ModuleList([WanResBlock(width, width), FrameAttention(width), WanResBlock(width, width)])
