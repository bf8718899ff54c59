"""Putting a training run together from the loop, the callbacks and the checkpointer."""

import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from treadle.callbacks import EMA, GradClip, PostHocEMA, run_loggers
from treadle.checkpointing import Checkpointer
from treadle.flowaudio.data.dataset import DatasetOpener
from treadle.flowaudio.evaluation.embedders import load_embedder
from treadle.flowaudio.evaluation.evaluator import ClipSounds, Evaluator
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.parts.custom_codec import Codec
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.interfaces import FrozenCodec
from treadle.flowaudio.training.callbacks import PeriodicInference, Previews
from treadle.flowaudio.training.config import SNAPSHOTS_FOLDER, AugmentConfig, TrainConfig
from treadle.flowaudio.training.data import TrainingData, ValidationDataset, load_data
from treadle.flowaudio.training.objective import FlowObjective
from treadle.flowaudio.training.results import FlowResults, began_in_first_release
from treadle.flowaudio.training.start import build_network, card_so_far, record_parts, resolve_start
from treadle.flowaudio.training.unused_keys import unused_keys, without_shards
from treadle.trainloop import Callback, Loader, Ranks, RunFolder, Trainer, parameter_groups, schedule

log = logging.getLogger(__name__)
_CACHE = "cache"  # Inside the run folder: extracted features, and the real sounds that scores compare with.


def train(config: TrainConfig, *, callbacks: Sequence[Callback] = (), codec: Codec | None = None) -> dict[str, Any]:
    """Train or fine-tune a model, as `flowaudio train` does. If `config.run_dir` has a checkpoint, the run resumes.

    Args:
        config: The run's settings.
        callbacks: Callbacks to run after the recipe's own. Their `run.model` is the `FlowNetwork`.
        codec: A `Codec` of your own, which takes the place of the built-in codec in `config.model.codec`. Media in
            `config.data` is extracted with it. Pass the same codec to resume the run, and to load its model.

    Returns:
        The contents of the run's `summary.json`: among them the last `step`, the validation loss `before` and `after`
        training, and the files and clips that were `skipped`.
    """
    ranks, batch_size = Ranks(config.device), config.batch_size()
    with RunFolder(config, Checkpointer) as folder, ExitStack() as stack:
        config, trained = resolve_start(config, folder, codec)
        parts = FrozenParts.from_config(config.model, device=ranks.device, codec=codec)
        config, first_release = record_parts(config, parts), began_in_first_release(folder)
        opener = DatasetOpener(
            config.model, parts, ranks, folder.path / _CACHE, stack, config.frame_batch, first_release, config.shards
        )
        data = load_data(config, opener)
        if ranks.is_main:
            _warn_of_unused_keys(config, data, opener.cache)
        resumes = bool(folder.checkpointer.steps())
        network = build_network(config, parts, data, trained, resumes=resumes).to(ranks.device)
        frozen_codec = parts.codec
        card = trained.card if trained else card_so_far(folder)
        # The encoders and the starting model have done their work, and may be several gigabytes.
        del parts, opener, trained

        results = FlowResults(config, folder, data, card, codec, began_in_first_release=first_release)
        sampling = _sampling_callbacks(config, frozen_codec, data)
        ours = [results, *_ema_callbacks(config), *sampling, *run_loggers(config)]
        trainer = build_trainer(config, network, [*ours, *callbacks], folder)
        training = Loader(data.mix(config.global_batch), batch_size, shuffle=True, workers=config.workers)
        held_out = ValidationDataset(data.held_out, config.objective)
        validation = Loader(held_out, batch_size, workers=config.workers) if len(data.held_out) else None
        folder.fit(trainer, training, validation)
    return results.summary(trainer.run.step)


def build_trainer(
    config: TrainConfig, network: FlowNetwork, callbacks: Sequence[Callback], folder: RunFolder[TrainConfig]
) -> Trainer:
    """Return a trainer with the config's objective, optimizer, schedule and clipping."""
    settings = config.optimizer
    optimizer = torch.optim.AdamW(
        parameter_groups(network, weight_decay=settings.weight_decay, rates=settings.rates),
        lr=settings.lr,
        betas=(settings.betas[0], settings.betas[1]),
        eps=settings.eps,
        fused=True,
    )
    scheduler = schedule(optimizer, steps=config.steps, **settings.schedule_options())
    # The last joint block returns two of its inputs. FSDP warns of in-place changes to those, but there are none.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPJointBlock\) returned a view")
    augment = config.augment
    if config.model.codec.kind != "bands":  # Another codec's channels are not frequencies.
        augment = AugmentConfig(drop_words=augment.drop_words)
    objective = FlowObjective(config.objective, config.model.min_sigma, augment)
    compile = False if config.compile is None else {"backend": config.compile}
    clipping = GradClip(settings.clip_norm or math.inf, non_finite="raise" if config.debug else "skip")
    return Trainer(
        network,
        optimizer,
        objective.train_step,
        validation_step=objective.loss,
        scheduler=scheduler,
        callbacks=[clipping, *callbacks],
        checkpointer=folder.checkpointer,
        validate_first=True,
        compile=compile,
        compile_validation=compile,
        shard=[*network.joint_blocks, *network.fused_blocks] if config.strategy == "fsdp" else None,
        **config.trainer_options(),
    )


def _warn_of_unused_keys(config: TrainConfig, data: TrainingData, cache: Path) -> None:
    sets = (*data.sets, data.held_out)
    reasons = without_shards(file for clips in sets for file in clips.files.values())
    stores = [clips.store for clips in sets]
    if len({item.has_video for store in stores for item in store.items}) == 1:
        reasons["video_weight"] = "the clips are all of one kind"
    if not any(store.path.parent == cache and any(item.has_video for item in store.items) for store in stores):
        reasons["frame_batch"] = "no video is extracted"
    if not len(data.held_out):
        keys = ("validate_every", *(f"inference.{key}" for key in vars(config.inference) if key != "media"))
        reasons |= {key: "no clip is held out" for key in keys if key != "inference.every" or config.inference.every}
    for sentence in unused_keys(config, reasons).values():
        log.warning("%s", sentence)


def _ema_callbacks(config: TrainConfig) -> list[Callback]:
    # The network's buffers are constants, which averaging would only disturb by rounding.
    ema = config.ema
    callbacks: list[Callback] = [EMA(sigma_rel=ema.sigma_rel, average_buffers=False)]
    if ema.tracked:
        snapshots = PostHocEMA(
            Path(config.run_dir) / SNAPSHOTS_FOLDER,
            sigma_rels=ema.tracked,
            update_every=ema.update_every,
            snapshot_every=ema.snapshot_every,
            average_buffers=False,
        )
        callbacks.append(snapshots)
    return callbacks


def _sampling_callbacks(config: TrainConfig, codec: FrozenCodec, data: TrainingData) -> list[Callback]:
    folder, sampling, previews, scoring = Path(config.run_dir), config.sampling, config.previews, config.inference
    guidance = codec.default_guidance if sampling.guidance is None else sampling.guidance
    sampler = Sampler(guidance, sampling.steps, sampling.solver, config.model.min_sigma)
    sounds = ClipSounds(codec, sampler, config.model.duration_s, config.seed)
    callbacks: list[Callback] = []
    if previews.count:
        sets = {"train": data.sets[0].spread(previews.count), "val": data.held_out.spread(previews.count)}
        callbacks.append(Previews(previews.every, sounds, {name: clips for name, clips in sets.items() if len(clips)}))
    if scoring.every is not None and len(data.held_out):
        embedder = load_embedder(scoring.embedder, codec.device)
        evaluator = Evaluator(sounds, embedder, folder / _CACHE, config.batch_size(), scoring.videos)
        clips = data.held_out.spread(scoring.limit)
        callbacks.append(PeriodicInference(scoring.every, evaluator, clips, folder / "inference", keep=scoring.keep))
    return callbacks
