"""What a caller asks of a model, checked before any weights are read. Imports no torch."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from treadle.videotokenizer.video import Video

VideoSource: TypeAlias = "str | os.PathLike[str] | Video | Tensor | NDArray[Any] | None"

MAX_DURATION_S = 4 * 3600
MAX_WINDOW_S = 120
MIN_WINDOW_S = 0.64  # One segment of Synchformer.
MAX_GUIDANCE = 10_000
MAX_STEPS = 1_000_000
MAX_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits.


@dataclass(frozen=True)
class GenerationRequest:
    """The arguments of one call to `FlowAudio.generate`, which describes them."""

    video: Any = None  # A `VideoSource`.
    prompt: str | Mapping[float, str] | list[str] = ""
    frame_rate: float | None = None
    negative_prompt: str = ""
    duration_s: float | None = None
    guidance: float | None = None
    steps: int = 25
    solver: str = "euler"
    fast: bool = False
    window_s: float | None = None
    overlap_s: float | None = None
    frame_batch: int = 16
    progress: bool | Callable[[float], object] = False

    def __post_init__(self) -> None:
        if self.duration_s is not None and not 0 < self.duration_s <= MAX_DURATION_S:
            raise ValueError(f"The duration must be over 0 and at most {MAX_DURATION_S} s, not {self.duration_s:g}.")
        if self.window_s is not None and not MIN_WINDOW_S <= self.window_s <= MAX_WINDOW_S:
            raise ValueError(f"The window must be from {MIN_WINDOW_S} to {MAX_WINDOW_S} s, not {self.window_s:g}.")
        if self.overlap_s is not None and not 0 <= self.overlap_s < math.inf:
            raise ValueError(f"The overlap must be 0 s or more, not {self.overlap_s:g}.")
        if self.guidance is not None:
            check_guidance(self.guidance)
        if not 1 <= self.frame_batch < 2**63:
            raise ValueError(f"The frame batch must be at least 1 and under 2**63, not {self.frame_batch}.")
        check_fast(self.fast, self.steps, self.solver)
        is_list = self.has_several_prompts and self.prompt and all(isinstance(text, str) for text in self.prompt)
        if not (is_list or isinstance(self.prompt, str | Mapping)):
            raise TypeError(
                f"The prompt must be text, a list of one or more, or texts by the second, not {self.prompt!r}."
            )
        for time_s in self.timelines[0]:
            if not 0 <= time_s <= 1e9:
                raise ValueError(f"A prompt must start at 0 s or later, and by 1e9 s, not at {time_s}.")

    @property
    def has_several_prompts(self) -> bool:
        """Whether `prompt` is a list, which asks for a sound for each of its texts."""
        return isinstance(self.prompt, list | tuple)

    @property
    def timelines(self) -> list[dict[float, str]]:
        """For each sound, its texts by the second at which each starts. All have the same seconds, from 0 upwards."""
        if isinstance(self.prompt, Mapping):
            return [dict(sorted({0.0: "", **self.prompt}.items()))]
        return [{0.0: text} for text in ([self.prompt] if isinstance(self.prompt, str) else self.prompt)]


def check_fast(fast: bool, steps: int, solver: str) -> None:
    if fast and (steps, solver) != (GenerationRequest.steps, GenerationRequest.solver):
        raise ValueError("Fast sampling chooses the solver and its steps. Leave those out, or leave out fast.")


def check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise ValueError(f"A seed must be from 0 to {MAX_SEED}, not {seed}.")


def check_guidance(guidance: float) -> None:
    if not abs(guidance) <= MAX_GUIDANCE:
        raise ValueError(
            f"The guidance must be a finite number from -{MAX_GUIDANCE} to {MAX_GUIDANCE}, not {guidance}."
        )
