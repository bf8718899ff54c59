"""Finding the files of the model that a user named, on disk or on the hub, and choosing their reader."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from treadle.checkpointing import ModelCard, fetch_from_hub, find_run, is_model_folder, list_steps, read_model_card
from treadle.videotokenizer.loading import diffusers, model_folder, nvidia, wan
from treadle.videotokenizer.loading.cards import hub_card
from treadle.videotokenizer.loading.model_folder import CONFIG_FILE, MODEL_FOLDER_FILES, WEIGHTS_FILE
from treadle.videotokenizer.loading.weights import FoundWeights
from treadle.videotokenizer.networks.interface import Half
from treadle.videotokenizer.presets import hub_id

_WEIGHT_SUFFIXES = (".jit", ".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_DIFFUSERS = [
    (f"{folder}config.json", f"{folder}diffusion_pytorch_model.{suffix}")
    for folder in ("", "vae/")
    for suffix in ("safetensors", "bin")
]
_EXPECTED = (
    "model.safetensors or diffusion_pytorch_model.safetensors with its config.json, "
    "autoencoder.jit, encoder.jit with decoder.jit, model.pt, Wan2.1_VAE.pth or Wan2.2_VAE.pth"
)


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
        files = _files_in_folder(path, half, ema=ema)
    else:
        repo = _repo(source)
        found = _read_files(_files_on_hub(repo, half, ema=ema, revision=revision), half, ema=ema)
        return replace(found, card=hub_card(repo, found.card))
    found = _read_files(files, half, ema=ema)
    return replace(found, card=found.card or read_model_card(path, kind=model_folder.KIND))


def card_by_name(source: str | None) -> ModelCard:
    """Return what can be told of a model's origin without reading it. None is a model that starts from scratch."""
    if source is None:
        return ModelCard()
    with suppress(FileNotFoundError):
        if not Path(source).expanduser().exists():
            return hub_card(_repo(source), None)
    return ModelCard.of_unknown_weights(Path(source))


def _pick_files(has: Callable[[str], bool], half: Half | None, *, ema: bool) -> tuple[str, ...] | None:
    """Return the names of the first complete set of files, given a test of whether a file is there."""
    archives = [(f"{half}.jit",) if half else ("encoder.jit", "decoder.jit"), ("autoencoder.jit",)]
    checkpoints = [("model.pt",), ("latest_checkpoint.txt",), ("checkpoints/latest_checkpoint.txt",)]
    # Only a training checkpoint has weights that are not averaged.
    from_nvidia = [*archives, *checkpoints] if ema else [*checkpoints, *archives]
    # The weights at the top of a pipeline's repo are its transformer's: NVIDIA's model.pt, and Wan's safetensors.
    candidates = [MODEL_FOLDER_FILES, *((name,) for name in wan.FILES), *from_nvidia, *_DIFFUSERS]
    if has("model_index.json"):
        candidates.sort(key=lambda files: not files[0].startswith("vae/"))
    return next((files for files in candidates if all(map(has, files))), None)


def _is_foreign_run(run: Path, half: Half | None) -> bool:
    """Tell whether a folder with a `config.yaml` holds another tool's weights, as NVIDIA's runs and downloads do."""
    names = _pick_files(lambda name: (run / name).is_file(), half, ema=True)
    return bool(names) and not list_steps(run / "checkpoints")


def _files_in_folder(folder: Path, half: Half | None, *, ema: bool) -> list[Path]:
    if all((folder / name).is_file() for name in wan.FILES):
        raise ValueError(f"{folder} holds both {' and '.join(wan.FILES)}. Pass the one that you mean.")
    if names := _pick_files(lambda name: (folder / name).is_file(), half, ema=ema):
        return [folder / name for name in names]
    if is_model_folder(folder):
        raise FileNotFoundError(f"{folder} has a config.json but no {WEIGHTS_FILE}. Copy or download the folder again.")
    for have, lack in (("encoder", "decoder"), ("decoder", "encoder")):
        if (folder / f"{have}.jit").is_file():
            raise FileNotFoundError(f"{folder} has {have}.jit but no {lack}.jit. Download it, or pass {have}.jit.")
    raise FileNotFoundError(f"{folder} holds no tokenizer. It needs {_EXPECTED}; or pass a weights file itself.")


def _files_on_hub(repo: str, half: Half | None, *, ema: bool, revision: str | None) -> list[Path]:
    """Return the files that make the model. If the cache has them, no connection is made."""
    from huggingface_hub import HfApi, try_to_load_from_cache  # It is slow to import.

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(repo, name, revision=revision)
        # Archives hold averaged weights. That they are in the cache must not hide the repo's raw ones.
        return Path(found) if isinstance(found, str) and (ema or not name.endswith(".jit")) else None

    def get(*, local_files_only: bool) -> list[Path]:
        if local_files_only:
            if names := _pick_files(lambda name: cached(name) is not None, half, ema=ema):
                return [path for path in map(cached, names) if path]
            raise FileNotFoundError(repo)
        api = HfApi()
        listed = api.list_repo_files(repo, revision=revision)
        names = _pick_files(lambda name: name in listed and not name.endswith(".txt"), half, ema=ema)
        if "model_index.json" in listed:  # So that the cache, too, shows that this is a pipeline.
            api.hf_hub_download(repo, "model_index.json", revision=revision)
        return [Path(api.hf_hub_download(repo, name, revision=revision)) for name in names or ()]

    if not (files := fetch_from_hub(repo, get)):
        raise FileNotFoundError(f"The hub repo {repo} holds no tokenizer. It needs {_EXPECTED}.")
    return files


def _repo(source: str | os.PathLike[str]) -> str:
    """Return the hub id that `source` stands for. What looks like a mistyped path is never sent to the hub."""
    if isinstance(source, str):
        if repo := hub_id(source):
            return repo
        shaped = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source)
        # `runs/typo` is a mistyped path if there is a folder `runs`. A publisher's often just holds downloads.
        in_local_folder = shaped and shaped[1] not in ("nvidia", "Wan-AI") and Path(shaped[1]).is_dir()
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
