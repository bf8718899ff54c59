"""Peak memory and time of the commands, on a clip and on one ten times as long.

Each command is a process of its own, so the figures include Python, torch, the model and the video codecs.
"""

import argparse
import subprocess
import sys
import tempfile

from _commands import measure

MAKE_INPUTS = """
import sys
import numpy as np
from treadle.videotokenizer import PRESETS, Architecture, Tokenizer, video
name, height, width, frames = sys.argv[1], *map(int, sys.argv[2:])
Tokenizer(PRESETS.get(name, Architecture())).save_pretrained("model")
pictures = video.probe(video.sample_clips() / "city.mp4").clip(size=(height, width))
for count in (frames, 10 * frames):
    with video.VideoWriter(f"{count}.mp4") as writer:
        writer.write(pictures[np.arange(count) % len(pictures)])
"""
COMMANDS = {
    "encode": "encode {0}.mp4 -o {0}.safetensors",
    "decode": "decode {0}.safetensors -o decoded.mp4",
    "reconstruct": "reconstruct {0}.mp4 -o reconstructed.mp4",
}
OPTIONS = ["--model=model", "--device=cpu"]
CASES = {"laptop": (360, 640), "CV8x8x8-720p": (256, 256), "wan2.1": (256, 256)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS), help="decode needs encode")
    parser.add_argument("--frames", type=int, default=17, help="the short clip's length")
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            setup = [sys.executable, "-c", MAKE_INPUTS, name, *map(str, (*CASES[name], args.frames))]
            subprocess.run(setup, cwd=folder, check=True)
            for command in args.commands:
                short, long = (
                    measure("videotokenizer", *COMMANDS[command].format(n).split(), *OPTIONS, folder=folder, threads=1)
                    for n in (args.frames, 10 * args.frames)
                )
                units = ("MB", "CPU s", "s")
                figures = (
                    f"{a:.0f} -> {b:.0f} {unit} (x{b / a:.2f})" for a, b, unit in zip(short, long, units, strict=True)
                )
                print(f"{name} {command}, {args.frames} -> {10 * args.frames} frames:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
