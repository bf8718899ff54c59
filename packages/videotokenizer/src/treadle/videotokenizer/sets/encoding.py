"""Encoding one rank's shards."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, tee
from pathlib import Path

import torch
from torch import Tensor

from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.heap import return_free_pages
from treadle.videotokenizer.input_files import digest_of
from treadle.videotokenizer.kernels.memory import keeping_spares
from treadle.videotokenizer.networks.interface import Network
from treadle.videotokenizer.sets import shards
from treadle.videotokenizer.sets.cutting import Cutting
from treadle.videotokenizer.sets.plan import Clip, batches
from treadle.videotokenizer.sets.shards import EncodedClip
from treadle.videotokenizer.sets.workers import DecodedBatch, decode_ahead
from treadle.videotokenizer.tokens.chunks import join, passes
from treadle.videotokenizer.tokens.coding import CodingOptions, encode_chunks, encode_whole
from treadle.videotokenizer.video.decoding import Pixels

# The pixels of one pass, by default. Small clips fill it as a batch, and a large one goes through in chunks.
_PASS_PIXELS_ON_CPU, _PASS_PIXELS = 2**22, 2**25
_FEWEST_PASS_FRAMES = 8


@dataclass
class ShardEncoder:
    """Encodes clips, each from its own start. The last three options change the speed, and the tokens by rounding only.

    Attributes:
        failures: Why a file's clip could not be read, by the file's digest.
    """

    network: Network
    options: CodingOptions
    cutting: Cutting
    workers: int = 1
    batch_size: int | None = None
    chunk_frames: int | None = None
    failures: dict[str, str] = field(default_factory=dict, init=False)

    def write(self, folder: Path, recipe: str, planned: Iterable[list[Clip]], advance: Callable[[int], None]) -> None:
        """Write each planned shard into the set's folder. The workers read on into the next one meanwhile."""
        in_batches = (list(batches(shard, self.batch_size, self._pass_pixels)) for shard in planned)
        to_write, to_read = tee(in_batches)
        reading = decode_ahead((batch for shard in to_read for batch in shard), self.cutting, self.workers)
        with closing(reading), keeping_spares():
            for shard in to_write:
                keys = [clip.key for batch in shard for clip in batch]
                path = folder / shards.FOLDER / f"{digest_of([recipe, *keys])}.safetensors"
                clips = (clip for batch in islice(reading, len(shard)) for clip in self._encode(batch, advance))
                shards.write_shard(path, clips, recipe=recipe, at_most=len(keys))

    def _encode(self, batch: DecodedBatch, advance: Callable[[int], None]) -> Iterator[EncodedClip]:
        self.failures |= batch.failures
        if not batch.clips:
            return
        latents = self._latents(batch.pixels)
        tokens, latents = self.network._to_tokens(latents).cpu(), latents.cpu()
        for index, (clip, start_s) in enumerate(zip(batch.clips, batch.starts_s, strict=True)):
            if not latents[index].isfinite().all():
                raise FloatingPointError(f"The model's latents of {clip.source.name} are not finite. Has it diverged?")
            stats = TokenStats()
            stats.add_latents(latents[index : index + 1])
            yield EncodedClip(clip.key, start_s, tokens[index], stats)
        advance(len(batch.clips))
        if self._weight.is_cpu:
            return_free_pages()

    def _latents(self, pixels: Pixels) -> Tensor:
        weight, per_token = self._weight, self.network.config.frames_per_token
        video = torch.from_numpy(pixels).to(weight.device).permute(0, 4, 1, 2, 3)  # Bytes travel, not floats.
        frames = self.chunk_frames or max(_FEWEST_PASS_FRAMES, self._pass_pixels // video[:, 0, 0].numel())
        step = per_token * math.ceil(frames / per_token)
        chunks = (chunk.contiguous().float().div_(127.5).sub_(1).to(weight.dtype) for chunk in passes(video, step))
        if video.shape[2] <= min(1 + step, self.options.context_frames or math.inf):
            return encode_whole(self.network, next(chunks), self.options)  # Keeping a stream's state costs a tenth.
        return join(encode_chunks(self.network, chunks, self.options))

    @property
    def _weight(self) -> Tensor:
        return next(self.network.parameters())

    @property
    def _pass_pixels(self) -> int:
        return _PASS_PIXELS_ON_CPU if self._weight.is_cpu else _PASS_PIXELS
