"""A shard: a safetensors file with the tokens of some clips. It names them itself, so it needs no manifest."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from treadle.checkpointing import atomic_output
from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.tokens.tensor_files import TensorWriter, opened

FORMAT = "treadle-token-shard"
FOLDER = "shards"
_HEADER_BYTES_PER_CLIP, _HEADER_BYTES = 256, 512

ClipKey = tuple[str, int]  # The digest of a file, and the number of a clip in it.


class EncodedClip(NamedTuple):
    key: ClipKey
    start_s: float
    tokens: Tensor
    stats: TokenStats  # Of its latents.


class ShardContent(NamedTuple):
    """What a shard says of its clips, row by row."""

    name: str
    keys: list[ClipKey]
    latent_sums: Tensor  # (rows, 3, channels): the count, the sum and the sum of squares.

    def stats(self, row: int) -> TokenStats:
        count, sums, squares = self.latent_sums[row]
        return TokenStats(int(count[0]), sums, squares)


def write_shard(path: Path, clips: Iterable[EncodedClip], *, recipe: str, at_most: int) -> None:
    """Write up to `at_most` clips as they come. If none comes, there is no file."""
    clips = iter(clips)
    if (first := next(clips, None)) is None:
        return
    keys, starts_s, sums = [], [], []
    with atomic_output(path) as temporary, temporary.open("wb") as file:
        writer = TensorWriter(file, _HEADER_BYTES + at_most * _HEADER_BYTES_PER_CLIP)
        for row, (key, start_s, tokens, stats) in enumerate(chain([first], clips)):
            writer.append(f"tokens.{row}", tokens)
            keys.append(key)
            starts_s.append(start_s)
            totals, squares = (torch.as_tensor(each).tolist() for each in (stats.sums, stats.squares))
            sums.append([[stats.positions] * len(totals), totals, squares])
        writer.append("start_s", torch.tensor(starts_s, dtype=torch.float64))
        writer.append("latent_sums", torch.tensor(sums, dtype=torch.float64))
        writer.finish({"format": FORMAT, "recipe": recipe, "clips": json.dumps(keys)})


def shard_files(folder: Path) -> list[Path]:
    """Return the shards of the set in `folder`, in the order of their names."""
    return sorted((folder / FOLDER).glob("[!.]*.safetensors"))


def read_contents(folder: Path, recipe: str) -> Iterator[ShardContent]:
    """Yield what each shard of this recipe holds. One that is cut off is passed over, so its clips are coded again."""
    for path in shard_files(folder):
        try:
            with opened(path) as file:
                metadata = file.metadata() or {}
                if metadata.get("recipe") == recipe:
                    keys = [(digest, number) for digest, number in json.loads(metadata["clips"])]
                    yield ShardContent(path.name, keys, file.get_tensor("latent_sums").clone())
        except SafetensorError:
            continue


def read_clip(path: Path, row: int) -> tuple[Tensor, float]:
    """Return a clip's tokens and its start. The file is mapped, and only that clip's pages are read."""
    try:
        with opened(path) as file:
            return file.get_tensor(f"tokens.{row}").clone(), float(file.get_slice("start_s")[row : row + 1])
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}. Run the set's `encode` command again.") from None
