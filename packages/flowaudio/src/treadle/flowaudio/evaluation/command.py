"""The work of `flowaudio evaluate`."""

import argparse
import os
from pathlib import Path

from treadle.flowaudio.data.sources import Sources
from treadle.flowaudio.evaluation.embedders import load_embedder
from treadle.flowaudio.evaluation.inference import Inference, Scores, Sounds
from treadle.flowaudio.evaluation.outputs import check_nothing_added, check_output
from treadle.flowaudio.generate_command import load_model
from treadle.flowaudio.parts import Parts
from treadle.flowaudio.sampling import Sampler
from treadle.trainloop import Ranks


def evaluate(args: argparse.Namespace) -> Scores | None:
    """Return the scores on rank 0, and None on the others."""
    if not Path(args.folder).expanduser().is_dir():
        raise NotADirectoryError(f"{args.folder} is not a folder. Give a media folder or a store.")
    if args.output is not None:
        check_output(args.output)
        check_nothing_added(args.output)
    ranks = Ranks(args.device)
    model = load_model(args)
    config, parts = model.config, model.parts
    guidance = parts.codec.default_guidance if args.guidance is None else args.guidance
    sounds = Sounds(
        parts.codec, Sampler(guidance, args.steps, args.solver, config.min_sigma), config.duration_s, args.seed
    )
    embedder = load_embedder(args.embedder, ranks.device)

    cache = args.cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle")
    # Stores are made and checked in float32. In 16 bits the parts give other features, and may have other identities.
    exact = parts if args.precision == "fp32" else Parts.from_config(config, device=ranks.device)
    sources = Sources(config, exact, ranks, cache, args.frame_batch)
    clips = sources.open(args.folder, normalize=False, captions=args.captions, media=args.media)
    inference = Inference(sounds, embedder, cache, batch_size=args.batch_size, videos=max(0, args.videos))
    scores = inference(model.network, clips.spread(args.limit), ranks, args.output, show=True)
    return scores if ranks.is_main else None
