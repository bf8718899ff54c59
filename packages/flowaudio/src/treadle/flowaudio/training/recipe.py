"""Puts a training run together from the loop, the callbacks and the checkpointer."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from treadle.callbacks import EMA, GradClip, PostHocEMA, run_loggers
from treadle.checkpointing import Checkpointer
from treadle.flowaudio.data.sources import Sources
from treadle.flowaudio.evaluation.embedders import load_embedder
from treadle.flowaudio.evaluation.evaluator import Inference, Sounds
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.parts.frozen_parts import Parts
from treadle.flowaudio.parts.interfaces import Codec
from treadle.flowaudio.training.callbacks import PeriodicInference, Previews
from treadle.flowaudio.training.config import TrainConfig
from treadle.flowaudio.training.data import TrainingData, ValidationClips, load_data
from treadle.flowaudio.training.export import SNAPSHOTS
from treadle.flowaudio.training.objective import Objective
from treadle.flowaudio.training.results import Results
from treadle.flowaudio.training.start import build_network, resolve
from treadle.trainloop import Callback, Loader, Ranks, RunFolder, Trainer, parameter_groups, schedule

_CACHE = "cache"


def train(config: TrainConfig, *, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Do what `flowaudio train` does, and return what `summary.json` holds.

    Args:
        callbacks: Further callbacks. `run.model` is the `FlowNetwork`.
    """
    batch_size, ranks = config.batch_size(), Ranks(config.device)
    with RunFolder(config, Checkpointer) as folder:
        config, trained = resolve(config, folder)
        parts = Parts.from_config(config.model, device=ranks.device)
        data = load_data(config, Sources(config.model, parts, ranks, folder.path / _CACHE, config.frame_batch))
        network = build_network(config, parts, data, trained).to(ranks.device)
        codec = parts.codec
        del parts  # The encoders have done their work, and may be several gigabytes.

        results = Results(config, folder, data.key)
        ours = [results, *_averaging(config), *_sampling(config, codec, data), *run_loggers(config)]
        trainer = build_trainer(config, network, [*ours, *callbacks], folder)
        training = Loader(data.mix(config.global_batch), batch_size, shuffle=True, workers=config.workers)
        validation = Loader(ValidationClips(data.held_out, config.objective), batch_size, workers=config.workers)
        folder.fit(trainer, training, validation)
    return results.summary(trainer.run.step)


def build_trainer(
    config: TrainConfig,
    network: FlowNetwork,
    callbacks: Sequence[Callback],
    folder: RunFolder[TrainConfig],
) -> Trainer:
    """A trainer with the recipe's objective, optimizer, schedule and clipping."""
    settings = config.optimizer
    optimizer = torch.optim.AdamW(
        parameter_groups(network, weight_decay=settings.weight_decay, rates=settings.rates),
        lr=settings.lr,
        betas=(settings.betas[0], settings.betas[1]),
        eps=settings.eps,
        fused=True,
    )
    scheduler = schedule(optimizer, steps=config.steps, **settings.schedule_options())
    # The last joint block hands two streams on untouched. FSDP fears in-place changes to them, and there are none.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPJointBlock\) returned a view")
    objective = Objective(config.objective, config.model.min_sigma)
    compile = False if config.compile is None else {"backend": config.compile}
    clipping = GradClip(settings.clip_norm or math.inf, non_finite="raise" if config.debug else "skip")
    return Trainer(
        network,
        optimizer,
        objective.train_step,
        validation_step=objective.validation_step,
        scheduler=scheduler,
        callbacks=[clipping, *callbacks],
        checkpointer=folder.checkpointer,
        validate_first=True,
        compile=compile,
        compile_validation=compile,
        shard=[*network.joint_blocks, *network.fused_blocks] if config.strategy == "fsdp" else None,
        **config.trainer_options(),
    )


def _averaging(config: TrainConfig) -> list[Callback]:
    # The network's buffers are constants, which a blend of snapshots would only disturb.
    ema = config.ema
    callbacks: list[Callback] = [EMA(sigma_rel=ema.sigma_rel, average_buffers=False)]
    if ema.tracked:
        snapshots = PostHocEMA(
            Path(config.run_dir) / SNAPSHOTS,
            sigma_rels=ema.tracked,
            update_every=ema.update_every,
            snapshot_every=ema.snapshot_every,
            average_buffers=False,
        )
        callbacks.append(snapshots)
    return callbacks


def _sampling(config: TrainConfig, codec: Codec, data: TrainingData) -> list[Callback]:
    folder, sampling, previews, scoring = Path(config.run_dir), config.sampling, config.previews, config.inference
    guidance = codec.default_guidance if sampling.guidance is None else sampling.guidance
    sampler = Sampler(guidance, sampling.steps, sampling.solver, config.model.min_sigma)
    sounds = Sounds(codec, sampler, config.model.duration_s, config.seed)
    callbacks: list[Callback] = []
    if previews.count:
        sets = {"train": data.sets[0].spread(previews.count), "val": data.held_out.spread(previews.count)}
        callbacks.append(Previews(previews.every, sounds, sets))
    if scoring.every is not None:
        embedder = load_embedder(scoring.embedder, codec.device)
        inference = Inference(sounds, embedder, folder / _CACHE, config.batch_size(), scoring.videos)
        clips = data.held_out.spread(scoring.limit)
        callbacks.append(PeriodicInference(scoring.every, inference, clips, folder / "inference", keep=scoring.keep))
    return callbacks
