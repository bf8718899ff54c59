"""Turning frames or clips into the embeddings that the Fréchet distance compares, with a model of `transformers`.

The processors of `transformers` are not used. Those for video need torchvision, and those for images give other pixels
with it than without. Only their settings are read, and whole frames are resized, as for FID and FVD.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.checkpointing import fetch_from_hub
from treadle.trainloop.cli import is_out_of_memory
from treadle.videotokenizer.input_files import printable

_STEPS_LEFT_OUT = ("do_flip_channel_order", "include_top", "rescale_offset")  # Of MobileViT and EfficientNet.


@dataclass(frozen=True)
class Preprocessing:
    """What a model takes: frames of `size` (height, width), as (pixels in [0, 1] − `mean`) / `std`."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, frames: Tensor) -> Tensor:
        """Prepare (frames, 3, height, width) in [-1, 1]."""
        resized = F.interpolate((frames + 1) / 2, self.size, mode="bicubic", antialias=True).clamp(0, 1)
        mean, std = (frames.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (resized - mean) / std

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        resizing = f"whole frames resized to {self.size[1]}x{self.size[0]}, antialiased bicubic, with no crop"
        return f"{resizing}; RGB in [0, 1] less ({mean}), over ({std})"


class Embedder:
    """An image or video model from a hub id or a folder. It runs no code from there.

    Attributes:
        name: The hub id or folder, which labels the distance.
        clip_frames: How many frames make one embedding; 1 for an image model.
        preprocess: Prepares frames for it.
        width: The length of an embedding.
        output: Which of the model's outputs the embedding is, in words.
    """

    def __init__(self, source: str, device: torch.device) -> None:
        self.name = printable(source)
        model, self._has_pooler, self.preprocess = _load(source)
        self._model = model.float().to(device).eval().requires_grad_(False)
        frames = getattr(model.config, "num_frames", None) or getattr(model.config, "frames_per_clip", None)
        self._is_video, self.clip_frames = frames is not None, int(frames or 1)
        self.width, self.output = self._try_out(device)

    def __call__(self, frames: Tensor) -> Tensor:
        """Return the (clips, width) embeddings of preprocessed (clips × `clip_frames`, 3, height, width) frames."""
        return self._embed(frames)[0]

    @torch.no_grad()
    def _embed(self, frames: Tensor) -> tuple[Tensor, str]:
        pixels = frames.unflatten(0, (-1, self.clip_frames)) if self._is_video else frames
        if hasattr(self._model, "get_image_features"):  # CLIP and its like. transformers 4 returns a bare tensor.
            features = self._model.get_image_features(pixel_values=pixels)
            return getattr(features, "pooler_output", features), "its image features"
        options = {"skip_predictor": True} if self._model.config.model_type == "vjepa2" else {}
        outputs = self._model(**{self._model.main_input_name: pixels}, **options)
        if self._has_pooler and getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output.flatten(1), "its pooled output"
        states = outputs.last_hidden_state  # Tokens, or maps with the channels first.
        return states.mean(1) if states.ndim == 3 else states.flatten(2).mean(2), "the mean of its last hidden states"

    def _try_out(self, device: torch.device) -> tuple[int, str]:
        """Embed one clip twice, so that a model that does not fit is refused before any file is scored."""
        shape = (self.clip_frames, 3, *self.preprocess.size)
        frames = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
        try:
            (first, output), second = self._embed(frames), self(frames)
            _, width = first.shape
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(f"The embedder {self.name} cannot embed pictures alone: {error}") from error
        if not (first - second).abs().max() <= 1e-3 * first.abs().max():
            raise ValueError(f"The embedder {self.name} embeds the same pictures differently each time. Take another.")
        return width, output


def _load(source: str) -> tuple[Any, bool, Preprocessing]:
    """Return the model, whether its files hold its pooler's weights, and its preprocessing."""
    folder = Path(source).expanduser()
    if not folder.is_dir() and (folder.exists() or source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise FileNotFoundError(f"The embedder {source} is neither a model folder nor a hub id.")
    try:
        import transformers
    except ImportError:
        raise ImportError("--embedder needs transformers: pip install 'treadle-videotokenizer[transformers]'") from None
    # Its report of unused and missing weights would alarm the user. What matters in it is checked below.
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()

    def fetch(read: Any, *arguments: Any, **options: Any) -> Any:
        if folder.is_dir():
            return read(folder, *arguments, **options)
        return fetch_from_hub(source, partial(read, source, *arguments, **options))

    config = fetch(_read_json, "config.json")
    kind = str(config.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING or kind == "timm_wrapper":
        raise ValueError(
            f"The embedder {source} is no model of transformers {transformers.__version__}. Models of timm, and those "
            "that bring their own code, are not run. Take one such as facebook/dinov2-small."
        )
    # V-JEPA 2 has no image processor, and a folder may have been saved with a video processor alone.
    name = "video_preprocessor_config.json"
    if kind != "vjepa2" and not (folder / name).is_file():
        name = "preprocessor_config.json"
    try:
        preprocessing = _preprocessing(source, fetch(_read_json, name), kind)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The embedder {source} has no {name}. Is it an image or video model?") from error
    model, found = fetch(transformers.AutoModel.from_pretrained, trust_remote_code=False, output_loading_info=True)
    # A classifier's files have no pooler. transformers would fill it, like any missing layer, with random values.
    missing = sorted(key.removeprefix(f"{model.base_model_prefix}.") for key in found["missing_keys"])
    if needed := [key for key in missing if not key.startswith("pooler.") and not key.endswith("mask_token")]:
        raise ValueError(f"The embedder {source} lacks {len(needed)} of its model's weights, such as {needed[0]}.")
    return model, not any(key.startswith("pooler.") for key in missing), preprocessing


def _read_json(place: Path | str, name: str, **fetching: Any) -> dict[str, Any]:
    """Read a file of a folder or of a hub repo."""
    from huggingface_hub import hf_hub_download

    path = place / name if isinstance(place, Path) else Path(hf_hub_download(place, name, **fetching))
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def _preprocessing(source: str, settings: dict[str, Any], model_type: str) -> Preprocessing:
    """Return what a processor's settings amount to."""
    if steps := [name for name in _STEPS_LEFT_OUT if settings.get(name)]:
        raise ValueError(f"The embedder {source} needs the preprocessing step {steps[0]}, which is not supported.")
    # ViViT's processor alone brings pixels to [-1, 1] before it normalises them.
    offset = float(settings.get("offset", model_type == "vivit"))
    peak = 255 * settings.get("rescale_factor", (1 + offset) / 255) if settings.get("do_rescale", True) else 255
    try:
        size = (settings.get("do_center_crop", True) and settings.get("crop_size")) or settings["size"]
        side = size if isinstance(size, int) else size.get("shortest_edge")
        height, width = (side, side) if side else (size["height"], size["width"])
        mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    except KeyError as error:
        raise ValueError(f"The processor's settings of the embedder {source} do not state {error}.") from None
    means, stds = (values if isinstance(values, list) else [values] for values in (mean, std))
    return Preprocessing((height, width), tuple((x + offset) / peak for x in means), tuple(x / peak for x in stds))
