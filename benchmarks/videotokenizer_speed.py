"""The tokenizer's speed beside diffusers' Cosmos and Wan VAEs, with the same weights, input and precision.

Runs on a GPU if there is one. They take turns, and each ratio is of median times. diffusers is never compiled.
"""

import argparse
import copy
import statistics
import tempfile
import time

import torch
from diffusers import AutoencoderKLCosmos, AutoencoderKLWan

from treadle.trainloop import choose_device
from treadle.videotokenizer import PRESETS, Architecture, LatentStats, Tokenizer
from treadle.videotokenizer.export import export


def pair(config, device, dtype):
    """Our model of this architecture with seeded weights, and diffusers' loaded from its export."""
    torch.manual_seed(0)
    ours, peer_class = Tokenizer(config), AutoencoderKLCosmos if isinstance(config, Architecture) else AutoencoderKLWan
    ours.latent_stats = LatentStats([0] * config.latent_channels, [1] * config.latent_channels)
    with tempfile.TemporaryDirectory() as folder:
        export(ours, folder, formats=["diffusers"])
        peer = peer_class.from_pretrained(folder)
    return ours.eval().to(device, dtype), torch.nn.Module.to(peer, device, dtype)


def race(label, ours, peer, device, rounds):
    """Time each of `ours`, by name, and the peer, after a warm-up. Each returns pixels, which are compared first."""

    def timed(function):
        getattr(torch, device.type).synchronize()
        start = time.perf_counter()
        pixels = function()
        getattr(torch, device.type).synchronize()
        return time.perf_counter() - start, pixels

    first = {function: timed(function) for function in (*ours.values(), peer)}
    times = {function: [] for function in first}
    for _ in range(rounds):
        for function, taken in times.items():
            taken.append(timed(function)[0])
    theirs, peer_s = first[peer][1].float(), statistics.median(times[peer])
    for name, function in ours.items():
        (first_s, mine), our_s = first[function], statistics.median(times[function])
        mine = mine.clamp(-1, 1) if theirs.abs().max() == 1 else mine  # diffusers' Wan clamps its pixels.
        error = float((mine.float() - theirs).abs().max() / theirs.abs().max())
        ratios = [b / a for a, b in zip(times[function], times[peer], strict=True)]
        print(
            f"{label}: {name} {our_s:.3f} s, diffusers {peer_s:.3f} s, {peer_s / our_s:.2f} times as fast "
            f"({min(ratios):.2f} to {max(ratios):.2f} by round); difference {error:.1e} of the largest value; "
            f"first call {first_s:.1f} s",
            flush=True,
        )


@torch.no_grad()
def coding(name, side, device, dtype, rounds, *, compiled):
    ours, peer = pair(PRESETS[name], device, dtype)
    clip = (torch.rand(1, 3, 17, side, side) * 2 - 1).to(device, dtype)
    models = {"ours": ours}
    if compiled:
        models["compiled"] = copy.deepcopy(ours)
        models["compiled"].compile()
    race(
        f"encode + decode, {name}, 17x{side}x{side}",
        {label: lambda model=model: model.decode(model.encode(clip)) for label, model in models.items()},
        lambda: peer.decode(peer.encode(clip).latent_dist.mode()).sample,
        device,
        rounds,
    )


def training(name, config, shape, device, dtype, rounds):
    """Forward, L1 loss, backward and AdamW, with float32 weights and autocast to `dtype`. VAEs decode their mean."""
    ours, peer = pair(config, device, torch.float32)
    clip = (torch.rand(shape) * 2 - 1).to(device)

    def stepper(model, reconstruct):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def step():
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                pixels = reconstruct()
            (pixels - clip).abs().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return pixels.detach()

        return step

    label = f"training step, {name}, batch {shape[0]} of {'x'.join(map(str, shape[2:]))}"
    ours_step, peer_step = stepper(ours, lambda: ours(clip).video), stepper(peer, lambda: peer(clip).sample)
    race(label, {"ours": ours_step}, peer_step, device, rounds)


def main():
    cases = ("coding", "laptop", "full", "wan-coding", "wan-training")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=(*cases, "wan2.2-coding"), default=cases)
    parser.add_argument("--compile", action="store_true", help="time a compiled copy of ours too, in coding")
    parser.add_argument("--side", type=int, default=256, help="of the clip; full-size models train on half of it")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    device, dtype = choose_device(args.device), {"fp32": torch.float32, "bf16": torch.bfloat16}[args.precision]
    torch.backends.cudnn.allow_tf32 = False  # Or "fp32" would mean less for convolutions than for matrix products.
    print(f"{device}, {args.precision}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for case, name in (("coding", "CV8x8x8-720p"), ("wan-coding", "wan2.1"), ("wan2.2-coding", "wan2.2")):
        if case in args.cases:
            coding(name, args.side, device, dtype, args.rounds, compiled=args.compile)
    crop = (1, 3, 9, args.side // 2, args.side // 2)
    if "laptop" in args.cases:
        training("laptop size", Architecture(), (2, 3, 13, 64, 64), device, dtype, 7 * args.rounds)
    if "full" in args.cases:
        training("CV8x8x8", PRESETS["CV8x8x8-720p"], crop, device, dtype, args.rounds)
    if "wan-training" in args.cases:
        training("wan2.1", PRESETS["wan2.1"], crop, device, dtype, args.rounds)


if __name__ == "__main__":
    main()
