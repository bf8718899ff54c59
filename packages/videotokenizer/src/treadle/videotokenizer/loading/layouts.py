"""Which files make a model, in a folder or a hub repo."""

from collections.abc import Callable

from treadle.videotokenizer.networks.interface import Half

MODEL_FOLDER_FILES = CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_DIFFUSERS = [
    (f"{folder}config.json", f"{folder}diffusion_pytorch_model.{suffix}")
    for folder in ("", "vae/")
    for suffix in ("safetensors", "bin")
]
EXPECTED = (
    "model.safetensors or diffusion_pytorch_model.safetensors with its config.json, "
    "autoencoder.jit, encoder.jit with decoder.jit, or model.pt"
)


def pick_files(has: Callable[[str], bool], half: Half | None, *, ema: bool) -> tuple[str, ...] | None:
    """Return the names of the first complete set of files, given a test of whether a file is there."""
    archives = [(f"{half}.jit",) if half else ("encoder.jit", "decoder.jit"), ("autoencoder.jit",)]
    checkpoints = [("model.pt",), ("latest_checkpoint.txt",), ("checkpoints/latest_checkpoint.txt",)]
    # Only a training checkpoint has weights that are not averaged.
    nvidia = [*archives, *checkpoints] if ema else [*checkpoints, *archives]
    return next((files for files in (MODEL_FOLDER_FILES, *nvidia, *_DIFFUSERS) if all(map(has, files))), None)
