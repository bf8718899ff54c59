"""Winograd's F(4, 3) convolution (Lavin and Gray, arXiv 1509.09308), for wide float32 layers on a CPU.

Four outputs of a 3-tap filter take 6 products in place of 12, and a 4×4 tile of a 3×3 filter 36 in place of 144. A CPU
runs the plain layers at the limit of its matrix products, so fewer products are the only way to go faster. The price is
rounding: about 1e-5 of the largest value through a whole model, which is too much for 16-bit types. cuDNN makes this
choice itself.

Kernels are transformed at each call. Keeping them would take four times the weights' memory, and they could go stale.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The work is cut into blocks of about this many matrix rows, whose temporaries stay in the cache.
BLOCK_ROWS = 512

_THREAD = threading.local()
_MAX_SCRATCH_VALUES = 36 * 512 * 512  # The widest published kernel: 38 MB.
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
KERNEL_TRANSFORM: list[list[float]] = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN, as `torch.compile` does. Eager torch takes MKL, which is slower on AMD CPUs."""
    if not _HAS_ONEDNN:
        return F.linear(x, weight, bias)
    # Given strides, oneDNN falls back on a kernel that is a thousand times slower.
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
    return y


def empty(*shape: int) -> Tensor:
    """Allocate a float32 tensor through NumPy, whose huge pages make the first touch five times as fast."""
    return torch.from_numpy(np.empty(shape, dtype=np.float32))


def _scratch(name: str, *shape: int) -> Tensor:
    """Return a buffer that this thread reuses under this name, as touching fresh pages costs more than filling."""
    buffers, size = vars(_THREAD), math.prod(shape)
    if size > _MAX_SCRATCH_VALUES:
        return empty(*shape)
    if len(buffers.get(name, ())) < size:
        buffers[name] = np.empty(size, dtype=np.float32)
    return torch.from_numpy(buffers[name][:size]).view(shape)


def _transform_inputs(d: Sequence[Tensor]) -> list[Tensor]:
    """Transform six neighbouring inputs into six factors, or five into five when only three outputs are wanted."""
    a, b = d[4].sub(d[2], alpha=4), d[3].sub(d[1], alpha=4)
    c, e = d[4] - d[2], d[3] - d[1]
    last = [(d[5] - d[3]).sub_(e, alpha=4)] if len(d) == 6 else []
    return [c.add(d[0] - d[2], alpha=4), a + b, a.sub_(b), c.add(e, alpha=2), c.sub_(e, alpha=2), *last]


def _transform_outputs(m: Sequence[Tensor]) -> list[Tensor]:
    """Transform six products into four outputs, or five into three, in place. A bias added to m[1] reaches all."""
    near_sum, near_gap = m[1] + m[2], m[1].sub_(m[2])
    far_sum, far_gap = m[3] + m[4], m[3].sub_(m[4])
    last = [m[5].add_(near_gap).add_(far_gap, alpha=8)] if len(m) == 6 else []
    return [m[0].add_(near_sum).add_(far_sum), near_gap.add_(far_gap, alpha=2), near_sum.add_(far_sum, alpha=4), *last]


def _kernels(transform: Tensor, weight: Tensor) -> Sequence[Tensor]:
    """Return one (outputs, inputs) matrix for each row of `transform`, which mixes the taps of `weight`."""
    outputs, inputs = weight.shape[:2]
    mixed = _scratch("kernels", len(transform), outputs * inputs)
    torch.mm(transform, weight.reshape(outputs * inputs, -1).T, out=mixed)
    return mixed.view(-1, outputs, inputs).unbind()


def convolve_frames(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve x (frames, height, width, inputs), padded with zeros, with weight (outputs, inputs, 3, 3)."""
    count, height, width, channels = x.shape
    down, across = -(-height // 4), -(-width // 4)
    transform = weight.new_tensor(KERNEL_TRANSFORM)
    kernels = _kernels(torch.kron(transform, transform), weight)
    y = empty(count, down, 4, across, 4, weight.shape[0])
    step = max(1, BLOCK_ROWS // (down * across))
    bordered = _scratch("frames", min(step, count), 4 * down + 2, 4 * across + 2, channels)
    for border in (bordered[:, :1], bordered[:, height + 1 :], bordered[:, :, :1], bordered[:, :, width + 1 :]):
        border.zero_()
    for frames, tiles in zip(x.split(step), y.split(step), strict=True):
        padded = bordered[: len(frames)]
        padded[:, 1 : height + 1, 1 : width + 1] = frames
        rows = []
        for i, row in enumerate(_transform_inputs(padded.unfold(1, 6, 4).unbind(4))):
            factors = _transform_inputs(row.unfold(2, 6, 4).unbind(4))
            products = [
                linear(factor, kernel) for factor, kernel in zip(factors, kernels[6 * i : 6 * i + 6], strict=True)
            ]
            if i == 1 and bias is not None:
                products[1] += bias
            rows.append(_transform_outputs(products))
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, pixels in enumerate(_transform_outputs(column)):
                tiles[:, :, i, :, j] = pixels
    return y.view(count, 4 * down, 4 * across, -1)[:, :height, :width].contiguous()


def convolve_time(x: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve x (batch, frames, positions, channels) causally over time with weight (channels, channels, 3).

    `past` holds the two frames before x. None stands for copies of x's first frame.
    """
    y = empty(*x.shape)
    frames = [*((x[:, 0], x[:, 0]) if past is None else past.unbind(1)), *x.unbind(1)]
    done = 0
    if past is None and x.shape[1] % 4 in (1, 2):  # All three taps read the first frame, so one product does it.
        y[:, 0] = linear(x[:, 0], sum(weight.unbind(2)[1:], weight[:, :, 0]), bias)
        done = 1
    kernels = _kernels(weight.new_tensor(KERNEL_TRANSFORM), weight) if x.shape[1] - done >= 3 else ()
    step = max(1, 2 * BLOCK_ROWS // x.shape[0])
    while x.shape[1] - done >= 3:
        for start in range(0, x.shape[2], step):
            factors = _transform_inputs([frame[:, start : start + step] for frame in frames[done : done + 6]])
            products = [linear(factor, kernel) for factor, kernel in zip(factors, kernels, strict=False)]
            if bias is not None:
                products[1] += bias
            for offset, values in enumerate(_transform_outputs(products)):
                y[:, done + offset, start : start + step] = values
        done += 4
    if done < x.shape[1]:
        rest = torch.stack(frames[done:], dim=1).permute(0, 3, 1, 2)
        y[:, done:] = F.conv2d(rest, weight.unsqueeze(3), bias).permute(0, 2, 3, 1)
    return y
