from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.parts.interfaces import FrameFormat, VideoEncoder, weights_digest

if TYPE_CHECKING:
    from treadle.videotokenizer import Tokenizer

_GRID = 4


class TokenizerEncoder(VideoEncoder):
    """Encodes each latent frame of a continuous `Tokenizer` as one token: its means over a 4×4 grid, at unit RMS."""

    frame_format = FrameFormat(rate=24, size=128)

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from treadle.videotokenizer import Tokenizer  # Here, so that other models do not wait for it.

        if self.config.source is None:
            raise ValueError("An encoder of the kind 'tokenizer' needs a source: a hub id, a model or a run folder.")
        tokenizer = Tokenizer.from_pretrained(self.config.source, device=self.device, dtype=self.dtype)
        if tokenizer.config.is_discrete:
            raise ValueError(f"{self.config.source} gives indices, not latents. Use a continuous tokenizer.")
        return tokenizer

    @property
    def identity(self) -> str:
        return f"tokenizer:{weights_digest(self._tokenizer)}"

    def _features_digest(self) -> str:
        # Fine-tuning only the decoder leaves the features as they were.
        return weights_digest(self._tokenizer, without=("decoder.", "post_quant_conv."))

    @property
    def dim(self) -> int:
        return self._tokenizer.config.latent_channels * _GRID**2

    def token_count(self, duration_s: float) -> int:
        return self._tokenizer.config.latent_frames(self.frame_count(duration_s))

    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        chunks = (batch.transpose(0, 1)[None] / 127.5 - 1 for batch in frames.split(batch_size))
        pooled = [F.adaptive_avg_pool2d(latents[0].float(), _GRID) for latents in self._tokenizer.encode_stream(chunks)]
        return F.rms_norm(torch.cat(pooled, dim=1).transpose(0, 1).flatten(1), (self.dim,))

    def save(self, folder: Path) -> dict[str, str]:
        name = self.identity.replace(":", "-")  # The clip and the sync encoder may be two different tokenizers.
        self._tokenizer.save_pretrained(folder / name)
        return {"source": f"./{name}"}
