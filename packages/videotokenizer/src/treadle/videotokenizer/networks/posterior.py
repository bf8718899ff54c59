from dataclasses import dataclass

import torch
from torch import Tensor

LOG_VARIANCE_RANGE = (-30, 20)


@dataclass(frozen=True)
class Posterior:
    """A VAE's Gaussian distribution over latents, as `Tokenizer.posterior` returns it.

    Attributes:
        mean: The mean, which is what `Tokenizer.encode` returns.
        log_variance: The log of the variance, clamped to [-30, 20]. It has the shape of `mean`.
    """

    mean: Tensor
    log_variance: Tensor

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """Draw latents from the distribution. Gradients pass through the sample.

        Args:
            generator: The source of the noise. It may be on another device than the latents.
        """
        device = self.mean.device if generator is None else generator.device
        noise = torch.randn(self.mean.shape, generator=generator, device=device, dtype=self.mean.dtype)
        return self.mean + noise.to(self.mean.device) * (self.log_variance / 2).exp()


def posterior_of(moments: Tensor) -> Posterior:
    """Split what a VAE's encoder gives: the means, then as many channels of log variances."""
    mean, log_variance = moments.chunk(2, dim=1)
    return Posterior(mean.contiguous(), log_variance.clamp(*LOG_VARIANCE_RANGE).contiguous())
