"""Which files make a model, in a folder or a hub repo."""

from collections.abc import Callable

OURS = ("config.json", "model.safetensors")
_DIFFUSERS = [
    (f"{folder}config.json", f"{folder}diffusion_pytorch_model.{suffix}")
    for folder in ("", "vae/")
    for suffix in ("safetensors", "bin")
]
EXPECTED = (
    "model.safetensors or diffusion_pytorch_model.safetensors with its config.json, "
    "autoencoder.jit, encoder.jit with decoder.jit, or model.pt"
)


def pick_files(has: Callable[[str], bool], part: str | None, *, ema: bool) -> tuple[str, ...] | None:
    """The first set of files that is complete. Halves come before the whole, as a half may be all that is wanted."""
    archives = [(f"{part}.jit",) if part else ("encoder.jit", "decoder.jit"), ("autoencoder.jit",)]
    checkpoints = [("model.pt",), ("latest_checkpoint.txt",), ("checkpoints/latest_checkpoint.txt",)]
    # Only a training checkpoint has weights that are not averaged.
    nvidia = [*archives, *checkpoints] if ema else [*checkpoints, *archives]
    return next((files for files in (OURS, *nvidia, *_DIFFUSERS) if all(map(has, files))), None)
