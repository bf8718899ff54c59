"""Each solver's distance from the converged solution, on trained models.

The arguments are run folders. With none, `foley` and `laptop` are first trained on the sample media.
"""

import sys
from pathlib import Path

import torch

from treadle.flowaudio import FlowAudio
from treadle.flowaudio.cli import main as flowaudio
from treadle.flowaudio.evaluation.distances import log_spectral_distance
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.parts.video_features import video_features
from treadle.videotokenizer.video import probe, sample_clips

PROMPTS = 4 * ("a large cartoon rabbit", "a snare drum", "a bass drum", "a tabla", "a cymbal", "a tom", "a bell", "")
SOLVERS = [("euler", 25), ("euler", 14), ("midpoint", 7), ("multistep", 14), ("corrector", 14), ("--fast", 14)]


def trained(config):
    run = Path("runs/flowaudio_solvers", config)
    if not (run / "model").exists() and flowaudio(["train", config, f"run_dir={run}"]):
        sys.exit(1)
    return run


@torch.no_grad()
def report(run):
    model = FlowAudio.from_pretrained(run)
    parts, network, duration_s = model.parts, model.network, model.config.duration_s
    # The rabbit has its video, and the others none, as in training.
    [video] = video_features(probe(sample_clips() / "rabbit.mp4"), parts, [(1, duration_s)])
    clip, sync = (
        torch.stack([tokens if "rabbit" in prompt else empty.expand_as(tokens) for prompt in PROMPTS])
        for tokens, empty in zip(video, (network.empty_clip_feat, network.empty_sync_feat), strict=True)
    )
    text = parts.text.encode(PROMPTS)
    shape = (len(PROMPTS), parts.codec.latent_count(duration_s), parts.codec.latent_dim)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(text.device)

    def solve(guidance, solver, steps):
        fast = solver == "--fast"
        sampler = Sampler.chosen(
            guidance, *((25, "euler") if fast else (steps, solver)), model.config.min_sigma, fast=fast
        )
        latents = sampler.sample(network, noise, clip=clip, sync=sync, text=text)
        return network.normalize(latents), parts.codec.decode(latents).cpu()

    for guidance in (parts.codec.default_guidance, 4.5):
        converged, converged_sounds = solve(guidance, "midpoint", 128)
        print(f"\n{run}, guidance {guidance}, {len(PROMPTS)} sounds\n{'':14}latents: mean  median  sound: mean dB")
        for solver, steps in SOLVERS:
            latents, sounds = solve(guidance, solver, steps)
            distances = (latents - converged).norm(dim=(1, 2)) / converged.norm(dim=(1, 2))
            pairs = zip(converged_sounds, sounds, strict=True)
            spectral = sum(log_spectral_distance(*pair, parts.codec.sample_rate) for pair in pairs) / len(PROMPTS)
            print(f"{solver:10}{steps:4}{distances.mean():13.4f}{distances.median():8.4f}{spectral:16.2f}")


if __name__ == "__main__":
    for folder in sys.argv[1:] or map(trained, ("foley", "laptop")):
        report(folder)
