"""Generating sound for clips from their stored features, and scoring it, on any number of ranks."""

import dataclasses
import functools
import hashlib
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.data import default_collate

from treadle.callbacks import progress_bar
from treadle.checkpointing import atomic_output
from treadle.flowaudio.data.dataset import FeatureDataset
from treadle.flowaudio.data.decoding import clip_samples
from treadle.flowaudio.data.groups import digest
from treadle.flowaudio.data.media import MediaFile, file_hash
from treadle.flowaudio.data.recording import Recording
from treadle.flowaudio.evaluation import distances, onsets, output_folder
from treadle.flowaudio.evaluation.embedders import Embedder, Embedding
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.memory import naming_out_of_memory
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.parts.interfaces import FrozenCodec
from treadle.flowaudio.sound.audio import Audio, without_clipping
from treadle.trainloop import Ranks

Scores = dict[str, Any]


@dataclass(frozen=True)
class ClipSounds:
    """Gives the generated and the real sound of a dataset's clips, each `duration_s` long."""

    codec: FrozenCodec
    sampler: Sampler
    duration_s: float
    seed: int = 0

    @torch.no_grad()
    def generated(self, network: FlowNetwork, clips: FeatureDataset) -> list[Audio]:
        """Generate the clips' sounds in one batch. A clip's noise depends only on the seed, its file and its start."""
        device = network.latent_mean.device
        batch = {name: x.to(device) for name, x in default_collate([clips[i] for i in range(len(clips))]).items()}
        seeds = [int(digest([self.seed, item.source, item.start_s])[:15], 16) for item in clips.items()]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        noise = torch.stack([torch.randn(clips.shapes["mean"], generator=each) for each in generators])
        video, text = batch["video_exist"][:, None, None], batch["text_exist"][:, None, None]
        latents = self.sampler.sample(
            network,
            noise.to(device),
            clip=torch.where(video, batch["clip"], network.empty_clip_feat),
            sync=torch.where(video, batch["sync"], network.empty_sync_feat),
            text=torch.where(text, batch["text"], network.empty_string_feat),
        )
        return [self._decoded(each) for each in latents]

    @torch.no_grad()
    def real(self, clips: FeatureDataset, index: int) -> Audio:
        """Return a clip's recording if its file is known, and otherwise its stored latents, decoded."""
        item = clips.item(index)
        if item.source not in clips.files:
            return self._decoded(clips.store.read(clips.rows[index], "mean"))
        self._checked_hash(clips, item.source)
        with self._recording(clips.files[item.source]) as recording:
            normalize = clips.store.normalized
            samples = clip_samples(recording, item.start_s, self.duration_s, self.codec, normalize=normalize)
        return self._trimmed(samples)

    def real_key(self, clips: FeatureDataset, index: int) -> str:
        """Return a hash of all that `real` depends on, whichever set the clip is in and wherever that lies."""
        item, codec = clips.item(index), self.codec
        if item.source in clips.files:
            sha256 = self._checked_hash(clips, item.source)
            return digest([sha256, item.start_s, self.duration_s, codec.sample_rate, clips.store.normalized])
        latents = hashlib.sha256(clips.store.read(clips.rows[index], "mean").numpy().data).hexdigest()
        return digest([latents, self.duration_s, codec.decoder_identity, str(codec.dtype)])

    def _checked_hash(self, clips: FeatureDataset, source: str) -> str | None:
        """Return the hash of a source file, with a warning if the store has another."""
        file = clips.files[source]
        sha256 = self._kept(file.path)[0] if isinstance(file.path, Path) else file.sha256()
        if clips.store.hashes.get(source) not in (None, sha256):
            warnings.warn(f"{file} has changed since its clips were extracted, and may not match them.", stacklevel=1)
        return sha256

    @contextmanager
    def _recording(self, file: MediaFile) -> Iterator[Recording]:
        with (file.sound or file).opened() as path:
            yield self._kept(path)[1] if path == file.path else Recording(path, self.codec.sample_rate)

    def _kept(self, path: Path) -> tuple[str | None, Recording]:
        status = path.stat()
        return _open_recording(path, self.codec.sample_rate, (status.st_size, status.st_ctime_ns))

    def _decoded(self, latents: Tensor) -> Audio:
        return without_clipping(self._trimmed(self.codec.decode(latents[None])[0]))

    def _trimmed(self, samples: Tensor) -> Audio:
        return Audio(samples[: round(self.duration_s * self.codec.sample_rate)].cpu(), self.codec.sample_rate)


@functools.lru_cache(maxsize=1)
def _open_recording(path: Path, sample_rate: int, version: tuple[int, int]) -> tuple[str | None, Recording]:
    """Return a file's hash and its sound. The last file is kept, because its clips are asked for one after another."""
    return file_hash(path), Recording(path, sample_rate)


class _ClipMeasures(NamedTuple):
    """What was measured of one clip. `features`, `logits` and `onsets` each hold (real, generated)."""

    features: Tensor
    logits: Tensor | None
    onsets: tuple[list[onsets.Onset], list[onsets.Onset]]
    offset_s: float | None
    spectral_distance: float


@dataclass(frozen=True)
class Evaluator:
    """Scores a network on a set of clips."""

    sounds: ClipSounds
    embedder: Embedder
    cache: Path  # The folder that keeps the real sounds and their embeddings from one call to the next.
    batch_size: int = 8
    videos: int = 4  # How many clips are also muxed into their videos.

    def __call__(
        self, network: FlowNetwork, clips: FeatureDataset, ranks: Ranks, output: Path | None, *, show: bool = False
    ) -> Scores:
        """Return the scores, and write the sounds to any `output`. Every rank must call it, and gets the same."""
        items = clips.items()
        names = output_folder.clip_names(items)
        muxed = [i for i, item in enumerate(items) if item.has_video and item.source in clips.files][: self.videos]
        measures: list[_ClipMeasures] = []
        shown = progress_bar("Generating", len(clips), show=show and ranks.is_main)
        with output_folder.shared_output(output, ranks) as folder, shown as advance:
            for first in range(0, len(clips), self.batch_size * ranks.world_size):
                mine = range(len(clips))[first + ranks.rank * self.batch_size :][: self.batch_size]
                batch = clips.only([clips.rows[i] for i in mine])
                sources = ", ".join(dict.fromkeys(item.source for item in batch.items()))
                with naming_out_of_memory(sources, "the batch size"):
                    sounds = self.sounds.generated(network, batch) if mine else []
                measured = []
                for index, generated in zip(mine, sounds, strict=True):
                    real, embedding = self._cached_real(clips, index)
                    measured.append(_measure(real, embedding, generated, self.embedder(generated)))
                    if folder is not None:
                        item = items[index]
                        with clips.files[item.source].opened() if index in muxed else nullcontext() as video:
                            output_folder.write_clip(folder, names[index], real, generated, video, item.start_s)
                for share in ranks.gather(measured):
                    measures += share
                    advance(len(share))
            scores: Scores = {
                "clips": len(clips),
                "reference": "recordings" if clips.files else "decoded latents",
                "embedder": self.embedder.name,
                **_score(measures),
                "skipped": [dataclasses.asdict(skip) for skip in clips.store.skipped],
            }
            if folder is not None and ranks.is_main:
                output_folder.write_tables(folder, names, items, scores)
        return scores

    def _cached_real(self, clips: FeatureDataset, index: int) -> tuple[Audio, Embedding]:
        key = digest([self.sounds.real_key(clips, index), self.embedder.identity])
        path = self.cache / "real" / key[:2] / f"{key}.safetensors"
        with suppress(FileNotFoundError, SafetensorError):  # A damaged file is made again.
            cached = safetensors.torch.load(path.read_bytes())
            audio = Audio(cached["samples"], self.sounds.codec.sample_rate)
            return audio, Embedding(cached["features"], cached.get("logits"))
        audio = self.sounds.real(clips, index)
        embedding = self.embedder(audio)
        arrays = {"samples": audio.samples, **embedding._asdict()}
        with atomic_output(path) as temporary:
            safetensors.torch.save_file(
                {name: x.contiguous() for name, x in arrays.items() if x is not None}, temporary
            )
        return audio, embedding


def _measure(real: Audio, real_embedding: Embedding, generated: Audio, embedding: Embedding) -> _ClipMeasures:
    envelopes = [onsets.onset_envelope(*audio) for audio in (real, generated)]
    logits = [each.logits for each in (real_embedding, embedding) if each.logits is not None]
    return _ClipMeasures(
        torch.stack([real_embedding.features, embedding.features]),
        torch.stack(logits) if logits else None,
        (onsets.find_onsets(envelopes[0]), onsets.find_onsets(envelopes[1])),
        onsets.envelope_offset_s(*envelopes),
        distances.log_spectral_distance(real.samples, generated.samples, real.sample_rate),
    )


def _score(measures: Sequence[_ClipMeasures]) -> dict[str, float | None]:
    """Return the scores by name. One that these clips or this embedder cannot give is None."""
    features = torch.stack([each.features for each in measures], dim=1)
    classified = [each.logits for each in measures if each.logits is not None]
    logits = torch.stack(classified, dim=1) if classified else None
    offsets = [abs(each.offset_s) for each in measures if each.offset_s is not None]
    return {
        "frechet_distance": distances.frechet_distance(*features) if len(measures) > 1 else None,
        "paired_kl": None if logits is None else distances.paired_kl(*logits),
        "inception_score": None if logits is None else distances.inception_score(logits[1]),
        **onsets.score_onsets([each.onsets for each in measures]),
        "onset_offset_s": statistics.fmean(offsets) if offsets else None,
        "log_spectral_distance_db": statistics.fmean(each.spectral_distance for each in measures),
    }
