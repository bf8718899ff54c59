"""MMAudio's encoders: Synchformer, and CLIP's two towers, which give OpenCLIP's features through `transformers`."""

import html
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.flowaudio.loading.transformers_models import import_extra, load_pretrained, save_subfolder
from treadle.flowaudio.loading.weight_files import CLIP, SYNCHFORMER_FILE, weights_file, write_weights
from treadle.flowaudio.model_config import EncoderConfig
from treadle.flowaudio.networks import synchformer
from treadle.flowaudio.networks.synchformer import SEGMENT_FRAMES, SEGMENT_STRIDE, Synchformer
from treadle.flowaudio.networks.weights import preset_with, size_of
from treadle.flowaudio.parts.interfaces import FrameFormat, FrozenPart, TextEncoder, VideoEncoder, weights_digest

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class _ClipTower(FrozenPart[EncoderConfig]):
    """The vision or the text half of CLIP, read from a whole `CLIPModel` or from a checkpoint of that half alone."""

    _side: str  # "vision" or "text". Stores record it, in the identity.
    _class_name: str

    @property
    def identity(self) -> str:
        return f"clip-{self._side}:{weights_digest(self._model)}"

    def _load(self, class_name: str, **options: Any) -> Any:
        return load_pretrained(class_name, self.config.source or CLIP, **options)

    @cached_property
    def _settings(self) -> Any:
        whole = self._load("AutoConfig")
        if whole.model_type not in ("clip", f"clip_{self._side}_model"):
            raise ValueError(f"{self.config.source} is a {whole.model_type} model, not CLIP's {self._side} tower.")
        settings = getattr(whole, f"{self._side}_config", whole)
        settings.projection_dim = whole.projection_dim  # A tower's own copy is often left at the default.
        if Path(self.config.source or CLIP).name == Path(CLIP).name:
            settings.hidden_act = "quick_gelu"  # What the weights were trained with, whatever the config says.
        return settings

    @cached_property
    def _model(self) -> Any:
        model, report = self._load(self._class_name, config=self._settings, dtype=self.dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self.config.source or CLIP} lacks {len(missing)} weights, such as {missing[0]}.")
        return model.to(self.device).eval()


class ClipFrameEncoder(_ClipTower, VideoEncoder):
    """Encodes each frame as one token: CLIP's projected embedding, at unit length."""

    _side = "vision"
    _class_name = "CLIPVisionModelWithProjection"
    encodes_frames_alone = True

    @property
    def frame_format(self) -> FrameFormat:
        # MMAudio resizes to 384, of which the published model's 27×27 patches cover the top left 378.
        size = self._settings.image_size
        return FrameFormat(rate=8, size=384 if size == 378 else size)

    @property
    def dim(self) -> int:
        return 1024 if self.config.source is None else int(self._settings.projection_dim)

    def frame_count(self, duration_s: float) -> int:
        return max(1, int(8 * duration_s + 1e-6))  # Without `frame_format`, which reads the model's config.

    @torch.no_grad()
    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        size = self._settings.image_size
        mean, std = (torch.tensor(values, device=self.device)[:, None, None] for values in (_CLIP_MEAN, _CLIP_STD))
        tokens = []
        for batch in frames[..., :size, :size].split(batch_size):
            pixels = (batch.to(self.device) / 255).sub_(mean).div_(std)
            tokens.append(self._model(pixel_values=pixels.to(self.dtype)).image_embeds)
        return F.normalize(torch.cat(tokens).float(), dim=-1)

    def save(self, folder: Path) -> dict[str, str]:
        return {"source": save_subfolder(folder, "clip-vision", self._model)}


class ClipTextEncoder(_ClipTower, TextEncoder):
    """Encodes a text as CLIP's 77 final states, unprojected and each at unit length. Longer texts are cut."""

    _side = "text"
    _class_name = "CLIPTextModel"
    length = 77

    @property
    def dim(self) -> int:
        return 1024 if self.config.source is None else int(self._settings.hidden_size)

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        states = self._model(input_ids=self.token_ids(texts).to(self.device)).last_hidden_state
        return F.normalize(states.float(), dim=-1)

    def token_ids(self, texts: Sequence[str]) -> Tensor:
        # OpenCLIP pads with 0, and the network was trained on the padding's states too.
        ids = torch.zeros(len(texts), self.length, dtype=torch.long)
        for row, text in zip(ids, texts, strict=True):
            clean = " ".join(html.unescape(html.unescape(import_extra("ftfy").fix_text(text))).split()).lower()
            tokens = self._tokenizer(clean, truncation=True, max_length=self.length)["input_ids"]
            row[: len(tokens)] = torch.tensor(tokens)
        return ids

    def save(self, folder: Path) -> dict[str, str]:
        return {"source": save_subfolder(folder, "clip-text", self._model, self._tokenizer)}

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load("CLIPTokenizer")


class SynchformerEncoder(VideoEncoder):
    """Encodes when things happen, as Synchformer's 8 tokens for each overlapping segment of 16 frames."""

    frame_format = FrameFormat(rate=25, size=synchformer.IMAGE_SIZE, crop=True)

    @property
    def identity(self) -> str:
        return f"synchformer:{weights_digest(self._network)}"

    @property
    def dim(self) -> int:
        return synchformer.PRESETS["synchformer"].width if self.config.source is None else self._network.shape.width

    def frame_count(self, duration_s: float) -> int:
        return max(SEGMENT_FRAMES, super().frame_count(duration_s) // SEGMENT_STRIDE * SEGMENT_STRIDE)

    def token_count(self, duration_s: float) -> int:
        return self.frame_count(duration_s) - SEGMENT_STRIDE

    @torch.no_grad()
    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        step = SEGMENT_STRIDE * max(1, batch_size // SEGMENT_FRAMES)
        starts = range(0, len(frames) - SEGMENT_FRAMES + 1, step)
        batches = (frames[None, start : start + step + SEGMENT_STRIDE].to(self.device) for start in starts)
        return torch.cat([self._network(batch / 127.5 - 1)[0] for batch in batches]).float()

    @torch.no_grad()
    def encode_clips(self, clips: Sequence[Tensor], *, batch_size: int = 16) -> Sequence[Tensor]:
        # Segments overlap, so the network sees each frame twice.
        if (together := min(len(clips), batch_size // (2 * len(clips[0])))) < 2:
            return super().encode_clips(clips, batch_size=batch_size)
        batches = torch.stack(list(clips)).split(together)
        return torch.cat([self._network(batch.to(self.device) / 127.5 - 1) for batch in batches]).float().unbind()

    def save(self, folder: Path) -> dict[str, str]:
        return {"source": write_weights(folder, "synchformer", self._network.state_dict())}

    @cached_property
    def _network(self) -> Synchformer:
        file = weights_file(self.config.source, *SYNCHFORMER_FILE)
        state = read_weights(file, prefix=synchformer.PREFIX).tensors
        width = size_of(state, f"{synchformer.PREFIX}norm.bias", 0)
        preset = preset_with(synchformer.PRESETS, f"{file} does not hold the weights of Synchformer.", width=width)
        return Synchformer.from_state_dict(state, preset=preset).to(self.device, self.dtype)
