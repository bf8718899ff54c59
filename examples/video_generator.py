"""From a folder of videos to a generator: a set of latents, a small flow model, and a sampled video for each caption.

videotokenizer train run_dir=runs/first steps=200
python examples/video_generator.py runs/first [RUN_FOLDER] [STEPS]

The first argument is any continuous tokenizer. With two short videos to learn from, the model can only recall them.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from treadle.callbacks import GradClip, Progress
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Loader, Trainer, schedule
from treadle.videotokenizer import TokenDataset, TokenFile, Tokenizer, cli
from treadle.videotokenizer.video import sample_clips

CAPTIONS = {"rabbit": "a cartoon rabbit climbs out of its burrow", "city": "lit skyscrapers at night"}
FPS = 12


class Denoiser(nn.Module):
    """A transformer over 2×2 patches. From noisy latents, their time and a caption, it predicts the clean latents."""

    def __init__(self, shape, width=128):
        super().__init__()
        channels, frames, rows, columns = shape
        self.patch = nn.Conv3d(channels, width, (1, 2, 2), stride=(1, 2, 2))
        self.place = nn.Parameter(torch.randn(frames * (rows // 2) * (columns // 2), width))
        self.caption = nn.Embedding(len(CAPTIONS), width)  # A real model has a text encoder here.
        self.time = nn.Linear(1, width)
        layers = (
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0, batch_first=True, norm_first=True) for _ in range(3)
        )
        self.blocks = nn.Sequential(*layers, nn.LayerNorm(width))
        self.unpatch = nn.ConvTranspose3d(width, channels, (1, 2, 2), stride=(1, 2, 2))

    def forward(self, noisy, time, captions):
        numbers = torch.tensor([[*CAPTIONS.values()].index(text) for text in captions], device=noisy.device)
        condition = self.caption(numbers) + self.time(time.view(-1, 1))
        patches = self.patch(noisy)
        x = self.blocks(patches.flatten(2).mT + self.place + condition[:, None])
        return self.unpatch(x.mT.reshape(patches.shape))


@torch.no_grad()
def sample(model, caption, shape, device, steps=20):
    """Follow the flow from noise at time 0 to latents at time 1, by Euler's method."""
    x = torch.randn(1, *shape, device=device)
    for time in torch.arange(steps, device=device) / steps:
        velocity = (model(x, time, [caption]) - x) / (1 - time)
        x = x + velocity / steps
    return x


def videotokenizer(*arguments):
    """Run the command of that name."""
    if status := cli.main([str(argument) for argument in arguments]):
        sys.exit(status)


def main(tokenizer, folder="runs/video_generator", steps=1000):
    folder, steps = Path(folder), int(steps)
    folder.mkdir(parents=True, exist_ok=True)

    # 1. Encode the videos. A second run finds the set finished.
    table = folder / "captions.csv"
    table.write_text("file,caption\n" + "".join(f"{name},{text}\n" for name, text in CAPTIONS.items()))
    cutting = f"--short-side 96 --crop 96x128 --fps {FPS} --clip-frames 9 --stride 4".split()
    videotokenizer("encode", sample_clips(), "-o", folder / "set", "--model", tokenizer, "--captions", table, *cutting)
    dataset = TokenDataset(folder / "set")
    stats, shape = dataset.latent_stats, dataset[0]["tokens"].shape

    # 2. Train on its latents, normalised by the set's own statistics.
    def step(model, batch):
        clean = stats.normalize(batch["tokens"])
        time = torch.rand(len(clean), 1, 1, 1, 1, device=clean.device) ** 2  # Mostly near the noise, where it is hard.
        noisy = torch.lerp(torch.randn_like(clean), clean, time)
        return F.mse_loss(model(noisy, time, batch["caption"]), clean)

    torch.manual_seed(0)
    model = Denoiser(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    trainer = Trainer(
        model,
        optimizer,
        step,
        scheduler=schedule(optimizer, "cosine", warmup=10, steps=steps),
        callbacks=[GradClip(1.0), Progress()],
        checkpointer=Checkpointer(folder / "checkpoints"),
        checkpoint_every=200,
    )
    run = trainer.fit(Loader(dataset, batch_size=8, shuffle=True, drop_last=True), steps=steps)

    # 3. Sample, write token files, and decode them.
    torch.manual_seed(0)
    decoder = Tokenizer.from_pretrained(tokenizer)
    for name, caption in CAPTIONS.items():
        latents = stats.denormalize(sample(model.eval(), caption, shape, run.device))
        file = TokenFile.write(folder / f"{name}.safetensors", latents, decoder, rate=FPS)
        videotokenizer("decode", file.path, "-o", folder / f"{name}.mp4", "--model", tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
