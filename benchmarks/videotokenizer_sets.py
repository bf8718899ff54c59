"""The time of making a set, beside the encoder's own on the same clips; and its memory, for ten times the clips.

The inputs are 720p H.264 files made of the sample clips, and the model is CV8x8x8 at full size with seeded weights.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _commands import measure

CUT = "--short-side 256 --crop 256x448 --fps 16 --clip-frames 33"
CLIPS_PER_FILE = 4
MAKE_INPUTS = """
import sys
import numpy as np
from treadle.videotokenizer import PRESETS, Tokenizer, video
Tokenizer(PRESETS["CV8x8x8-720p"]).save_pretrained("model")
pictures = video.probe(video.sample_clips() / "city.mp4").clip(size=(720, 1280))
for number in range(int(sys.argv[1])):
    with video.VideoWriter(f"videos/{number}.mp4", rate=25) as writer:
        writer.write(pictures[(number + np.arange(210)) % len(pictures)])
"""


def arguments(folder, files, device):
    listing = folder / f"{files}.txt"
    listing.write_text("".join(f"videos/{number}.mp4\n" for number in range(files)))
    shutil.rmtree(folder / "set", ignore_errors=True)
    return [
        "encode",
        str(listing),
        f"-o={folder / 'set'}",
        f"--model={folder / 'model'}",
        f"--device={device}",
        *CUT.split(),
    ]


def compare_time(folder, files, rounds, device):
    """The command runs in this process. So Python's start is not counted, but loading the model and probing are."""
    import torch

    from treadle.videotokenizer import Tokenizer, cli
    from treadle.videotokenizer.video import probe, to_tensor

    model, clips = Tokenizer.from_pretrained(folder / "model", device=device), files * CLIPS_PER_FILE
    clip = to_tensor(probe(folder / "videos/0.mp4").clip(0, 33, size=(256, 448)))[None].to(device)
    batch = clip.expand(1 if device == "cpu" else 8, -1, -1, -1, -1).contiguous()  # As the command batches them.

    def encoder_alone():
        for _ in range(0, clips, len(batch)):
            model.encode(batch).cpu()

    def whole_command():
        assert cli.main(arguments(folder, files, device)) == 0

    def timed(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    model.encode(batch)
    alone, whole = zip(*((timed(encoder_alone), timed(whole_command)) for _ in range(rounds)), strict=True)
    ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(alone, whole, strict=True))
    a, b = statistics.median(alone), statistics.median(whole)
    print(
        f"{clips} clips, {torch.get_num_threads()} threads: encoder {a:.1f} s, set {b:.1f} s, x{b / a:.2f} ({ratios})"
    )


def compare_memory(folder, files, device):
    few, many = (measure("videotokenizer", *arguments(folder, count, device)).peak_mb for count in (files, 10 * files))
    clips = files * CLIPS_PER_FILE
    print(f"{clips} -> {10 * clips} clips: {few:.0f} -> {many:.0f} MB (x{many / few:.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=("memory", "time"), default=("memory", "time"))
    parser.add_argument("--files", type=int, default=2, help=f"of {CLIPS_PER_FILE} clips each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), args.files * (10 if "memory" in args.measures else 1)
        subprocess.run([sys.executable, "-c", MAKE_INPUTS, str(files)], cwd=folder, check=True)
        if "memory" in args.measures:  # First, while this process has not imported torch.
            compare_memory(folder, args.files, args.device)
        if "time" in args.measures:
            compare_time(folder, args.files, args.rounds, args.device)


if __name__ == "__main__":
    main()
