"""MMAudio's flow network (arXiv 2412.15322): the velocity of sound latents, given time, video and text."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.kernels.prepared import with_prepared_layers
from treadle.flowaudio.networks import flow_layers as layers
from treadle.flowaudio.networks.flow_shape import NetworkShape
from treadle.flowaudio.networks.weights import build_with_weights, preset_named

_CONSTANTS = ("latent_rot", "clip_rot", "t_embed.freqs")  # In MMAudio's checkpoints, but computed here.
_LEAST_TIME_LEFT = 0.05  # Bounds the velocity of a network that predicts the data, at the end of the path.


PRESETS = {
    "small_16k": NetworkShape(1, 16_000, 20, 448, 7, 4, 8),
    "small_44k": NetworkShape(1, 44_100, 40, 448, 7, 4, 8),
    "medium_44k": NetworkShape(1, 44_100, 40, 896, 14, 4, 8),
    "large_44k": NetworkShape(1, 44_100, 40, 896, 14, 7, 14),
    "large_44k_v2": NetworkShape(2, 44_100, 40, 896, 14, 7, 14),
    "tiny_v1": NetworkShape(1, 16_000, 20, 32, 2, 2, 2, 24, 48, 28),
    "tiny_v2": NetworkShape(2, 44_100, 40, 36, 3, 2, 1, 24, 48, 28),
}


class Conditions(NamedTuple):
    """The video and text features as the blocks read them. They are computed once for all steps of a solver."""

    clip: Tensor  # (batch, clip tokens, width)
    text: Tensor  # (batch, text tokens, width)
    pooled: Tensor  # (batch, 1, width)
    sync: Tensor  # (rows, width): the sync tokens of all items
    sync_items: Tensor  # (rows,): the item that each row belongs to
    sync_rows: Tensor  # (batch, latents): the row that each latent reads
    latent_rotation: Tensor
    clip_rotation: Tensor

    def without_repeats(self) -> "Conditions":
        """Return these conditions with equal sync tokens stored once, which saves work: an absent video has only 8."""
        tagged = torch.cat([self.sync_items[:, None].float(), self.sync.float()], dim=1).cpu()
        rows, places = (tensor.to(self.sync.device) for tensor in tagged.unique(dim=0, return_inverse=True))
        return self._replace(
            sync=rows[:, 1:].to(self.sync), sync_items=rows[:, 0].long(), sync_rows=places[self.sync_rows]
        )

    @staticmethod
    def join(groups: Sequence["Conditions"]) -> "Conditions":
        """Concatenate several batches of conditions, whose sequences have the same lengths, into one batch."""
        items = accumulate((len(group.clip) for group in groups), initial=0)
        rows = accumulate((len(group.sync) for group in groups), initial=0)
        shifted = [
            group._replace(sync_items=group.sync_items + item, sync_rows=group.sync_rows + row)[:-2]
            for group, item, row in zip(groups, items, rows, strict=False)
        ]
        return Conditions._make([*map(torch.cat, zip(*shifted, strict=True)), *groups[0][-2:]])


Velocity = Callable[[Tensor, Tensor, Conditions], Tensor]  # `FlowNetwork.velocity`, or a faster form of it.


class FlowNetwork(nn.Module):
    """MMAudio's transformer, which predicts the velocity of noisy sound latents from the time, a video and a text.

    It works on normalised latents, which `normalize` and `denormalize` convert. A new network has MMAudio's
    initialisation. If you train it in a loop of your own, first fill in the three buffers below.

    Args:
        shape: The network's sizes.

    Attributes:
        latent_mean: The mean of each channel of the training latents, (1, 1, channels).
        latent_std: The standard deviation of each channel, (1, 1, channels).
        empty_string_feat: The text encoder's tokens for the empty string, (text_len, text_dim).
    """

    latent_mean: Tensor
    latent_std: Tensor
    empty_string_feat: Tensor

    def __init__(self, shape: NetworkShape):
        super().__init__()
        self.shape = shape
        width, v2 = shape.width, shape.version == 2

        def input_projection(inputs: int, kernel: int, mlp_kernel: int) -> nn.Sequential:
            activation = [nn.SiLU()] if v2 else [nn.SELU()] if kernel > 1 else []
            return nn.Sequential(
                layers.projection(inputs, width, kernel), *activation, layers.GatedMLP(width, mlp_kernel)
            )

        self.audio_input_proj = input_projection(shape.latent_dim, 7, 7)
        self.sync_input_proj = input_projection(shape.sync_dim, 7, 3)
        self.clip_input_proj = input_projection(shape.clip_dim, 1, 3)
        self.text_input_proj = input_projection(shape.text_dim, 1, 1)
        self.clip_cond_proj = nn.Linear(width, width)
        self.text_cond_proj = nn.Linear(width, width)
        self.global_cond_mlp = layers.GatedMLP(width, 1)
        self.t_embed = layers.TimeEmbedding(width, width, 10_000) if v2 else layers.TimeEmbedding(width, 256, 1)
        self.joint_blocks = nn.ModuleList(
            layers.JointBlock(width, shape.heads, last=i == shape.joint_blocks - 1) for i in range(shape.joint_blocks)
        )
        self.fused_blocks = nn.ModuleList(
            layers.ModulatedBlock(width, shape.heads, 3) for _ in range(shape.fused_blocks)
        )
        self.final_layer = layers.FinalLayer(width, shape.latent_dim)

        self.sync_pos_emb = nn.Parameter(torch.zeros(1, 1, 8, shape.sync_dim))
        self.empty_clip_feat = nn.Parameter(torch.zeros(1, shape.clip_dim))
        self.empty_sync_feat = nn.Parameter(torch.zeros(1, shape.sync_dim))
        self.register_buffer("empty_string_feat", torch.zeros(shape.text_len, shape.text_dim))
        self.register_buffer("latent_mean", torch.zeros(1, 1, shape.latent_dim))
        self.register_buffer("latent_std", torch.ones(1, 1, shape.latent_dim))
        if not self.latent_mean.is_meta:
            self._initialize()

    def _initialize(self) -> None:
        for name, layer in self.named_modules():
            if not isinstance(layer, nn.Linear) and name != "final_layer.conv":
                continue
            if "adaLN_modulation" in name or name == "final_layer.conv":
                nn.init.zeros_(layer.weight)
            elif name.startswith("t_embed"):
                nn.init.normal_(layer.weight, std=0.02)
            else:
                nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str | NetworkShape) -> "FlowNetwork":
        """Return a float32 network on the CPU, in eval mode, that holds the given weights.

        Args:
            state: A state dict with MMAudio's keys, with or without its constant buffers.
            preset: The name of one of MMAudio's five models, such as `"small_16k"`, or a `NetworkShape`.

        Raises:
            ValueError: The weights do not fit the preset. The message names the keys.
        """
        shape = preset_named(PRESETS, preset) if isinstance(preset, str) else preset
        return build_with_weights(
            lambda: cls(shape), {key: value for key, value in state.items() if key not in _CONSTANTS}
        )

    def normalize(self, latents: Tensor) -> Tensor:
        """Convert a codec's latents, (batch, latents, channels), into the units that the network works in."""
        return (latents - self.latent_mean) / self.latent_std

    def denormalize(self, latents: Tensor) -> Tensor:
        """Convert normalised latents, (batch, latents, channels), back into the codec's units."""
        return latents * self.latent_std + self.latent_mean

    def forward(
        self,
        latent: Tensor,
        t: Tensor,
        clip: Tensor | None = None,
        sync: Tensor | None = None,
        text: Tensor | None = None,
        *,
        video_exist: Tensor | None = None,
        text_exist: Tensor | None = None,
    ) -> Tensor:
        """Return the velocity at a point of the path from noise to data, shaped as `latent`.

        Args:
            latent: Noisy, normalised latents, (batch, latents, channels).
            t: The time of each item, (batch,), from 0 for noise to 1 for data.
            clip: Tokens of what the video shows, (batch, tokens, clip_dim). `None` stands for no video, and becomes as
                many empty tokens as MMAudio would use. With a custom codec, pass tensors and use `video_exist` instead.
            sync: Tokens of when things happen, (batch, tokens, sync_dim), or `None` for no video.
            text: Tokens of the prompt, (batch, tokens, text_dim), or `None` for the empty text.
            video_exist: Booleans, (batch,). An item that has `False` gets the empty `clip` and `sync` tokens.
            text_exist: Booleans, (batch,). An item that has `False` gets the empty text.
        """
        batch, length = latent.shape[:2]
        duration_s = length * (512 if self.shape.sample_rate == 16_000 else 1024) / self.shape.sample_rate
        clip = _or_empty(clip, video_exist, self.empty_clip_feat, batch, max(1, int(8 * duration_s)))
        sync = _or_empty(sync, video_exist, self.empty_sync_feat, batch, 8 * max(1, int(25 * duration_s) // 8 - 1))
        text = _or_empty(text, text_exist, self.empty_string_feat, batch, self.shape.text_len)
        return self.velocity(latent, t, self.prepare(length, clip, sync, text))

    def prepare(self, length: int, clip: Tensor, sync: Tensor, text: Tensor) -> Conditions:
        """Project the video and text tokens once, so that every step of a solver can pass them to `velocity`.

        Args:
            length: How many latents the sound has.
            clip: As for `forward`, but not `None`.
            sync: As for `forward`, but not `None`.
            text: As for `forward`, but not `None`.
        """
        device, dtype = clip.device, self.sync_pos_emb.dtype
        tokens = torch.arange(sync.shape[1], device=device)
        clip = self.clip_input_proj(clip.to(dtype))
        sync = self.sync_input_proj(sync.to(dtype) + self.sync_pos_emb[0, 0, tokens % 8])
        text = self.text_input_proj(text.to(dtype))
        pooled = self.global_cond_mlp(self.clip_cond_proj(clip.mean(1)) + self.text_cond_proj(text.mean(1)))
        # Each latent gets the index of its sync token, not a copy, so a block modulates once per token, not per latent.
        rows = F.interpolate(tokens.float()[None, None], size=length, mode="nearest-exact")[0, 0].long()
        items = torch.arange(len(sync), device=device)[:, None]
        sync_items, sync_rows = items.expand(-1, len(tokens)).flatten(), items * len(tokens) + rows
        head_width = self.shape.width // self.shape.heads
        latent_rotation = layers.rotations(length, head_width, 1.0, device)
        clip_rotation = layers.rotations(clip.shape[1], head_width, length / clip.shape[1], device)
        return Conditions(
            clip, text, pooled[:, None], sync.flatten(0, 1), sync_items, sync_rows, latent_rotation, clip_rotation
        )

    def velocity(self, latent: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
        """Return the velocity as `forward` does, for conditions that `prepare` has projected.

        Args:
            latent: Noisy, normalised latents, (batch, latents, channels). If the batch of `conditions` is a multiple of
                this one, as in classifier-free guidance, the latents are repeated to match.
            t: The time for each item of `conditions`.
            conditions: What `prepare` returned.
        """
        dtype = self.sync_pos_emb.dtype
        # `overall` conditions a whole item. `timed` adds each sync token to it, and so changes along the sound.
        overall = self.t_embed(t, dtype)[:, None] + conditions.pooled
        timed, rows = overall[:, 0].index_select(0, conditions.sync_items) + conditions.sync, conditions.sync_rows
        x = self.audio_input_proj(latent.to(dtype))
        if (branches := len(conditions.clip) // len(latent)) > 1:
            x, latent = x.repeat(branches, 1, 1), latent.repeat(branches, 1, 1)
        streams = (x, conditions.clip, conditions.text)
        for block in self.joint_blocks:
            streams = block(streams, overall, timed, rows, (conditions.latent_rotation, conditions.clip_rotation, None))
        x = streams[0]
        for block in self.fused_blocks:
            x = block(x, timed, rows, conditions.latent_rotation)
        # `overall` rather than `timed`: the published weights were trained so.
        out: Tensor = self.final_layer(x, overall)
        if self.shape.predicts == "data":  # Li and He, arXiv 2511.13720.
            return (out.float() - latent) / (1 - t.float()).clamp(min=_LEAST_TIME_LEFT)[:, None, None]
        return out


def fast_velocity(network: FlowNetwork) -> Velocity:
    """Return `network.velocity` for the weights as they are now, with the tuned CPU kernels where those are faster.

    The network itself is not changed. The kernels' own weights, 2 GiB at most, live as long as the result.
    """
    blocks = nn.ModuleList([network.fused_blocks, network.joint_blocks, network.audio_input_proj])
    plain = [each for each in blocks.modules() if type(each) is layers.SequenceConv or type(each) is nn.Linear]
    return with_prepared_layers(network, plain).velocity


def compiled_velocity(network: FlowNetwork) -> Velocity:
    """Return `network.velocity` compiled for fixed shapes. On CUDA it is replayed as a graph."""
    graphs = network.latent_mean.is_cuda
    compiled = torch.compile(network.velocity, dynamic=False, mode="reduce-overhead" if graphs else None)

    def velocity(latent: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()  # The sampler has copied the last output.
        return compiled(latent, t, conditions)

    return velocity


def _or_empty(features: Tensor | None, exist: Tensor | None, empty: Tensor, batch: int, tokens: int) -> Tensor:
    if features is None:
        return empty.expand(batch, tokens, -1)
    return features if exist is None else torch.where(exist[:, None, None], features, empty)
