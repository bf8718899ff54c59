import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpointing import fetch_from_hub, read_weights
from treadle.videotokenizer.losses.masks import as_frames, confine, masked_mean, shrink

_VGG_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
_VGG_LAYER_WEIGHTS = (1 / 2.6, 1 / 4.8, 1 / 3.7, 1 / 5.6, 10 / 1.5)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class PerceptualLoss(nn.Module):
    """L1 between features, and the squared difference of their Gram matrices, each summed over weighted layers.

    Args:
        backbone: Takes ImageNet-normalised (n, 3, height, width) and gives one feature map per layer.
        layer_weights: One per map. None weighs the maps equally, with a sum of 1.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, layer_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.backbone, self.layer_weights = backbone, layer_weights
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(_IMAGENET_STD).view(3, 1, 1))
        self.requires_grad_(False).eval()

    def forward(self, reconstruction: Tensor, target: Tensor, mask: Tensor, *, gram: bool) -> tuple[Tensor, Tensor]:
        """Return the feature term and the Gram term; the latter is 0 unless `gram`."""
        with torch.no_grad():
            wanted = self._features(target)
        made = self._features(confine(reconstruction, target, mask))
        weights = self.layer_weights or [1 / len(made)] * len(made)
        feature_term = gram_term = mask.new_zeros(())
        clip_shares = mask.mean((1, 2, 3, 4)).view(-1, 1)
        for weight, ours, theirs in zip(weights, made, wanted, strict=True):
            share = shrink(as_frames(mask), ours)
            feature_term = feature_term + weight * masked_mean((ours - theirs).abs(), share)
            if gram:
                gap = _gram(ours, share, len(mask)) - _gram(theirs, share, len(mask))
                gram_term = gram_term + weight * masked_mean(gap.square().flatten(1), clip_shares)
        return feature_term, gram_term

    def distance(self, reconstruction: Tensor, target: Tensor) -> Tensor:
        """Return the feature term with no mask, as a metric."""
        return self.forward(reconstruction, target, torch.ones_like(target[:, :1]), gram=False)[0]

    def _features(self, video: Tensor) -> Sequence[Tensor]:
        maps: Sequence[Tensor] = self.backbone(((as_frames(video) + 1) / 2 - self.mean) / self.std)
        return maps


def _gram(features: Tensor, share: Tensor, clips: int) -> Tensor:
    """Return each clip's Gram matrix: the mean product of its features over the unmasked positions."""
    rows, share = (x.float().unflatten(0, (clips, -1)).transpose(1, 2).flatten(2) for x in (features, share))
    with torch.autocast(features.device.type, enabled=False):  # The sums overflow float16.
        products: Tensor = (rows * share) @ rows.mT
    return products.div(share.sum(2, keepdim=True).clamp_min(1e-8))


class VGG16Features(nn.Module):
    """VGG-16's outputs after relu1_2, 2_2, 3_3, 4_3 and 5_3. Its keys are those of timm and torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        inputs = 3
        for stage in _VGG_STAGES:
            if len(self.features):
                self.features.append(nn.MaxPool2d(2, ceil_mode=True))
            for width in stage:
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)])
                inputs = width

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                maps.append(x)
            x = layer(x)
        return [*maps, x]


class TransformersFeatures(nn.Module):
    """The feature maps of a `transformers` backbone: its stem and stages, or five layers spread over a deeper one."""

    def __init__(self, source: str) -> None:
        super().__init__()
        try:
            from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig
        except ImportError:
            raise ValueError(
                f"The backbone {source} needs transformers: pip install 'treadle-videotokenizer[transformers]'."
            ) from None
        source = os.path.expanduser(source)  # noqa: PTH111 - it may be a hub id

        def load(kind: Any, **options: Any) -> Any:
            read = partial(kind.from_pretrained, source, **options)
            return read() if Path(source).is_dir() else fetch_from_hub(source, read)

        config = load(AutoConfig, trust_remote_code=False)
        stages = getattr(config, "stage_names", None)
        if not stages or type(config) not in MODEL_FOR_BACKBONE_MAPPING:
            raise ValueError(f"{source} is neither VGG-16 nor a model that transformers can use as a backbone.")
        spread = sorted({round(index * (len(stages) - 1) / 4) for index in range(5)})
        # AutoBackbone asks the hub about every name, which fails for a folder.
        self.model = load(MODEL_FOR_BACKBONE_MAPPING[type(config)], out_indices=spread).float()

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        maps: Sequence[Tensor] = self.model(x).feature_maps
        if any(each.ndim != 4 for each in maps):
            raise ValueError("This backbone gives token sequences. The perceptual loss needs feature maps.")
        return maps


def load_perceptual(source: str) -> PerceptualLoss:
    """Build the loss from a hub id, a folder or a weights file: VGG-16, or else a `transformers` backbone."""
    weights_file = _vgg_file(source)
    if weights_file is None:
        return PerceptualLoss(TransformersFeatures(source))
    with torch.device("meta"):
        vgg = VGG16Features()
    tensors = {key: value.float() for key, value in read_weights(weights_file, prefix="features.").tensors.items()}
    try:
        vgg.load_state_dict(tensors, assign=True)
    except RuntimeError:
        raise ValueError(f"{weights_file} does not hold the weights of VGG-16 without batch norm.") from None
    return PerceptualLoss(vgg, _VGG_LAYER_WEIGHTS)


def _vgg_file(source: str) -> Path | None:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        # timm's config.json has no model_type, and every transformers config has.
        config = path / "config.json"
        if config.is_file() and b'"model_type"' in config.read_bytes():
            return None
        for name in _WEIGHT_FILES:
            if (path / name).is_file():
                return path / name
        raise FileNotFoundError(f"{source} holds neither {' nor '.join(_WEIGHT_FILES)}.")
    if path.is_absolute() or source.startswith(".") or source.count("/") > 1:  # No hub id looks so.
        raise FileNotFoundError(f"The backbone {source} does not exist.")
    if not source.startswith("timm/vgg16."):
        return None
    from huggingface_hub import hf_hub_download

    try:
        return Path(fetch_from_hub(source, partial(hf_hub_download, source, _WEIGHT_FILES[0])))
    except OSError as error:
        raise OSError(f"{error} Another backbone, such as microsoft/resnet-50, works too.") from error
