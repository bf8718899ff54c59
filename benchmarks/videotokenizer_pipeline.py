"""Decoding with `as_diffusers()` beside diffusers' own VAE: time and peak memory, for a short clip and a long one.

Each decoding is a process of its own, with CV8x8x8 at full size and seeded weights. Both processes import diffusers.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time


def decode(kind, folder, frames):
    import torch
    from diffusers import AutoencoderKLCosmos

    from treadle.videotokenizer import PRESETS, LatentStats, Tokenizer
    from treadle.videotokenizer.export import export

    if kind == "export":
        model = Tokenizer(PRESETS["CV8x8x8-720p"])
        model.latent_stats = LatentStats([0] * 16, [1] * 16)
        return export(model, folder, formats=["diffusers"])
    if kind == "ours":
        vae = Tokenizer.from_pretrained(folder, device="cpu").as_diffusers()
    else:
        vae = AutoencoderKLCosmos.from_pretrained(folder)
    start = time.perf_counter()
    with torch.no_grad():
        vae.decode(torch.randn(1, 16, 1 + (frames - 1) // 8, 32, 32))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(f"{kind}, {frames} frames of 256x256: {time.perf_counter() - start:.1f} s, {peak_mb:.0f} MB", flush=True)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="+", default=[17, 121])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return decode(*args.child, *args.frames)
    with tempfile.TemporaryDirectory() as folder:
        for kind, frames in [("export", 0), *((kind, n) for n in args.frames for kind in ("ours", "diffusers"))]:
            subprocess.run([sys.executable, __file__, f"--frames={frames}", "--child", kind, folder], check=True)
    return None


if __name__ == "__main__":
    main()
