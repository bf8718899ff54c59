"""A patch discriminator, with the hinge losses of both players."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.losses.masks import as_frames, confine, masked_mean, shrink


class PatchDiscriminator(nn.Module):
    """Scores each patch of each frame: above 0 for real. For video it also sees the frames before, so it sees flicker.

    It has no norm: statistics over the batch or the frame would let masked pixels change the other patches' scores.
    """

    def __init__(self, *, channels: int, layers: int, video: bool) -> None:
        super().__init__()
        self.depth = 3 if video else 1
        widths = [3, *(channels * min(2**layer, 8) for layer in range(layers))]
        self.convs = nn.ModuleList(
            nn.Conv3d(widths[layer], widths[layer + 1], (self.depth, 4, 4), (1, 2, 2), (0, 1, 1))
            for layer in range(layers)
        )
        self.score = nn.Conv3d(widths[-1], 1, (1, 3, 3), padding=(0, 1, 1))
        for conv in self.convs:
            nn.init.kaiming_normal_(conv.get_parameter("weight"), a=0.2)

    def forward(self, video: Tensor) -> Tensor:
        """Map (batch, 3, frames, height, width) to scores (batch · frames, 1, height', width')."""
        for conv in self.convs:
            video = F.leaky_relu(conv(F.pad(video, (0, 0, 0, 0, self.depth - 1, 0))), 0.2)
        return as_frames(self.score(video))


def generator_loss(discriminator: nn.Module, reconstruction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return a loss that falls as the discriminator takes the reconstruction for real."""
    scores = discriminator(confine(reconstruction, target, mask))
    return masked_mean(-scores, shrink(as_frames(mask), scores))


def discriminator_loss(discriminator: nn.Module, reconstruction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return the hinge loss: 1 if the discriminator cannot tell the two apart, and 0 if it does by a margin."""
    real, fake = discriminator(torch.cat([target, confine(reconstruction.detach(), target, mask)])).chunk(2)
    return masked_mean(F.relu(1 - real) + F.relu(1 + fake), shrink(as_frames(mask), real)) / 2
