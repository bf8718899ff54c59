"""The switch between the tuned CPU kernels and plain torch."""

import torch
from torch import Tensor

# Below these sizes Winograd's transforms cost more than the products that they save.
MIN_CHANNELS = 128
MIN_POSITIONS = 1024
MIN_TRAINING_POSITIONS = 256
MIN_REUSED_VALUES = 2**20  # The C library keeps the pages of smaller tensors itself.

enabled = True  # The switch. False runs every layer with plain torch.


def use_tuned_kernels(x: Tensor, weight: Tensor) -> bool:
    """Return whether a tuned kernel should apply `weight` to x, which is (batch, frames, height, width, channels)."""
    training, positions = torch.is_grad_enabled(), x.shape[0] * x.shape[1] * x.shape[2] * x.shape[3]
    if weight.shape[2:] == (3, 3, 3):  # Each transformed frame serves three taps, so narrower layers gain too.
        gains = 3 * weight.shape[1] >= MIN_CHANNELS and positions >= MIN_POSITIONS
    else:
        gains = (
            min(weight.shape[:2]) >= MIN_CHANNELS
            and positions >= (MIN_TRAINING_POSITIONS if training else MIN_POSITIONS)
            and (not training or x.requires_grad or weight.requires_grad)
        )
    return _may_tune(x) and weight.dtype == x.dtype and gains


def is_large(x: Tensor) -> bool:
    """Return whether results of x's size are worth the memory of `memory.empty`."""
    return _may_tune(x) and x.numel() >= MIN_REUSED_VALUES


def reuses_memory(x: Tensor) -> bool:
    """Return `is_large`, for an operation that can write into that memory only without gradients."""
    return not torch.is_grad_enabled() and is_large(x)


def _may_tune(x: Tensor) -> bool:
    """Return whether any tuned kernel may take x: it is float32 on a CPU, and no program is being traced from it.

    Under `torch.compile`, only the kernels without gradients run.
    """
    return (
        enabled
        and not (torch.jit.is_tracing() or _is_exporting())  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        and not (torch.compiler.is_compiling() and torch.is_grad_enabled())
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def _is_exporting() -> bool:
    """Return whether `torch.export` is running. In torch 2.11, `is_exporting` is true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
