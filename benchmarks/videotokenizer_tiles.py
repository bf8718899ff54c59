"""How far tiling moves a reconstruction of the sample clips from the plain one."""

import argparse

import torch

from treadle.videotokenizer import PRESETS, Tokenizer, video


def psnr(a, b):
    return float(10 * torch.log10(4 / (a.clamp(-1, 1) - b.clamp(-1, 1)).square().mean()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="anything that from_pretrained takes (default: tiny-CV, with random weights)")
    parser.add_argument("--tiles", nargs="+", type=int, default=[128, 256])
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = Tokenizer.from_pretrained(args.model) if args.model else Tokenizer(PRESETS["tiny-CV"]).eval()
    for path in video.find_media(video.sample_clips()):
        clip = video.to_tensor(video.probe(path).clip(0, 9))[None]
        plain = tokenizer.decode(tokenizer.encode(clip), shape=clip.shape).cpu()
        print(f"{path.name}, plain: {psnr(plain, clip):.1f} dB to the input")
        for tile in args.tiles:
            tiled = tokenizer.decode(tokenizer.encode(clip, tile=tile), shape=clip.shape, tile=tile).cpu()
            print(f"  tile={tile}: {psnr(tiled, clip):.1f} dB to the input, {psnr(tiled, plain):.1f} dB to plain")


if __name__ == "__main__":
    main()
