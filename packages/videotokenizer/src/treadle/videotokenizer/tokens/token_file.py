"""Token files: safetensors that also record what is needed to get the video back. See docs/formats/tokens.md."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.checkpointing import NewerFormatError, atomic_output
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.networks.interface import Network
from treadle.videotokenizer.tokens.chunks import FRAMES
from treadle.videotokenizer.video import MAX_PIXELS

FORMAT = "treadle-tokens"
VERSION = 1
# The keys of the stored metadata. `TokenFile` has a field of each name.
_SIZE_KEYS = ("frames", "height", "width")
_FRACTION_KEYS = ("rate", "pixel_aspect")
_OPTION_KEYS = ("context_frames", "window", "tile")
_METADATA_KEYS = ("fingerprint", *_SIZE_KEYS, *_FRACTION_KEYS, *_OPTION_KEYS, "source")
_HEADER_BYTES = 1016  # With its 8-byte length, the tensors start at 1024.
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int32: "I32"}


def fingerprint(network: Network) -> str:
    """Return a hash of what a network computes. Weights are rounded to bfloat16, so either precision gives the same."""
    digest = hashlib.sha256(json.dumps(network.fingerprint_settings()).encode())
    for key, weight in sorted(network.state_dict().items()):
        digest.update(f"{key}{list(weight.shape)}".encode())
        digest.update(_bytes(weight.to(torch.bfloat16)))
    return digest.hexdigest()[:32]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True, kw_only=True)
class TokenFile:
    """A file that `videotokenizer encode` wrote. Get one from `TokenFile.open`.

    Attributes:
        fingerprint: Names the model that made the tokens.
        frames, height, width: The video's size before padding.
        rate: Frames a second; the mean, if it varies.
        pixel_aspect: A pixel's width over its height.
        times_s: When each frame is shown, for a variable rate. Otherwise None.
        context_frames, window, tile: The options that `encode_stream` was given.
        source: A digest of the input, by which a resumed batch sees that it has changed.
    """

    path: Path
    fingerprint: str
    frames: int
    height: int
    width: int
    rate: Fraction
    pixel_aspect: Fraction
    times_s: Sequence[float] | None = field(repr=False)
    context_frames: int | None
    window: int | None
    tile: int | None
    source: str

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read and check the header. The tokens stay on disk."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist, or is not a file.")
        try:
            with _opened(path) as file:
                record, names = file.metadata() or {}, file.keys()
                times_s = file.get_tensor("times_s").tolist() if "times_s" in names else None
                shape = file.get_slice("tokens").get_shape() if "tokens" in names else []
        except SafetensorError as error:
            raise ValueError(f"{path} is cut off, or is not a token file: {error}.") from None
        if record.get("format") != FORMAT or len(shape) not in (3, 4) or 0 in shape:
            raise ValueError(f"{path} is not a token file. `videotokenizer encode` makes those.")
        if record.get("version", "").isdecimal() and int(record["version"]) > VERSION:
            raise NewerFormatError(
                f"{path} has token file version {record['version']}; this release reads up to {VERSION}. "
                "Upgrade treadle-videotokenizer."
            )
        try:
            fields = _parse(record)
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise ValueError(f"{path} has a damaged header: {error}.") from None
        if times_s is not None and not all(isinstance(time_s, float) and abs(time_s) < 2**31 for time_s in times_s):
            raise ValueError(f"{path} has a damaged header: times_s is not a list of times.")
        return cls(path=path, times_s=times_s, **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `read` gives."""
        with _opened(self.path) as file:
            frames, *lead, height, width = file.get_slice("tokens").get_shape()
        return (1, *lead, frames, height, width)

    def read(self) -> Tensor:
        """Return all the tokens, shaped as `Tokenizer.encode` gives them for a batch of one."""
        return next(self.chunks(self.shape[FRAMES]))

    def chunks(self, latent_frames: int) -> Iterator[Tensor]:
        """Yield the tokens, this many latent frames at a time, for `Tokenizer.decode_stream`."""
        if not 1 <= latent_frames < math.inf:
            raise ValueError(f"latent_frames is {latent_frames!r}; it takes a whole number of 1 or more.")
        length = self.shape[FRAMES]
        for start in range(0, length, latent_frames):
            # Opened anew, so that the mapped pages of earlier chunks are let go.
            with _opened(self.path) as file:
                tokens = file.get_slice("tokens")[start : min(start + latent_frames, length)]
            yield tokens.movedim(0, FRAMES).unsqueeze(0).clone(memory_format=torch.contiguous_format)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a safetensors file. The library takes only UTF-8 paths, so any other is reached through its descriptor."""
    with path.open("rb") as file:
        name = str(path) if printable(path) == str(path) else f"/dev/fd/{file.fileno()}"
        with safe_open(name, "pt") as tensors:
            yield tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Return all the metadata of a safetensors file."""
    with _opened(path) as file:
        return dict(file.metadata() or {})


def holds_other_tensors(path: Path) -> bool:
    """Tell whether `path` is a whole safetensors file that is no token file, such as a model's weights."""
    try:
        return path.is_file() and read_metadata(path).get("format") != FORMAT
    except SafetensorError:
        return False


def _parse(record: dict[str, str]) -> dict[str, Any]:
    if record["version"] != str(VERSION):
        raise ValueError(f"version is {record['version']!r}")
    numbers: dict[str, Any] = {name: int(record[name]) for name in _SIZE_KEYS}
    for name in _FRACTION_KEYS:
        above, _, below = record[name].partition("/")
        numbers[name] = Fraction(int(above), int(below or 1))
    numbers |= {name: int(record[name]) if name in record else None for name in _OPTION_KEYS}
    for name, value in numbers.items():
        if value is not None and not 0 < value < 2**31:
            raise ValueError(f"{name} is {value}")
    if numbers["height"] * numbers["width"] > MAX_PIXELS:
        raise ValueError(f"frames of {numbers['width']}x{numbers['height']} are past the limit of {MAX_PIXELS} pixels")
    return numbers | {"fingerprint": record["fingerprint"], "source": record.get("source", "")}


def write_tokens(header: TokenFile, chunks: Iterable[Tensor], origin: Mapping[str, str]) -> None:
    """Write the tokens of one clip to `header.path` as they come, with `origin` as further metadata.

    The safetensors library needs whole tensors. Its format does not: with frames as the first axis, chunks follow one
    another, and the header is filled in at the end.
    """
    record = {"format": FORMAT, "version": str(VERSION), **origin}
    record |= {key: str(value) for key in _METADATA_KEYS if (value := getattr(header, key)) is not None}
    table: dict[str, Any] = {"__metadata__": record}
    with atomic_output(header.path) as temporary, temporary.open("wb") as file:
        file.seek(8 + _HEADER_BYTES)
        start = 0
        if header.times_s is not None:
            start = file.write(_bytes(torch.tensor(header.times_s, dtype=torch.float64)))
            table["times_s"] = {"dtype": "F64", "shape": [len(header.times_s)], "data_offsets": [0, start]}
        frames = 0
        for chunk in chunks:
            tokens = chunk[0].movedim(FRAMES, 0)
            file.write(_bytes(tokens))
            frames += len(tokens)
            shape = [frames, *tokens.shape[1:]]
            offsets = [start, start + math.prod(shape) * tokens.element_size()]
            table["tokens"] = {"dtype": _DTYPES[tokens.dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(table).encode()
        if not frames or len(text) > _HEADER_BYTES:
            raise ValueError(f"Cannot write {header.path}: there are no tokens, or the header is too long.")
        file.seek(0)
        file.write(_HEADER_BYTES.to_bytes(8, "little") + text.ljust(_HEADER_BYTES))
