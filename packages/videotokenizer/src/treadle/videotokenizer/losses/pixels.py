"""The root-mean-square colour loss."""

from torch import Tensor

_FLOOR = 1e-4  # The squared error of 46 dB. Below it the root's slope stops growing.


def rms_loss(reconstruction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return each clip's root-mean-square error, averaged by its unmasked pixels.

    Within a clip this is the squared error that PSNR measures. The root keeps a few hard clips from drowning the rest.
    """
    pixels = mask.sum((1, 2, 3, 4))
    squared = ((reconstruction - target).square().mean(1, keepdim=True) * mask).sum((1, 2, 3, 4))
    errors: Tensor = (squared / pixels.clamp_min(1e-8) + _FLOOR).sqrt() - _FLOOR**0.5
    return (errors * pixels).sum() / pixels.sum().clamp_min(1e-8)
