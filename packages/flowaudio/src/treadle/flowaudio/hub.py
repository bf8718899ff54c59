"""Files from the Hugging Face hub. Whatever is in the cache loads without a connection."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MMAUDIO = "hkchengrex/MMAudio"


def cache_first(what: str, fetch: Callable[..., T]) -> T:
    """Call `fetch(local_files_only=True)`, and let it download only if that finds nothing."""
    try:
        return fetch(local_files_only=True)
    except OSError:
        pass
    try:
        return fetch(local_files_only=False)
    except Exception as error:  # The hub's HTTP client, and so its errors, change between major versions.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise OSError(f"{what} is not on this machine, and the Hugging Face hub did not give it: {reason}.") from error


def hub_file(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(cache_first(f"{repository}/{name}", partial(hf_hub_download, repository, name, revision=revision)))


def weights_file(source: str | None, repository: str, name: str) -> Path:
    """The file `source`, or if that is None, the published one."""
    if source is None:
        return hub_file(repository, name)
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"The model needs the weights file {source}, which does not exist.")
    return path
