import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.loading.transformers_models import load_frozen_model, load_pretrained, save_subfolder
from treadle.flowaudio.model_config import EncoderConfig
from treadle.flowaudio.parts.interfaces import FrameFormat, FrozenPart, TextEncoder, VideoEncoder, weights_digest


class _HubEncoder(FrozenPart[EncoderConfig]):
    @property
    def _source(self) -> str:
        if self.config.source is None:
            raise ValueError("An encoder of the kind 'hub' needs a source: a hub id or a folder.")
        return self.config.source

    @cached_property
    def _model(self) -> Any:
        return load_frozen_model("AutoModel", self._source, self.device, self.dtype)


class HubTextEncoder(_HubEncoder, TextEncoder):
    """Encodes a text as a model's last hidden states (its encoder's, if it has a decoder too), each at unit RMS.

    Texts are cut to 77 tokens, and padded with zeros.
    """

    length = 77

    @property
    def identity(self) -> str:
        return f"hub-text:{weights_digest(self._model)}"

    @cached_property
    def dim(self) -> int:
        return int(load_pretrained("AutoConfig", self._source).get_text_config().hidden_size)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_pretrained("AutoTokenizer", self._source)

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        model = self._model
        encoder = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
        tokens = torch.zeros(len(texts), self.length, self.dim, device=self.device)
        for row, text in enumerate(texts):
            if ids := self._tokenizer(text, truncation=True, max_length=self.length)["input_ids"]:
                states = encoder(input_ids=torch.tensor([ids], device=self.device)).last_hidden_state
                tokens[row, : len(ids)] = F.rms_norm(states[0].float(), (self.dim,))
        return tokens

    def save(self, folder: Path) -> dict[str, str]:
        return {"source": save_subfolder(folder, "hub-text", self._model, self._tokenizer)}


class HubImageEncoder(_HubEncoder, VideoEncoder):
    """Encodes 8 frames a second, each as the mean of an image model's last hidden states, at unit RMS."""

    encodes_frames_alone = True

    @property
    def identity(self) -> str:
        return f"hub-image:{self.frame_format.size}:{weights_digest(self._model)}"

    @cached_property
    def dim(self) -> int:
        config = load_pretrained("AutoConfig", self._source)
        config = getattr(config, "vision_config", config)
        return int(getattr(config, "hidden_size", None) or config.hidden_sizes[-1])

    @cached_property
    def _preprocessing(self) -> dict[str, Any]:
        """The image processor's settings. The processor itself would need torchvision."""
        return dict(load_pretrained("ImageProcessingMixin", self._source, method="get_image_processor_dict")[0])

    @property
    def frame_format(self) -> FrameFormat:
        size = self._preprocessing.get("crop_size") or self._preprocessing.get("size", 224)
        return FrameFormat(rate=8, size=min(size.values()) if isinstance(size, dict) else size)

    @torch.no_grad()
    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        mean, std = (
            torch.tensor(self._preprocessing.get(key, 0.5), device=self.device).view(-1, 1, 1)
            for key in ("image_mean", "image_std")
        )
        encoder, tokens = getattr(self._model, "vision_model", self._model), []
        for batch in frames.split(batch_size):
            pixels = (batch.to(self.device) / 255 - mean) / std
            states = encoder(pixel_values=pixels.to(self.dtype)).last_hidden_state.float()
            tokens.append(states.mean((2, 3)) if states.ndim == 4 else states.mean(1))
        return F.rms_norm(torch.cat(tokens), (self.dim,))

    def save(self, folder: Path) -> dict[str, str]:
        settings = {"preprocessor_config.json": json.dumps(self._preprocessing)}
        return {"source": save_subfolder(folder, "hub-image", self._model, texts=settings)}
