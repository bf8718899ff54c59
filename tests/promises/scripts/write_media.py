"""Writes a user's files: `videos/` without sound, and `media/` with sound and captions."""

from pathlib import Path

import torch

from treadle.flowaudio import Audio
from treadle.videotokenizer import video

RATE = 16_000
torch.manual_seed(0)
time_s = torch.arange(RATE // 2) / RATE
rabbit = video.probe(video.sample_clips() / "rabbit.mp4")
for index in range(3):
    with video.VideoWriter(f"videos/{index}.mp4", rate=24) as writer:
        writer.write(rabbit.clip(30 * index, 24, size=(32, 48)))
    bangs = 0.3 * torch.randn(RATE) * torch.exp(-10 * (time_s - 0.1 * index).abs()).repeat(2)
    video.add_sound(video.probe(f"videos/{index}.mp4"), f"media/bang{index}.mkv", bangs.numpy(), RATE)
    Path(f"media/bang{index}.txt").write_text("a bang")
    Audio(0.5 * torch.sin(2 * torch.pi * (300 + 100 * index) * time_s), RATE).save(f"media/tone{index}.wav")
    Path(f"media/tone{index}.txt").write_text(f"tone number {index}")
