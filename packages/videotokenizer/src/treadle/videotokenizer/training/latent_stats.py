"""Measuring the statistics of a model's latents on the training data."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from treadle.trainloop import Loader, Ranks
from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.coding import CodingOptions, encode_whole
from treadle.videotokenizer.training.config import TrainConfig
from treadle.videotokenizer.training.corpus import Corpus
from treadle.videotokenizer.training.data import collate

_CLIPS = 128
_SAMPLES_BETWEEN = 1000  # Encoding a clip is about a sixth of training on it, so measuring adds about 2% at most.
_BATCH_PIXELS = 2**18


def is_due(config: TrainConfig, step: int) -> bool:
    """Tell whether a checkpoint at this step gets statistics. One that a preemption forces has no time to spare."""
    checkpoints = -(-_SAMPLES_BETWEEN // (config.global_batch * config.checkpoint_every))
    return step == config.steps or step % (checkpoints * config.checkpoint_every) == 0


def measure(model: Tokenizer, corpus: Corpus, config: TrainConfig, ranks: Ranks) -> LatentStats | None:
    """Return the statistics of a fixed sample of training clips, or None if they are not finite. Every rank calls it.

    The ranks share the clips. `model` is a plain copy on each, so they need not make the same calls, as under FSDP.
    """
    frames = config.clips.frames if model.config.is_video else 1
    batch_size = max(1, _BATCH_PIXELS // (frames * math.prod(config.clips.size)))
    own = TokenStats()
    for samples in Loader(corpus.even_sample(_CLIPS), batch_size, workers=config.workers, collate_fn=list):
        by_shape = defaultdict(list)  # Stills and small files are coded apart, so that nothing is padded.
        for sample in samples:
            if not sample.error:
                by_shape[sample.pixels.shape].append(sample)
        for alike in by_shape.values():
            video: Tensor = collate(alike)["video"].to(ranks.device)
            own.add_latents(encode_whole(model.network, video, CodingOptions()))
    total = TokenStats()
    for share in ranks.gather(own):
        total.merge(share)
    is_finite = total.positions and torch.as_tensor(total.squares).isfinite().all()
    return LatentStats(*map(tuple, total.mean_and_std())) if is_finite else None
