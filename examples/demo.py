"""Trains both models on the sample media with their own commands, and shows what they learnt.

python examples/demo.py [FOLDER]
"""

import shlex
import subprocess
import sys
import time
from pathlib import Path

from treadle.videotokenizer.video import sample_clips

PROMPT = "a large cartoon rabbit climbs out of its burrow and stretches"


def command(name, *arguments):
    """Run a command, and return what it printed as its result."""
    arguments = [str(argument) for argument in arguments]
    print(f"\n$ {name} {shlex.join(arguments)}", file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, "-m", f"treadle.{name}", *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout.strip()


def main(folder="runs/demo"):
    began, folder, rabbit = time.monotonic(), Path(folder), sample_clips() / "rabbit.mp4"
    tokenizer, audio = folder / "tokenizer", folder / "audio"
    reconstruction, with_sound = folder / "reconstruction.mp4", folder / "with_sound.mp4"

    psnr = command("videotokenizer", "train", f"run_dir={tokenizer}", "steps=200")
    command("videotokenizer", "reconstruct", rabbit, "-o", reconstruction, "--side-by-side", "--model", tokenizer)
    loss = command("flowaudio", "train", f"run_dir={audio}", "steps=400")
    command("flowaudio", "generate", "--video", rabbit, "--prompt", PROMPT, "-o", with_sound, "--model", audio)

    print(f"\nThe video tokenizer\n{psnr}\n\nFlowaudio\n{loss}\n")
    print(f"Original beside reconstruction: {reconstruction.resolve()}")
    print(f"Video with generated sound:     {with_sound.resolve()}")
    print(
        f"Curves, video and audio:        {Path(sys.executable).with_name('tensorboard')} --logdir {folder.resolve()}"
    )
    print(f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
