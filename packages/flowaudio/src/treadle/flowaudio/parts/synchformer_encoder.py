"""MMAudio's encoder of when things happen in a video."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.flowaudio.loading.hub import SYNCHFORMER_FILE, weights_file
from treadle.flowaudio.networks import synchformer
from treadle.flowaudio.networks.synchformer import SEGMENT_FRAMES, SEGMENT_STRIDE, Synchformer
from treadle.flowaudio.networks.weights import preset_with, size_of
from treadle.flowaudio.parts.interfaces import FrameFormat, VideoEncoder, weights_digest, write_weights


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

    def save(self, folder: Path) -> dict[str, str]:
        return {"source": write_weights(folder, "synchformer", self._network.state_dict())}

    @cached_property
    def _network(self) -> Synchformer:
        file = weights_file(self.config.source, *SYNCHFORMER_FILE)
        state = read_weights(file, prefix=synchformer.PREFIX).tensors
        width = size_of(state, f"{synchformer.PREFIX}norm.bias", 0)
        preset = preset_with(synchformer.PRESETS, f"{file} does not hold the weights of Synchformer.", width=width)
        return Synchformer.from_state_dict(state, preset=preset).to(self.device, self.dtype)
