"""Telling the user of keys that were set, but do nothing for this model and data."""

import logging
from operator import attrgetter

from treadle.trainloop.config import load_config
from treadle.videotokenizer.training.config import READY_CONFIGS, TrainConfig, architecture_of
from treadle.videotokenizer.training.corpus import Corpus

log = logging.getLogger(__name__)


def warn_of_idle_keys(config: TrainConfig, corpus: Corpus) -> None:
    """Name each such key. Values that the defaults or a ready config hold are not the user's, and pass in silence."""
    idle, defaults = _idle_keys(config, corpus), TrainConfig()
    changed = [key for key in idle if attrgetter(key)(config) != attrgetter(key)(defaults)]
    if not changed:
        return
    ready = [load_config(TrainConfig, [name], ready=READY_CONFIGS) for name in ("scratch", "finetune")]
    for key in changed:
        if attrgetter(key)(config) not in map(attrgetter(key), ready):
            log.warning("%s does nothing, as %s.", key, idle[key])


def _idle_keys(config: TrainConfig, corpus: Corpus) -> dict[str, str]:
    """Return each key that has no effect on this run, with the reason."""
    model, export = architecture_of(config), config.export
    on = {name for name, term in config.losses.weights().items() if term.first_step() is not None}
    has_videos = bool(corpus.shard_samples) or any(file.video.frames > 1 for file in corpus.usable)
    has_stills = any(file.video.frames == 1 for file in corpus.usable)
    thins = bool(corpus.shard_samples) or any(file.is_thinned for file in corpus.usable)
    own_model = not (config.init_from or config.preset)
    cases = [
        (config.init_from, "init_from gives the weights", ["init"]),
        (config.val_data, "val_data gives the files to validate on", ["clips.held_out_files"]),
        (not len(corpus.validation_set), "nothing is validated", ["validate_every", "clips.held_out_frames"]),
        (not thins, "no video has more frames a second than that", ["clips.fps"]),
        (not has_videos, "the data has no videos", ["clips.held_out_frames", "clips.fps"]),
        (not (has_videos and has_stills), "the data does not mix videos and stills", ["clips.image_share"]),
        (corpus.trains_on_shards, "the stills of shards keep the share that they have", ["clips.image_share"]),
        (
            not corpus.shard_samples,
            "the data is not in tar shards",
            ["shards.window", "shards.cache_dir", "shards.cache_gb"],
        ),
        (not config.clips.resize_chance, "clips.resize_chance is 0", ["clips.max_shrink"]),
        (
            not (has_videos and model.is_video),
            "each sample is one frame",
            [
                "clips.frames",
                "clips.reverse",
                *(f"losses.{name}" for name in on & {"flow", "consistency"}),
            ],
        ),
        (not corpus.may_have_masks, "no file has a mask", ["losses.expand_mask"]),
        ("kl" in on and model.bottleneck != "vae", "the model is no VAE", ["losses.kl"]),
        (
            "quantizer" in on and model.bottleneck not in ("lfq", "vq"),
            "the bottleneck is neither lfq nor vq",
            ["losses.quantizer"],
        ),
        (not on & {"perceptual", "gram"}, "losses.perceptual and losses.gram are off", ["losses.backbone"]),
        ("consistency" not in on, "losses.consistency is off", ["losses.window_frames", "losses.window_step"]),
        (
            "adversarial" not in on,
            "losses.adversarial is off",
            ["discriminator.channels", "discriminator.layers", "discriminator.lr"],
        ),
        (True, "that loss has no weight", [f"losses.{name}.start" for name in config.losses.weights().keys() - on]),
        (not export.formats, "export.formats is empty", ["export.precision"]),
        (
            {"pt2", "jit"}.isdisjoint(export.formats),
            "export.formats has neither pt2 nor jit",
            ["export.shape", "export.device", "export.strict"],
        ),
        (
            own_model and not model.is_video,
            "the model is for images",
            ["model.temporal_compression", "model.legacy_mode"],
        ),
        (own_model and "fsq" not in model.bottleneck, "the bottleneck is no FSQ", ["model.levels"]),
        (own_model and model.bottleneck != "residual_fsq", "the bottleneck has no stages", ["model.num_quantizers"]),
        (own_model and model.bottleneck != "vq", "the bottleneck is not vq", ["model.codebook_size"]),
    ]
    return {key: reason for applies, reason, keys in cases if applies for key in sorted(keys)}
