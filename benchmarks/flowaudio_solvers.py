"""Each solver's distance from the converged solution, against its number of evaluations, on a trained model.

The argument is the working folder of flowaudio_quality.py, whose model is trained first if it is not there.
"""

import sys
from pathlib import Path

import torch
from composed_clips import DURATION_S, compose

from treadle.flowaudio import FlowAudio
from treadle.flowaudio.cli import main as flowaudio
from treadle.flowaudio.frames import video_features
from treadle.flowaudio.sampling import Sampler

CLIPS = 12
EVALUATIONS = (4, 6, 8, 10, 12, 16, 25, 50)


def trained_model(folder):
    if not (folder / "run").exists():
        compose(folder / "train", 600, seed=0)
        if flowaudio(["train", f"data={folder / 'train'}", f"run_dir={folder / 'run'}"]):
            sys.exit(1)
    return FlowAudio.from_pretrained(folder / "run")


def main(folder="runs/flowaudio_quality"):
    folder = Path(folder)
    model, rows = trained_model(folder), compose(folder / "solver_clips", CLIPS, seed=2)
    parts, network = model.parts, model.network
    videos = [
        next(video_features(folder / "solver_clips" / name, parts.clip, parts.sync, [(0, DURATION_S)])) for name in rows
    ]
    clip, sync = map(torch.stack, zip(*videos, strict=True))
    text = parts.text.encode([row["caption"] for row in rows.values()])
    shape = (CLIPS, parts.codec.latent_count(DURATION_S), parts.codec.latent_dim)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(text.device)

    def solve(guidance, solver, steps=1):
        times = []
        sampler = Sampler(guidance, steps, solver, model.config.min_sigma)
        latents = sampler.sample(network, noise, clip=clip, sync=sync, text=text, on_time=times.append)
        return network.normalize(latents), len(times)

    for guidance in (parts.codec.default_guidance, 4.5):
        converged, _ = solve(guidance, "midpoint", 200)

        def distance(latents, converged=converged):
            return ((latents - converged).norm(dim=(1, 2)) / converged.norm(dim=(1, 2))).mean().item()

        print(f"\nGuidance {guidance}: mean relative distance over {CLIPS} unseen clips")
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
    main(*sys.argv[1:])
