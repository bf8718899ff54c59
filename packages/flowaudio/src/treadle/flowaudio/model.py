import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch

from treadle.checkpointing import atomic_output, is_model_folder, save_model_folder
from treadle.flowaudio.generation.generate import Generation
from treadle.flowaudio.generation.request import GenerationRequest
from treadle.flowaudio.loading.sources import KIND, read_model
from treadle.flowaudio.model_config import ModelConfig, absolute_if_local, with_paths
from treadle.flowaudio.networks.flow import FlowNetwork, Velocity, compiled_velocity
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.sound.audio import Audio
from treadle.trainloop import choose_device

_ASIDE = ".new"  # Inside a model folder: the model that is about to replace it.


class FlowAudio:
    """A model that makes sound for a video, a prompt or both: a flow network with its codec and encoders.

    `FlowAudio(ModelConfig(...))` is an untrained float32 model on the CPU. Calls keep no state but loaded weights.

    Attributes:
        config: What the model is made of.
        network: The flow network. The codec and the encoders work on its device and in its dtype.
        parts: The codec and the encoders, each of which reads its weights when a request first needs them.
    """

    def __init__(self, config: ModelConfig, *, network: FlowNetwork | None = None) -> None:
        if network is None:
            self.parts = FrozenParts.from_config(config)
            network = FlowNetwork(self.parts.network_shape(config)).eval()
            network.empty_string_feat.copy_(self.parts.text.encode([""])[0])
        else:
            weight = next(network.parameters())
            self.parts = FrozenParts.from_config(config, device=weight.device, dtype=weight.dtype)
        self.config = config
        self.network = network
        self._velocity: Velocity | None = None

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        ema: bool = True,
        device: torch.device | str = "auto",
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
    ) -> Self:
        """Load a model. No code in its files is run, and what is in the hub's cache loads with no connection.

        Args:
            source: A preset such as "large_44k_v2", a hub id, a model folder, a run folder, one of MMAudio's
                network files or a folder that holds them.
            ema: From a run folder, take the averaged weights if there are any.
            device: "auto" is a GPU if there is one.
            dtype: torch.float32, or torch.bfloat16 or torch.float16 for half the memory. Times, positions,
                latent statistics and the solver stay in float32.
            revision: A branch, tag or commit of the hub repository that holds the network.
        """
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")
        device = choose_device(device)
        config, network = read_model(os.fspath(source), ema=ema, revision=revision)
        for parameter in network.parameters():  # The buffers are left as they are.
            parameter.data = parameter.data.to(dtype)
        return cls(config, network=network.to(device))

    def save_pretrained(self, folder: str | os.PathLike[str], *, with_parts: bool = True) -> None:
        """Write a model folder. It holds the weights of the codec and the encoders too, so that it loads offline.

        With `with_parts=False` it only says where those are, which for MMAudio's saves about 6 GB.
        """
        folder = Path(folder).expanduser()
        if (folder / "config.json").exists() and not is_model_folder(folder):
            raise FileExistsError(f"{folder / 'config.json'} belongs to another program. Choose another folder.")
        if not folder.is_dir():
            with atomic_output(folder) as temporary:
                temporary.mkdir()
                self._write_into(temporary, with_parts)
        elif with_parts and (is_model_folder(folder) or (folder / _ASIDE).exists() or not any(folder.iterdir())):
            self._replace_model_in(folder)
        else:
            self._write_into(folder, with_parts)

    def _write_into(self, folder: Path, with_parts: bool) -> None:
        if with_parts:
            self.parts.warn_if_changed(self.config)
            saved = {role: replace(part.config, **part.save(folder)) for role, part in vars(self.parts).items()}
            config = replace(self.config, **saved)
        else:
            config = with_paths(self.config, absolute_if_local)
        values = {key: value for key, value in asdict(config).items() if value != {}}
        save_model_folder(folder, kind=KIND, config=values, weights=self.network.state_dict())

    def _replace_model_in(self, folder: Path) -> None:
        """Write everything aside first, so that a failure cannot leave the old network with some of the new parts."""
        aside = folder / _ASIDE
        with atomic_output(aside, replace_folder=True) as temporary:
            temporary.mkdir()
            self._write_into(temporary, with_parts=True)
        (folder / "config.json").unlink(missing_ok=True)  # The folder does not load until the new one, the last, is in.
        for new in sorted(aside.iterdir(), key=lambda path: path.name == "config.json"):
            if (folder / new.name).is_dir():
                (folder / new.name).rename(aside / f"{new.name}.old")
            new.replace(folder / new.name)
        shutil.rmtree(aside)

    def compile(self) -> None:
        """Compile the network's step; on CUDA, also replay it as a graph. Each new length compiles again."""
        self._velocity = compiled_velocity(self.network)

    def generate(
        self,
        video: str | os.PathLike[str] | None = None,
        prompt: str | Mapping[float, str] = "",
        *,
        seed: int = 0,
        negative_prompt: str = "",
        duration_s: float | None = None,
        guidance: float | None = None,
        steps: int = GenerationRequest.steps,
        solver: str = GenerationRequest.solver,
        window_s: float | None = None,
        overlap_s: float | None = None,
        frame_batch: int = GenerationRequest.frame_batch,
        progress: bool = False,
    ) -> Audio:
        """Make mono sound for a video, a prompt or both.

        Args:
            video: A video file, a folder of frames or a still image.
            prompt: Text, or texts by the second at which each starts: `{0: "rain", 12.5: "thunder"}`.
            seed: The same seed gives the same sound.
            negative_prompt: What guidance steers away from.
            duration_s: By default the video's length, or without one the model's training length.
                The sound of a video is never longer than the video.
            guidance: How strongly to follow the conditions. 1 is no guidance, and halves the work. By default 4.5
                for MMAudio's codec, and 1.5 for the log-mel one, where more mostly raises the level.
            steps: Steps of the solver.
            solver: "euler", "midpoint", "multistep" or "adaptive"; see `flow_matching.solve`.
            window_s: Longer sounds are made in windows of this length; by default the training length,
                or up to a tenth more if one window then suffices.
            overlap_s: How much of the sound so far each window continues; by default a quarter of a window.
            frame_batch: How many frames go through an encoder at once. Lower it to save memory.
            progress: Show a bar on stderr.
        """
        [audio] = self.variations(
            [seed],
            video=video,
            prompt=prompt,
            negative_prompt=negative_prompt,
            duration_s=duration_s,
            guidance=guidance,
            steps=steps,
            solver=solver,
            window_s=window_s,
            overlap_s=overlap_s,
            frame_batch=frame_batch,
            progress=progress,
        )
        return audio

    def variations(self, seeds: Sequence[int], **options: Any) -> list[Audio]:
        """Return what `generate` gives for each seed, from one pass over the video. `options` are its arguments."""
        return list(self._generation(options).generate(seeds))

    def regenerate(self, audio: Audio, start_s: float, end_s: float, *, seed: int = 0, **options: Any) -> Audio:
        """Replace a span of `audio` with new sound that fits what is around it. `options` are those of `generate`.

        The result has the same rate and channels, and outside the span the very same samples.
        """
        [result] = self._generation(options).regenerate(audio, start_s, end_s, [seed])
        return result

    def _generation(self, options: Mapping[str, Any]) -> Generation:
        return Generation(self.config, self.network, self.parts, self._velocity, GenerationRequest(**options))
