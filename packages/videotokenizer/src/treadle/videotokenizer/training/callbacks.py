"""Callbacks for tokenizer batches: dicts with `video`, `loss_mask` and `valid`, as `train` makes them."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.trainloop import Callback, Media, Run, StepResult
from treadle.videotokenizer.training.config import LossConfig
from treadle.videotokenizer.training.data import Batch
from treadle.videotokenizer.training.index import check_skipped

log = logging.getLogger(__name__)

_FILES_SHOWN = 4
_ERROR_GAIN = 4
_MAX_GRAM_SHARE, _ADVISED_GRAM_SHARE = 1 / 3, 0.1
_FEWEST_JUDGED = 1000  # The share of bad samples among fewer than this is too much a matter of chance.
# TensorBoard's videos are GIFs, which are large and slow to encode.
_VIDEO_SIDE, _VIDEO_FRAMES, _VIDEO_RATE = 96, 9, 8


class ExpandLossMask(Callback, stored_as="expand_loss_mask"):
    """A callback that widens each batch's loss mask with a square max-pool.

    A batch must be a dict whose `loss_mask` is (batch, 1, frames, height, width) or (batch, 1, height, width). Each
    frame is widened separately. If the batch has a `valid` tensor that is 0 on padding, the mask stays 0 there.

    Args:
        size: The side of the max-pool in pixels. It must be odd.
    """

    draws_random = False

    def __init__(self, size: int = 51) -> None:
        if not (size >= 1 and size % 2 == 1):
            raise ValueError(f"size is {size}; it must be a positive odd number.")
        self._size = size

    def on_batch(self, run: Run, batch: Batch) -> None:
        """Replace the batch's `loss_mask` with the widened mask."""
        mask = batch["loss_mask"]
        reach = min(self._size // 2, max(mask.shape[-2:]))  # Reaching further would only cost time.
        planes = mask.flatten(0, -3)
        planes = F.max_pool2d(planes, (1, 2 * reach + 1), 1, (0, reach))
        planes = F.max_pool2d(planes, (2 * reach + 1, 1), 1, (reach, 0))
        batch["loss_mask"] = planes.view_as(mask) * batch.get("valid", 1)


class ReconstructionGrid(Callback, stored_as="reconstruction_grid"):
    """Logs validation's input, reconstruction and error (times 4) side by side: a frame, and a video of the centre.

    It shows the first few files that rank 0 validates, with the averaged weights if there are any.
    """

    draws_random = False
    _shown = 0

    def on_validation_start(self, run: Run) -> None:
        self._shown = 0

    def on_validation_step_end(self, run: Run, batch: Batch, result: StepResult) -> None:
        if not run.is_main or self._shown >= _FILES_SHOWN or batch["error"][0]:
            return
        self._shown += 1
        name, clips = batch["name"][0], (batch["video"][0], result.variants.get("ema", result).outputs.video[0])
        _, frames, height, width = clips[0].shape
        still = side_by_side(*(clip[:, frames // 2, None] for clip in clips))
        run.log_media(f"reconstruction/{name}", Media("image", still[:, 0]))
        if frames > 1:
            top, left = (max(0, extent - _VIDEO_SIDE) // 2 for extent in (height, width))
            centres = (clip[:, :_VIDEO_FRAMES, top : top + _VIDEO_SIDE, left : left + _VIDEO_SIDE] for clip in clips)
            run.log_media(f"reconstruction_video/{name}", Media("video", side_by_side(*centres), rate=_VIDEO_RATE))


def side_by_side(target: Tensor, reconstruction: Tensor) -> Tensor:
    """Join input, reconstruction and error in [0, 1] along the width of (3, frames, height, width) clips."""
    target, made = ((clip.float().clamp(-1, 1) + 1) / 2 for clip in (target, reconstruction))
    return torch.cat([target, made, ((made - target).abs() * _ERROR_GAIN).clamp_max(1)], dim=3)


class GramShare(Callback, stored_as="gram_share"):
    """Warns, once, if the Gram term is much of the loss. It grows with the fourth power of a backbone's features."""

    draws_random = False

    def __init__(self, losses: LossConfig) -> None:
        self._losses, self._warned = losses, False

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if self._warned or not run.is_main or "train/gram" not in scalars:
            return
        weights = {name: term.at(run.step - 1) for name, term in self._losses.weights().items()}
        # The adversarial term can be negative.
        terms = {name: abs(weight * scalars.get(f"train/{name}", 0.0)) for name, weight in weights.items()}
        gram, total = terms["gram"], sum(terms.values())
        if gram > _MAX_GRAM_SHARE * total:
            self._warned = True
            advised = weights["gram"] * (total - gram) / gram * _ADVISED_GRAM_SHARE / (1 - _ADVISED_GRAM_SHARE)
            log.warning(
                f"The Gram term is {gram / total:.0%} of the loss at step {run.step}. The ready configs' weights are "
                f"for VGG-16, and {self._losses.backbone} has another scale. "
                f"losses.gram.weight={advised:.2g} would make it {_ADVISED_GRAM_SHARE:.0%}."
            )


class ShardSamples(NamedTuple):
    """How many samples a run has in shards, how many of them a step reads, and a hash of those shards."""

    total: int
    per_step: int
    fingerprint: str


class SkippedFiles(Callback, stored_as="skipped_files"):
    """Names, once, each file that fails while it is read, logs the count, and stops the run if too many have.

    Args:
        usable: The names of the files that the run reads.
        skipped: Why indexing has left out each of the others, by name.
        limit: The share that may be skipped.
        shards: The run's samples in shards, if it has any. The share is of those that have been read.
    """

    draws_random = False

    def __init__(
        self, usable: Collection[str], skipped: Mapping[str, str], limit: float, shards: ShardSamples | None = None
    ) -> None:
        self._usable, self._skipped, self._limit, self._shards = usable, skipped, limit, shards
        self._failed: dict[str, str] = {}
        self._new: dict[str, str] = {}  # The failures that only this rank knows of.

    @property
    def reasons(self) -> dict[str, str]:
        """Why each file was skipped, in whole or in part, by name."""
        return {**self._skipped, **self._failed}

    def on_batch(self, run: Run, batch: Batch) -> None:
        self._new |= {name: error for name, error in zip(batch["name"], batch["error"], strict=True) if error}

    def on_step_end(self, run: Run, batch: Batch, result: StepResult) -> None:
        if run.step % run.log_every == 0 or run.step == run.steps:
            run.log({"data/skipped_files": self._checked_count(run)})

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._checked_count(run)

    def on_checkpoint_start(self, run: Run) -> None:
        self._gather_failures(run)

    def _checked_count(self, run: Run) -> int:
        self._gather_failures(run)
        count = len(self._skipped) + len(self._failed)
        read = min(self._shards.total, max(_FEWEST_JUDGED, run.step * self._shards.per_step)) if self._shards else 0
        check_skipped(count, len(self._skipped) + len(self._usable) + read, self._limit)
        return count

    def _gather_failures(self, run: Run) -> None:
        new, self._new = self._new, {}
        for failures in run.ranks.gather(new):
            for name, error in failures.items():
                if name not in self._failed:
                    self._failed[name] = error
                    if run.is_main:
                        log.warning("Skipping what cannot be read of a file: %s", error)

    def state_dict(self) -> dict[str, Any]:
        state = {"named": list(self._failed), "reasons": list(self._failed.values())}
        return {**state, "shards": self._shards.fingerprint} if self._shards else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        reasons = state.get("reasons") or ["Part of it could not be read."] * len(state["named"])
        same_shards = self._shards and state.get("shards") == self._shards.fingerprint
        usable = set(state["named"] if same_shards else self._usable)  # The run may go on with other files.
        self._failed = {name: why for name, why in zip(state["named"], reasons, strict=True) if name in usable}
