"""Putting a training run together from the loop, the callbacks and the checkpointer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.callbacks import EMA, Compile, GradClip, run_loggers
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Callback, Loader, Phase, Ranks, RunFolder, Trainer, freeze
from treadle.videotokenizer.loading.weights import is_custom
from treadle.videotokenizer.losses.adversarial import PatchDiscriminator
from treadle.videotokenizer.losses.flow import FlowEstimator
from treadle.videotokenizer.losses.perceptual import VGG16Features
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.interface import HALVES, Half
from treadle.videotokenizer.presets import preset, to_settings
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.training.callbacks import ExpandLossMask, GramShare, ReconstructionGrid, SkippedFiles
from treadle.videotokenizer.training.config import DEFAULT_MODEL, TrainConfig, architecture_of
from treadle.videotokenizer.training.corpus import Corpus
from treadle.videotokenizer.training.data import collate
from treadle.videotokenizer.training.exports import ExportCheckpoints, check_export_options, clear_unfinished_exports
from treadle.videotokenizer.training.idle_keys import warn_of_idle_keys
from treadle.videotokenizer.training.objective import DISCRIMINATOR, TokenizerObjective
from treadle.videotokenizer.training.optimizers import build_optimizer
from treadle.videotokenizer.training.results import TokenizerResults


def train(
    config: TrainConfig, *, flow_estimator: FlowEstimator | None = None, callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Train a tokenizer as `videotokenizer train` does. If `config.run_dir` holds a checkpoint, the run resumes.

    Args:
        config: The run's settings, such as `TrainConfig.from_arguments("data=videos", "steps=500")`.
        flow_estimator: The optical flow model for `losses.flow`, in place of the built-in Lucas-Kanade estimator. It
            takes two (n, 3, height, width) batches in [-1, 1]. It returns their (n, 2, height, width) flow, or a list
            that ends with the flow, as torchvision's RAFT does.
        callbacks: Callbacks to add to the built-in ones. The batches that they see are dicts. `video` is (batch, 3,
            frames, height, width) in [-1, 1]. `loss_mask` and `valid` have one channel, and `valid` is 0 on padding.
            `name` lists each sample's file.

    Returns:
        The contents of `summary.json`: the `step`, the validation scores `before` and `after` training, and the
        `skipped` files.
    """
    ranks, batch_size = Ranks(config.device), config.batch_size()
    with RunFolder(config, Checkpointer) as folder:
        saved = folder.saved_config()
        config = replace(config, run_dir=str(folder.path), **to_settings(_architecture(config, saved)))
        network_keys = ["model", "wan", "preset"] if is_custom(architecture_of(config)) else ["model", "wan"]
        folder.check_resume(config, fixed=[*network_keys, "optimizer.name", "freeze", "discriminator"])
        if saved:
            config = replace(config, optimizer=config.optimizer.resumed(saved.optimizer), tf32=saved.tf32)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            model = Tokenizer(architecture_of(config)) if saved or config.init_from is None else _pretrained(config)
            config = replace(config, **to_settings(model.config))
            model.checkpoint_activations(config.checkpoint_activations)
            # Freezing a half is meant to keep the latent space, so it takes in that half's side of the bottleneck.
            frozen_halves = [child for half in HALVES if half in config.freeze for child in _children_of(model, half)]
            freeze(model, [*config.freeze, *frozen_halves])
            objective = TokenizerObjective(config.losses, flow_estimator).to(ranks.device)
            check_export_options(config)
            corpus = Corpus(config, ranks, resuming=saved is not None)
            if config.init == "linear" and not (saved or config.init_from) and ranks.is_main:
                _start_linear(model, corpus)  # The trainer sends it to the other ranks.
            phases = _phases(config, model, objective)

        if ranks.is_main:
            warn_of_idle_keys(config, corpus)
            clear_unfinished_exports(config)
        names = [file.name for file in corpus.usable]
        skipped = SkippedFiles(names, corpus.skipped, config.clips.max_skipped, corpus.shard_samples)
        results = TokenizerResults(config, folder, model, corpus, skipped)
        exports = [ExportCheckpoints(config, results)] if config.export.formats else []
        trainer = Trainer.from_phases(
            model,
            phases,
            validation_step=objective.validation_step,
            validate_first=True,
            callbacks=[*_callbacks(config, model, corpus, objective, skipped), results, *exports, *callbacks],
            checkpointer=folder.checkpointer,
            shard=model.network._block_type if config.strategy == "fsdp" else None,
            **config.trainer_options(),
        )
        pad = partial(collate, size=config.clips.size)
        training = Loader(
            corpus.training_set, batch_size, shuffle=True, drop_last=True, workers=config.workers, collate_fn=pad
        )
        validation = Loader(corpus.validation_set, collate_fn=collate) if len(corpus.validation_set) else None
        folder.fit(trainer, training, validation)
    return results.summary(trainer.run.step)


def _architecture(config: TrainConfig, saved: TrainConfig | None) -> NetworkConfig:
    """Return the architecture that the config asks for. A resumed run that asks for none has its checkpoint's."""
    if config.wan and config.model != DEFAULT_MODEL:
        raise ValueError("The model.* keys describe a Cosmos network, but this is a Wan one. Leave them out.")
    asked = preset(config.preset) if config.preset else config.wan or config.model
    if section := _section_against(config, asked):
        raise ValueError(f"preset= replaces the {section}.* keys. Give one or the other.")
    return architecture_of(saved) if saved and asked == DEFAULT_MODEL else asked


def _section_against(config: TrainConfig, architecture: NetworkConfig) -> str | None:
    """Return the section of the config that describes another architecture than this, if one does."""
    if config.model not in (DEFAULT_MODEL, architecture):
        return "model"
    return None if config.wan in (None, architecture) else "wan"


def _pretrained(config: TrainConfig) -> Tokenizer:
    """Load `init_from`, ready to train."""
    assert config.init_from is not None
    model = Tokenizer.from_pretrained(config.init_from, preset=config.preset, device="cpu")
    if not all(hasattr(model, half) for half in HALVES):
        raise ValueError(f"{config.init_from} holds half a tokenizer. Training needs the encoder and the decoder.")
    if section := _section_against(config, model.config):
        raise ValueError(f"init_from sets the architecture, so leave out the {section}.* keys.")
    return model.train().requires_grad_(True)


def _start_linear(model: Tokenizer, corpus: Corpus) -> None:
    if (fit := getattr(model.network, "fit_linear_start", None)) is None:
        raise ValueError("This network has no linear start. Set init=random.")
    fit(corpus.calibration_clips())


def _children_of(model: Tokenizer, *halves: Half) -> list[str]:
    """Return the names of the children that hold the weights of these halves. A learned codebook belongs to both."""
    codebook = ["quantizer"] if model.quantizer is not None and list(model.quantizer.parameters()) else []
    return [child for half in halves for child in model.network._halves[half]] + codebook


def _phases(config: TrainConfig, model: Tokenizer, objective: TokenizerObjective) -> list[Phase]:
    parts = nn.ModuleList(model.children())
    optimizer, scheduler = build_optimizer(parts, config.optimizer, config.steps)
    phases = [Phase("tokenizer", parts, optimizer, objective.tokenizer_step, scheduler=scheduler)]
    if (start := config.losses.adversarial.first_step()) is not None:
        sizes = config.discriminator
        discriminator = PatchDiscriminator(channels=sizes.channels, layers=sizes.layers, video=model.config.is_video)
        model.add_module(DISCRIMINATOR, discriminator)
        milestones = [max(0, step - start) for step in config.optimizer.milestones]  # Its schedule begins at `start`.
        settings = replace(config.optimizer, name="adamw", lr=sizes.lr, betas=[0.5, 0.999], milestones=milestones)
        optimizer, scheduler = build_optimizer(discriminator, settings, max(0, config.steps - start))
        step = objective.discriminator_step
        phases.append(Phase(DISCRIMINATOR, discriminator, optimizer, step, scheduler=scheduler, start=start))
    return phases


def _callbacks(
    config: TrainConfig, model: Tokenizer, corpus: Corpus, objective: TokenizerObjective, skipped: SkippedFiles
) -> list[Callback]:
    callbacks: list[Callback] = [
        skipped,
        GradClip(config.optimizer.clip_norm or float("inf"), non_finite="raise" if config.debug else "skip"),
        EMA(config.ema.decay, modules=_children_of(model, *HALVES)),
        ReconstructionGrid(),
        *run_loggers(config),
    ]
    if corpus.may_have_masks:
        callbacks.insert(0, ExpandLossMask(config.losses.expand_mask))
    is_vgg = any(isinstance(module, VGG16Features) for module in objective.modules())
    if config.losses.gram.first_step() is not None and not is_vgg:
        callbacks.append(GramShare(config.losses))
    if config.compile is not None:
        modules: list[str | nn.Module] = [*HALVES, *objective.children()]
        if config.losses.adversarial.first_step() is not None:
            modules.append(DISCRIMINATOR)
        callbacks.append(Compile(modules, start=config.compile_after, backend=config.compile))
    return callbacks
