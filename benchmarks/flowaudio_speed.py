"""Sampling, decoding and vocoding 8 s with `small_16k` at full size, against a plain implementation.

Both run on the same random weights, stage by stage in turn, and must agree to 1e-4. With a GPU it runs there,
and ours replays its step as a CUDA graph. `--fast` is timed in the same rounds. Then the 44.1 kHz VAE and vocoder run
beside those of diffusers.
"""

import argparse
import statistics
import time

import torch
from _flowaudio_plain import PlainDecoder, PlainFlow, PlainVocoder

from treadle.flowaudio import AudioVAE, FlowNetwork, Vocoder
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.networks import flow, vae, vocoder
from treadle.flowaudio.networks.flow import compiled_velocity, fast_velocity


def stand_in(build, device):
    """A model with random weights whose scales keep the signals near unit size."""
    with torch.device("meta"):
        model = build()
    model.to_empty(device=device).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("_std", "norm.weight")):
            tensor.fill_(1)
        else:
            fan_in = tensor[0].numel() if name.endswith("weight") else 100
            gain = 2 if name.startswith("ups.") else 1
            tensor.uniform_(-gain * fan_in**-0.5, gain * fan_in**-0.5)
    return model


def clocked(function, argument):
    torch.get_device_module(argument.device).synchronize()
    start = time.perf_counter()
    result = function(argument)
    torch.get_device_module(argument.device).synchronize()
    return result, time.perf_counter() - start


def compare(stages, first_input, rounds, warm_up):
    """Time each side of each stage in turn, and return the medians. The first two sides must agree.

    Each side goes on from its own output, so that a difference adds up over the stages.
    """
    seconds = {stage: {side: [] for side in sides} for stage, sides in stages.items()}
    for turn in range(warm_up + rounds):
        signals = {side: first_input for sides in stages.values() for side in sides}
        for stage, sides in stages.items():
            for side in sorted(sides, reverse=turn % 2 == 1):
                signals[side], elapsed = clocked(sides[side], signals[side])
                seconds[stage][side].append(elapsed)
            theirs, signal = (signals[side] for side in list(sides)[:2])
            if not (error := ((signal - theirs).abs().max() / theirs.abs().max()).item()) < 1e-4:
                raise SystemExit(f"After {stage}, the outputs differ by {error:.1e} of the largest value.")
    print(f"The waves differ by {error:.1e} of the peak; their standard deviation is {signal.std():.2f}.")
    return {
        stage: {side: statistics.median(times[warm_up:]) for side, times in sides.items()}
        for stage, sides in seconds.items()
    }


def show(stage, peer, theirs, ours):
    print(f"{stage:18} {peer} {theirs:7.3f} s   ours {ours:7.3f} s   {theirs / ours:.2f}x")


def beside_diffusers(device, rounds, warm_up):
    import diffusers

    decoder = stand_in(lambda: AudioVAE(vae.PRESETS["vae_44k"], encoder=False), device)
    bigvgan = stand_in(lambda: Vocoder(vocoder.PRESETS["vocoder_44k"]), device)
    their_vae, their_vocoder = diffusers.MMAudioVAE().to(device).eval(), diffusers.MMAudioVocoder().to(device).eval()
    unit_filters = {f"decoder.{key}": value for key, value in PlainDecoder(decoder.state_dict()).w.items()}
    their_vae.vae.load_state_dict(decoder.state_dict() | unit_filters, strict=False)
    their_vocoder.load_state_dict(bigvgan.state_dict(), strict=False)
    stages = {
        "decoding": {"diffusers": lambda latents: their_vae.decode(latents).sample, "ours": decoder.decode},
        "vocoding": {"diffusers": lambda mel: their_vocoder(mel).sample, "ours": bigvgan},
    }
    for stage, sides in compare(stages, torch.randn(1, 40, 345, device=device), rounds, warm_up).items():
        show(f"{stage}, 44.1 kHz", "diffusers", sides["diffusers"], sides["ours"])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-graph", action="store_true", help="on CUDA, do not compile the step into a graph")
    parser.add_argument("--no-diffusers", action="store_true", help="leave out the 44.1 kHz parts")
    args = parser.parse_args()
    device = torch.device(args.device)
    torch.backends.cudnn.allow_tf32 = False  # It rounds to 1e-3, which would hide a disagreement.
    torch.manual_seed(0)

    network = stand_in(lambda: FlowNetwork(flow.PRESETS["small_16k"]), device)
    decoder = stand_in(lambda: AudioVAE(vae.PRESETS["vae_16k"], encoder=False), device)
    bigvgan = stand_in(lambda: Vocoder(vocoder.PRESETS["vocoder_16k"]), device)
    plain_flow = PlainFlow(network.state_dict(), heads=7, joint_blocks=4, fused_blocks=8)
    shapes = {"clip": (1, 64, 1024), "sync": (1, 192, 768), "text": (1, 77, 1024)}
    features = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    graphed = compiled_velocity(network) if device.type == "cuda" and not args.no_graph else None

    def sampling(sampler):
        return lambda noise: sampler.sample(network, noise, **features, velocity=graphed or fast_velocity(network))

    stages = {
        "sampling": {
            "plain": lambda noise: plain_flow.sample(noise, **features, steps=args.steps),
            "ours": sampling(Sampler(steps=args.steps)),
            "fast": sampling(Sampler.chosen(4.5, 25, "euler", 0.0, fast=True)),
        },
        "decoding": {"plain": PlainDecoder(decoder.state_dict()), "ours": lambda latents: decoder.decode(latents.mT)},
        "vocoding": {"plain": PlainVocoder(bigvgan.state_dict(), vocoder.lowpass_filter().to(device)), "ours": bigvgan},
    }

    warm_up = int(device.type == "cuda")
    print(f"{device.type}, {torch.get_num_threads()} threads, {args.steps} steps, median of {args.rounds} rounds")
    seconds = compare(stages, torch.randn(1, 250, 20, device=device), args.rounds, warm_up)
    for stage, sides in seconds.items():
        show(stage, "plain", sides["plain"], sides["ours"])
    plain = sum(sides["plain"] for sides in seconds.values())
    show("together", "plain", plain, sum(sides["ours"] for sides in seconds.values()))
    show("together, --fast", "plain", plain, sum(sides.get("fast", sides["ours"]) for sides in seconds.values()))
    if not args.no_diffusers:
        beside_diffusers(device, args.rounds, warm_up)


if __name__ == "__main__":
    main()
