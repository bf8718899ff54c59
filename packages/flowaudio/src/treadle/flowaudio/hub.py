"""Files from the Hugging Face hub. Whatever is in the cache loads without a connection."""

from functools import partial
from pathlib import Path

from treadle.checkpointing import fetch_from_hub

MMAUDIO = "hkchengrex/MMAudio"


def hub_file(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(fetch_from_hub(repository, partial(hf_hub_download, repository, name, revision=revision)))


def weights_file(source: str | None, repository: str, name: str) -> Path:
    """The file `source`, or if that is None, the published one."""
    if source is None:
        return hub_file(repository, name)
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"The model needs the weights file {source}, which does not exist.")
    return path
