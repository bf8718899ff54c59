"""Turning a sound into what the distribution scores compare: an embedding and, from a classifier, logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.data.groups import digest
from treadle.flowaudio.loading.transformers_models import load_frozen_model, load_pretrained
from treadle.flowaudio.parts.interfaces import weights_digest
from treadle.flowaudio.sound.audio import Audio
from treadle.flowaudio.sound.mel import LogMel

_CLASSIFIERS = ("AudioClassification", "SequenceClassification")  # How the names of their classes end.


class Embedding(NamedTuple):
    """What an embedder makes of a sound: `features` (width,), and `logits` (classes,) if it is a classifier."""

    features: Tensor
    logits: Tensor | None


class LogMelEmbedder:
    """An embedder without weights. Its features are the mean and deviation over time of 20 log-mel bands.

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
    """Embeds a sound as the mean of a `transformers` audio model's last hidden states, with any logits it gives."""

    def __init__(self, source: str, device: torch.device) -> None:
        architectures = load_pretrained("AutoConfig", source).architectures or []
        self._classifies = any(name.endswith(_CLASSIFIERS) for name in architectures)
        self._extractor = load_pretrained("AutoFeatureExtractor", source)
        class_name = "AutoModelForAudioClassification" if self._classifies else "AutoModel"
        model = load_frozen_model(class_name, source, device, torch.float32)
        if not self._classifies and model.config.is_encoder_decoder:
            model = model.get_encoder()
        self._model, self._device = model, device
        self.name, self.identity = source, f"hub:{weights_digest(model)}:{digest(self._extractor.to_json_string())}"

    @torch.no_grad()
    def __call__(self, audio: Audio) -> Embedding:
        rate = self._extractor.sampling_rate
        inputs = self._extractor(audio.resample(rate).samples.numpy(), sampling_rate=rate, return_tensors="pt")
        outputs = self._model(**inputs.to(self._device), output_hidden_states=True)
        states = outputs.hidden_states[-1] if self._classifies else outputs.last_hidden_state
        return Embedding(states[0].mean(0).cpu(), outputs.logits[0].cpu() if self._classifies else None)


# An embedder's `name` labels the scores. Its `identity` keys the cache, so it must change whenever the embeddings do.
Embedder = LogMelEmbedder | HubEmbedder


def load_embedder(source: str | None, device: torch.device) -> Embedder:
    """Return the embedder in a hub id or a folder, or for None the log-mel one."""
    return LogMelEmbedder() if source is None else HubEmbedder(source, device)
