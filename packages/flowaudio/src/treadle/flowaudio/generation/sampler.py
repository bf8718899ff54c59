import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.flowaudio.flow_matching import check_solver, guide, solve, target_velocity
from treadle.flowaudio.generation.request import check_fast, check_guidance
from treadle.flowaudio.networks.flow import Conditions, FlowNetwork, Velocity

# MMAudio's tolerances, 1e-7 and 1e-9, are below a network's rounding error even in float32.
_ADAPTIVE_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_GUIDED_UNTIL = 0.6  # For a network that predicts the data.
_FAST_SOLVER, _FAST_STEPS, _FAST_GUIDED_UNTIL = "corrector", 14, 0.55  # See docs/benchmarks/flowaudio.md.


@dataclass(frozen=True)
class Sampler:
    """Samples latents by following a network's velocity from noise. See `flow_matching.solve` for the solvers.

    Attributes:
        estimate_from: From this time on, guidance takes no second pass. Its last push is repeated, fading to nothing.
    """

    guidance: float = 4.5
    steps: int = 25
    solver: str = "euler"
    min_sigma: float = 0.0
    estimate_from: float = math.inf

    @classmethod
    def chosen(cls, guidance: float, steps: int, solver: str, min_sigma: float, *, fast: bool) -> Self:
        """Return the sampler for a user's options."""
        check_fast(fast, steps, solver)
        if fast:
            return cls(guidance, _FAST_STEPS, _FAST_SOLVER, min_sigma, _FAST_GUIDED_UNTIL)
        return cls(guidance, steps, solver, min_sigma)

    def __post_init__(self) -> None:
        check_guidance(self.guidance)
        check_solver(self.solver, self.steps)

    def _guidance_at(self, t: float, network: FlowNetwork) -> float:
        """Return the strength of guidance at a time.

        For a network that predicts the data, it fades out once the sound is decided. Later, that network's velocity
        magnifies any difference between the two branches, and the path becomes unstable.
        """
        if network.shape.predicts != "data":
            return self.guidance
        return 1 + (self.guidance - 1) * max(0.0, 1 - (t / _GUIDED_UNTIL) ** 2)

    @torch.no_grad()
    def sample(
        self,
        network: FlowNetwork,
        noise: Tensor,
        *,
        clip: Tensor,
        sync: Tensor,
        text: Tensor,
        negative: Tensor | None = None,
        known: tuple[Tensor, Tensor] | None = None,
        velocity: Velocity | None = None,
        on_time: Callable[[float], None] = lambda t: None,
    ) -> Tensor:
        """Return float32 latents for the codec (so not normalised), shaped as `noise`: (batch, latents, channels).

        Args:
            clip: (batch, tokens, dim), or (1, tokens, dim) for all items. So are `sync`, `text` and `negative`.
            negative: The text that guidance steers away from; by default the empty one.
            known: Latents shaped as the result, and how firmly each is held, (latents,): 1 keeps it exactly, 0 ignores
                it, and a share between mixes that much of its own velocity into the network's.
            velocity: A stand-in for `network.velocity`, such as a compiled one.
            on_time: Called with the time of each evaluation.
        """
        batch, length, _ = noise.shape

        def branch(*features: Tensor, video: bool) -> Conditions:
            count = max(map(len, features))
            prepared = network.prepare(length, *(tokens.expand(count, -1, -1) for tokens in features))
            return Conditions.join([prepared if video else prepared.without_repeats()] * (batch // count))

        branches = [branch(clip, sync, text, video=True)]
        if self.guidance != 1:
            no_clip = network.empty_clip_feat.expand(1, clip.shape[1], -1)
            no_sync = network.empty_sync_feat.expand(1, sync.shape[1], -1)
            no_text = network.empty_string_feat[None] if negative is None else negative
            branches.append(branch(no_clip, no_sync, no_text, video=False))
        conditions = Conditions.join(branches)
        predict = velocity or network.velocity
        if known is not None:
            # Known latents move along their own straight paths, so the network sees them as noisy as the rest.
            hold = known[1][:, None].float()
            kept_velocity = target_velocity(noise, network.normalize(known[0]), min_sigma=self.min_sigma)

        push, pushed_at = torch.zeros_like(noise), 0.0  # What guidance last added to the velocity, and when.

        def field(x: Tensor, t: float) -> Tensor:
            nonlocal push, pushed_at
            on_time(t)
            guidance = self._guidance_at(t, network)
            passes, given = (1, branches[0]) if guidance == 1 or t >= self.estimate_from else (2, conditions)
            out = predict(x, x.new_full((passes * batch,), t), given).to(torch.float32, copy=True)
            if passes == 2:
                guided = guide(out[:batch], out[batch:], guidance)
                out, push, pushed_at = guided, guided - out[:batch], t
            elif guidance != 1:
                out += push * ((1 - t) / (1 - pushed_at))
            return out if known is None else torch.lerp(out, kept_velocity, hold)

        tolerance = _ADAPTIVE_TOLERANCE[conditions.clip.dtype]
        end = 1.0 if self.solver == "adaptive" else 1 - self.min_sigma
        x = solve(field, noise.float(), solver=self.solver, steps=self.steps, end=end, rtol=tolerance, atol=tolerance)
        latents = network.denormalize(x)
        return latents if known is None else torch.where(hold == 1, known[0], latents)
