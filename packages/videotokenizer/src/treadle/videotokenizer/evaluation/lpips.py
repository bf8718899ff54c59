"""LPIPS, version 0.1 (Zhang et al., 2018), with VGG-16 or AlexNet.

It has two sets of weights: an ImageNet network, and the authors' linear layers that weigh its channels.
"""

import hashlib
import importlib.util
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.checkpointing import fetch_from_hub, read_weights
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.losses.perceptual import VGG16Features

# Each network, by the widths of its five maps.
_NETWORKS: dict[tuple[int, ...], str] = {(64, 128, 256, 512, 512): "vgg", (64, 192, 384, 256, 256): "alex"}
_TITLES = {"vgg": "VGG-16", "alex": "AlexNet"}
_MIN_SIDES = {"vgg": 16, "alex": 31}  # A smaller frame leaves the last map empty.
# The authors' files of version 0.0 have the same keys and shapes, and give other figures. So their values are hashed.
_PUBLISHED_DIGESTS = {"vgg": "9153a2043dccf3b5", "alex": "718a8b40b0d22f96"}
_FOLDERS_IN_PACKAGES = {"lpips": "weights/v0.1", "torchmetrics": "functional/image/lpips_models"}
_VGG_ON_HUB = "timm/vgg16.tv_in1k"
_ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
_WEIGHTS_FILE = "model.safetensors"


class _AlexNetFeatures(nn.Module):
    """AlexNet's output after each of its five ReLUs. Its keys are those of torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.ModuleDict(
            {
                "0": nn.Conv2d(3, 64, 11, stride=4, padding=2),
                "3": nn.Conv2d(64, 192, 5, padding=2),
                "6": nn.Conv2d(192, 384, 3, padding=1),
                "8": nn.Conv2d(384, 256, 3, padding=1),
                "10": nn.Conv2d(256, 256, 3, padding=1),
            }
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for key, convolution in self.features.items():
            x = convolution(F.max_pool2d(x, 3, stride=2) if key in ("3", "6") else x).relu()
            maps.append(x)
        return maps


class LPIPS(nn.Module):
    """The distance between frames, with the weights that `load_lpips` finds.

    Attributes:
        network: "vgg" or "alex", as the authors name them.
        min_side: The fewest pixels that a frame's sides may have.
        description: What a report's protocol says of it.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, network: str, backbone: nn.Module, channel_weights: list[Tensor], description: str) -> None:
        super().__init__()
        self.network, self.min_side, self.description = network, _MIN_SIDES[network], description
        self.backbone, self.channel_weights = backbone, nn.ParameterList(channel_weights)
        # ImageNet's mean and deviation, for pixels in [-1, 1].
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.requires_grad_(False).eval()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the (frames,) distances between two sets of (frames, 3, height, width) in [-1, 1]."""
        maps = self.backbone((torch.cat([first, second]) - self.shift) / self.scale)
        distances = first.new_zeros(len(first))
        for features, weights in zip(maps, self.channel_weights, strict=True):
            ours, theirs = (features / (features.square().sum(1, keepdim=True).sqrt() + 1e-10)).chunk(2)
            distances += ((ours - theirs).square().mean((2, 3)) * weights).sum(1)
        return distances


def load_lpips(weights: str, backbone: str | None = None) -> LPIPS:
    """Load LPIPS. The shapes of the linear layers tell which network they belong to.

    Args:
        weights: The file of the linear layers; or "vgg" or "alex", for that of an installed `lpips` or `torchmetrics`.
        backbone: The ImageNet weights, as a file, a folder or a hub id. Only VGG-16's have a default.
    """
    file = _installed_file(weights) if weights in _TITLES else Path(weights).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"--lpips takes vgg, alex or the file of LPIPS's linear layers. {weights} is no file.")
    stored = read_weights(file, prefix="lin").tensors
    layers = [stored[key].float().flatten() for index in range(5) if (key := f"lin{index}.model.1.weight") in stored]
    if (network := _NETWORKS.get(tuple(map(len, layers)))) is None:
        raise ValueError(
            f"{file} does not hold LPIPS's linear layers for VGG-16 or AlexNet, as its authors' vgg.pth and alex.pth "
            "do. The ImageNet weights go to --lpips-backbone."
        )
    if backbone is None and network == "alex":
        raise ValueError(f"LPIPS with AlexNet needs --lpips-backbone FILE. torchvision's weights are at {_ALEXNET_URL}")
    backbone = backbone or _VGG_ON_HUB

    origin = "the authors' linear layers of version 0.1"
    if hashlib.sha256(torch.cat(layers).numpy().tobytes()).hexdigest()[:16] != _PUBLISHED_DIGESTS[network]:
        warnings.warn(f"{file} differs from {origin}, so this LPIPS is not the one that papers report.", stacklevel=2)
        origin = f"the linear layers in {file}, which are not the published ones"
    description = f"{_TITLES[network]} from {backbone}, with {origin}; each frame at the size that is scored"
    return LPIPS(network, _load_backbone(network, backbone), layers, printable(description))


def _installed_file(network: str) -> Path:
    """Find the authors' file in a package that ships it. The package is not imported, so it needs no torchvision."""
    for package, folder in _FOLDERS_IN_PACKAGES.items():
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and (file := Path(spec.origin).parent / folder / f"{network}.pth").is_file():
            return file
    raise FileNotFoundError(
        f"LPIPS needs its authors' {network}.pth. Run `pip install torchmetrics`, which ships it, or download it from "
        "lpips/weights/v0.1 in https://github.com/richzhang/PerceptualSimilarity and pass --lpips FILE."
    )


def _load_backbone(network: str, source: str) -> nn.Module:
    with torch.device("meta"):
        backbone = VGG16Features() if network == "vgg" else _AlexNetFeatures()
    for layer in backbone.modules():
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = False  # The training loss keeps a map's odd last row, and LPIPS drops it.
    stored = read_weights(_backbone_file(source), prefix="features.").tensors
    if {key: x.shape for key, x in stored.items()} != {key: x.shape for key, x in backbone.state_dict().items()}:
        raise ValueError(f"These LPIPS layers need torchvision's {_TITLES[network]}, and {source} holds other weights.")
    backbone.load_state_dict(stored, assign=True)
    return backbone.float()


def _backbone_file(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path / _WEIGHTS_FILE if path.is_dir() else path
    if source.count("/") != 1 or source.startswith((".", "/", "~")) or path.suffix in (".pth", ".safetensors"):
        raise FileNotFoundError(f"The LPIPS backbone {source} does not exist.")
    from huggingface_hub import hf_hub_download

    return Path(fetch_from_hub(source, partial(hf_hub_download, source, _WEIGHTS_FILE)))
