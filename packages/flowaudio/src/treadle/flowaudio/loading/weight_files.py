"""Finding and writing files of weights. Published ones come from the Hugging Face hub, or offline from its cache."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from treadle.checkpointing import atomic_output, fetch_from_hub

# The published weights, as a repository or as (repository, file). The VAE and the vocoder go by sample rate.
MMAUDIO = "hkchengrex/MMAudio"
CLIP = "apple/DFN5B-CLIP-ViT-H-14-378"
SYNCHFORMER_FILE = (MMAUDIO, "ext_weights/synchformer_state_dict.pth")
VAE_FILES = {16_000: (MMAUDIO, "ext_weights/v1-16.pth"), 44_100: (MMAUDIO, "ext_weights/v1-44.pth")}
VOCODER_FILES = {
    16_000: (MMAUDIO, "ext_weights/best_netG.pt"),
    44_100: ("nvidia/bigvgan_v2_44khz_128band_512x", "bigvgan_generator.pt"),
}


def download_file(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(fetch_from_hub(repository, partial(hf_hub_download, repository, name, revision=revision)))


def weights_file(source: str | None, repository: str, name: str) -> Path:
    """Return the local file `source`, or if that is None, download the file `name` of `repository`."""
    if source is None:
        return download_file(repository, name)
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"The model needs the weights file {source}, which does not exist.")
    return path


def write_weights(folder: Path, name: str, state: Mapping[str, Tensor]) -> str:
    """Write `NAME.safetensors` into a model folder, and return its path as the config there gives it."""
    with atomic_output(folder / f"{name}.safetensors") as temporary:
        save_file({key: value.cpu().contiguous() for key, value in state.items()}, temporary)
    return f"./{name}.safetensors"
