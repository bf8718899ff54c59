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
from treadle.flowaudio.parts.custom_codec import Codec, with_codec
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.sound.audio import Audio
from treadle.trainloop import choose_device

_ASIDE = ".new"  # Inside a model folder: the model that is about to replace it.


class FlowAudio:
    """A model that generates sound for a video, a prompt or both.

    It consists of a flow network and four frozen parts: a codec, two video encoders and a text encoder. Load a trained
    model with `from_pretrained`. `FlowAudio(ModelConfig(...))` builds an untrained float32 model on the CPU. One call
    never affects the result of another.

    Args:
        config: The network's size, the codec and the encoders.
        network: A flow network that fits `config`. By default a new one is built, with random weights.
        codec: A `Codec` of your own. For a new network, it takes the place of the built-in codec that `config` names.
            With `network`, it must be the codec that `config` already records.

    Attributes:
        config: The `ModelConfig` that describes the model.
        network: The `FlowNetwork`. The built-in codecs and the encoders use the device and dtype that it had when the
            model was built.
        parts: The codec and the encoders. Each reads its weights when a call first needs them.
        card: The `ModelCard`, which says where the weights came from and gives their licence. `save_pretrained` writes
            it as `README.md`.
    """

    def __init__(self, config: ModelConfig, *, network: FlowNetwork | None = None, codec: Codec | None = None) -> None:
        if network is None:
            config = with_codec(config, codec)
            self.parts = FrozenParts.from_config(config, codec=codec)
            network = FlowNetwork(self.parts.network_shape(config)).eval()
            network.empty_string_feat.copy_(self.parts.text.encode([""])[0])
        else:
            weight = next(network.parameters())
            self.parts = FrozenParts.from_config(config, device=weight.device, dtype=weight.dtype, codec=codec)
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
        codec: Codec | None = None,
    ) -> Self:
        """Load a trained model from disk or from the Hugging Face hub.

        No code in the model's files is run. A model that is in the hub's cache loads without a connection.

        Args:
            source: A name in `PRESETS`, a hub id, a model folder, a run folder, one checkpoint of a run, one of
                MMAudio's `.pth` networks, or a folder that holds MMAudio's `weights/`. A path that exists wins over a
                name.
            ema: For a run folder, take the averaged (EMA) weights. `False` takes the raw weights. Other sources have
                only one set of weights, so `False` gives a warning there.
            device: Where the model runs. `"auto"` is a GPU if there is one.
            dtype: `torch.float32`, or `torch.bfloat16` or `torch.float16` for half the memory. Times, rotary positions,
                latent statistics and the solver stay in float32.
            revision: A branch, tag or commit of the hub repository that holds the network.
            adapter: A LoRA run's `adapter.safetensors`, or that run's folder. The adapter is merged into the network.
                If it was trained on other weights, a warning names its base model.
            adapter_scale: The adapter's strength. 0 is the model without the adapter, and 1 is as it was trained.
            codec: The `Codec` of your own that the model was made for. Leave it out for a model with a built-in codec.

        Raises:
            FileNotFoundError: `source` names no model.
            ValueError: The weights or the adapter do not fit, or `codec` is not the one that the model was made for.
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
        model = cls(config, network=network.to(device), codec=codec)
        model.card = card
        return model

    def save_pretrained(self, folder: str | os.PathLike[str], *, with_parts: bool = True) -> None:
        """Write a model folder, with a model card, that `from_pretrained` loads.

        Args:
            folder: Where to write. A model that is already there is replaced.
            with_parts: Copy the weights of the codec and the encoders into the folder, so that it loads anywhere,
                offline. With `False` the folder only records where they are, which saves about 6 GB for MMAudio's. A
                `Codec` of your own is never saved.

        Raises:
            FileExistsError: The folder holds another program's `config.json`.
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
        """Compile the flow network with `torch.compile`, for all later calls.

        Each new window length compiles again. On CUDA, the network's pass is also replayed as a CUDA graph.
        """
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
        """Generate mono sound for a video, a prompt or both.

        Args:
            video: The path of a video, of a folder of frames or of a still image, or a `Video`. It may also be a tensor
                or an array of frames: uint8 (frames, height, width, 3), or floats in [-1, 1] as a `Tokenizer` decodes
                them, (1, 3, frames, height, width).
            prompt: A description of the sound. A dict changes the prompt over time, by the second at which each text
                starts: `{0: "rain", 12.5: "thunder"}`. A list gives one sound for each text. CLIP, the text encoder of
                MMAudio's models, reads the first 75 tokens of a text.
            frame_rate: Frames a second. It is required for a tensor or an array, and refused for anything else.
            seed: The seed of the noise, from 0 to 2³² − 1. The same seed gives the same sound.
            negative_prompt: A description of what guidance steers away from.
            duration_s: The length of the sound in seconds, four hours at most. The default is the video's length, or
                without a video the length of the model's training clips. The sound is never longer than its video.
            guidance: The strength of classifier-free guidance, from -10,000 to 10,000. 1 turns guidance off, which
                halves the work. The default depends on the codec: 3 for `"bands"`, 1.5 for `"mel"`, and 4.5 for any
                other. If the network predicts the data, guidance fades out by the time 0.6 of the path from noise to
                data.
            steps: How many steps the solver takes.
            solver: `"euler"`, `"midpoint"`, `"multistep"`, `"corrector"` or `"adaptive"`, which `flow_matching.solve`
                describes. The adaptive solver's tolerances are 1e-5 in float32, and wider in 16 bits.
            fast: Use a solver that takes 22 passes through the network, where the default takes 50. It cannot be
                combined with `steps` or `solver`.
            window_s: A longer sound is generated in windows of this many seconds, from 0.64 to 120. The default is the
                length of the training clips, or up to a tenth more if one window then suffices.
            overlap_s: How many seconds of the sound so far each window starts with, 0.9 of a window at most. The
                default is a quarter of a window.
            frame_batch: How many frames go through a video encoder at once. Lower it to save memory.
            progress: `True` shows a progress bar on stderr. A function is called with the share that is done, from 0 to
                1.

        Returns:
            An `Audio` at the codec's sample rate, or for a list of prompts a list of them.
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
        """Generate one sound for each seed, while reading and encoding the video only once.

        Args:
            seeds: One or more seeds.
            **options: The arguments of `generate`, by keyword, except `seed` and a list of prompts.

        Returns:
            The sounds that `generate` gives for these seeds. They are equal bit for bit on a CPU, and up to rounding on
            a GPU, where they share a batch.
        """
        return list(self._generation(_with_one_prompt(options)).generate(seeds))

    def regenerate(self, audio: Audio, start_s: float, end_s: float, *, seed: int = 0, **options: Any) -> Audio:
        """Replace a span of a sound with new sound that fits what comes before and after it.

        Args:
            audio: The existing sound, at any sample rate and with any number of channels.
            start_s: Where the span starts, in seconds.
            end_s: Where the span ends, in seconds.
            seed: The seed of the noise.
            **options: The arguments of `generate`, by keyword, except `duration_s` and a list of prompts.

        Returns:
            A sound with the sample rate and channels of `audio`, and with the same samples outside the span. Inside the
            span, the new sound is in the first two channels, and any others are silent.
        """
        [result] = self._generation(_with_one_prompt(options)).regenerate(audio, start_s, end_s, [seed])
        return result

    def reconstruct(self, audio: Audio) -> Audio:
        """Encode a sound with the model's codec and decode it, to hear the best quality that the model can reach.

        Returns:
            A mono sound at the codec's sample rate, as long as `audio`.
        """
        self.parts.warn_if_changed(self.config, ["codec"])
        return self.parts.codec.round_trip(audio)

    def _generation(self, request: GenerationRequest) -> Generation:
        return Generation(self.config, self.network, self.parts, self._velocity, request)


def _with_one_prompt(options: Mapping[str, Any]) -> GenerationRequest:
    if (request := GenerationRequest(**options)).has_several_prompts:
        raise TypeError("Only generate takes a list of prompts. Give one text, or texts by the second.")
    return request
