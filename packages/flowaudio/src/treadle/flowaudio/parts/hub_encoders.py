"""Any text or image model of the `transformers` library as a frozen encoder."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.checkpointing import atomic_output, fetch_from_hub
from treadle.flowaudio.model_config import EncoderConfig
from treadle.flowaudio.parts.interfaces import FrameFormat, Part, TextEncoder, VideoEncoder, weights_digest


def import_extra(name: str) -> Any:
    """Import a module of the extra `transformers`."""
    try:
        return import_module(name)
    except ImportError:
        raise ImportError(
            f"This model needs {name}. Install treadle-flowaudio with its extra [transformers]."
        ) from None


@contextmanager
def quiet() -> Iterator[None]:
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


def from_hub(class_name: str, source: str, *, method: str = "from_pretrained", **options: Any) -> Any:
    """Load a folder or a hub id with a class of `transformers`. It runs no code from there."""
    loader = getattr(getattr(import_extra("transformers"), class_name), method)

    def load(place: str | Path, **fetching: Any) -> Any:
        loaded = loader(place, trust_remote_code=False, **options, **fetching)
        # Where a tokenizer's files are missing, transformers returns one that knows only its special tokens.
        if class_name.endswith("Tokenizer") and len(loaded.get_vocab().keys() - loaded.get_added_vocab().keys()) < 16:
            raise FileNotFoundError(f"{source} has no tokenizer files.")
        return loaded

    with quiet():
        if (folder := Path(source).expanduser()).is_dir():
            return load(folder)
        if folder.is_absolute() or source.startswith("."):
            raise FileNotFoundError(f"There is no model folder {source}.")
        return fetch_from_hub(source, partial(load, source))


def hub_model(class_name: str, source: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A frozen model. Layers that its files lack, such as an unused pooler, get the same random values each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return from_hub(class_name, source, dtype=dtype).to(device).eval().requires_grad_(False)


class _HubEncoder(Part[EncoderConfig]):
    @property
    def _source(self) -> str:
        if self.config.source is None:
            raise ValueError("An encoder of the kind 'hub' needs a source: a hub id or a folder.")
        return self.config.source

    @cached_property
    def _model(self) -> Any:
        return hub_model("AutoModel", self._source, self.device, self.dtype)

    def _save(self, folder: Path, name: str, save_preprocessing: Callable[[Path], object]) -> EncoderConfig:
        with atomic_output(folder / name, replace_folder=True) as temporary, quiet():
            self._model.save_pretrained(temporary)
            save_preprocessing(temporary)
        return dataclasses.replace(self.config, source=f"./{name}")


class HubTextEncoder(_HubEncoder, TextEncoder):
    """The last hidden states of a text model (of its encoder, if it has a decoder too), each scaled to unit RMS.

    Texts are cut to 77 tokens, and padded with zeros.
    """

    length = 77

    @property
    def identity(self) -> str:
        return f"hub-text:{weights_digest(self._model)}"

    @cached_property
    def dim(self) -> int:
        return int(from_hub("AutoConfig", self._source).get_text_config().hidden_size)

    @cached_property
    def _tokenizer(self) -> Any:
        return from_hub("AutoTokenizer", self._source)

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        model = self._model
        encoder = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
        tokens = torch.zeros(len(texts), self.length, self.dim, device=self.device)
        for row, text in enumerate(texts):
            if ids := self._tokenizer(text, truncation=True, max_length=self.length)["input_ids"]:
                states = encoder(input_ids=torch.tensor([ids], device=self.device)).last_hidden_state
                tokens[row, : len(ids)] = F.rms_norm(states[0].float(), (self.dim,))
        return tokens

    def save(self, folder: Path) -> EncoderConfig:
        return self._save(folder, "hub-text", self._tokenizer.save_pretrained)


class HubImageEncoder(_HubEncoder, VideoEncoder):
    """A token per frame, 8 a second: the mean of an image model's last hidden states, scaled to unit RMS."""

    @property
    def identity(self) -> str:
        return f"hub-image:{self.frame_format.size}:{weights_digest(self._model)}"

    @cached_property
    def dim(self) -> int:
        config = from_hub("AutoConfig", self._source)
        config = getattr(config, "vision_config", config)
        return int(getattr(config, "hidden_size", None) or config.hidden_sizes[-1])

    @cached_property
    def _preprocessing(self) -> dict[str, Any]:
        """The image processor's settings. The processor itself would need torchvision."""
        return dict(from_hub("ImageProcessingMixin", self._source, method="get_image_processor_dict")[0])

    @property
    def frame_format(self) -> FrameFormat:
        size = self._preprocessing.get("crop_size") or self._preprocessing.get("size", 224)
        return FrameFormat(rate=8, size=min(size.values()) if isinstance(size, dict) else size)

    @torch.no_grad()
    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        mean, std = (
            torch.tensor(self._preprocessing.get(key, 0.5), device=self.device).view(-1, 1, 1)
            for key in ("image_mean", "image_std")
        )
        encoder, tokens = getattr(self._model, "vision_model", self._model), []
        for batch in frames.split(batch_size):
            pixels = (batch.to(self.device) / 255 - mean) / std
            states = encoder(pixel_values=pixels.to(self.dtype)).last_hidden_state.float()
            tokens.append(states.mean((2, 3)) if states.ndim == 4 else states.mean(1))
        return F.rms_norm(torch.cat(tokens), (self.dim,))

    def save(self, folder: Path) -> EncoderConfig:
        settings = json.dumps(self._preprocessing)
        return self._save(folder, "hub-image", lambda path: (path / "preprocessor_config.json").write_text(settings))
