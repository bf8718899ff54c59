"""The padding of NVIDIA's tools, which code a video as independent windows.

The picture is padded with black to a multiple of 16, and each window with its edge frames to 1 + 8k. Both are split
evenly between the two ends, the odd one going last. A model that compresses more than that gets its own multiples.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.networks.cosmos.architecture import Architecture


class Shape(NamedTuple):
    frames: int
    height: int
    width: int


def padded_shape(config: Architecture, shape: Shape) -> Shape:
    time = max(8, config.temporal_compression) if config.is_video else 1
    space = max(16, config.spatial_compression)
    frames, height, width = shape
    return Shape(frames + (1 - frames) % time, height + -height % space, width + -width % space)


def pad(config: Architecture, window: Tensor) -> Tensor:
    frames, height, width = window.shape[2:]
    padded = padded_shape(config, Shape(frames, height, width))
    times = torch.arange(padded.frames, device=window.device) - (padded.frames - frames) // 2
    rows, columns = padded.height - height, padded.width - width
    border = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(window.index_select(2, times.clamp(0, frames - 1)), border, value=-1)


def crop(window: Tensor, shape: Shape) -> Tensor:
    """Undo `pad`."""
    for dim, size in enumerate(shape, start=2):
        window = window.narrow(dim, (window.shape[dim] - size) // 2, size)
    return window


def token_shape(config: Architecture, shape: Shape, window: int | None) -> tuple[int, ...]:
    """The shape of a clip's tokens without the batch axis, when coded in windows of `window` frames or as one."""
    if window is None:
        return config.token_shape(*shape)
    full, rest = divmod(shape.frames, window)
    *lead, frames, height, width = config.token_shape(*padded_shape(config, shape._replace(frames=window)))
    last = config.latent_frames(padded_shape(config, shape._replace(frames=rest)).frames) if rest else 0
    return (*lead, full * frames + last, height, width)
