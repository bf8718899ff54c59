"""Each solver's distance from the converged solution, against its number of evaluations, on a trained model.

The argument is a run folder. If it does not exist, the default model is first trained there on the sample media.
"""

import sys
from pathlib import Path

import torch

from treadle.flowaudio import FlowAudio
from treadle.flowaudio.cli import main as flowaudio
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.parts.video_features import video_features
from treadle.videotokenizer.video import probe, sample_clips

RUN = "runs/flowaudio_solvers"
PROMPTS = ("a large cartoon rabbit", "a soft snare drum hit", "a bass drum", "a tabla")
EVALUATIONS = (6, 8, 10, 12, 16, 25, 50)


def trained_model(run=RUN):
    if not Path(run).exists() and flowaudio(["train", f"run_dir={run}", "steps=400"]):
        sys.exit(1)
    return FlowAudio.from_pretrained(run)


@torch.no_grad()
def main(model):
    parts, network, duration_s = model.parts, model.network, model.config.duration_s
    # The first prompt has its video, and the others none, as in training.
    [video] = video_features(probe(sample_clips() / "rabbit.mp4"), parts, [(1, duration_s)])
    clip, sync = (
        torch.stack([tokens] + [empty.expand_as(tokens)] * (len(PROMPTS) - 1))
        for tokens, empty in zip(video, (network.empty_clip_feat, network.empty_sync_feat), strict=True)
    )
    text = parts.text.encode(PROMPTS)
    shape = (len(PROMPTS), parts.codec.latent_count(duration_s), parts.codec.latent_dim)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(text.device)

    def solve(guidance, solver, steps=1):
        times = []
        sampler = Sampler(guidance, steps, solver, model.config.min_sigma)
        latents = sampler.sample(network, noise, clip=clip, sync=sync, text=text, on_time=times.append)
        return network.normalize(latents), len(times)

    for guidance in (parts.codec.default_guidance, 4.5):
        converged, _ = solve(guidance, "midpoint", 128)

        def distance(latents, converged=converged):
            return ((latents - converged).norm(dim=(1, 2)) / converged.norm(dim=(1, 2))).mean().item()

        print(f"\nGuidance {guidance}: mean relative distance over {len(PROMPTS)} sounds")
        print(f"{'evaluations':12}" + "".join(f"{count:8}" for count in EVALUATIONS))
        for solver, per_step in (("euler", 1), ("midpoint", 2), ("multistep", 1)):
            cells = (
                f"{distance(solve(guidance, solver, count // per_step)[0]):8.4f}" if count % per_step == 0 else " " * 8
                for count in EVALUATIONS
            )
            print(f"{solver:12}" + "".join(cells))
        latents, count = solve(guidance, "adaptive")
        print(f"{'adaptive':12}{distance(latents):8.5f} with {count} evaluations")


if __name__ == "__main__":
    main(trained_model(*sys.argv[1:]))
