"""Puts a training run together from the loop, the callbacks and the checkpointer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from treadle.callbacks import EMA, Compile, GradClip, JSONLines, Progress, TensorBoard, Throughput
from treadle.checkpointing import Checkpointer, list_steps
from treadle.trainloop import Callback, Loader, Phase, Ranks, Trainer, freeze
from treadle.trainloop.config import from_mapping, read_config
from treadle.videotokenizer.architecture import Architecture
from treadle.videotokenizer.networks.blocks import ResBlock
from treadle.videotokenizer.presets import preset
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.training.callbacks import ExpandLossMask, ReconstructionGrid, SkippedFiles
from treadle.videotokenizer.training.config import TrainConfig
from treadle.videotokenizer.training.corpus import Corpus
from treadle.videotokenizer.training.data import collate
from treadle.videotokenizer.training.linear_start import fit_linear_start
from treadle.videotokenizer.training.losses.adversarial import PatchDiscriminator
from treadle.videotokenizer.training.losses.flow import FlowEstimator
from treadle.videotokenizer.training.objective import DISCRIMINATOR, Objective
from treadle.videotokenizer.training.optimizers import build_optimizer
from treadle.videotokenizer.training.results import ExportCheckpoints, Results

log = logging.getLogger(__name__)


def train(
    config: TrainConfig, *, flow_estimator: FlowEstimator | None = None, callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Do what `videotokenizer train` does, and return what `summary.json` holds.

    Args:
        flow_estimator: Replaces Lucas-Kanade in the flow loss. It takes two (n, 3, height, width) batches in [-1, 1]
            and returns their (n, 2, height, width) flow, or a list whose last item is that.
        callbacks: Further callbacks. Batches are dicts with `video`, `loss_mask`, `valid` and `name`.
    """
    batch_size, ranks = config.batch_size(), Ranks(config.device)
    run_dir = Path(config.run_dir).expanduser()
    resuming = ranks.broadcast(bool(list_steps(run_dir / "checkpoints")))
    saved = None
    if resuming and (run_dir / "config.yaml").is_file():
        saved = from_mapping(TrainConfig, read_config(run_dir / "config.yaml"))
        config = _resumed(config, saved)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = _starting_model(config, saved.model if saved else None)
        config = replace(config, model=model.config, run_dir=str(run_dir))
        model.checkpoint_activations(config.checkpoint_activations)
        freeze(model, _frozen(config))
        objective = Objective(config.losses, flow_estimator).to(ranks.device)
        results = Results(config)
        exports = [ExportCheckpoints(config, results)] if config.export.formats else []
        corpus = Corpus.find(config, ranks)
        if config.init == "linear" and not (resuming or config.init_from) and ranks.is_main:
            fit_linear_start(model, corpus.calibration_clips())  # The trainer hands rank 0's weights to the others.
        phases = _phases(config, model, objective)

    with Checkpointer(run_dir / "checkpoints", keep_last=config.keep_last) as checkpointer:
        trainer = Trainer.from_phases(
            model,
            phases,
            validation_step=objective.validation_step,
            validate_first=True,
            callbacks=[*_callbacks(config, corpus, objective), results, *exports, *callbacks],
            checkpointer=checkpointer,
            shard=ResBlock if config.strategy == "fsdp" else None,
            **config.trainer_options(),
        )
        training = Loader(
            corpus.training_set(),
            batch_size,
            shuffle=True,
            drop_last=True,
            workers=config.workers,
            collate_fn=partial(collate, crop=config.clips.crop),
        )
        validation = Loader(corpus.validation_set(), collate_fn=collate) if corpus.validation else None
        run = trainer.fit(training, validation, steps=config.steps, new_data=config.new_data)
    if run.step > config.steps and ranks.is_main:
        log.warning("The run is at step %d, past steps=%d, so nothing was trained.", run.step, config.steps)
    return results.summary(run.step)


def _resumed(config: TrainConfig, saved: TrainConfig) -> TrainConfig:
    """Refuse what the checkpoint's optimizers cannot follow, and keep the settings that they restore."""
    fixed = {
        "optimizer.name": (saved.optimizer.name, config.optimizer.name),
        "freeze": (sorted(saved.freeze), sorted(config.freeze)),
        "discriminator": (saved.discriminator, config.discriminator),
    }
    if changed := [key for key, (old, new) in fixed.items() if old != new]:
        raise ValueError(
            f"{config.run_dir} has a checkpoint of a run with another {', '.join(changed)}. Go on with its own "
            "config.yaml, or choose a new run_dir and name this one as init_from."
        )
    return replace(config, optimizer=config.optimizer.resumed(saved.optimizer))


def _starting_model(config: TrainConfig, saved: Architecture | None) -> Tokenizer:
    asked = preset(config.preset) if config.preset else config.model
    if config.preset and config.model not in (Architecture(), asked):
        raise ValueError("preset= replaces the model.* keys. Give one or the other.")
    if saved is not None:
        if asked not in (saved, Architecture()):
            changed = [name for name, value in vars(asked).items() if value != getattr(saved, name)]
            raise ValueError(f"The run in {config.run_dir} has another model.{changed[0]}. Choose another run_dir.")
        return Tokenizer(saved)
    if config.init_from is None:
        return Tokenizer(asked)
    model = Tokenizer.from_pretrained(config.init_from, preset=config.preset, device="cpu")
    if not (hasattr(model, "encoder") and hasattr(model, "decoder")):
        raise ValueError(f"{config.init_from} holds half a tokenizer. Training needs the encoder and the decoder.")
    if asked not in (model.config, Architecture()):
        raise ValueError("init_from sets the architecture, so leave out the model.* keys.")
    return model.train().requires_grad_(True)


def _frozen(config: TrainConfig) -> list[str]:
    """Freezing a half is meant to keep the latent space, so it takes in that half's side of the bottleneck."""
    codebook = _codebook(config)
    more = {"encoder": ["quant_conv", *codebook], "decoder": ["post_quant_conv", *codebook]}
    return [*config.freeze, *(name for half in config.freeze for name in more.get(half, []))]


def _phases(config: TrainConfig, model: Tokenizer, objective: Objective) -> list[Phase]:
    parts = nn.ModuleList(model.children())
    optimizer, scheduler = build_optimizer(parts, config.optimizer, config.steps)
    phases = [Phase("tokenizer", parts, optimizer, objective.tokenizer_step, scheduler=scheduler)]
    if (start := config.losses.adversarial.first_step()) is not None:
        sizes = config.discriminator
        critic = PatchDiscriminator(channels=sizes.channels, layers=sizes.layers, video=model.config.is_video)
        model.add_module(DISCRIMINATOR, critic)
        milestones = [max(0, step - start) for step in config.optimizer.milestones]  # Its schedule begins at `start`.
        settings = replace(config.optimizer, name="adamw", lr=sizes.lr, betas=[0.5, 0.999], milestones=milestones)
        optimizer, scheduler = build_optimizer(critic, settings, max(0, config.steps - start))
        step = objective.discriminator_step
        phases.append(Phase(DISCRIMINATOR, critic, optimizer, step, scheduler=scheduler, start=start))
    return phases


def _callbacks(config: TrainConfig, corpus: Corpus, objective: Objective) -> list[Callback]:
    run_dir = Path(config.run_dir)
    callbacks: list[Callback] = [
        SkippedFiles(corpus.files, corpus.skipped, config.clips.max_skipped),
        GradClip(config.optimizer.clip_norm or float("inf"), non_finite="raise" if config.debug else "skip"),
        EMA(config.ema.decay, modules=["encoder", "quant_conv", "post_quant_conv", "decoder", *_codebook(config)]),
        ReconstructionGrid(),
        Throughput(),
        TensorBoard(run_dir / "tensorboard", config=config, strict=config.debug),
        JSONLines(run_dir / "metrics.jsonl"),
        Progress(),
    ]
    if corpus.has_masks:
        callbacks.insert(0, ExpandLossMask(config.losses.expand_mask))
    if config.compile is not None:
        modules: list[str | nn.Module] = ["encoder", "decoder", *objective.children()]
        if config.losses.adversarial.first_step() is not None:
            modules.append(DISCRIMINATOR)
        callbacks.append(Compile(modules, start=config.compile_after, backend=config.compile))
    return callbacks


def _codebook(config: TrainConfig) -> list[str]:
    return ["quantizer"] if config.model.bottleneck == "vq" else []
