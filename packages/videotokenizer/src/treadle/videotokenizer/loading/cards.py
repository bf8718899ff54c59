"""What a tokenizer's model card says: the licences of the published models, and how to use the model."""

from dataclasses import replace

from treadle.checkpointing import ModelCard
from treadle.videotokenizer.loading.weights import is_custom
from treadle.videotokenizer.networks.config import NetworkConfig

# By how a hub id starts, in lower case.
_PUBLISHED = {
    "nvidia/cosmos": ModelCard(
        license="other",
        license_name="nvidia-open-model-license",
        license_link="https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license",
    ),
    "wan-ai/wan2.": ModelCard(license="apache-2.0"),
}
_ABOUT = """\
# A {kind} tokenizer

It turns {subject} into {tokens} and back, and compresses them {compression}. It runs with `treadle-videotokenizer`:

{usage}"""
_USAGE = """\
```sh
videotokenizer reconstruct INPUT -o OUTPUT --model THIS_FOLDER_OR_ITS_HUB_ID
```
"""
_CUSTOM_USAGE = """\
```python
Tokenizer.from_pretrained(THIS_FOLDER_OR_ITS_HUB_ID, preset=config)
```

The network is a custom one, and its code is not in this folder. `config.json` describes the `config` to pass.
"""


def hub_card(repo: str, stored: ModelCard | None) -> ModelCard:
    """Return the card of a model that was loaded from the hub. `stored` is the repo's own, if it is in our format."""
    unknown = ModelCard(history=(f"Loaded from {repo}, whose licence applies.",))
    published = next((card for start, card in _PUBLISHED.items() if repo.lower().startswith(start)), unknown)
    return replace(stored or published, base_model=repo)


def described(card: ModelCard, config: NetworkConfig) -> ModelCard:
    """Return `card` with the words and tags for this architecture."""
    kind, subject = ("video", "videos") if config.is_video else ("still-image", "images")
    compression = f"{config.spatial_compression} times along each side"
    if config.is_video:
        compression += f" and {config.frames_per_token} times in time"
    tokens = "discrete tokens" if config.is_discrete else f"latents of {config.latent_channels} channels"
    usage = _CUSTOM_USAGE if is_custom(config) else _USAGE
    about = _ABOUT.format(kind=kind, subject=subject, tokens=tokens, compression=compression, usage=usage)
    return replace(card, about=about, tags=("videotokenizer", "autoencoder"))
