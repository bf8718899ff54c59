"""The optical-flow loss: the reconstruction must move as the input does."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.losses.masks import as_frames, confine, masked_mean, shrink

FlowEstimator = Callable[[Tensor, Tensor], Tensor | list[Tensor]]
"""Takes two (n, 3, height, width) batches in [-1, 1] and gives the (n, 2, height, width) flow in pixels, x then y, from
the first to the second. Of a list of ever finer estimates, as RAFT gives, the last is used."""

_LEVELS = 3  # Of the pyramid. Each doubles the largest motion that can be followed, from about a pixel.
_SIDE = 7  # Of the square in which motion is taken to be uniform.
_DAMPING = 1e-3  # Added to the squared image gradients, so that flat areas give no flow rather than noise.


class LucasKanade(nn.Module):
    """Coarse-to-fine Lucas-Kanade flow. It has no weights, and gradients reach both frames."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        pyramid = [torch.stack([first.float().mean(1), second.float().mean(1)], dim=1)]
        while len(pyramid) < _LEVELS and min(pyramid[-1].shape[2:]) >= 2 * _SIDE:
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))
        flow = torch.zeros_like(pyramid[-1])
        for pair in reversed(pyramid):
            if flow.shape != pair.shape:
                flow = 2 * F.interpolate(flow, pair.shape[2:], mode="bilinear")
            flow = flow + self._refine(pair[:, :1], _warp(pair[:, 1:], flow))
        return flow

    def _refine(self, first: Tensor, second: Tensor) -> Tensor:
        """Solve each square's 2×2 least-squares system for the motion that is left."""
        middle = F.pad((first + second) / 2, (1, 1, 1, 1), mode="replicate")
        dx = (middle[..., 1:-1, 2:] - middle[..., 1:-1, :-2]) / 2
        dy = (middle[..., 2:, 1:-1] - middle[..., :-2, 1:-1]) / 2
        dt = second - first
        products = torch.cat([dx * dx, dx * dy, dy * dy, dx * dt, dy * dt], dim=1)
        xx, xy, yy, xt, yt = F.avg_pool2d(products, _SIDE, 1, _SIDE // 2).unbind(1)
        xx, yy = xx + _DAMPING, yy + _DAMPING
        return torch.stack([xy * yt - yy * xt, xy * xt - xx * yt], dim=1) / (xx * yy - xy * xy)[:, None]


def _warp(image: Tensor, flow: Tensor) -> Tensor:
    """Read a one-channel `image` at each pixel's own position plus its flow, bilinearly and within its edges.

    `grid_sample` does the same, but has no deterministic backward pass on CUDA.
    """
    height, width = image.shape[2:]
    x = (torch.arange(width, device=flow.device) + flow[:, :1]).clamp(0, width - 1)
    y = (torch.arange(height, device=flow.device)[:, None] + flow[:, 1:]).clamp(0, height - 1)
    left, top = x.long(), y.long()

    def pixels(row: Tensor, column: Tensor) -> Tensor:
        index = row.clamp(0, height - 1) * width + column.clamp(0, width - 1)  # A NaN becomes any integer.
        return image.flatten(2).gather(2, index.flatten(2)).view(image.shape)

    upper, lower = (pixels(row, left).lerp(pixels(row, left + 1), x - left) for row in (top, top + 1))
    return upper.lerp(lower, y - top)


class FlowLoss(nn.Module):
    """The L1 distance between the flows of reconstruction and target, at half size and in both directions."""

    def __init__(self, estimator: FlowEstimator | None = None) -> None:
        super().__init__()
        self.estimator = LucasKanade() if estimator is None else estimator
        self.requires_grad_(False).eval()

    def forward(self, reconstruction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
        if target.shape[2] < 2:
            return target.new_zeros(())
        with torch.no_grad():
            wanted = self._both_ways(target)
        error = (self._both_ways(confine(reconstruction, target, mask)) - wanted).abs()
        pairs = as_frames(torch.minimum(mask[:, :, :-1], mask[:, :, 1:]))
        return masked_mean(error, shrink(pairs, error).repeat(2, 1, 1, 1))

    def _both_ways(self, video: Tensor) -> Tensor:
        # Frame by frame, as avg_pool3d has no deterministic backward pass on CUDA.
        small = F.avg_pool2d(video.float().flatten(1, 2), 2).unflatten(1, (3, -1))
        earlier, later = as_frames(small[:, :, :-1]), as_frames(small[:, :, 1:])
        flow = self.estimator(torch.cat([earlier, later]), torch.cat([later, earlier]))
        return flow if isinstance(flow, Tensor) else flow[-1]
