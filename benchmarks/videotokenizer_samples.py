"""Train the default tokenizer on the sample clips, as the demo does; then see how far tiling moves its result."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from _commands import measure, pace

from treadle.videotokenizer import Tokenizer, video


def psnr(a, b):
    return float(10 * torch.log10(4 / (a.clamp(-1, 1) - b.clamp(-1, 1)).square().mean()))


def trained():
    for label, setting in (("read clip by clip", ["clips.cache_mb=0", "workers=1"]), ("kept in memory", [])):
        with tempfile.TemporaryDirectory() as folder:
            cost = measure("videotokenizer", "train", f"run_dir={folder}", "steps=200", *setting)
            print(f"200 steps, {label}: {cost.wall_s:.0f} s; {pace(Path(folder))}")
            summary, tokenizer = json.loads(Path(folder, "summary.json").read_text()), Tokenizer.from_pretrained(folder)
    for name, after in summary["after"]["files"].items():
        print(f"{name}, held-out frames: {summary['before']['files'][name]:.2f} dB before, {after:.2f} dB after")
    return tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="anything that from_pretrained takes (default: train one)")
    parser.add_argument("--tiles", nargs="+", type=int, default=[128, 256])
    args = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(args.model) if args.model else trained()
    for path in video.find_media(video.sample_clips()):
        clip = video.to_tensor(video.probe(path).clip(0, 9))[None]
        plain = tokenizer.decode(tokenizer.encode(clip), shape=clip.shape).cpu()
        print(f"{path.name}, plain: {psnr(plain, clip):.1f} dB to the input")
        for tile in args.tiles:
            tiled = tokenizer.decode(tokenizer.encode(clip, tile=tile), shape=clip.shape, tile=tile).cpu()
            print(f"  tile={tile}: {psnr(tiled, clip):.1f} dB to the input, {psnr(tiled, plain):.1f} dB to plain")


if __name__ == "__main__":
    main()
