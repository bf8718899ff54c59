"""Loading and saving models of the `transformers` library, which is an extra and so is imported only when used."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from treadle.checkpointing import atomic_output, fetch_from_hub

# The words of transformers for a file that it did not get, whether the repo lacks it or the hub was out of reach.
_MISSING_FILES = {
    "Can't load feature extractor": "preprocessor_config.json",
    "Can't load image processor": "preprocessor_config.json",
    "Couldn't instantiate the backend tokenizer": "tokenizer.json",
    "has no tokenizer files": "tokenizer.json",
    "Unrecognized model in": "config.json",
    "does not appear to have a file named": "model.safetensors",
}


def import_extra(name: str) -> Any:
    """Import a module of the extra `transformers`."""
    try:
        return import_module(name)
    except ImportError:
        advice = "Install treadle-flowaudio with its extra [transformers]."
        raise ImportError(f"This model needs {name}. {advice}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep the load reports and progress bars of `transformers` off stderr."""
    logging = import_extra("transformers").utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(class_name: str, source: str, *, method: str = "from_pretrained", **options: Any) -> Any:
    """Load a folder or a hub id with a class of `transformers`. It runs no code from there."""
    loader = getattr(getattr(import_extra("transformers"), class_name), method)

    def load(place: str | Path, **fetching: Any) -> Any:
        loaded = loader(place, trust_remote_code=False, **options, **fetching)
        # Where a tokenizer's files are missing, transformers returns one that knows only its special tokens.
        if class_name.endswith("Tokenizer") and len(loaded.get_vocab().keys() - loaded.get_added_vocab().keys()) < 16:
            raise FileNotFoundError(f"{source} has no tokenizer files.")
        return loaded

    def fetch(*, local_files_only: bool) -> Any:
        try:
            return load(source, local_files_only=local_files_only)
        except (OSError, ValueError) as error:
            for words, name in _MISSING_FILES.items():
                if words in str(error):  # Asked for that one file, the hub's own client gives the true cause.
                    import_module("huggingface_hub").hf_hub_download(source, name, local_files_only=local_files_only)
            raise

    with _quiet():
        if (folder := Path(source).expanduser()).is_dir():
            return load(folder)
        if folder.is_absolute() or source.startswith("."):
            raise FileNotFoundError(f"There is no model folder {source}.")
        return fetch_from_hub(source, fetch)


def load_frozen_model(class_name: str, source: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a model for inference. Layers that its files lack, such as an unused pooler, get fixed random values."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return load_pretrained(class_name, source, dtype=dtype).to(device).eval().requires_grad_(False)


def save_subfolder(folder: Path, name: str, *objects: Any, texts: Mapping[str, str] | None = None) -> str:
    """Save models, tokenizers and text files as `name` inside a model folder. Return that path as a config gives it."""
    with atomic_output(folder / name, replace_folder=True) as temporary, _quiet():
        for each in objects:
            each.save_pretrained(temporary)
        for file, text in (texts or {}).items():
            (temporary / file).write_text(text)
    return f"./{name}"
