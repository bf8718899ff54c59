"""Writing one export, whole or not at all."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpointing import ModelCard, atomic_output, is_model_folder
from treadle.trainloop import choose_device
from treadle.videotokenizer.export.programs import PROGRAMS, write_programs
from treadle.videotokenizer.loading import diffusers
from treadle.videotokenizer.loading.cards import described
from treadle.videotokenizer.loading.model_folder import CONFIG_FILE, MODEL_FOLDER_FILES, check_outside_runs
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.interface import HALVES
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.tensor_files import metadata_or_none
from treadle.videotokenizer.video import MAX_PIXELS

DEFAULT_FORMATS = ("folder", "pt2", "jit")
FORMATS = (*DEFAULT_FORMATS, "diffusers")
_PROGRAM_FORMATS = {"pt2", "jit"}
_PROGRAM_FILES = {f"{name}.{suffix}" for name in PROGRAMS for suffix in _PROGRAM_FORMATS}
_MAX_VALUES = 2**40  # Of the programs' input, which then takes terabytes.


def export(
    tokenizer: Tokenizer,
    folder: str | os.PathLike[str],
    *,
    weights: Mapping[str, Tensor] | None = None,
    formats: Collection[str] = DEFAULT_FORMATS,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    strict: bool = True,
) -> None:
    """Export a tokenizer as a model folder, a diffusers VAE, or programs that run with torch alone.

    The export works on a copy, so `tokenizer` may be in training. Each program is read back and compared with the eager
    model, and the folder appears only if all of them match.

    Args:
        tokenizer: The model to export. It needs both its encoder and its decoder.
        folder: A new folder, or an earlier export, which is replaced.
        weights: A state dict to export in place of the tokenizer's own, such as its EMA weights. The tokenizer's latent
            statistics are included only if the encoder's weights are the same.
        formats: What to write. "folder" is a model folder for `Tokenizer.from_pretrained`. "pt2" gives `torch.export`
            programs, and "jit" gives TorchScript programs. "diffusers" is a folder for `AutoencoderKLCosmos` or
            `AutoencoderKLWan`, and cannot be combined with "folder".
        shape: The shape of the pixels that the programs take. It must fill whole tokens, because programs do not pad.
            The default is (1, 3, 17, 256, 256), or (1, 3, 256, 256) for an image model.
        dtype: The dtype of the weights, and of the programs' pixels and latents.
        device: The device that the programs are traced for.
        strict: Passed to `torch.export.export` and `torch.jit.trace`.

    Raises:
        FileExistsError: If `folder` holds anything but an earlier export.
        ValueError: If a program differs from the model, or diffusers has no class that can hold the model.
    """
    folder = Path(folder).expanduser()
    shape = checked_shape(tokenizer.config, formats, shape)
    check_replaceable(folder, formats)
    if not dtype.is_floating_point:
        raise ValueError(f"dtype is {dtype}; weights need a floating-point one.")
    if weights is None and not all(hasattr(tokenizer, half) for half in HALVES):
        raise ValueError("This is half a tokenizer. An export needs the encoder and the decoder.")
    place = choose_device(device)
    model = Tokenizer.from_state_dict(tokenizer.state_dict() if weights is None else weights, preset=tokenizer.config)
    model.latent_stats, model.card = tokenizer._stats_of(model.state_dict()), tokenizer.card
    model.requires_grad_(False).to(place, dtype)
    with atomic_output(folder, replace_folder=True) as temporary:
        if "folder" in formats:
            model.save_pretrained(temporary)
        temporary.mkdir(exist_ok=True)
        if "diffusers" in formats:
            diffusers.write(temporary, model.config, model.state_dict(), model.latent_stats)
            card = described(model.card.for_weights(model.state_dict()), model.config)
            card.write_json(temporary)
            card.write_readme(temporary)
        if _PROGRAM_FORMATS.intersection(formats):
            pixels = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            write_programs(model.network, temporary, pixels.to(place, dtype), formats, strict=strict)


def checked_shape(config: NetworkConfig, formats: Collection[str], shape: Sequence[int] | None) -> tuple[int, ...]:
    """Return the shape of the programs' pixels: `shape`, or else the default. Refuse a bad shape or format."""
    if not formats or set(formats) - set(FORMATS):
        raise ValueError(f"formats is {formats!r}; choose one or more of {', '.join(FORMATS)}.")
    if "diffusers" in formats:
        if "folder" in formats:
            raise ValueError("The formats folder and diffusers both have a config.json. Export them to two folders.")
        diffusers.check_exportable(config)
    time, space = config.frames_per_token, config.spatial_compression
    if shape is None:
        side = max(256, space)
        return (1, 3, 1 + max(16, time), side, side) if config.is_video else (1, 3, side, side)
    shape = tuple(shape)
    if len(shape) not in (4, 5) or shape[1] != 3 or not all(1 <= size < math.inf for size in shape):
        raise ValueError(f"shape is {shape}; give (batch, 3, frames, height, width) or (batch, 3, height, width).")
    if shape[-1] % space or shape[-2] % space or (len(shape) == 5 and (shape[2] - 1) % time):
        raise ValueError(f"shape is {shape}; this model needs 1 + {time}k frames, and multiples of {space} pixels.")
    if shape[-1] * shape[-2] > MAX_PIXELS:
        raise ValueError(f"shape is {shape}; a frame may have {MAX_PIXELS} pixels at most.")
    if math.prod(shape) > _MAX_VALUES:
        raise ValueError(f"shape is {shape}, which no memory holds. Lower the batch or the frames.")
    return shape


def check_replaceable(folder: Path, formats: Collection[str]) -> None:
    """Refuse a folder that holds anything but an earlier export, since an export replaces its folder."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but an export is a folder. Choose another output.")
    check_outside_runs(folder)
    ours = set(_PROGRAM_FILES)
    if "folder" in formats and is_model_folder(folder):
        ours |= set(MODEL_FOLDER_FILES)
    if "diffusers" in formats and metadata_or_none(folder / diffusers.WEIGHTS_FILE) == diffusers.METADATA:
        ours |= {CONFIG_FILE, diffusers.WEIGHTS_FILE, "card.json"}
    if ModelCard.is_unedited(folder / "README.md"):
        ours.add("README.md")
    if folder.is_dir() and (others := sorted(path.name for path in folder.iterdir() if path.name not in ours)):
        raise FileExistsError(f"{folder} holds {others[0]}, which this export would delete. Choose another output.")
