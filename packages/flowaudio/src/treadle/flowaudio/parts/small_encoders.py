"""Video and text encoders with no weights, so that a model can be trained from nothing but a folder of media.

They describe colour, motion and spelling, not meaning: the flow network learns the rest from its own data.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.parts.interfaces import FrameFormat, TextEncoder, VideoEncoder

_GRID = 4


def _cells(maps: Tensor) -> Tensor:
    """Average (frames, channels, size, size) over a coarse grid, into (frames, channels · cells)."""
    return F.adaptive_avg_pool2d(maps, _GRID).flatten(1)


class SmallClipEncoder(VideoEncoder):
    """Encodes what is in the picture, as the colour and contrast of each cell of a 4×4 grid, 8 times a second."""

    identity = "small-clip:1"
    frame_format = FrameFormat(rate=8, size=32)
    dim = 4 * _GRID**2

    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        pixels = frames.to(self.device).float() / 127.5 - 1
        grey = pixels.mean(1, keepdim=True)
        contrast = (_cells(grey.square()) - _cells(grey).square()).clamp(min=0).sqrt()
        return torch.cat([_cells(pixels), 4 * contrast], dim=1)


class SmallSyncEncoder(VideoEncoder):
    """Encodes when things happen, as how much each frame is brighter and darker than the last, 25 times a second.

    Half of a token says where, on a 4×4 grid. The other half leaves the place out, so that what is learnt of an
    event in one corner holds in another.
    """

    identity = "small-sync:1"
    frame_format = FrameFormat(rate=25, size=32)
    dim = 2 * _GRID**2

    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        pixels = frames.to(self.device).float() / 255
        change = pixels.diff(dim=0, prepend=pixels[:1])
        signed = torch.stack([change.clamp(min=0).mean(1), (-change).clamp(min=0).mean(1)], dim=1)
        where = _compress(_cells(signed.sum(1, keepdim=True)))
        # The largest change in any patch, at four sizes of patch from the whole picture down.
        peaks = torch.cat([F.adaptive_avg_pool2d(signed, grid).amax((2, 3)) for grid in (1, 2, 4, 16)], dim=1)
        amount = _compress(peaks)
        return torch.cat([where, amount, amount.diff(dim=0, prepend=amount[:1])], dim=1)


def _compress(change: Tensor) -> Tensor:
    """Bring slight motion and a scene cut to a like scale, and leave compression noise (about 1/255) near zero."""
    return torch.log1p(50 * change)


class SmallTextEncoder(TextEncoder):
    """Encodes each word as a hash of it and of its runs of three letters, so that "barks" is near "barking".

    Past 16 words, tokens hold several. The order of the words is not kept.
    """

    identity = "small-text:1"
    length = 16
    dim = 64

    def encode(self, texts: Sequence[str]) -> Tensor:
        tokens = torch.zeros(len(texts), self.length, self.dim)
        for row, text in enumerate(texts):
            for position, word in enumerate(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())):
                marked = f"<{word}>"
                ngrams = [marked, *(marked[start : start + 3] for start in range(len(word)))]
                tokens[row, position % self.length] += sum(map(self._signs, ngrams)) / len(ngrams) ** 0.5
        return tokens.to(self.device)

    def _signs(self, ngram: str) -> Tensor:
        return torch.tensor([1.0 if byte & 1 else -1.0 for byte in hashlib.shake_128(ngram.encode()).digest(self.dim)])
