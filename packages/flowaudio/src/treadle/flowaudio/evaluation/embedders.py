"""What the distribution scores see of a sound: an embedding and, from a classifier, logits."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.parts.hub_encoders import from_hub, hub_model
from treadle.flowaudio.parts.interfaces import weights_digest
from treadle.flowaudio.sound.audio import Audio
from treadle.flowaudio.sound.mel import LogMel


class Embedding(NamedTuple):
    """`features` is (width,). `logits` is (classes,), or None if the embedder classifies nothing."""

    features: Tensor
    logits: Tensor | None


class Embedder(Protocol):
    """`name` labels the scores. `identity` keys the cache, so it must change whenever the embeddings do."""

    name: str
    identity: str

    def __call__(self, audio: Audio) -> Embedding: ...


class LogMelEmbedder:
    """Needs no weights. The features are the mean and deviation over time of 20 log-mel bands.

    Its "classes" are those bands, and their probabilities are their shares of the sound's magnitude.
    """

    name = "log-mel (not comparable with published figures)"
    identity = "log-mel:1"

    def __init__(self) -> None:
        self._mel = LogMel(16_000)

    def __call__(self, audio: Audio) -> Embedding:
        bands = F.avg_pool1d(self._mel(audio.resample(16_000).samples[None])[0].T, 4)
        features = torch.cat([bands.mean(0), bands.std(0, correction=0)])
        return Embedding(features, (bands * self._mel.log_base).logsumexp(0))


class HubEmbedder:
    """An audio model of `transformers`: the mean over time of its last hidden states, and a classifier's logits."""

    def __init__(self, source: str, device: torch.device) -> None:
        architectures = from_hub("AutoConfig", source).architectures or []
        self._classifies = any(
            name.endswith(("AudioClassification", "SequenceClassification")) for name in architectures
        )
        self._extractor = from_hub("AutoFeatureExtractor", source)
        model = hub_model(
            "AutoModelForAudioClassification" if self._classifies else "AutoModel", source, device, torch.float32
        )
        if not self._classifies and model.config.is_encoder_decoder:
            model = model.get_encoder()
        self._model, self._device = model, device
        self.name, self.identity = source, f"hub:{weights_digest(model)}"

    @torch.no_grad()
    def __call__(self, audio: Audio) -> Embedding:
        rate = self._extractor.sampling_rate
        inputs = self._extractor(audio.resample(rate).samples.numpy(), sampling_rate=rate, return_tensors="pt")
        outputs = self._model(**inputs.to(self._device), output_hidden_states=True)
        states = outputs.hidden_states[-1] if self._classifies else outputs.last_hidden_state
        return Embedding(states[0].mean(0).cpu(), outputs.logits[0].cpu() if self._classifies else None)


def load_embedder(source: str | None, device: torch.device) -> Embedder:
    """A hub id or a folder, or the log-mel default for None."""
    return LogMelEmbedder() if source is None else HubEmbedder(source, device)
