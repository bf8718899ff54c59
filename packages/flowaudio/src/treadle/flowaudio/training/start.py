"""Where a run starts: its resolved config, and its first weights."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from treadle.flowaudio import loading
from treadle.flowaudio.model_config import ModelConfig
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.networks.flow_layers import GatedMLP
from treadle.flowaudio.parts.frozen_parts import Parts
from treadle.flowaudio.training.config import TrainConfig
from treadle.flowaudio.training.data import TrainingData, half_whitening, latent_statistics
from treadle.flowaudio.training.lora import add_lora
from treadle.trainloop import RunFolder, freeze

log = logging.getLogger(__name__)

_SIZES = ("version", "width", "heads", "joint_blocks", "fused_blocks")
_ROLES = ("codec", "clip", "sync", "text")


class Trained(NamedTuple):
    config: ModelConfig
    network: FlowNetwork


def resolve(config: TrainConfig, folder: RunFolder[TrainConfig]) -> tuple[TrainConfig, Trained | None]:
    """Return the config as the run will use it, and the model to start from unless it is new or has a checkpoint."""
    saved = folder.saved_config()
    trained = None if saved or config.init_from is None else Trained(*loading.load(config.init_from, ema=True))
    model = loading.with_paths(config.model, lambda path: str(Path(path).absolute()) if Path(path).exists() else path)
    config = dataclasses.replace(config, run_dir=str(folder.path), model=model)

    folder.check_resume(config, fixed=["model", "lora", "freeze"])
    if trained and (changed := _differences(trained.config, model, _SIZES)):
        key = changed[0]
        raise ValueError(f"model.{key} is {getattr(model, key)}, but init_from has {getattr(trained.config, key)}.")
    if saved:
        config = dataclasses.replace(config, optimizer=config.optimizer.resumed(saved.optimizer, "rates"))
    return config, trained


def _differences(first: object, second: object, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if getattr(first, key) != getattr(second, key)]


def build_network(config: TrainConfig, parts: Parts, data: TrainingData, trained: Trained | None) -> FlowNetwork:
    """A network with the weights of `trained` where there are some, frozen and adapted as the config says."""
    torch.manual_seed(config.seed)
    network = FlowNetwork(parts.network_shape(config.model))
    if config.init == "pass_through" and trained is None:
        pass_latents_through(network)
    new_parts = list(_ROLES)
    if trained is not None:
        new_parts = _other_parts(trained.config, config.model, parts)
        if new_parts and config.lora.rank is not None:
            raise ValueError(f"LoRA cannot adapt to another model.{new_parts[0]}. Fine-tune in full instead.")
        fresh, weights = network.state_dict(), trained.network.state_dict()
        unfit = [key for key in fresh if fresh[key].shape != weights[key].shape]
        if unfit:
            log.info("These weights of init_from do not fit the new parts, and start afresh: %s", ", ".join(unfit))
        network.load_state_dict({**weights, **{key: fresh[key] for key in unfit}})
        trained.network.to("meta")  # It can be several gigabytes, and the caller still holds it.
    if "codec" in new_parts:
        # The recipe takes them from the videos, but a few videos do not speak for many sounds.
        mean, std = latent_statistics(data.sets)
        network.latent_mean.copy_(mean)
        network.latent_std.copy_(half_whitening(std) if config.model.codec.kind == "mel" else std)
    if "text" in new_parts:
        network.empty_string_feat.copy_(parts.text.encode([""])[0])

    freeze(network, config.freeze)
    if (rank := config.lora.rank) is not None:
        alpha = rank if config.lora.alpha is None else config.lora.alpha
        add_lora(network, rank=rank, alpha=alpha, targets=config.lora.targets)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ValueError("freeze leaves nothing to train.")
    return network


def _other_parts(old: ModelConfig, new: ModelConfig, parts: Parts) -> list[str]:
    """The roles whose part gives other features than before. The same weights in another place do not count."""
    before = Parts.from_config(old)
    return [
        role
        for role in _differences(old, new, _ROLES)
        if getattr(old, role).kind != getattr(new, role).kind
        or getattr(before, role).identity != getattr(parts, role).identity
    ]


@torch.no_grad()
def pass_latents_through(network: FlowNetwork) -> None:
    """Start the latents' input projection close to a linear map of each latent alone.

    Much of a velocity is a multiple of the noisy latent. The projection has no skip connection, so from the recipe's
    initialisation a short run spends most of its steps on learning to carry that through.
    """
    stem, mlp, width = network.audio_input_proj[0], network.audio_input_proj[-1], network.shape.width
    assert isinstance(stem, nn.Conv1d) and isinstance(mlp, GatedMLP)
    first, gate, value, out = (layer.get_parameter("weight") for layer in (stem, mlp.w1, mlp.w3, mlp.w2))
    for weight in (first, gate, value, out):
        weight.mul_(0.25)
    centre = first.shape[2] // 2
    first[:-1, :, centre] += nn.init.orthogonal_(torch.empty(width - 1, first.shape[1]))
    stem.get_parameter("bias")[-1] = 2.0  # A constant channel, which holds the gates open.
    gate[:, -1, centre] += 0.7
    value[: width - 1, :-1, centre] += torch.eye(width - 1)
    out[:, :width, centre] += torch.eye(width)
