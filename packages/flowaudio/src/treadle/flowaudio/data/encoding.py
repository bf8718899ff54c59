"""Running the codec and the encoders on decoded clips, a batch at a time."""

import os
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from treadle.flowaudio.data.decoding import DecodedClip, ExtractSettings, decode_file
from treadle.flowaudio.data.groups import MORE_TEXT, EncodedClip, SkippedInput, StoredClip
from treadle.flowaudio.data.media import MediaFile
from treadle.flowaudio.data.workers import decode_ahead
from treadle.flowaudio.memory import naming_out_of_memory
from treadle.flowaudio.parts.frozen_parts import FrozenParts

Results = Generator[EncodedClip | SkippedInput | None, None, None]  # None ends each file.


@dataclass(frozen=True)
class Batching:
    """How much is done at once. None chooses for the machine.

    Attributes:
        frames: Frames that go through a video encoder.
        clips: Clips that are encoded together. The last bits of a clip's features may depend on the others in its
            batch. So on a CPU, which gains little from batches, the default is 1.
        workers: Threads that decode files.
    """

    frames: int = 16
    clips: int | None = None
    workers: int | None = None


def encode_files(
    files: Sequence[MediaFile], parts: FrozenParts, settings: ExtractSettings, batching: Batching
) -> Results:
    """Yield each clip of the files with its arrays, or why it was left out, in order. Batches run across files."""
    batch_size = batching.clips or (1 if parts.codec.device.type == "cpu" else 8)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = batching.workers or min(8, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    waiting: list[DecodedClip | SkippedInput | None] = []
    texts: dict[str, Tensor] = {}

    def encode_waiting() -> Results:
        nonlocal texts
        clips = [each for each in waiting if isinstance(each, DecodedClip)]
        if clips:
            with naming_out_of_memory(clips[-1].file, "the frame batch or the batch size"):
                texts = _encode_texts([clip.file for clip in clips], parts, batch_size, known=texts)
                arrays = _encode_clips(clips, parts, batching.frames)
        for each in waiting:
            if isinstance(each, DecodedClip):
                file = each.file
                clip = StoredClip(file.name, each.start_s, file.caption, bool(each.frames), file.more_captions)
                yield clip, arrays.pop(0) | text_arrays(file, texts)
            else:
                yield each
        waiting.clear()

    with closing(decode_ahead(files, partial(decode_file, parts=parts, settings=settings), workers)) as decoded:
        for result in decoded:
            waiting.append(result)
            if sum(isinstance(each, DecodedClip) for each in waiting) in (0, batch_size):
                yield from encode_waiting()
    yield from encode_waiting()


def encode_file(file: MediaFile, results: Results) -> Iterator[EncodedClip | SkippedInput]:
    """Run `results`, from `encode_files`, until it has encoded `file`, which must be its next. Yield what that gave."""
    while (result := next(results)) is not None:
        assert (result if isinstance(result, SkippedInput) else result[0]).source == file.name
        yield result


def encode_captions(file: MediaFile, parts: FrozenParts) -> dict[str, Tensor]:
    """Return the arrays of a file's captions, which all its clips share."""
    return text_arrays(file, _encode_texts([file], parts, 1, known={}))


@torch.no_grad()
def _encode_texts(
    files: Sequence[MediaFile], parts: FrozenParts, batch_size: int, *, known: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the tokens of each caption of the files."""
    captions = dict.fromkeys(caption for file in files for caption in (file.caption, *file.more_captions))
    texts = {caption: known[caption] for caption in captions if caption in known}
    new = [caption for caption in captions if caption not in known]
    for first in range(0, len(new), batch_size):
        batch = new[first : first + batch_size]
        texts |= zip(batch, parts.text.encode(batch).cpu(), strict=True)
    return texts


def text_arrays(file: MediaFile, texts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the arrays that a file's clips store, given the tokens of each of its captions."""
    more = {MORE_TEXT: torch.stack([texts[caption] for caption in file.more_captions])} if file.more_captions else {}
    return {"text": texts[file.caption], **more}


@torch.no_grad()
def _encode_clips(clips: Sequence[DecodedClip], parts: FrozenParts, frame_batch: int) -> list[dict[str, Tensor]]:
    means, stds = (x.cpu() for x in parts.codec.encode(torch.stack([clip.samples for clip in clips])))
    arrays = [{"mean": mean, "std": std} for mean, std in zip(means, stds, strict=True)]
    if videos := [index for index, clip in enumerate(clips) if clip.frames]:
        for view, (name, encoder) in enumerate({"clip": parts.clip, "sync": parts.sync}.items()):
            encoded = encoder.encode_clips([clips[index].frames[view] for index in videos], batch_size=frame_batch)
            for index, tokens in zip(videos, encoded, strict=True):
                arrays[index][name] = tokens.cpu()
    return arrays
