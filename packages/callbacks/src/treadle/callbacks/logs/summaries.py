"""Encoding `Media` as TensorBoard summaries.

Histograms come from `torch.utils.tensorboard.summary`. Its other summaries do not serve: `video` needs moviepy, `audio`
is mono only, `text` changes the tag and shows in a table, and `image` takes twice as long to encode, with a grid that
has no gaps and refuses an alpha channel.
"""

import io
import math
import re
import textwrap
import wave
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata  # type: ignore[import-untyped]
from tensorboard.compat.proto.tensor_pb2 import TensorProto  # type: ignore[import-untyped]
from tensorboard.compat.proto.types_pb2 import DT_STRING  # type: ignore[import-untyped]
from tensorboard.plugins.custom_scalar import layout_pb2  # type: ignore[import-untyped]
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG, create_summary_metadata  # type: ignore[import-untyped]
from torch import Tensor

from treadle.callbacks.sharding import is_dtensor
from treadle.trainloop import Media

_GAP_PIXELS = 2
_HISTOGRAM_BINS = 64
_PALETTE_SAMPLE_PIXELS = 8192
# A spectrogram's colours, from quiet to loud. Each is brighter than the last.
_HEAT = np.array([(0, 0, 8), (70, 20, 110), (185, 55, 115), (250, 140, 90), (255, 250, 200)])


def summarize(name: str, media: Media) -> Summary.Value:
    """Check the media, and encode them as a summary's value with the tag `name`."""
    if media.kind == "text":
        return _text(name, str(media.data))
    data = torch.as_tensor(media.data).detach()
    if is_dtensor(data):  # Only rank 0 comes here, so it cannot gather.
        raise ValueError(f"The {media.kind} is sharded. Call trainloop.full_tensor on it on every rank, and log that.")
    data = data.cpu()
    if not data.numel():
        raise ValueError(f"The {media.kind} is empty: its shape is {tuple(data.shape)}.")
    if media.kind in ("video", "audio") and not (media.rate and media.rate > 0):
        raise ValueError(f"The {media.kind} needs a rate above 0, not {media.rate}.")
    match media.kind:
        case "image":
            images = _with_batch_axis(data, 4, "An image is [C, H, W] or [N, C, H, W]")
            return Summary.Value(tag=name, image=_encode_frames(_grid(images[:, :, None])))
        case "video":
            clips = _with_batch_axis(data, 5, "A video is [C, T, H, W] or [N, C, T, H, W]")
            return Summary.Value(tag=name, image=_encode_frames(_grid(clips), media.rate))
        case "spectrogram":
            return Summary.Value(tag=name, image=_encode_frames(_heat_map(data)))
        case "audio":
            return Summary.Value(tag=name, audio=_encode_wav(data, round(media.rate or 0)))
        case "histogram":
            return _histogram(name, data)
    raise ValueError(f"{media.kind!r} is not a kind of Media.")


def charts_of_bins(metrics: Iterable[str]) -> Summary.Value:
    """Return a layout for the Custom Scalars page, in which each of these metrics is a chart with a line per bin."""
    charts = [
        layout_pb2.Chart(title=name, multiline=layout_pb2.MultilineChartContent(tag=[rf"^{re.escape(name)}/-?\d"]))
        for name in sorted(metrics)
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Binned metrics", chart=charts)])
    tensor = TensorProto(dtype=DT_STRING, string_val=[layout.SerializeToString()])
    return Summary.Value(tag=CONFIG_SUMMARY_TAG, metadata=create_summary_metadata(), tensor=tensor)


def valid_text(text: str) -> str:
    """Return `text` as valid UTF-8, which the name of a file need not be."""
    return text.encode(errors="backslashreplace").decode()


def _text(name: str, text: str) -> Summary.Value:
    # TensorBoard renders Markdown. Indented, the text is a code block and shows as it is.
    block = textwrap.indent(text, "    ").encode(errors="backslashreplace")
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=name, metadata=metadata, tensor=TensorProto(dtype=DT_STRING, string_val=[block]))


def _with_batch_axis(data: Tensor, dimensions: int, expected: str) -> Tensor:
    batch = data[None] if data.ndim == dimensions - 1 else data
    if batch.ndim != dimensions or batch.shape[1] not in (1, 3, 4):
        raise ValueError(f"{expected}, with 1, 3 or 4 channels, but the shape is {tuple(data.shape)}.")
    return batch


def _grid(clips: Tensor) -> np.ndarray:
    """Lay clips [N, C, T, H, W] out in a nearly square grid, and return its uint8 frames [T, H', W', 3 or 4]."""
    if clips.dtype != torch.uint8:
        clips = (clips.float().nan_to_num(0.0).clamp(0, 1) * 255).round().to(torch.uint8)
    count, channels, frames, height, width = clips.shape
    columns = math.ceil(math.sqrt(count))
    rows, down, across = math.ceil(count / columns), height + _GAP_PIXELS, width + _GAP_PIXELS
    grid = np.zeros((frames, rows * down - _GAP_PIXELS, columns * across - _GAP_PIXELS, max(channels, 3)), np.uint8)
    for index, clip in enumerate(clips.permute(0, 2, 3, 4, 1).numpy()):
        top, left = index // columns * down, index % columns * across
        grid[:, top : top + height, left : left + width] = clip
    return grid


def _heat_map(data: Tensor) -> np.ndarray:
    """Colour a spectrogram over its own range, as one uint8 frame [1, bands, frames, 3] with low bands below."""
    if data.ndim != 2:
        raise ValueError(f"A spectrogram is [bands, frames], but the shape is {tuple(data.shape)}.")
    finite = _finite_values(data)
    low, high = finite.min(), finite.max()
    values = np.nan_to_num(data.flip(0).double().numpy(), nan=low, posinf=high, neginf=low)
    levels = (values - low) / ((high - low) or 1.0)
    stops = np.linspace(0, 1, len(_HEAT))
    return np.stack([np.interp(levels, stops, channel) for channel in _HEAT.T], -1).round().astype(np.uint8)[None]


def _encode_frames(frames: np.ndarray, rate: float | None = None) -> Summary.Image:
    """Encode one frame as a PNG, or several as a looping GIF."""
    file = io.BytesIO()
    if len(frames) > 1 and rate:
        first, *rest = _in_256_colours(frames[..., :3])
        # A GIF counts in hundredths of a second, and browsers slow down anything under two.
        first.save(file, "GIF", save_all=True, append_images=rest, loop=0, duration=10 * max(2, round(100 / rate)))
    else:
        Image.fromarray(frames[0]).save(file, "PNG", compress_level=3)
    _, height, width, channels = frames.shape
    return Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=file.getvalue())


def _in_256_colours(frames: np.ndarray) -> list[Image.Image]:
    """Reduce all frames to one palette, from a sample of their pixels. A palette for each is slow, and flickers."""
    pixels = frames.reshape(-1, 3)
    palette = Image.fromarray(np.random.default_rng(0).choice(pixels, (1, _PALETTE_SAMPLE_PIXELS))).quantize()
    return [Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]


def _encode_wav(data: Tensor, rate: int) -> Summary.Audio:
    samples = torch.atleast_2d(data)
    if samples.ndim != 2 or len(samples) > 8:
        raise ValueError(f"Audio is [samples] or [up to 8 channels, samples], but the shape is {tuple(data.shape)}.")
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(samples), 2, rate, 0, "NONE", ""))
        writer.writeframes((samples.float().nan_to_num(0.0).clamp(-1, 1) * 32767).round().short().T.numpy().tobytes())
    return Summary.Audio(
        sample_rate=rate,
        num_channels=len(samples),
        length_frames=samples.shape[1],
        encoded_audio_string=file.getvalue(),
        content_type="audio/wav",
    )


def _histogram(name: str, data: Tensor) -> Summary.Value:
    from torch.utils.tensorboard.summary import histogram  # Imported late: it loads TensorFlow, if that is installed.

    values = _finite_values(data)
    low, high = values.min(), values.max()
    return histogram(name, values, np.linspace(low, high, _HISTOGRAM_BINS + 1 if low < high else 2)).value[0]


def _finite_values(data: Tensor) -> np.ndarray:
    values = data.double().flatten()
    if not len(values := values[values.isfinite()]):
        raise ValueError("None of its values is finite.")
    return values.numpy()
