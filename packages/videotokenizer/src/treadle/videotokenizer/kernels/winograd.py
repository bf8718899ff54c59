"""Winograd's F(4, 3) convolution (Lavin and Gray, arXiv 1509.09308), for wide float32 layers on a CPU.

Four outputs of a 3-tap filter take 6 products in place of 12, and a 4×4 tile of a 3×3 filter 36 in place of 144. A CPU
runs the plain layers at the limit of its matrix products, so fewer products are the only way to go faster. The price is
rounding: about 1e-5 of the largest value through a whole model, which is too much for 16-bit types. cuDNN makes this
choice itself.

Kernels are transformed at each call. Keeping them would take four times the weights' memory, and they could go stale.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels.memory import empty, scratch
from treadle.videotokenizer.kernels.transforms import EAGER, KERNEL_TRANSFORM, Transforms

# The work is cut into blocks of about this many matrix rows, whose temporaries stay in the cache.
BLOCK_ROWS = 512

_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN, as `torch.compile` does. Eager torch takes MKL, which is slower on AMD CPUs."""
    if not _HAS_ONEDNN:
        return F.linear(x, weight, bias)
    # Given strides, oneDNN falls back on a kernel that is a thousand times slower.
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
    return y


def tile_transform(like: Tensor) -> Tensor:
    """Return the (36, 9) matrix that turns the taps of a 3×3 kernel into its factors."""
    transform = like.new_tensor(KERNEL_TRANSFORM)
    return torch.kron(transform, transform)


def _kernels(transform: Tensor, weight: Tensor) -> Tensor:
    """Mix the taps of weight (outputs, inputs, times, taps) into (rows of `transform`, outputs, times, inputs)."""
    outputs, inputs, times, _ = weight.shape
    mixed = scratch("kernels", len(transform), outputs, times, inputs)
    torch.mm(transform, weight.transpose(1, 2).flatten(0, 2).T, out=mixed.flatten(1))
    return mixed


def bands(parts: Sequence[Tensor], times: int) -> Iterator[tuple[slice, Tensor]]:
    """Cut pictures into bands of whole 4×4 tiles, with a border of one pixel that is zero outside the picture.

    Args:
        parts: Runs of frames (frames, height, width, channels), which follow each other in every band.
        times: The kernel's taps over time. With several, each product has more overhead, so bands are larger.

    Yields:
        The band's rows of tiles, and its pixels, which the next band overwrites.
    """
    frames, (height, width, channels) = sum(map(len, parts)), parts[0].shape[1:]
    down, across = -(-height // 4), -(-width // 4)
    count = max(1, round(frames * down * across / (BLOCK_ROWS * min(times, 2))))
    step = -(-down // count)
    for start in range(0, down, step):
        stop = min(start + step, down)
        band = scratch("band", frames, 4 * (stop - start) + 2, 4 * across + 2, channels)
        rows = slice(max(4 * start - 1, 0), min(4 * stop + 1, height))
        top, bottom = rows.start - (4 * start - 1), rows.stop - (4 * start - 1)
        for border in (band[:, :top], band[:, bottom:], band[:, :, :1], band[:, :, width + 1 :]):
            border.zero_()
        for part, place in zip(parts, band.split([len(part) for part in parts]), strict=True):
            place[:, top:bottom, 1 : width + 1] = part[:, rows]
        yield slice(start, stop), band


def as_picture(factor: Tensor) -> Tensor:
    """View (frames, ..., channels) as one channels-last picture whose rows are frames, to convolve it over time."""
    return factor.reshape(1, len(factor), -1, factor.shape[-1]).permute(0, 3, 1, 2)


def _multiply(factor: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Apply kernel (outputs, times, inputs) to each run of `times` frames of factor (frames, down, across, inputs)."""
    if kernel.shape[1] == 1:
        return linear(factor, kernel[:, 0], bias)
    y = F.conv2d(as_picture(factor), kernel.unsqueeze(2).permute(0, 3, 1, 2), bias)
    return y.permute(0, 2, 3, 1).reshape(-1, *factor.shape[1:3], len(kernel))


def convolve_clips(
    parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None, transforms: Transforms = EAGER
) -> Tensor:
    """Convolve clips with weight (outputs, inputs, times, 3, 3), padded with zeros over space and not over time.

    Only space is transformed. Each of a tile's 36 products is then a plain convolution over time.

    Args:
        parts: The clips, as runs of frames (batch, frames, height, width, inputs) that need not be joined.
    """
    batch, _, height, width, _ = parts[0].shape
    frames = sum(part.shape[1] for part in parts) - weight.shape[2] + 1
    down, across = -(-height // 4), -(-width // 4)
    kernels = _kernels(tile_transform(weight), weight.flatten(3))
    y = empty(batch, frames, down, 4, across, 4, len(weight))
    for index in range(batch):
        for rows, band in bands([part[index] for part in parts], weight.shape[2]):
            factors = enumerate(transforms.spread_tiles(band))
            products = (_multiply(factor, kernels[at], bias if at == 7 else None) for at, factor in factors)
            transforms.collect_tiles(products, y[index, :, rows])
    return y.view(batch, frames, 4 * down, 4 * across, -1)[:, :, :height, :width].contiguous()


def convolve_frames(x: Tensor, weight: Tensor, bias: Tensor | None, transforms: Transforms = EAGER) -> Tensor:
    """Convolve x (frames, height, width, inputs), padded with zeros, with weight (outputs, inputs, 3, 3)."""
    return convolve_clips([x[None]], weight.unsqueeze(2), bias, transforms)[0]


def convolve_time(
    x: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None, transforms: Transforms = EAGER
) -> Tensor:
    """Convolve x (batch, frames, positions, inputs) causally over time with weight (outputs, inputs, 3).

    `past` holds the two frames before x. None stands for copies of x's first frame.
    """
    y = empty(*x.shape[:3], len(weight))
    frames = [*((x[:, 0], x[:, 0]) if past is None else past.unbind(1)), *x.unbind(1)]
    done = x.shape[1] % 4 if past is None else 0
    if done:
        _first_frames(x[:, :done], weight, bias, y[:, :done])
    if x.shape[1] - done >= 3:
        kernels = _kernels(weight.new_tensor(KERNEL_TRANSFORM), weight.unsqueeze(2)).squeeze(2)
    step = max(1, 2 * BLOCK_ROWS // x.shape[0])
    while x.shape[1] - done >= 3:
        for start in range(0, x.shape[2], step):
            factors = transforms.spread([frame[:, start : start + step] for frame in frames[done : done + 6]])
            products = [linear(factor, kernels[at], bias if at == 1 else None) for at, factor in enumerate(factors)]
            for offset, values in enumerate(transforms.collect(products)):
                y[:, done + offset, start : start + step] = values
        done += 4
    if done < x.shape[1]:
        rest = torch.stack(frames[done:], dim=1).permute(0, 3, 1, 2)
        y[:, done:] = F.conv2d(rest, weight.unsqueeze(3), bias).permute(0, 2, 3, 1)
    return y


def _first_frames(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fill y with the outputs for a clip's first one, two or three frames, from 1, 2 or 4 products.

    Copies of the first frame come before it. So each output is the first one, plus taps times differences from it.
    """
    taps = weight.permute(2, 0, 1).contiguous()
    y[:, 0] = first = linear(x[:, 0], taps.sum(0), bias)
    if x.shape[1] > 1:
        changes = x[:, 1:] - x[:, :1]
        torch.add(first[:, None], linear(changes, taps[2]), out=y[:, 1:])
    if x.shape[1] > 2:
        y[:, 2] += linear(changes[:, 0], taps[1])
