"""What a flowaudio model's card says: its licence, and how to use it."""

from dataclasses import replace
from pathlib import Path

from treadle.checkpointing import ModelCard
from treadle.flowaudio.model_config import ModelConfig, is_custom

_NON_COMMERCIAL = "cc-by-nc-4.0"  # MMAudio's.
_ABOUT = """\
# Sound for a video or a prompt

A flow-matching model that makes mono sound at {rate:g} kHz, {duration_s:g} s at a time.
"""
_USE = """\
It runs with `treadle-flowaudio`:

```sh
flowaudio generate --video clip.mp4 --prompt "what it sounds like" -o out.mp4 --model THIS_FOLDER_OR_ITS_HUB_ID
```
"""
_USE_WITH_CODEC = """\
It runs with `treadle-flowaudio`, and **needs a custom codec that this folder does not hold**, `{kind}`.
In Python, call `FlowAudio.from_pretrained(THIS_FOLDER_OR_ITS_HUB_ID, codec=THAT_CODEC)`.
"""
_INCOMPLETE = """\
**This folder refers to files outside it, and loads only where those are.** Before you share it, copy them in with
`flowaudio export --model THIS_FOLDER -o NEW_FOLDER`.
"""


def with_licence(card: ModelCard, config: ModelConfig) -> ModelCard:
    """Return `card` under MMAudio's licence if the model uses MMAudio's weights, and so cannot be free of it."""
    if config.codec.kind == "vae" or config.sync.kind == "synchformer":
        return replace(card, license=_NON_COMMERCIAL, license_name=None, license_link=None)
    return card


def described(card: ModelCard, config: ModelConfig) -> ModelCard:
    """Return `card` with the words and tags for this model."""
    card = with_licence(card, config)
    use = _USE_WITH_CODEC.format(kind=config.codec.kind) if is_custom(config.codec) else _USE
    paragraphs = [_ABOUT.format(rate=config.codec.sample_rate / 1000, duration_s=config.duration_s) + use]
    if card.license == _NON_COMMERCIAL:
        paragraphs.append("**No commercial use:** the licence is CC BY-NC 4.0, as is that of MMAudio's weights.\n")
    if any(each.kind not in ("small", "synchformer") for each in (config.clip, config.sync, config.text)):
        paragraphs.append("Its pretrained encoders stay under their own licences.\n")
    sources = (config.codec.vae, config.codec.vocoder, config.clip.source, config.sync.source, config.text.source)
    if any(source and Path(source).is_absolute() for source in sources):
        paragraphs.append(_INCOMPLETE)
    return replace(card, about="\n".join(paragraphs), tags=("flowaudio", "video-to-audio", "text-to-audio"))
