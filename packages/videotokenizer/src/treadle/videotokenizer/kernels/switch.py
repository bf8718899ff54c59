"""The switch between the tuned CPU kernels and plain torch."""

import torch
from torch import Tensor

# Below these sizes Winograd's transforms cost more than the products that they save.
MIN_CHANNELS = 128
MIN_POSITIONS = 1024
MIN_TRAINING_POSITIONS = 256

enabled = True  # The switch. False runs every layer with plain torch.


def use_tuned_kernels(x: Tensor, weight: Tensor) -> bool:
    """Return whether a tuned kernel should apply `weight` to x, which is (batch, frames, height, width, channels).

    They serve wide float32 layers on a CPU, in eager mode. With gradients on but none needed, layers stay plain.
    """
    training = torch.is_grad_enabled()
    return (
        enabled
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and x.shape[:4].numel() >= (MIN_TRAINING_POSITIONS if training else MIN_POSITIONS)
        and (not training or x.requires_grad or weight.requires_grad)
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )
