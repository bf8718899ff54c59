"""Sound for a video, a prompt or both, by flow matching. Loads MMAudio's checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.flowaudio import flow_matching
    from treadle.flowaudio.audio import Audio
    from treadle.flowaudio.model import FlowAudio
    from treadle.flowaudio.model_config import PRESETS, CodecConfig, EncoderConfig, ModelConfig
    from treadle.flowaudio.networks.flow import FlowNetwork, NetworkShape
    from treadle.flowaudio.networks.synchformer import Synchformer
    from treadle.flowaudio.networks.vae import AudioVAE
    from treadle.flowaudio.networks.vocoder import Vocoder
    from treadle.flowaudio.output import save_video

__all__ = [
    "PRESETS",
    "Audio",
    "AudioVAE",
    "CodecConfig",
    "EncoderConfig",
    "FlowAudio",
    "FlowNetwork",
    "ModelConfig",
    "NetworkShape",
    "Synchformer",
    "Vocoder",
    "flow_matching",
    "save_video",
]

_MODULES = {
    "Audio": "audio",
    "AudioVAE": "networks.vae",
    "CodecConfig": "model_config",
    "EncoderConfig": "model_config",
    "FlowAudio": "model",
    "FlowNetwork": "networks.flow",
    "ModelConfig": "model_config",
    "NetworkShape": "networks.flow",
    "PRESETS": "model_config",
    "Synchformer": "networks.synchformer",
    "Vocoder": "networks.vocoder",
    "save_video": "output",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command's `--help` does not wait for torch."""
        if name == "flow_matching":
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__]
