from typing import Literal

import torch
from torch import Tensor

_MIN_WINOGRAD_CHANNELS = 128  # With fewer, the transforms cost what the multiplications save.
enabled = True  # The switch. False runs every layer with plain torch.


def use_tuned_kernels(kernel: Literal["winograd", "snake"], tensor: Tensor) -> bool:
    """Return whether to run `kernel` on `tensor`: a convolution's weight for "winograd", or a signal for "snake"."""
    if not enabled or not tensor.is_cpu:
        return False
    return kernel == "snake" or (
        min(tensor.shape[:2]) >= _MIN_WINOGRAD_CHANNELS
        and tensor.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )
