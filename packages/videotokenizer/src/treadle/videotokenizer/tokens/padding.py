"""Padding a clip so that it fills whole tokens: at its end, or window by window as NVIDIA's tools do."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.networks.config import NetworkConfig


class ClipShape(NamedTuple):
    frames: int
    height: int
    width: int


def pad_clip(config: NetworkConfig, video: Tensor, *, first_chunk: bool = True) -> Tensor:
    """Repeat the last frame, row and column to fill whole tokens. A clip's first frame fills a token by itself."""
    space, time = config.spatial_compression, config.frames_per_token
    missing = {4: -video.shape[4] % space, 3: -video.shape[3] % space, 2: (int(first_chunk) - video.shape[2]) % time}
    for dim, size in missing.items():
        if size:
            edge = video.narrow(dim, -1, 1)
            video = torch.cat([video, edge.expand([size if axis == dim else -1 for axis in range(5)])], dim)
    return video


def pad_window(config: NetworkConfig, window: Tensor) -> Tensor:
    """Pad a window to `padded_window`: with its edge frames, and with black. The two ends get half each."""
    frames, height, width = window.shape[2:]
    padded = padded_window(config, ClipShape(frames, height, width))
    times = torch.arange(padded.frames, device=window.device) - (padded.frames - frames) // 2
    rows, columns = padded.height - height, padded.width - width
    border = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(window.index_select(2, times.clamp(0, frames - 1)), border, value=-1)


def crop_window(window: Tensor, shape: ClipShape) -> Tensor:
    """Cut `shape` from the middle of a window, which removes what `pad_window` added."""
    for dim, size in enumerate(shape, start=2):
        window = window.narrow(dim, (window.shape[dim] - size) // 2, size)
    return window


def padded_window(config: NetworkConfig, shape: ClipShape) -> ClipShape:
    """Return a padded window's shape: 1 + 8k frames and multiples of 16 pixels, or of a higher compression."""
    time = max(8, config.temporal_compression) if config.is_video else 1
    space = max(16, config.spatial_compression)
    frames, height, width = shape
    return ClipShape(frames + (1 - frames) % time, height + -height % space, width + -width % space)


def window_has_effect(config: NetworkConfig, shape: ClipShape) -> bool:
    """Tell whether coding in windows can change a clip's tokens. Frames that are coded alone may still be padded."""
    return (config.is_video and shape.frames > 1) or padded_window(config, shape) != shape


def token_shape(config: NetworkConfig, shape: ClipShape, window: int | None) -> tuple[int, ...]:
    """Return the shape of a clip's tokens without the batch axis, when coded in windows of `window` frames or whole."""
    if window is None:
        return config.token_shape(*shape)
    full, rest = divmod(shape.frames, window)
    *lead, frames, height, width = config.token_shape(*padded_window(config, shape._replace(frames=window)))
    last = config.latent_frames(padded_window(config, shape._replace(frames=rest)).frames) if rest else 0
    return (*lead, full * frames + last, height, width)
