"""Where a run starts: its resolved config, and its first weights."""

import dataclasses
import logging
from pathlib import Path

import torch
from torch import nn

from treadle.checkpointing import ModelCard, read_model_card
from treadle.flowaudio.loading.sources import KIND, find_model_config
from treadle.flowaudio.lora import add_lora
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.model_config import absolute_if_local, is_custom, network_settings, with_paths
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.networks.flow_layers import GatedMLP
from treadle.flowaudio.parts.custom_codec import Codec, with_codec
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.training.config import ObjectiveConfig, TrainConfig
from treadle.flowaudio.training.data import TrainingData, latent_statistics
from treadle.trainloop import RunFolder, freeze

log = logging.getLogger(__name__)


def resolve_start(
    config: TrainConfig, folder: RunFolder[TrainConfig], codec: Codec | None
) -> tuple[TrainConfig, FlowAudio | None]:
    """Return the config as the run will use it, and the model to start from unless it is new or has a checkpoint."""
    saved = folder.saved_config()
    trained = None if saved or config.init_from is None else _starting_model(config.init_from, codec)
    trained_with = saved.model.trained_with if saved else {}
    model = dataclasses.replace(
        with_paths(with_codec(config.model, codec), absolute_if_local), trained_with=trained_with
    )
    config = dataclasses.replace(config, run_dir=str(folder.path), model=model)

    folder.check_resume(config, fixed=["model", "lora", "freeze"])
    for key, size in network_settings(trained.config).items() if trained else ():
        if getattr(model, key) != size:
            advice = "Leave out that key, or the config that sets it."
            raise ValueError(f"model.{key} is {getattr(model, key)}, but init_from has {size}. {advice}")
    if not saved and model.predicts == "data" and config.objective.t_mean == ObjectiveConfig.t_mean:
        log.warning(
            "This model predicts the data, and learns poorly with the default objective.t_mean. Name the ready config "
            "foley in the command, or set objective.t_mean=-2 objective.t_std=1.2."
        )
    if saved:
        optimizer = config.optimizer.resumed(saved.optimizer, "rates")
        config = dataclasses.replace(config, optimizer=optimizer, tf32=saved.tf32)
    return config, trained


def _starting_model(source: str, codec: Codec | None) -> FlowAudio:
    """Load the model of `init_from`. One with a built-in codec keeps that, so that it can be compared with `codec`."""
    takes_it = codec is not None and is_custom(find_model_config(source).codec)
    return FlowAudio.from_pretrained(source, device="cpu", codec=codec if takes_it else None)


def card_so_far(folder: RunFolder[TrainConfig]) -> ModelCard:
    """Return the model card of a run that is resumed, or of one that starts from scratch."""
    if (saved := folder.saved_config()) is None:
        return ModelCard()
    # A run that release 0.1.0 began has no card.
    unrecorded = ModelCard() if saved.init_from is None else ModelCard.of_unknown_weights(Path(saved.init_from))
    return read_model_card(folder.path, kind=KIND, default=unrecorded)


def record_parts(config: TrainConfig, parts: FrozenParts) -> TrainConfig:
    """Return the config with the digests of the parts. A resumed run must find the weights that it recorded."""
    for sentence in parts.changed_since(config.model).values():
        if not config.new_data:
            raise ValueError(f"{sentence} Put those back, or add new_data=true to go on with the new ones.")
        log.warning("%s The run goes on with the new ones.", sentence)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, trained_with=parts.local_digests()))


def build_network(
    config: TrainConfig, parts: FrozenParts, data: TrainingData, trained: FlowAudio | None, *, resumes: bool = False
) -> FlowNetwork:
    """Return the network to train: new or with the weights of `trained`, and frozen and adapted as the config says.

    If the run `resumes`, a checkpoint is about to give all the values, so none is measured.
    """
    torch.manual_seed(config.seed)
    network = FlowNetwork(parts.network_shape(config.model))
    if config.init == "pass_through" and trained is None:
        pass_latents_through(network)
    # A short prompt is a few tokens among padding, so their mean is small beside the embedding of the time.
    network.text_cond_proj.weight.data *= config.text_gain
    new_parts = [] if resumes else list(vars(parts))  # The roles whose features the network has not been trained on.
    if trained is not None:
        for sentence in trained.parts.changed_since(trained.config).values():
            log.warning("%s", sentence)
        new_parts = [role for role in new_parts if not _has_same_part(trained, parts, role)]
        if "codec" in new_parts and config.lora.rank is None:
            log.warning(
                "A key or a config sets another model.codec than init_from has, so the latents are learnt anew."
            )
        if new_parts and config.lora.rank is not None:
            raise ValueError(f"LoRA cannot adapt to another model.{new_parts[0]}. Fine-tune in full instead.")
        fresh, weights = network.state_dict(), trained.network.state_dict()
        unfit = [key for key in fresh if fresh[key].shape != weights[key].shape]
        if unfit:
            log.info("These weights of init_from do not fit the new parts, and start afresh: %s", ", ".join(unfit))
        network.load_state_dict({**weights, **{key: fresh[key] for key in unfit}})
    if "codec" in new_parts:
        # MMAudio takes the statistics from the videos alone, but a few videos do not speak for many sounds.
        mean, std = latent_statistics(data.sets, data.shares)
        if config.model.codec.kind == "mel":
            # Its first channel, the level, can vary 100 times as much as its last. If all are scaled to a variance of
            # 1, the noise that a small network fails to remove comes back as a flutter in level. Scales in proportion
            # to sqrt(std), under which the variances average 1, bring the least of it back.
            std = (std * std.mean()).sqrt()
        elif config.model.codec.kind == "bands":  # One scale for all, so that the loud bands count most in the loss.
            std = std.square().mean().sqrt()
        network.latent_mean.copy_(mean)
        network.latent_std.copy_(std)
    if "text" in new_parts:
        network.empty_string_feat.copy_(parts.text.encode([""])[0])

    freeze(network, config.freeze)
    if (rank := config.lora.rank) is not None:
        alpha = rank if config.lora.alpha is None else config.lora.alpha
        add_lora(network, rank=rank, alpha=alpha, targets=config.lora.targets)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ValueError("freeze leaves nothing to train.")
    return network


def _has_same_part(trained: FlowAudio, parts: FrozenParts, role: str) -> bool:
    """Return whether the part in `role` gives the features that `trained` learnt from, wherever its weights now lie."""
    old, new = getattr(trained.parts, role), getattr(parts, role)
    if role in trained.config.trained_with:
        return bool(old.config.kind == new.config.kind and new.features_digest == trained.config.trained_with[role])
    return bool(old.config == new.config or (old.config.kind == new.config.kind and old.identity == new.identity))


@torch.no_grad()
def pass_latents_through(network: FlowNetwork) -> None:
    """Start the latents' input projection close to a linear map of each latent alone.

    Much of a velocity is a multiple of the noisy latent. The projection has no skip connection, so from MMAudio's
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
