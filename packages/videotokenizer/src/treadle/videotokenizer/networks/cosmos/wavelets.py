"""The Haar transform that turns patches of pixels into channels, and its inverse."""

import torch
from torch import Tensor, nn


def haar_matrix(patch_size: int, *, video: bool) -> Tensor:
    """Return all levels of the transform as one (bands, pixels of a patch) matrix, which is exact in bfloat16."""
    depth = patch_size if video else 1
    pixels = depth * patch_size**2
    # Transform every unit patch at once: (bands, frames, rows, columns, unit patches).
    x = torch.eye(pixels, dtype=torch.float32, device="cpu").view(1, depth, patch_size, patch_size, pixels)
    # The axis split last is the most significant digit of the band.
    axes = (3, 2, 1) if video else (2, 3)
    for _ in range(patch_size.bit_length() - 1):
        for axis in axes:
            a, b = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
            x = torch.cat([a + b, a - b]) / 2
    return x.view(pixels, pixels)


class Haar(nn.Module):
    """Maps pixels (batch, 3, frames, height, width) to (batch, frames', height', width', bands · 3 colours)."""

    matrix: Tensor

    def __init__(self, patch_size: int, *, video: bool) -> None:
        super().__init__()
        self.size, self.depth = patch_size, patch_size if video else 1
        self.channels = 3 * self.depth * patch_size**2
        self.register_buffer("matrix", haar_matrix(patch_size, video=video), persistent=False)

    def forward(self, x: Tensor, first_chunk: bool) -> Tensor:
        if first_chunk and self.depth > 1:
            x = torch.cat([x[:, :, :1].expand(-1, -1, self.depth - 1, -1, -1), x], dim=2)
        x = x.unflatten(4, (-1, self.size)).unflatten(3, (-1, self.size)).unflatten(2, (-1, self.depth))
        patches = x.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(5)
        return (patches @ self.matrix.to(x.dtype).T).transpose(4, 5).flatten(4)


class InverseHaar(Haar):
    """Maps bands back to pixels."""

    def forward(self, x: Tensor, first_chunk: bool) -> Tensor:
        # The rows are orthogonal with entries ±1/n, so their signs invert them.
        patches = x.unflatten(4, (-1, 3)).transpose(4, 5).contiguous() @ self.matrix.to(x.dtype).sign()
        x = patches.unflatten(5, (self.depth, self.size, self.size)).permute(0, 4, 1, 5, 2, 6, 3, 7)
        x = x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
        return x[:, :, self.depth - 1 :] if first_chunk else x
