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
    """The origin, licence and scores of a model's weights, from which a Hugging Face model card is written.

    Give a card to `save_model_folder`, and read it back with `read_model_card`. Cards are immutable, so change a
    field with `dataclasses.replace`.

    Attributes:
        about: Markdown that says what the model is and how to use it. All other fields are plain text.
        tags: The tags that the hub shows.
        base_model: The hub id of the model that this one was made from.
        license: The hub's identifier of the licence, such as "apache-2.0", or "other".
        license_name: The name of the licence, if `license` is "other".
        license_link: The URL of the licence, if `license` is "other".
        history: One sentence for each stage that made the weights, such as a training run, oldest first.
        scores: Validation scores by name. Set them with `with_scores`.
        scored_weights: A hash of the weights that had these scores. `with_scores` sets it.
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
    def of_unknown_weights(cls, source: str | os.PathLike[str]) -> Self:
        """Return a card for weights that came without one. It gives the name of the file or folder, and no licence."""
        name = Path(os.path.abspath(source)).name  # noqa: PTH100  A link keeps its own name.
        return cls(history=(f"Loaded from {name}, whose origin is not recorded here. Its own licence applies.",))

    def after(self, stage: str, *, resumed: bool = False) -> Self:
        """Return a copy for weights that have changed, with one more sentence of history and without the scores.

        Args:
            stage: A sentence that says what changed the weights, such as "Trained on 500 clips."
            resumed: Whether the stage was resumed. The sentence is then not added if the history already ends with it.
        """
        history = self.history if resumed and self.history[-1:] == (stage,) else (*self.history, stage)
        return dataclasses.replace(self, history=history, scores={}, scored_weights=None)

    def with_scores(self, scores: Mapping[str, object], weights: Mapping[str, "Tensor"]) -> Self:
        """Return a copy with these scores, tied to the weights that earned them.

        Args:
            scores: Scores by name. Values that are not finite numbers are left out.
            weights: The state dict that was scored. `save_model_folder` drops the scores if it saves other weights.
        """
        kept = {name: x for name, x in scores.items() if isinstance(x, int | float) and math.isfinite(x)}
        return dataclasses.replace(self, scores=kept, scored_weights=_digest(weights))

    def for_weights(self, weights: Mapping[str, "Tensor"]) -> Self:
        """Return the card to publish with this state dict: without the scores if other weights earned them."""
        if self.scores and self.scored_weights != _digest(weights):
            return dataclasses.replace(self, scores={}, scored_weights=None)
        return self

    def write_json(self, folder: str | os.PathLike[str]) -> None:
        """Write the card as `card.json`, so that `read_model_card` finds it in a folder that is not a model folder."""
        with atomic_output(Path(folder, CARD_FILE)) as temporary:
            temporary.write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")

    def write_readme(self, folder: str | os.PathLike[str]) -> None:
        """Write the card as `README.md` in `folder`. A README that someone wrote or edited is kept, with a warning."""
        readme = Path(folder, README).expanduser()
        if readme.exists() and not self.is_unedited(readme):
            warnings.warn(f"The {README} there is your own, so no model card was written.", stacklevel=2)
            return
        with atomic_output(readme) as temporary:
            temporary.write_bytes(_signed(_markdown(self).encode(errors="backslashreplace")))

    @staticmethod
    def is_unedited(readme: str | os.PathLike[str]) -> bool:
        """Return whether the file `readme` exists and is exactly as `write_readme` wrote it."""
        path = Path(readme).expanduser()
        text = path.read_bytes() if path.is_file() else b""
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
