"""The baseline of flowaudio_speed.py: MMAudio's 16 kHz stack, written the plain way from its description.

Two network passes per guided step, a modulation per latent, and the vocoder's filters as strided and transposed
convolutions at twice the rate. As in the reference, conditions are projected and weights normalised only once.
"""

import math

import torch
import torch.nn.functional as F


class PlainFlow:
    def __init__(self, weights, heads, joint_blocks, fused_blocks):
        self.w, self.heads, self.joint_blocks, self.fused_blocks = weights, heads, joint_blocks, fused_blocks

    def layer(self, name, x):
        weight, bias = self.w[f"{name}.weight"], self.w.get(f"{name}.bias")
        if weight.ndim == 2:
            return F.linear(x, weight, bias)
        return F.conv1d(x.mT, weight, bias, padding=weight.shape[2] // 2).mT

    def mlp(self, name, x):
        return self.layer(f"{name}.w2", F.silu(self.layer(f"{name}.w1", x)) * self.layer(f"{name}.w3", x))

    def prepare(self, length, clip, sync, text):
        sync = sync + self.w["sync_pos_emb"][0].repeat(1, sync.shape[1] // 8, 1)
        sync = self.mlp("sync_input_proj.2", F.selu(self.layer("sync_input_proj.0", sync)))
        clip = self.mlp("clip_input_proj.1", self.layer("clip_input_proj.0", clip))
        text = self.mlp("text_input_proj.1", self.layer("text_input_proj.0", text))
        pooled = self.layer("clip_cond_proj", clip.mean(1)) + self.layer("text_cond_proj", text.mean(1))
        speeds = 10_000 ** -(torch.arange(32, device=clip.device) / 32)
        angles = [torch.linspace(0, length, n + 1).to(speeds)[:n, None] * speeds for n in (length, clip.shape[1])]
        turns = [(angle.cos(), angle.sin()) for angle in angles]
        return clip, F.interpolate(sync.mT, size=length, mode="nearest-exact").mT, text, pooled, turns

    def block(self, names, streams, conditions, turns):
        """One attention over all the streams. Those that have no MLP are returned as they came."""
        modulations, q, k, v = [], [], [], []
        for name, x, condition, turn in zip(names, streams, conditions, turns, strict=True):
            modulations.append(self.layer(f"{name}.adaLN_modulation.1", F.silu(condition)).split(x.shape[2], -1))
            qkv = self.layer(f"{name}.attn.qkv", modulated(x, *modulations[-1][:2]))
            qkv = qkv.unflatten(-1, (self.heads, -1, 3)).transpose(1, 2)
            q.append(turned(F.rms_norm(qkv[..., 0], (64,), self.w[f"{name}.attn.q_norm.weight"], 2**-23), turn))
            k.append(turned(F.rms_norm(qkv[..., 1], (64,), self.w[f"{name}.attn.k_norm.weight"], 2**-23), turn))
            v.append(qkv[..., 2])
        attended = F.scaled_dot_product_attention(*(torch.cat(parts, 2).contiguous() for parts in (q, k, v)))
        attended = attended.transpose(1, 2).flatten(2).split([x.shape[1] for x in streams], 1)
        results = []
        for name, x, a, m in zip(names, streams, attended, modulations, strict=True):
            if len(m) == 6:
                x = x + m[2] * self.layer(f"{name}.linear1", a)
                x = x + m[5] * self.mlp(f"{name}.ffn", modulated(x, m[3], m[4]))
            results.append(x)
        return results

    def velocity(self, x, t, conditions):
        clip, sync, text, pooled, turns = conditions
        angles = t * (1 / 10_000 ** (torch.arange(0, 256, 2, device=x.device) / 256))
        time = self.layer("t_embed.mlp.2", F.silu(self.layer("t_embed.mlp.0", torch.cat([angles.cos(), angles.sin()]))))
        g = (time + self.mlp("global_cond_mlp", pooled))[:, None]
        e, x = g + sync, self.mlp("audio_input_proj.2", F.selu(self.layer("audio_input_proj.0", x)))
        for i in range(self.joint_blocks):
            names = [f"joint_blocks.{i}.{stream}_block" for stream in ("latent", "clip", "text")]
            x, clip, text = self.block(names, [x, clip, text], [e, g, g], [*turns, None])
        for i in range(self.fused_blocks):
            [x] = self.block([f"fused_blocks.{i}"], [x], [e], turns[:1])
        shift, scale = self.layer("final_layer.adaLN_modulation.1", F.silu(g)).chunk(2, -1)
        return self.layer("final_layer.conv", modulated(x, shift, scale))

    def sample(self, x, clip, sync, text, steps, guidance=4.5):
        empty = [self.w[f"empty_{name}_feat"] for name in ("clip", "sync", "string")]
        given = self.prepare(x.shape[1], clip, sync, text)
        none = self.prepare(x.shape[1], *map(torch.Tensor.expand_as, empty, (clip, sync, text)))
        for step in range(steps):
            t = step / steps
            x = x + (guidance * self.velocity(x, t, given) + (1 - guidance) * self.velocity(x, t, none)) / steps
        return x * self.w["latent_std"] + self.w["latent_mean"]


def modulated(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def turned(x, turn):
    if turn is None:
        return x
    a, b, (cos, sin) = x[..., 0::2], x[..., 1::2], turn
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def unit(x, axes):
    return x / (1e-4 + x.square().mean(axes, keepdim=True).sqrt())


class PlainDecoder:
    def __init__(self, weights):
        self.w = {
            key.removeprefix("decoder."): unit(w, (1, 2)) / math.sqrt(w[0].numel()) if key.endswith("weight") else w
            for key, w in weights.items()
            if not key.startswith("encoder.")
        }

    def conv(self, name, x):
        return F.conv1d(x, self.w[f"{name}.weight"], padding="same")

    def block(self, name, x):
        x = unit(x, 1)
        branch = self.conv(f"{name}.conv2", F.silu(self.conv(f"{name}.conv1", F.silu(x) / 0.596)) / 0.596)
        skip = self.conv(f"{name}.nin_shortcut", x) if f"{name}.nin_shortcut.weight" in self.w else x
        return (0.7 * skip + 0.3 * branch) / math.sqrt(0.58)

    def __call__(self, latents):
        x = self.block("mid.block_1", self.conv("conv_in", latents.mT))
        qkv = self.conv("mid.attn_1.qkv", x)
        attended = F.scaled_dot_product_attention(*(unit(qkv[:, r::3], 1).mT for r in range(3))).mT
        x = (0.7 * x + 0.3 * self.conv("mid.attn_1.proj_out", attended)) / math.sqrt(0.58)
        x = self.block("mid.block_2", x).clamp(-256, 256)
        for level in (2, 1, 0):
            for i in range(3):
                x = self.block(f"up.{level}.block.{i}", x).clamp(-256, 256)
            if level == 1:
                x = self.conv("up.1.upsample.conv", F.interpolate(x, scale_factor=2))
        x = self.conv("conv_out", F.silu(x) / 0.596) * (1 + self.w["learnable_gain"])
        return x * self.w["data_std"] + self.w["data_mean"]


class PlainVocoder:
    def __init__(self, folded_weights, taps):
        self.w, self.taps = folded_weights, taps

    def conv(self, name, x, dilation=1):
        weight = self.w[f"{name}.weight"]
        return F.conv1d(x, weight, self.w[f"{name}.bias"], padding=weight.shape[2] // 2 * dilation, dilation=dilation)

    def activation(self, name, x):
        channels = x.shape[1]
        taps = self.taps.expand(channels, 1, 12)
        u = 2 * F.conv_transpose1d(F.pad(x, (5, 5), mode="replicate"), taps, stride=2, groups=channels)[..., 15:-15]
        alpha, beta = (self.w[f"{name}.act.{key}"].exp()[:, None] for key in ("alpha", "beta"))
        s = u + 1 / (beta + 1e-9) * torch.sin(u * alpha) ** 2
        return F.conv1d(F.pad(s, (5, 6), mode="replicate"), taps, stride=2, groups=channels)

    def resblock(self, name, x):
        for j, dilation in enumerate((1, 3, 5)):
            inner = self.conv(f"{name}.convs1.{j}", self.activation(f"{name}.activations.{2 * j}", x), dilation)
            x = x + self.conv(f"{name}.convs2.{j}", self.activation(f"{name}.activations.{2 * j + 1}", inner))
        return x

    def __call__(self, mel):
        x = self.conv("conv_pre", mel)
        for i, rate in enumerate((4, 4, 2, 2, 2, 2)):
            x = F.conv_transpose1d(x, self.w[f"ups.{i}.0.weight"], self.w[f"ups.{i}.0.bias"], rate, rate // 2)
            x = sum(self.resblock(f"resblocks.{3 * i + j}", x) for j in range(3)) / 3
        return self.conv("conv_post", self.activation("activation_post", x)).tanh()
