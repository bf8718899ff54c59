"""Synchformer's visual encoder (arXiv 2401.16423): a video transformer with attention divided into time and space."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.networks.weights import build_with_weights, preset_named

PREFIX = "vfeat_extractor."
IMAGE_SIZE = 224
SEGMENT_FRAMES = 16
SEGMENT_STRIDE = 8
_TIMES = SEGMENT_FRAMES // 2
_PATCHES = (IMAGE_SIZE // 16) ** 2


@dataclass(frozen=True)
class SynchformerShape:
    width: int
    blocks: int
    heads: int


PRESETS = {"synchformer": SynchformerShape(768, 12, 12), "tiny_synchformer": SynchformerShape(48, 2, 4)}


class DividedAttention(nn.Module):
    """Attention in which a patch sees the class token and the patches at its own place, or at its own time.

    The class token itself sees every token.
    """

    def __init__(self, width: int, heads: int, *, over_time: bool):
        super().__init__()
        self.heads = heads
        self.over_time = over_time
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        summary = F.scaled_dot_product_attention(q[:, :, :1], k, v)

        def grouped(tokens: Tensor, *, with_class: bool) -> Tensor:
            groups: Tensor = tokens[:, :, 1:].unflatten(2, (_TIMES, _PATCHES))
            groups = groups.transpose(2, 3) if self.over_time else groups
            if with_class:
                groups = torch.cat([tokens[:, :, None, :1].expand(-1, -1, groups.shape[2], -1, -1), groups], dim=3)
            return groups.flatten(1, 2)

        patches = F.scaled_dot_product_attention(
            grouped(q, with_class=False), grouped(k, with_class=True), grouped(v, with_class=True)
        ).unflatten(1, (self.heads, -1))
        patches = patches.transpose(2, 3) if self.over_time else patches
        out: Tensor = self.proj(torch.cat([summary, patches.flatten(2, 3)], dim=2).transpose(1, 2).flatten(2))
        return out


class DividedBlock(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.timeattn = DividedAttention(width, heads, over_time=True)
        self.attn = DividedAttention(width, heads, over_time=False)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.timeattn(self.norm3(x))
        x = x + self.attn(self.norm1(x))
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


class SpatialPool(nn.Module):
    """Pools patches into one token: a transformer layer that computes only its class token's output."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.norm1, self.norm2 = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        self.self_attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.linear1 = nn.Linear(width, 4 * width)
        self.linear2 = nn.Linear(4 * width, width)

    def forward(self, patches: Tensor) -> Tensor:
        x: Tensor = self.cls_token.expand(len(patches), -1, -1)
        tokens = self.norm1(torch.cat([x, patches], dim=1))
        x = x + self.self_attn(tokens[:, :1], tokens, tokens, need_weights=False)[0]
        out: Tensor = x + self.linear2(F.gelu(self.linear1(self.norm2(x))))
        return out[:, 0]


class SegmentEncoder(nn.Module):
    """Encodes segments of video, (segments, 3, 16, 224, 224), as (segments, 8, width) tokens."""

    def __init__(self, shape: SynchformerShape):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + _PATCHES, shape.width))
        self.temp_embed = nn.Parameter(torch.zeros(1, _TIMES, shape.width))
        self.patch_embed_3d = nn.Sequential(OrderedDict(proj=nn.Conv3d(3, shape.width, (2, 16, 16), (2, 16, 16))))
        self.blocks = nn.Sequential(*(DividedBlock(shape.width, shape.heads) for _ in range(shape.blocks)))
        self.norm = nn.LayerNorm(shape.width, eps=1e-6)
        self.spatial_attn_agg = SpatialPool(shape.width, shape.heads)

    def forward(self, segments: Tensor) -> Tensor:
        patches = self.patch_embed_3d(segments.to(self.cls_token.dtype)).flatten(3).permute(0, 2, 3, 1)
        patches = patches + self.pos_embed[:, None, 1:] + self.temp_embed[:, :, None]
        summary = (self.cls_token + self.pos_embed[:, :1]).expand(len(segments), -1, -1)
        x = self.norm(self.blocks(torch.cat([summary, patches.flatten(1, 2)], dim=1))[:, 1:])
        tokens: Tensor = self.spatial_attn_agg(x.reshape(len(segments) * _TIMES, _PATCHES, -1))
        return tokens.reshape(len(segments), _TIMES, -1)


class Synchformer(nn.Module):
    """The video encoder that tells MMAudio's models when things happen. Build one with `from_state_dict`.

    Args:
        shape: The sizes, as in the attribute `shape` of another `Synchformer`.
    """

    def __init__(self, shape: SynchformerShape):
        super().__init__()
        self.shape = shape
        self.vfeat_extractor = SegmentEncoder(shape)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str = "synchformer") -> "Synchformer":
        """Return a float32 encoder on the CPU, in eval mode, that holds the given weights.

        Args:
            state: A state dict with Synchformer's keys. Its audio branch and 2D patch embedding are ignored.
            preset: The name of the sizes. `"synchformer"` is the published one.

        Raises:
            ValueError: The weights do not fit the preset. The message names the keys.
        """
        used = {k: v for k, v in state.items() if k.startswith(PREFIX) and not k.startswith(f"{PREFIX}patch_embed.")}
        return build_with_weights(lambda: cls(preset_named(PRESETS, preset)), used)

    def forward(self, frames: Tensor) -> Tensor:
        """Encode video frames as tokens in time order.

        Args:
            frames: (batch, time, 3, 224, 224) in [-1, 1], at 25 frames a second, and at least 16 frames long.

        Returns:
            (batch, tokens, 768). A segment of 16 frames starts every 8 frames, and gives 8 tokens. Frames after the
            last whole segment are dropped.
        """
        if frames.shape[2:] != (3, IMAGE_SIZE, IMAGE_SIZE) or frames.shape[1] < SEGMENT_FRAMES:
            raise ValueError(f"Synchformer takes (batch, 16 or more, 3, 224, 224) frames, not {tuple(frames.shape)}.")
        segments = frames.unfold(1, SEGMENT_FRAMES, SEGMENT_STRIDE).permute(0, 1, 2, 5, 3, 4)
        tokens: Tensor = self.vfeat_extractor(segments.flatten(0, 1))
        return tokens.reshape(len(frames), -1, self.shape.width)
