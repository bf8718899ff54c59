import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product, repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.callbacks import progress_bar
from treadle.flowaudio.generation.request import MAX_DURATION_S, MIN_WINDOW_S, GenerationRequest, check_seed
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.generation.windows import plan_windows
from treadle.flowaudio.model_config import ModelConfig
from treadle.flowaudio.networks.flow import FlowNetwork, Velocity, fast_velocity
from treadle.flowaudio.parts.frames import Frames
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.video_features import span_frames, video_features
from treadle.flowaudio.sound.audio import Audio, without_clipping
from treadle.videotokenizer.video import Video, probe

log = logging.getLogger(__name__)
_FADE_S = 0.02  # Between the old and the new samples, at each end of a regenerated span.
_BLEND_S = 0.25  # How far a window reaches back to sample the end of the one before it again.


@dataclass
class Generation:
    """Carries out one request with one model: it makes new sound, or regenerates a span of an existing one."""

    config: ModelConfig
    network: FlowNetwork
    parts: FrozenParts
    compiled: Velocity | None  # From `compiled_velocity`, if the network is to run compiled.
    request: GenerationRequest

    def __post_init__(self) -> None:
        request = self.request
        self.codec = self.parts.codec
        self.latents_per_s = self.codec.sample_rate / self.codec.samples_per_latent
        self.device = self.network.latent_mean.device
        guidance = self.codec.default_guidance if request.guidance is None else request.guidance
        self.sampler = Sampler.chosen(guidance, request.steps, request.solver, self.config.min_sigma, fast=request.fast)
        self.window_s = request.window_s or self.config.duration_s
        self.overlap_s = self.window_s / 4 if request.overlap_s is None else request.overlap_s
        if self.overlap_s > 0.9 * self.window_s:
            raise ValueError(
                f"The overlap ({self.overlap_s:g} s) must be at most 0.9 of the window ({self.window_s:g} s)."
            )
        self.video = _open_video(request)
        roles = ["codec"]  # Only those that this request uses, so that no other's weights are read.
        if any(text for timeline in request.timelines for text in timeline.values()) or request.negative_prompt:
            roles.append("text")
        if self.video is not None:
            roles += ["clip", "sync"] if self.video.frames > 1 else ["clip"]
        self.parts.warn_if_changed(self.config, roles)

    @torch.no_grad()
    def generate(self, seeds: Sequence[int]) -> Iterator[Audio]:
        """Yield a new sound for each prompt and seed. Only one of them is decoded at a time."""
        duration_s, rate = self._duration_s(), self.codec.sample_rate
        total = self._latent_count(duration_s)
        latents = torch.zeros(len(self.request.timelines) * len(seeds), total, self.codec.latent_dim)
        self._fill(latents, range(total), duration_s, seeds)
        samples = max(1, round(duration_s * rate))
        for item in latents:
            yield without_clipping(Audio(self.codec.decode(item[None])[0, :samples].cpu(), rate))

    @torch.no_grad()
    def regenerate(self, audio: Audio, start_s: float, end_s: float, seeds: Sequence[int]) -> Iterator[Audio]:
        """Yield, for each seed, `audio` with the span from `start_s` to `end_s` made anew."""
        if not 0 <= start_s < min(end_s, audio.duration_s) or end_s > audio.duration_s + 0.05:
            raise ValueError(f"{start_s:g} to {end_s:g} s is not a span of this {audio.duration_s:.2f} s sound.")
        if self.request.duration_s is not None:
            raise ValueError("A regenerated sound is as long as the old one. Leave out the duration.")
        end_s, total = min(end_s, audio.duration_s), self._latent_count(audio.duration_s)
        new = range(int(start_s * self.latents_per_s), min(total, math.ceil(end_s * self.latents_per_s)))
        # Only the sound within a window's length of the span goes through the codec.
        reach = self.codec.latent_count(self._window_length_s(audio.duration_s))
        low, high = max(0, new.start - reach), min(total, new.stop + reach)
        offset = round(low / self.latents_per_s * audio.sample_rate)
        around = torch.atleast_2d(audio.samples)[:, offset : math.ceil(high / self.latents_per_s * audio.sample_rate)]
        wave = Audio(around.mean(0), audio.sample_rate).resample(self.codec.sample_rate).samples
        wave = F.pad(wave, (0, (high - low) * self.codec.samples_per_latent - len(wave)))
        latents = torch.zeros(len(seeds), total, self.codec.latent_dim)
        latents[:, low:high] = self.codec.encode(wave[None]).mean.cpu()
        self._fill(latents, new, audio.duration_s, seeds)

        first, last = round(start_s * audio.sample_rate), round(end_s * audio.sample_rate)
        for item in latents:
            decoded = Audio(self.codec.decode(item[None, low:high])[0].cpu(), self.codec.sample_rate)
            patch = decoded.resample(audio.sample_rate).samples[first - offset : last - offset]
            yield _spliced(audio, patch, first)

    def _duration_s(self) -> float:
        wanted = self.request.duration_s
        if self.video is None or self.video.frames == 1:
            return wanted or self.config.duration_s
        if wanted is not None and wanted > self.video.duration_s + 0.05:
            log.warning("%s lasts %.2f s, so its sound does too.", self.video.path, self.video.duration_s)
        if (duration_s := min(wanted or math.inf, self.video.duration_s)) > MAX_DURATION_S:
            raise ValueError(f"{self.video.path} is past the limit of {MAX_DURATION_S} s. Give a shorter duration.")
        return duration_s

    def _window_length_s(self, duration_s: float) -> float:
        """Return each window's length for a sound of `duration_s`. A very short sound is cut from a longer one."""
        if self.request.window_s is None and self.window_s < duration_s <= 1.1 * self.window_s:
            return duration_s  # A second window would double the work for a moment of sound.
        return min(self.window_s, max(duration_s, MIN_WINDOW_S))

    def takes_several_windows(self, duration_s: float) -> bool:
        return self._window_length_s(duration_s) < duration_s

    def _latent_count(self, duration_s: float) -> int:
        return self.codec.latent_count(max(duration_s, self._window_length_s(duration_s)))

    def _fill(self, latents: Tensor, new: range, duration_s: float, seeds: Sequence[int]) -> None:
        """Sample `latents[:, new]` in place, a row for each prompt and seed, to fit the latents around them."""
        if not seeds:
            raise ValueError("Give at least one seed.")
        for seed in seeds:
            check_seed(seed)
        window_s = self._window_length_s(duration_s)
        length = self.codec.latent_count(window_s)
        timelines, row_seeds = zip(*product(self.request.timelines, seeds), strict=True)
        prompts = {round(time_s * self.latents_per_s): time_s for time_s in timelines[0]}  # By their first latents.
        if (late_s := max(timelines[0])) >= duration_s:
            log.warning("A prompt starts at %g s, after the sound has ended at %.2f s.", late_s, duration_s)
        overlap = min(length - 1, round(self.overlap_s * self.latents_per_s))
        blend = min(overlap // 2, round(_BLEND_S * self.latents_per_s))
        windows = plan_windows(latents.shape[1], new, length=length, overlap=overlap, cuts=prompts)
        features = self._video_features([(window.start / self.latents_per_s, window_s) for window in windows])
        encode_text = lru_cache(maxsize=8)(self._text_features)
        generators = [torch.Generator().manual_seed(seed) for seed in row_seeds]
        # Rows are not batched on a CPU, where that changes the last bits for little gain, nor with the adaptive
        # solver, which would choose one step size for them all.
        group = 1 if self.device.type == "cpu" or self.request.solver == "adaptive" else 8
        groups = [slice(first, first + group) for first in range(0, len(latents), group)]
        self.codec.preload()
        velocity = self.compiled or fast_velocity(self.network)

        with _progress(len(windows) * len(groups), self.sampler.steps, self.request.progress) as report:
            for number, (window, (clip, sync)) in enumerate(zip(windows, features, strict=False)):
                index = torch.arange(window.start, window.start + length, device=self.device)
                prompt_start = max(start for start in prompts if start <= window.new_start)
                # The network sees held latents through noise, so it continues them only roughly. Holding the last few
                # less and less firmly closes the gap. Those of another prompt or the user's own sound stay as they are.
                first = max(window.new_start - blend, prompt_start, new.start, window.start)
                hold = ((window.new_start - index) / (window.new_start - first + 1)).clamp(0, 1)
                hold = hold.masked_fill(index >= new.stop, 1)
                for done, items in enumerate(groups, number * len(groups)):
                    seen = latents[items, window.start : window.start + length]
                    noise = torch.stack([torch.randn(seen.shape[1:], generator=g) for g in generators[items]])
                    texts = [timeline[prompts[prompt_start]] for timeline in timelines[items]]
                    sampled = self.sampler.sample(
                        self.network,
                        noise.to(self.device),
                        clip=clip[None],
                        sync=sync[None],
                        text=torch.cat([encode_text(text) for text in (texts if len(set(texts)) > 1 else texts[:1])]),
                        negative=encode_text(self.request.negative_prompt),
                        known=(seen.to(self.device), hold),
                        velocity=velocity,
                        on_time=partial(report, done),
                    )
                    kept = slice(first - window.start, window.new_stop - window.start)
                    seen[:, kept] = sampled[:, kept].cpu()

    def _video_features(self, spans: list[tuple[float, float]]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each window's clip and sync tokens. Without video both are the empty ones; with a still, sync is."""
        clip, sync, window_s = self.parts.clip, self.parts.sync, spans[0][1]
        if self.video is not None and self.video.frames > 1:
            return video_features(self.video, self.parts, spans, batch_size=self.request.frame_batch)
        token: Tensor = self.network.empty_clip_feat
        if self.video is not None:
            [[frames]] = span_frames(self.video, [clip], [(0.0, 0.0)])
            token = clip.encode(frames)[:1]
        no_sync = self.network.empty_sync_feat.expand(sync.token_count(window_s), -1)
        return repeat((token.expand(clip.token_count(window_s), -1), no_sync))

    def _text_features(self, text: str) -> Tensor:
        return self.parts.text.encode([text]) if text.strip() else self.network.empty_string_feat[None]


def _open_video(request: GenerationRequest) -> Video | Frames | None:
    video = request.video
    if isinstance(video, Tensor | np.ndarray):
        return Frames.from_array(video, request.frame_rate)
    if request.frame_rate is not None:
        raise ValueError("frame_rate is only for frames in a tensor or an array. A file has its own times.")
    if isinstance(video, str | os.PathLike):
        return probe(video)
    if video is None or isinstance(video, Video):
        return video
    raise TypeError(f"The video must be a path, a Video, or frames in one tensor or array, not a {type(video)}.")


def _spliced(audio: Audio, patch: Tensor, first: int) -> Audio:
    """Return `audio` with `patch` in its front channels from sample `first` on. The fades lie inside the patch."""
    samples = audio.samples.clone()
    place = torch.atleast_2d(samples)[:, first : first + len(patch)]
    position = torch.arange(place.shape[1]) + 0.5
    fade = _FADE_S * audio.sample_rate
    # An equal-power fade, because the old and the new sound are uncorrelated.
    angle = (torch.minimum(position, position.flip(0)) / fade).clamp(max=1) * (math.pi / 2)
    place *= angle.cos().clamp(min=0)
    if len(position):
        place[:2] += without_clipping(Audio(patch[: len(position)], audio.sample_rate)).samples * angle.sin()
        place.copy_(without_clipping(Audio(place, audio.sample_rate)).samples)
    return Audio(samples, audio.sample_rate)


@contextmanager
def _progress(
    solves: int, steps: int, progress: bool | Callable[[float], object]
) -> Iterator[Callable[[int, float], None]]:
    """Show progress, and yield a function that takes how many solves are done and the current one's time, 0 to 1."""
    counted, tell = 0, progress if callable(progress) else lambda share: None
    with progress_bar("Generating", solves * steps, show=bool(progress) and not callable(progress)) as advance:

        def report(done: int, t: float) -> None:
            nonlocal counted
            advance(gain := max(0, round((done + t) * steps) - counted))
            counted += gain
            tell(counted / (solves * steps))

        yield report
    tell(1.0)
