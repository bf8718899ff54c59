import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, overload

import torch

from treadle.checkpointing import ModelCard, atomic_output, is_model_folder, save_model_folder
from treadle.flowaudio.generation.generate import Generation
from treadle.flowaudio.generation.request import GenerationRequest, VideoSource
from treadle.flowaudio.loading.cards import described
from treadle.flowaudio.loading.sources import KIND, network_of, read_model
from treadle.flowaudio.lora import with_adapter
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
        card: Where the weights came from, and their licence. `save_pretrained` writes it as the model card.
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
        self.card = ModelCard()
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
        adapter: str | os.PathLike[str] | None = None,
        adapter_scale: float = 1.0,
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
            adapter: A LoRA run's `adapter.safetensors`, or that run's folder. It is merged into the network. One that
                was trained on other weights gets a warning, which names its base model.
            adapter_scale: Its strength. 0 is the model without it, and 1 is as it was trained.
        """
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")
        device = choose_device(device)
        config, weights, card = read_model(os.fspath(source), ema=ema, revision=revision)
        weights, card = with_adapter(weights, card, adapter, adapter_scale)
        network = network_of(config, weights, os.fspath(source))
        del weights
        for parameter in network.parameters():  # The buffers are left as they are.
            parameter.data = parameter.data.to(dtype)
        model = cls(config, network=network.to(device))
        model.card = card
        return model

    def save_pretrained(self, folder: str | os.PathLike[str], *, with_parts: bool = True) -> None:
        """Write a model folder, with a model card. It holds the codec and the encoders too, so it loads offline.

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
        card = described(self.card, config)
        save_model_folder(folder, kind=KIND, config=values, weights=self.network.state_dict(), card=card)

    def _replace_model_in(self, folder: Path) -> None:
        """Write everything aside first, so that a failure cannot leave the old network with some of the new parts."""
        aside = folder / _ASIDE
        with atomic_output(aside, replace_folder=True) as temporary:
            temporary.mkdir()
            if (folder / "README.md").is_file():  # It stays, if it is the user's own.
                shutil.copy(folder / "README.md", temporary)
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

    @overload
    def generate(self, video: VideoSource = None, prompt: str | Mapping[float, str] = "", **options: Any) -> Audio: ...

    @overload
    def generate(self, video: VideoSource = None, prompt: list[str] = ..., **options: Any) -> list[Audio]: ...

    def generate(  # type: ignore[misc]
        self,
        video: VideoSource = None,
        prompt: str | Mapping[float, str] | list[str] = "",
        *,
        frame_rate: float | None = None,
        seed: int = 0,
        negative_prompt: str = "",
        duration_s: float | None = None,
        guidance: float | None = None,
        steps: int = GenerationRequest.steps,
        solver: str = GenerationRequest.solver,
        fast: bool = False,
        window_s: float | None = None,
        overlap_s: float | None = None,
        frame_batch: int = GenerationRequest.frame_batch,
        progress: bool | Callable[[float], object] = False,
    ) -> Audio | list[Audio]:
        """Make mono sound for a video, a prompt or both.

        Args:
            video: A video file, a folder of frames, a still image or a `Video`. Or frames as a tensor or an array:
                uint8 (frames, height, width, 3), or floats as a `Tokenizer` decodes them.
            prompt: Text, or texts by the second at which each starts: `{0: "rain", 12.5: "thunder"}`.
                A list of texts gives a list of sounds, each as its text alone would, from one pass over the video.
            frame_rate: Frames a second, for a tensor or an array.
            seed: The same seed gives the same sound.
            negative_prompt: What guidance steers away from.
            duration_s: By default the video's length, or without one the model's training length.
                The sound of a video is never longer than the video.
            guidance: How strongly to follow the conditions. 1 is no guidance, and halves the work. The default
                goes by the codec: 4.5 for MMAudio's, 3 for "bands", and 1.5 for "mel".
            steps: Steps of the solver.
            solver: "euler", "midpoint", "multistep", "corrector" or "adaptive"; see `flow_matching.solve`.
            fast: Be as accurate as the default solver, with under half its passes through the network.
            window_s: Longer sounds are made in windows of this length; by default the training length,
                or up to a tenth more if one window then suffices.
            overlap_s: How much of the sound so far each window continues; by default a quarter of a window.
            frame_batch: How many frames go through an encoder at once. Lower it to save memory.
            progress: True shows a bar on stderr. A function is called with the share that is sampled, from 0 to 1.
        """
        request = GenerationRequest(
            video=video,
            prompt=prompt,
            frame_rate=frame_rate,
            negative_prompt=negative_prompt,
            duration_s=duration_s,
            guidance=guidance,
            steps=steps,
            solver=solver,
            fast=fast,
            window_s=window_s,
            overlap_s=overlap_s,
            frame_batch=frame_batch,
            progress=progress,
        )
        sounds = list(self._generation(request).generate([seed]))
        return sounds if request.has_several_prompts else sounds[0]

    def variations(self, seeds: Sequence[int], **options: Any) -> list[Audio]:
        """Return what `generate` gives for each seed, from one pass over the video. `options` are its arguments."""
        return list(self._generation(_with_one_prompt(options)).generate(seeds))

    def regenerate(self, audio: Audio, start_s: float, end_s: float, *, seed: int = 0, **options: Any) -> Audio:
        """Replace a span of `audio` with new sound that fits what is around it. `options` are those of `generate`.

        The result has the same rate and channels, and outside the span the very same samples.
        """
        [result] = self._generation(_with_one_prompt(options)).regenerate(audio, start_s, end_s, [seed])
        return result

    def reconstruct(self, audio: Audio) -> Audio:
        """Send a sound through the codec and back: the best that this model could make of it.

        The result is mono, at the model's sample rate, and as long as `audio`.
        """
        self.parts.warn_if_changed(self.config, ["codec"])
        return self.parts.codec.round_trip(audio)

    def _generation(self, request: GenerationRequest) -> Generation:
        return Generation(self.config, self.network, self.parts, self._velocity, request)


def _with_one_prompt(options: Mapping[str, Any]) -> GenerationRequest:
    if (request := GenerationRequest(**options)).has_several_prompts:
        raise TypeError("Only generate takes a list of prompts. Give one text, or texts by the second.")
    return request
