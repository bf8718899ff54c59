"""Fetching a model's files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache

from treadle.checkpointing import fetch_from_hub
from treadle.videotokenizer.loading.layouts import EXPECTED, pick_files
from treadle.videotokenizer.networks.interface import Half


def fetch(repo: str, half: Half | None, *, ema: bool, revision: str | None) -> list[Path]:
    """Return the files that make the model. If the cache has them, no connection is made."""

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(repo, name, revision=revision)
        # Archives hold averaged weights. That they are in the cache must not hide the repo's raw ones.
        return Path(found) if isinstance(found, str) and (ema or not name.endswith(".jit")) else None

    def get(*, local_files_only: bool) -> list[Path]:
        if local_files_only:
            if names := pick_files(lambda name: cached(name) is not None, half, ema=ema):
                return [path for path in map(cached, names) if path]
            raise FileNotFoundError(repo)
        api = HfApi()
        listed = api.list_repo_files(repo, revision=revision)
        names = pick_files(lambda name: name in listed and not name.endswith(".txt"), half, ema=ema)
        return [Path(api.hf_hub_download(repo, name, revision=revision)) for name in names or ()]

    if not (files := fetch_from_hub(repo, get)):
        raise FileNotFoundError(f"The hub repo {repo} holds no tokenizer. It needs {EXPECTED}.")
    return files
