from typing import Literal

import torch
from torch import Tensor

_MIN_CHANNELS = 128  # With fewer, preparing a layer costs what it saves.
enabled = True  # The switch. False runs every layer with plain torch.


def use_tuned_kernels(kernel: Literal["prepared", "snake", "rotation"], tensor: Tensor) -> bool:
    """Return whether to run `kernel` on `tensor`: a layer's weight for "prepared", and otherwise its input.

    "rotation" applies RoPE as one complex product, which the compiler has no code for.
    """
    if not enabled or not tensor.is_cpu:
        return False
    if kernel == "rotation":
        return not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    return kernel == "snake" or (
        min(tensor.shape[:2]) >= _MIN_CHANNELS
        and tensor.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )
