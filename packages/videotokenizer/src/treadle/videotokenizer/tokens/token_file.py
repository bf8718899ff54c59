"""Token files: safetensors that also record what is needed to get the video back. See docs/formats/tokens.md."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor

from treadle.checkpointing import NewerFormatError, atomic_output
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES, NetworkConfig
from treadle.videotokenizer.networks.interface import HALVES, Network
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.checks import are_of_stills, checked_shape, checked_tokens, not_empty
from treadle.videotokenizer.tokens.chunks import FRAMES
from treadle.videotokenizer.tokens.coding import CodingOptions
from treadle.videotokenizer.tokens.padding import ClipShape, token_shape
from treadle.videotokenizer.tokens.tensor_files import TensorWriter, metadata_or_none, opened, raw_bytes
from treadle.videotokenizer.video import MAX_PIXELS
from treadle.videotokenizer.video.reader import check_rate

FORMAT = "treadle-tokens"
VERSION = 1
SUFFIX = ".safetensors"
# The keys of the stored metadata. `TokenFile` has a field of each name.
_SIZE_KEYS = ("frames", "height", "width")
_FRACTION_KEYS = ("rate", "pixel_aspect")
_OPTION_KEYS = ("context_frames", "window", "tile")
_METADATA_KEYS = ("fingerprint", *_SIZE_KEYS, *_FRACTION_KEYS, *_OPTION_KEYS, "source")
_HEADER_BYTES = 1016  # With its 8-byte length, the tensors start at 1024.


def fingerprint(network: Network) -> str:
    """Return a hash of what a network computes. Weights are rounded to bfloat16, so either precision gives the same."""
    digest = hashlib.sha256(json.dumps(network._fingerprint_settings()).encode())
    for key, weight in sorted(network.state_dict().items()):
        digest.update(f"{key}{list(weight.shape)}".encode())
        digest.update(raw_bytes(weight.to(torch.bfloat16)))
    return digest.hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class TokenFile:
    """A `.safetensors` file with the tokens of one clip, and all that is needed to decode them to a video.

    `videotokenizer encode` writes these files, and `videotokenizer decode` reads them. Get a `TokenFile` from
    `TokenFile.open` or `TokenFile.write`.

    Attributes:
        path: Where the file is.
        fingerprint: A hash of the model that made the tokens. `videotokenizer decode` compares it with its own model's.
        frames: The number of frames of the video, before padding.
        height: The video's height in pixels, before padding.
        width: The video's width in pixels, before padding.
        rate: The frames per second. For a variable frame rate, it is the mean.
        pixel_aspect: A pixel's width divided by its height.
        times_s: For a variable frame rate, the time of each frame in seconds. Otherwise None.
        context_frames: The `context_frames` that the video was encoded with. Pass it to `Tokenizer.decode_stream`.
        window: The `window` that the video was encoded with, or None. Pass it to `Tokenizer.decode_stream`.
        tile: The `tile` that the video was encoded with, or None.
        source: A digest of the input file's length and of its two ends. It is empty if the input was not a file.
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
        """Read and check the header of a token file. The tokens stay on disk until you call `read` or `chunks`.

        Raises:
            ValueError: If the file is damaged, or is not a token file.
            NewerFormatError: If the file has a newer format than this release reads.
        """
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist, or is not a file.")
        try:
            with opened(path) as file:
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

    @classmethod
    def write(
        cls,
        path: str | os.PathLike[str],
        tokens: Tensor,
        tokenizer: Tokenizer,
        *,
        rate: float | Fraction = 25,
        shape: Sequence[int] | None = None,
        window: int | None = None,
    ) -> Self:
        """Write your own tokens, such as a generator's sample, to a file that `videotokenizer decode` takes.

        Args:
            path: The file to write. Its name must end in `.safetensors`.
            tokens: One clip or image, as `tokenizer.decode` takes it: a batch of one, and not normalised.
            tokenizer: The model that will decode the tokens. The file records its fingerprint.
            rate: The frames per second of the decoded video.
            shape: The (frames, height, width) to crop the decoded video to. By default nothing is cropped.
            window: The `window` that the tokens were encoded with. It needs `shape`.

        Returns:
            The file that was written.

        Raises:
            FileExistsError: If `path` holds other tensors than tokens, such as a model's weights.
        """
        path, config = Path(path).expanduser(), tokenizer.config
        if path.suffix.lower() != SUFFIX:
            raise ValueError(f"The name of a token file ends in {SUFFIX}, and {path} does not.")
        if not all(hasattr(tokenizer, half) for half in HALVES):
            warnings.warn(
                f"This tokenizer is half a model, so decoding {path} with the whole one needs --allow-other-model.",
                stacklevel=2,
            )
        check_rate(rate)
        CodingOptions(window=window).check(config)
        if tokens.ndim and len(tokens) != 1:
            raise ValueError(
                f"A token file holds one clip, as a batch of one, but these tokens are {tuple(tokens.shape)}. "
                "Pass tokens[i : i + 1] of a batch, or tokens[None] of a clip."
            )
        if are_of_stills(config, tokens):
            tokens, shape = tokens.unsqueeze(FRAMES), None if shape is None else (1, *shape[-2:])
        tokens = not_empty(checked_tokens(config, tokens.detach().cpu()))
        if not tokens.isfinite().all():
            raise ValueError("These latents are not all finite. Has the generator diverged?")
        if holds_other_tensors(path):
            raise FileExistsError(f"{path} holds other tensors than tokens. Choose another path.")
        header = cls(
            path=path,
            fingerprint=fingerprint(tokenizer.network),
            **_clip_of(config, tokens, checked_shape(shape), window)._asdict(),
            rate=Fraction(rate).limit_denominator(1001),
            pixel_aspect=Fraction(1),
            times_s=None,
            context_frames=None if window else CONTEXT_FRAMES,
            window=window,
            tile=None,
            source="",
        )
        kept = tokens.int() if config.is_discrete else tokens.float() if tokens.dtype == torch.float64 else tokens
        write_tokens(header, [kept], {})
        return header

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tokens that `read` returns, with a batch axis of 1."""
        with opened(self.path) as file:
            frames, *lead, height, width = file.get_slice("tokens").get_shape()
        return (1, *lead, frames, height, width)

    def read(self) -> Tensor:
        """Return all the tokens on the CPU, shaped as `Tokenizer.encode` returns them for a batch of one."""
        return next(self.chunks(self.shape[FRAMES]))

    def chunks(self, latent_frames: int) -> Iterator[Tensor]:
        """Yield the tokens, `latent_frames` latent frames at a time, for `Tokenizer.decode_stream`."""
        if not 1 <= latent_frames < math.inf:
            raise ValueError(f"latent_frames is {latent_frames!r}; it takes a whole number of 1 or more.")
        length = self.shape[FRAMES]
        for start in range(0, length, latent_frames):
            # Opened anew, so that the mapped pages of earlier chunks are let go.
            with opened(self.path) as file:
                tokens = file.get_slice("tokens")[start : min(start + latent_frames, length)]
            yield tokens.movedim(0, FRAMES).unsqueeze(0).clone(memory_format=torch.contiguous_format)


def _clip_of(config: NetworkConfig, tokens: Tensor, shape: ClipShape | None, window: int | None) -> ClipShape:
    """Return `shape` if it has these tokens. None stands for the largest clip that has."""
    if shape is None:
        if window is not None:
            raise ValueError("Tokens that were encoded in windows need the shape of their clip.")
        frames, rows, columns = tokens.shape[FRAMES:]
        cell = config.spatial_compression
        return ClipShape(1 + (frames - 1) * config.frames_per_token, rows * cell, columns * cell)
    if (expected := token_shape(config, shape, window)) != tokens.shape[1:]:
        raise ValueError(f"A clip of {tuple(shape)} has tokens of {expected}, but these are {tuple(tokens.shape[1:])}.")
    return shape


def find_token_files(path: Path) -> list[Path]:
    """Return the token files in a folder, to any depth. Any other path is taken to be one."""
    if not path.is_dir():
        return [path]
    if found := sorted(file for file in path.rglob(f"*{SUFFIX}") if not file.name.startswith(".")):
        return found
    raise ValueError(f"{path} holds no {SUFFIX} files.")


def holds_other_tensors(path: Path) -> bool:
    """Tell whether `path` is a whole safetensors file that is no token file, such as a model's weights."""
    return (metadata := metadata_or_none(path)) is not None and metadata.get("format") != FORMAT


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
    """Write the tokens of one clip to `header.path` as they come, with `origin` as further metadata."""
    record = {"format": FORMAT, "version": str(VERSION), **origin}
    record |= {key: str(value) for key in _METADATA_KEYS if (value := getattr(header, key)) is not None}
    with atomic_output(header.path) as temporary, temporary.open("wb") as file:
        writer, frames = TensorWriter(file, _HEADER_BYTES), 0
        if header.times_s is not None:
            writer.append("times_s", torch.tensor(header.times_s, dtype=torch.float64))
        for chunk in chunks:
            writer.append("tokens", chunk[0].movedim(FRAMES, 0))  # Frames first, so that chunks follow one another.
            frames += chunk.shape[FRAMES]
        if not frames:
            raise ValueError(f"Cannot write {header.path}: there are no tokens.")
        writer.finish(record)
