"""Convolutions over channels-last video (batch, frames, height, width, channels). Each takes its fastest path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels import plain, winograd, winograd_3d, winograd_training
from treadle.videotokenizer.kernels.elementwise import doubled
from treadle.videotokenizer.kernels.fused import FUSED
from treadle.videotokenizer.kernels.switch import use_tuned_kernels
from treadle.videotokenizer.kernels.transforms import EAGER, Transforms


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, past: Tensor | None = None) -> Tensor:
    """Convolve x over space or over time, as the shape of `weight` says.

    Args:
        weight: (out, in, k, k) for each frame, with k 1 or 3; or (out, in, 3, 1, 1) for a causal filter over time.
        stride: Over space, 1 pads with zeros all round, and 2 at the bottom and right.
        past: Over time, the frames before x. None is the clip's start, where copies of the first frame stand in.
    """
    tuned = stride == 1 and use_tuned_kernels(x, weight)
    if tuned and not torch.is_grad_enabled():
        return _without_gradients(x, weight, bias, past)
    if weight.ndim == 5:
        if tuned and past is None:
            return winograd_training.convolve_time(x.flatten(2, 3), weight.flatten(2), bias).view(x.shape)
        return plain.over_time(x, past, weight, bias, stride)
    if weight.shape[-1] == 1:
        return F.linear(x, weight.flatten(1), bias)
    if tuned:
        return winograd_training.convolve_frames(x.flatten(0, 1), weight, bias).view(*x.shape[:4], -1)
    return plain.over_space(x, weight, bias, stride)


def convolve_3d(x: Tensor, weight: Tensor, bias: Tensor, past: Tensor | None = None) -> Tensor:
    """Convolve x causally with weight (out, in, 3, 3, 3), with zeros round each frame.

    Args:
        past: The two frames before x. None is the clip's start, where zeros stand in.
    """
    if past is None and x.shape[1] == 1:  # The other taps would read only zeros.
        return convolve(x, weight[:, :, 2], bias)
    if use_tuned_kernels(x, weight):
        if not torch.is_grad_enabled():
            return _without_gradients(x, weight, bias, past)
        if past is None:
            return winograd_3d.convolve(x, weight, bias)
    return plain.over_both(x, past, weight, bias)


def convolve_doubled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Repeat each pixel of x 2×2, and convolve the frames with weight (out, in, 3, 3)."""
    if use_tuned_kernels(x, weight) and not torch.is_grad_enabled():
        return convolve(doubled(x, 3, 2), weight, bias)
    return plain.over_doubled(x, weight, bias)


def _without_gradients(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        y: Tensor = _in_a_graph(x, weight, bias, past)
        return y
    return _tuned(x, weight, bias, past, EAGER)


def _tuned(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, transforms: Transforms) -> Tensor:
    shape = (*x.shape[:4], len(weight))
    match tuple(weight.shape[2:]):
        case (1, 1):
            return winograd.linear(x, weight.flatten(1), bias)
        case (3, 3):
            return winograd.convolve_frames(x.flatten(0, 1), weight, bias, transforms).view(shape)
        case (3, 1, 1):
            past = None if past is None else past.flatten(2, 3)
            return winograd.convolve_time(x.flatten(2, 3), past, weight.flatten(2), bias, transforms).view(shape)
    past = winograd_3d.two_blank_frames(x) if past is None else past
    return winograd.convolve_clips([past, x], weight, bias, transforms)


@torch.library.custom_op("treadle::convolve", mutates_args=())
def _in_a_graph(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None) -> Tensor:
    """A tuned kernel as one operation of a compiled graph, which fuses the norms and activations around it."""
    return _tuned(x, weight, bias, past, FUSED)


@_in_a_graph.register_fake
def _shape_in_a_graph(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:4], weight.shape[0])
