from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle.flowaudio import flow_matching
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.training.augment import augmented
from treadle.flowaudio.training.config import AugmentConfig, ObjectiveConfig
from treadle.trainloop import Binned, StepResult

Batch = Mapping[str, Tensor]


@dataclass(frozen=True)
class FlowObjective:
    """The flow-matching loss on batches of stored clips. Neither method changes its batch."""

    config: ObjectiveConfig
    min_sigma: float
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def train_step(self, network: FlowNetwork, batch: Batch) -> StepResult:
        """Sample a latent, noise and a time for each item, drop some conditions for guidance, and return the loss."""
        mean, config = batch["mean"], self.config
        sampled = {
            "epsilon": torch.randn_like(mean),
            "noise": torch.randn_like(mean),
            "t": flow_matching.sample_times(len(mean), mean=config.t_mean, std=config.t_std, device=mean.device),
            "video_exist": batch["video_exist"] & (torch.rand(len(mean), device=mean.device) >= config.drop_video),
            "text_exist": batch["text_exist"] & (torch.rand(len(mean), device=mean.device) >= config.drop_text),
        }
        return self.loss(network, augmented(batch, self.augment) | sampled)

    def loss(self, network: FlowNetwork, batch: Batch) -> StepResult:
        """Return the loss of a batch that brings its own `epsilon` (which samples the latents), `noise` and `t`."""
        data, noise, t = network.normalize(batch["mean"] + batch["std"] * batch["epsilon"]), batch["noise"], batch["t"]
        conditions = {name: batch[name] for name in ("clip", "sync", "text", "video_exist", "text_exist")}
        velocity = network(flow_matching.interpolate(noise, data, t, min_sigma=self.min_sigma), t, **conditions)
        losses = flow_matching.loss(velocity, noise, data, min_sigma=self.min_sigma)
        return StepResult(losses.mean(), weight=len(losses), metrics={"loss_by_t": Binned(losses.detach(), t)})
