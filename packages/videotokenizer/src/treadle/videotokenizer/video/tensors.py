"""Conversion between 8-bit frames and the tensors that networks take."""

import torch
from torch import Tensor

from treadle.videotokenizer.video.decoding import Pixels


def to_tensor(frames: Pixels) -> Tensor:
    """Convert (frames, height, width, 3) uint8 frames to a (3, frames, height, width) float32 tensor in [-1, 1]."""
    return torch.from_numpy(frames.transpose(3, 0, 1, 2).astype("float32", order="C")).div_(127.5).sub_(1)


def to_frames(video: Tensor) -> Pixels:
    """Convert a (3, frames, height, width) tensor in [-1, 1] to (frames, height, width, 3) uint8 frames.

    The tensor may be on any device. Its values are clamped and rounded.
    """
    levels = video.detach().float().add(1).mul_(127.5).round_().clamp_(0, 255).byte()
    return levels.permute(1, 2, 3, 0).contiguous().cpu().numpy()
