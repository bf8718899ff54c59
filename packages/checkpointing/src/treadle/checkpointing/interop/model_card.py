"""Model cards, for the Hugging Face hub: where a model's weights came from. See docs/formats/model-folder.md."""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import xxhash

from treadle.checkpointing.storage.atomic import atomic_output

if TYPE_CHECKING:
    from torch import Tensor

README, CARD_FILE = "README.md", "card.json"
_SIGNATURE = "\n<!-- Treadle wrote this card, and replaces it only while it is unedited: {} -->\n"


@dataclass(frozen=True)
class ModelCard:
    """What a model folder's `README.md` says. A model keeps its card from loading, through training, to saving.

    Attributes:
        about: Markdown that says what the model is, and how to use it. The other texts are plain.
        tags: The hub's tags.
        base_model: The hub id of the model that this one was made from.
        license: The hub's name for the licence, such as "apache-2.0". "other" needs `license_name` and `license_link`.
        history: A sentence for each stage that made the weights, oldest first, such as the data of a run.
        scores: Validation scores. Set them with `with_scores`.
        scored_weights: A digest of the weights that had these scores. Other weights are saved without them.
    """

    about: str = ""
    tags: tuple[str, ...] = ()
    base_model: str | None = None
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    history: tuple[str, ...] = ()
    scores: Mapping[str, float] = field(default_factory=dict)
    scored_weights: str | None = None

    @classmethod
    def of_unknown_weights(cls, source: Path) -> Self:
        """Return the card of a file or folder that has none."""
        name = Path(os.path.abspath(source)).name  # noqa: PTH100  A link keeps its own name.
        return cls(history=(f"Loaded from {name}, whose origin is not recorded here. Its own licence applies.",))

    def after(self, stage: str, *, resumed: bool = False) -> Self:
        """Return the card without its scores, and with `stage` added to its history, unless that is only `resumed`."""
        history = self.history if resumed and self.history[-1:] == (stage,) else (*self.history, stage)
        return dataclasses.replace(self, history=history, scores={}, scored_weights=None)

    def with_scores(self, scores: Mapping[str, object], weights: Mapping[str, "Tensor"]) -> Self:
        """Return the card with the scores of these weights. What is not a finite number is left out."""
        kept = {name: x for name, x in scores.items() if isinstance(x, int | float) and math.isfinite(x)}
        return dataclasses.replace(self, scores=kept, scored_weights=_digest(weights))

    def for_weights(self, weights: Mapping[str, "Tensor"]) -> Self:
        """Return the card, without its scores if they belong to other weights."""
        if self.scores and self.scored_weights != _digest(weights):
            return dataclasses.replace(self, scores={}, scored_weights=None)
        return self

    def write_json(self, folder: Path) -> None:
        """Keep the card in a folder that is no model folder, such as a run's, for `read_model_card`."""
        with atomic_output(folder / CARD_FILE) as temporary:
            temporary.write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")

    def write_readme(self, folder: Path) -> None:
        """Write `README.md`. One that somebody wrote or edited stays as it is, with a warning."""
        if (folder / README).exists() and not self.is_unedited(folder / README):
            warnings.warn(f"The {README} there is your own, so no model card was written.", stacklevel=2)
            return
        with atomic_output(folder / README) as temporary:
            temporary.write_bytes(_signed(_markdown(self).encode(errors="backslashreplace")))

    @staticmethod
    def is_unedited(readme: Path) -> bool:
        """Return whether this file is a card just as `write_readme` left it."""
        text = readme.read_bytes() if readme.is_file() else b""
        return text == _signed(text[: -len(_signed(b""))])


def parse_card(record: Any, origin: Path) -> ModelCard:
    """Take back a card that was stored as JSON. Keys of a later release are ignored."""
    try:
        values = {each.name: record[each.name] for each in dataclasses.fields(ModelCard) if each.name in record}
        lists = {name: tuple(map(str, record.get(name, ()))) for name in ("tags", "history")}
        scores = {name: float(value) for name, value in record.get("scores", {}).items()}
        return ModelCard(**{**values, **lists, "scores": scores})
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"The model card in {origin} is damaged. Mend it, or remove it.") from None


def _digest(weights: Mapping[str, "Tensor"]) -> str:
    digest = xxhash.xxh3_64()
    for key in sorted(weights):
        digest.update(weights[key].detach().cpu().float().contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()


def _signed(text: bytes) -> bytes:
    return text + _SIGNATURE.format(xxhash.xxh3_64_hexdigest(text)).encode()


def _markdown(card: ModelCard) -> str:
    names = ("tags", "base_model", "license", "license_name", "license_link")
    metadata = {"library_name": "treadle"} | {name: getattr(card, name) for name in names if getattr(card, name)}
    front_matter = "".join(f"{name}: {json.dumps(value)}\n" for name, value in metadata.items())  # JSON is YAML.
    licence = _plain(card.license_name or card.license or "not recorded")
    facts = [f"Base model: {_plain(card.base_model or 'none on the hub')}", f"Licence: {licence}"]
    sections = [f"---\n{front_matter}---", card.about.strip(), "## Origin"]
    sections.append("\n".join(f"- {line}" for line in (*facts, *map(_plain, card.history))))
    if card.scores:
        rows = "".join(f"\n| {_plain(name)} | {value:.4g} |" for name, value in card.scores.items())
        sections += ["## Scores", "On the validation data of the last run.", f"| score | value |\n|---|---|{rows}"]
    return "\n\n".join(filter(None, sections)) + "\n"


def _plain(text: object) -> str:
    """Escape text, such as a file's name, so that Markdown shows it as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(text).split()))
