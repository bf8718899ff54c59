import os
from bisect import bisect_right
from itertools import accumulate
from operator import index as as_integer
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from treadle.videotokenizer.input_files import digest_of, printable
from treadle.videotokenizer.loading.model_folder import parse_stats
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.sets import shards
from treadle.videotokenizer.sets.manifest import MANIFEST, read_manifest
from treadle.videotokenizer.sets.plan import INDEX_FILE
from treadle.videotokenizer.tokens.tensor_files import read_metadata
from treadle.videotokenizer.tokens.token_file import SUFFIX, TokenFile, find_token_files


class TokenDataset(Dataset[dict[str, Any]]):
    """A map-style dataset of the clips in a token set, which `videotokenizer encode` makes.

    Each item is a dict with these keys:

    - `tokens`: the clip's tokens as `Tokenizer.encode` returns them, without the batch axis and not normalised.
    - `caption`: the first caption of the clip's file, or an empty string.
    - `source`: the name of that file.
    - `start_s`: the time in that file at which the clip starts, in seconds.

    The clips are ordered by file, and then by time. Each read memory-maps one shard and leaves no file open, so any
    number of DataLoader workers can share the dataset.

    Args:
        folder: The token set. A folder of token files works too: each file is then one clip, and there are no captions,
            settings or statistics.

    Attributes:
        latent_stats: The statistics of all the set's latents, measured before any quantizer.
        settings: The options of `encode` that shaped the tokens, such as `fps`, `crop` and `clip_frames`.
        model_fingerprint: A hash of the model that made the tokens, like `TokenFile.fingerprint`.
        fingerprint: A string that changes with the clips or their captions. A `Trainer` uses it to refuse a resume on
            other data.

    Raises:
        ValueError: If the `encode` command that makes the set has not finished.
    """

    latent_stats: LatentStats | None
    settings: dict[str, Any]
    model_fingerprint: str
    fingerprint: str

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        if not self._folder.is_dir():
            raise FileNotFoundError(f"{folder} does not exist, or is not a folder. `videotokenizer encode` makes sets.")
        # Each run of clips: its file, its first row there (None in a token file), its source and its caption.
        self._runs: list[tuple[str, int | None, str, str]] = []
        is_set = any((self._folder / name).exists() for name in (MANIFEST, INDEX_FILE))
        self._firsts = [0, *accumulate(self._open_set() if is_set else self._open_token_files())]

    def __len__(self) -> int:
        """Return the number of clips."""
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return one clip as a dict with `tokens`, `caption`, `source` and `start_s`."""
        if not -len(self) <= (index := as_integer(index)) < len(self):
            raise IndexError(f"{self._folder} has {len(self)} clips, so there is no clip {index}.")
        index %= len(self)
        run = bisect_right(self._firsts, index) - 1
        file, first_row, source, caption = self._runs[run]
        if first_row is None:
            tokens, start_s = TokenFile.open(self._folder / file).read()[0], 0.0
        else:
            tokens, start_s = shards.read_clip(
                self._folder / shards.FOLDER / file, first_row + index - self._firsts[run]
            )
        return {"tokens": tokens, "caption": caption, "source": source, "start_s": start_s}

    def _open_set(self) -> list[int]:
        """Read the manifest, and return the length of each run."""
        path, counts = self._folder / MANIFEST, []
        if not (record := read_manifest(self._folder) if path.exists() else {}).get("finished"):
            raise ValueError(f"{self._folder} is not finished. Run its `videotokenizer encode` command again.")
        try:
            self.settings, self.model_fingerprint = record["settings"], record["fingerprint"]
            self.latent_stats, self.fingerprint = parse_stats(record["latent_stats"], path), f"the set {record['id']}"
            for source in record["sources"]:
                for shard, first_row, count in source["runs"]:
                    self._runs.append(
                        (record["shards"][shard], first_row, source["name"], [*source["captions"], ""][0])
                    )
                    counts.append(as_integer(count))
            missing = set(record["shards"]) - {file.name for file in shards.shard_files(self._folder)}
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}. Run the set's `encode` command again.") from None
        if missing:
            raise FileNotFoundError(
                f"{self._folder} lacks {len(missing)} of its shards, such as {min(missing)}. "
                "Copy them, or run the set's `encode` command again."
            )
        return counts

    def _open_token_files(self) -> list[int]:
        first, digests = None, []
        for path in find_token_files(self._folder):
            file = TokenFile.open(path)
            if file.fingerprint != (first := first or file).fingerprint:
                raise ValueError(f"{first.path} and {path} were encoded by different models.")
            name = path.relative_to(self._folder).as_posix()
            self._runs.append((name, None, printable(name.removesuffix(SUFFIX)), ""))
            metadata = sorted(item for item in read_metadata(path).items() if item[0] != "source_stamp")
            digests.append(digest_of(metadata))
            self.model_fingerprint = file.fingerprint
        self.latent_stats, self.settings, self.fingerprint = None, {}, f"the token files {digest_of(digests)}"
        return [1] * len(self._runs)
