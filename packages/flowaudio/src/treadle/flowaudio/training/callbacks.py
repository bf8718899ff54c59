"""Callbacks that generate sound during a run, with the averaged weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from treadle.callbacks import EveryN
from treadle.flowaudio.data.dataset import FeatureDataset
from treadle.flowaudio.evaluation.evaluator import ClipSounds, Evaluator
from treadle.flowaudio.evaluation.output_folder import check_output
from treadle.flowaudio.lora import merged_weights
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.sound.audio import Audio
from treadle.flowaudio.sound.pictures import draw_spectrogram
from treadle.trainloop import Media, Run, StepResult

log = logging.getLogger(__name__)
SCORES = "inference/"  # What the names of the logged scores start with.


def plain_network(run: Run, weights: Mapping[str, torch.Tensor]) -> FlowNetwork:
    """Return a CPU network like the run's that holds `weights`, unsharded and with any adapter merged."""
    assert isinstance(run.model, FlowNetwork)
    return FlowNetwork.from_state_dict(merged_weights(weights), preset=run.model.shape)


class _SamplingCallback(EveryN, stored_as="_sampling"):
    """A callback that generates sound every so many steps, and after the last.

    It samples from a copy of the network. The live one may be sharded, and then all ranks would have to call it
    equally often, which uneven shares of the clips and an adaptive solver both rule out.
    """

    def __init__(self, every: int, sounds: ClipSounds) -> None:
        super().__init__(every, at_end=True, weights="ema")
        self._sounds = sounds

    def setup(self, run: Run) -> None:
        # A vocoder that cannot be loaded must stop the run now, not hours later.
        self._sounds.codec.decode(torch.zeros(1, 4, self._sounds.codec.latent_dim))

    def _averaged_network(self, run: Run) -> FlowNetwork:
        """Return a copy of the network with the averaged weights. Every rank must call it."""
        return plain_network(run, run.full_weights()).to(run.device)


class Previews(_SamplingCallback, stored_as="previews"):
    """Logs the real and the generated sound of a few fixed clips of each set, as audio and as spectrograms.

    The first preview comes before any training, so that later ones can be compared with where the run started.
    """

    def __init__(self, every: int, sounds: ClipSounds, sets: Mapping[str, FeatureDataset]) -> None:
        super().__init__(every, sounds)
        self._sets = sets

    def on_fit_start(self, run: Run) -> None:
        super().on_fit_start(run)
        if run.step == 0:
            with run.evaluating("ema"):
                self._preview(run)

    def work(self, run: Run, batch: Any, result: StepResult) -> None:
        self._preview(run)

    def _preview(self, run: Run) -> None:
        network = self._averaged_network(run)
        for name, clips in self._sets.items() if run.is_main else ():
            for index, generated in enumerate(self._sounds.generated(network, clips)):
                item, tag = clips.item(index), f"{name}_{index}"
                run.log_media(f"{tag}/source", Media("text", f"{item.source} at {item.start_s:g} s: {item.caption}"))
                _log_sound(run, f"{tag}/real", self._sounds.real(clips, index))
                _log_sound(run, f"{tag}/generated", generated)


def _log_sound(run: Run, name: str, audio: Audio) -> None:
    run.log_media(name, Media("audio", audio.samples, rate=audio.sample_rate))
    # As a picture on a fixed scale, so that the real and the generated one compare.
    picture = np.array(draw_spectrogram(audio, f"{name}, step {run.step}"))
    run.log_media(f"{name}_spectrogram", Media("image", torch.from_numpy(picture).permute(2, 0, 1)))


class PeriodicInference(_SamplingCallback, stored_as="periodic_inference"):
    """Generates a held-out set on all ranks, writes it under `folder`, and logs its scores as `inference/...`."""

    def __init__(self, every: int, evaluator: Evaluator, clips: FeatureDataset, folder: Path, *, keep: bool) -> None:
        super().__init__(every, evaluator.sounds)
        self._evaluator, self._clips, self._folder, self._keep = evaluator, clips, folder, keep

    def work(self, run: Run, batch: Any, result: StepResult) -> None:
        output = self._folder / (f"step_{run.step:09d}" if self._keep else "latest")
        is_free = run.ranks.broadcast(run.is_main and _is_free(output))
        scores = self._evaluator(self._averaged_network(run), self._clips, run.ranks, output if is_free else None)
        run.log({f"{SCORES}{name}": value for name, value in scores.items() if isinstance(value, float)})


def _is_free(output: Path) -> bool:
    """Return whether the folder can be replaced. A file that someone put there must neither be lost nor end the run."""
    try:
        check_output(output)
    except FileExistsError as error:
        log.warning("The sounds are scored but not written. %s", error)
        return False
    return True
