"""BigVGAN's activation: Snake, u + sin²(αu)/β, applied at twice the sample rate so that its harmonics do not alias."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.kernels.switch import use_tuned_kernels

_CACHED_VALUES = 1 << 19  # How much of a signal can be worked on inside a CPU's cache.


def antialiased_snake(x: Tensor, log_alpha: Tensor, log_beta: Tensor, taps: Tensor) -> Tensor:
    """Upsample a (batch, channels, 1, length) signal with the 12 `taps`, apply Snake, and downsample it again.

    The doubled signal is never interleaved: its odd and even samples are two signals at the plain rate, each made
    and consumed by six of the taps. The taps that make them carry the factor α, and the others undo it.
    """
    batch, channels, _, length = x.shape
    alpha, beta = (log.float().exp()[:, None, None] for log in (log_alpha, log_beta))
    gain = (alpha / (beta + 1e-9)).to(x.dtype)
    halves = taps.view(6, 2).T[:, None, None, None]
    up, down = ((halves * scale[:, None]).to(x.dtype) for scale in (2 * alpha, 1 / alpha))

    def snake(signal: Tensor, six_taps: Tensor) -> Tensor:
        u: Tensor = F.conv2d(signal, six_taps, groups=channels)
        if torch.is_grad_enabled():
            return u.addcmul(u.sin().square(), gain)
        return u.addcmul_(u.sin().square_(), gain)

    out = torch.empty_like(x)
    step = max(16, _CACHED_VALUES // (batch * channels)) if use_tuned_kernels("snake", x) else length
    for start in range(0, length, step):
        # From the start of the chunk, position p holds doubled sample 2p − 5 in `odd`, and 2p − 4 in `even`.
        chunk = _with_ends_held(x, start - 5, min(start + step, length) + 5)
        odd, even = snake(chunk, up[1]), snake(chunk, up[0])
        if start == 0:
            odd[..., :3] = even[..., :2] = even[..., 2:3].clone()
        if (last := length - start + 2) < odd.shape[3]:
            odd[..., last + 1 :] = even[..., last:] = odd[..., last : last + 1].clone()
        filtered = F.conv2d(odd, down[0], groups=channels).add_(F.conv2d(even, down[1], groups=channels))
        out[..., start : start + step] = filtered
    return out


def _with_ends_held(x: Tensor, start: int, stop: int) -> Tensor:
    """Return `x[..., start:stop]`, with the first and the last sample repeated where that reaches outside `x`."""
    inside, before, after = x[..., max(0, start) : stop], max(0, -start), max(0, stop - x.shape[3])
    return F.pad(inside, (before, after, 0, 0), mode="replicate") if before or after else inside
