"""Telling what kind of thing a user named, and reading it."""

import os
import re
from pathlib import Path

from treadle.checkpointing import find_run, is_model_folder, list_steps
from treadle.videotokenizer.loading import diffusers, model_folder, nvidia
from treadle.videotokenizer.loading.layouts import CONFIG_FILE, EXPECTED, WEIGHTS_FILE, pick_files
from treadle.videotokenizer.loading.weights import FoundWeights
from treadle.videotokenizer.networks.interface import Half
from treadle.videotokenizer.presets import hub_id

_WEIGHT_SUFFIXES = (".jit", ".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def read(source: str | os.PathLike[str], *, half: Half | None, ema: bool, revision: str | None) -> FoundWeights:
    """Read anything that `Tokenizer.from_pretrained` takes."""
    path = Path(source).expanduser()
    if revision is not None and path.exists():
        raise ValueError(f"{source} is a path here, and only a model on the hub has a revision. Leave it out.")
    if path.is_file():
        # Weights that lie beside their config are read with it.
        config = path.with_name(CONFIG_FILE)
        has_config = path.name == WEIGHTS_FILE or path.name.startswith("diffusion_pytorch_model")
        files = [config, path] if has_config and config.is_file() else [path]
    elif path.is_dir():
        if (run := find_run(path)) and not _is_foreign_run(run, half):
            return model_folder.read_run(run, path, half, ema=ema)
        files = _files_in(path, half, ema=ema)
    else:
        from treadle.videotokenizer.loading.hub import fetch  # Its library is slow to import.

        files = fetch(_repo(source), half, ema=ema, revision=revision)
    return _read_files(files, half, ema=ema)


def _is_foreign_run(run: Path, half: Half | None) -> bool:
    """Tell whether a folder with a `config.yaml` holds another tool's weights, as NVIDIA's runs and downloads do."""
    return bool(pick_files(lambda name: (run / name).is_file(), half, ema=True)) and not list_steps(run / "checkpoints")


def _files_in(folder: Path, half: Half | None, *, ema: bool) -> list[Path]:
    if names := pick_files(lambda name: (folder / name).is_file(), half, ema=ema):
        return [folder / name for name in names]
    if is_model_folder(folder):
        raise FileNotFoundError(f"{folder} has a config.json but no {WEIGHTS_FILE}. Copy or download the folder again.")
    for have, lack in (("encoder", "decoder"), ("decoder", "encoder")):
        if (folder / f"{have}.jit").is_file():
            raise FileNotFoundError(f"{folder} has {have}.jit but no {lack}.jit. Download it, or pass {have}.jit.")
    raise FileNotFoundError(f"{folder} holds no tokenizer. It needs {EXPECTED}; or pass a weights file itself.")


def _repo(source: str | os.PathLike[str]) -> str:
    """Return the hub id that `source` stands for. What looks like a mistyped path is never sent to the hub."""
    if isinstance(source, str):
        if repo := hub_id(source):
            return repo
        shaped = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source)
        # `runs/typo` is a mistyped path if there is a folder `runs`. One called nvidia often just holds downloads.
        in_local_folder = shaped and shaped[1] != "nvidia" and Path(shaped[1]).is_dir()
        if shaped and not in_local_folder and not source.lower().endswith(_WEIGHT_SUFFIXES):
            return source
    raise FileNotFoundError(
        f"{source} does not exist. A model is a folder, a weights file, or a hub id such as {hub_id('CV8x8x8-720p')}."
    )


def _read_files(files: list[Path], half: Half | None, *, ema: bool) -> FoundWeights:
    if files[-1].name.startswith("diffusion_pytorch_model") and len(files) == 2:
        return diffusers.read(files[0], files[1], half)
    if files[0].name == CONFIG_FILE:
        if is_model_folder(files[0].parent):
            return model_folder.read(files[0].parent, half)
        files = files[1:] or files  # Another tool's config, which says nothing that we need.
    if files[0].name == "latest_checkpoint.txt":
        files = [nvidia.newest_checkpoint(files[0])]
    return nvidia.read(files, ema=ema)
