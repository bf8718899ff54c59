"""Trains both models on the sample media with their own commands, and shows what they learnt.

python examples/demo.py [FOLDER]
"""

import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from composed_clips import FPS, KINDS, UNSEEN, write_data, write_set
from PIL import Image, ImageDraw

from treadle.flowaudio import FlowAudio, draw_spectrogram, save_video
from treadle.videotokenizer.video import VideoWriter, probe, sample_clips


def command(name, *arguments):
    """Run a command, and return what it printed as its result."""
    arguments = [str(argument) for argument in arguments]
    print(f"\n$ {name} {shlex.join(arguments)}", file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, "-m", f"treadle.{name}", *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout.strip()


def sounds_for_prompts(model, folder):
    """Write a sound for each prompt, and return their spectrograms."""
    pictures = []
    for prompt, sound in zip(KINDS, model.generate(prompt=list(KINDS)), strict=True):
        sound.save(folder / f"{prompt.replace(' ', '_')}.wav")
        pictures.append(draw_spectrogram(sound, f'"{prompt}"'))
    return pictures


def sound_for_a_clip(model, folder):
    """Give an unseen clip a snare drum. Return the frame of each event as one picture, and the sound's spectrogram."""
    clips = write_set(folder / "composed/unseen", UNSEEN, clips=8, seed=1)
    row = max(clips, key=lambda row: len(row["times_s"]))
    video = probe(folder / "composed/unseen" / row["file"])
    sound = model.generate(video, "a snare drum")

    frames = [Image.fromarray(frame) for frame in video.clip(size=(256, 256))]
    for frame in frames:
        ImageDraw.Draw(frame).text((6, 4), "composed clip", "white", font_size=22)
    with VideoWriter(large := folder / "composed/silent.mp4", rate=FPS) as writer:
        writer.write(np.stack(frames))
    save_video(large, sound, folder / "composed_clip.mp4")

    spectrogram = draw_spectrogram(sound, '"a snare drum", for that clip')
    events = Image.new("RGB", spectrogram.size, "white")
    pen = ImageDraw.Draw(events)
    pen.text((20, 5), "The events of a composed clip that training never saw", "black", font_size=15)
    for index, time_s in enumerate(row["times_s"]):
        events.paste(frames[int(time_s * FPS) + 1].resize((140, 140)), (20 + 146 * index, 55))
        pen.text((20 + 146 * index, 200), f"{time_s:.2f} s", "black", font_size=15)
    return [events, spectrogram]


def in_two_columns(pictures):
    width, height = pictures[0].size
    sheet = Image.new("RGB", (2 * width, len(pictures) // 2 * height))
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % 2 * width, index // 2 * height))
    return sheet


def main(folder="runs/demo"):
    began, folder, rabbit = time.monotonic(), Path(folder), sample_clips() / "rabbit.mp4"
    tokenizer, audio, reconstruction = folder / "tokenizer", folder / "audio", folder / "reconstruction.mp4"

    psnr = command("videotokenizer", "train", f"run_dir={tokenizer}", "steps=200")
    command("videotokenizer", "reconstruct", rabbit, "-o", reconstruction, "--side-by-side", "--model", tokenizer)

    loss = command("flowaudio", "train", "foley", *write_data(folder / "composed"), f"run_dir={audio}")
    model = FlowAudio.from_pretrained(audio)
    pictures = [*sounds_for_prompts(model, folder / "sounds"), *sound_for_a_clip(model, folder)]
    in_two_columns(pictures).save(folder / "spectrograms.png")

    folder, programs = folder.resolve(), Path(sys.executable).parent
    print(f"\nThe video tokenizer\n{psnr}\n\nFlowaudio\n{loss}\n")
    print(f"Original beside reconstruction: {folder / reconstruction.name}")
    print(f"Sounds for four prompts:        {folder / 'sounds'}")
    print(f"A composed clip, with its hits: {folder / 'composed_clip.mp4'}")
    print(f"The spectrograms of both:       {folder / 'spectrograms.png'}")
    print(f"Curves, video and audio:        {programs / 'tensorboard'} --logdir {folder}")
    print(f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
