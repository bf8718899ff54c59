"""Streams, windows and tiles."""

import copy
import gc
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizer_fixtures import (
    BOTTLENECKS,
    PUBLISHED,
    TINY,
    TINY_VIDEO,
    assert_same_tokens,
    error,
    narrow,
    noise,
    seeded,
    tiny,
    with_bottleneck,
)

from treadle.videotokenizer.kernels import switch
from treadle.videotokenizer.networks.interface import StreamState
from treadle.videotokenizer.tokens import padding, tiles


def join(chunks):
    return torch.cat(list(chunks), -3)


def cut(data, clip):
    """Random chunks, some of them empty."""
    length = clip.shape[-3]
    marks = [0, *sorted(data.draw(st.lists(st.integers(0, length), min_size=1, max_size=6))), length]
    return [clip[..., start:stop, :, :] for start, stop in pairwise(marks)]


@pytest.mark.parametrize("name", TINY_VIDEO)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(data=st.data(), frames=st.integers(1, 45), height=st.integers(9, 20), batch=st.integers(1, 2))
def test_streamed_equals_whole(name, data, frames, height, batch):
    model, clip = tiny(name), noise("clip", (batch, 3, frames, height, 17))
    tokens = model.encode(clip)
    assert_same_tokens(join(model.encode_stream(cut(data, clip))), tokens)
    pixels = join(model.decode_stream(cut(data, tokens), shape=clip.shape))
    assert error(pixels, model.decode(tokens, shape=clip.shape)) < 1e-4


@pytest.mark.parametrize("kind", [*PUBLISHED, *BOTTLENECKS])
def test_every_preset_and_bottleneck_streams(kind, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = copy.deepcopy(with_bottleneck(kind) if kind in BOTTLENECKS else seeded(narrow(kind))).to(device)
    clip = noise("clip", (1, 3, 19, 16, 16))
    tokens = model.encode(clip)
    assert_same_tokens(join(model.encode_stream(clip.split(7, 2))), tokens)
    assert error(join(model.decode_stream(tokens.tensor_split([1, 2], -3))), model.decode(tokens)) < 1e-4


def test_winograd_streams(monkeypatch):
    model, clip = tiny("tiny-CV4"), noise("clip", (2, 3, 33, 16, 24))
    tokens = model.encode(clip)
    pixels = model.decode(tokens)
    monkeypatch.setattr(switch, "MIN_CHANNELS", 1)
    monkeypatch.setattr(switch, "MIN_POSITIONS", 1)
    assert 0 < error(join(model.encode_stream(clip.split([1, 16, 4, 12], 2))), tokens) < 1e-4
    assert 0 < error(join(model.decode_stream(tokens.split([2, 4, 3], 2))), pixels) < 1e-4


def test_the_default_context_covers_121_frames():
    model, clip = tiny("tiny-CV"), noise("clip", (1, 3, 129, 8, 8))
    whole, streamed = model.encode(clip), join(model.encode_stream(clip.split(40, 2)))
    assert error(streamed[:, :, :16], whole[:, :, :16]) < 1e-5
    assert error(streamed[:, :, 16], whole[:, :, 16]) > 1e-4
    assert error(join(model.encode_stream(clip.split(40, 2), context_frames=None)), whole) < 1e-5


@pytest.mark.parametrize("context", [1, 17])
def test_past_the_limit_chunking_still_changes_nothing(context):
    model, clip = tiny("tiny-CV"), noise("clip", (1, 3, 57, 8, 16))
    tokens = join(model.encode_stream([clip], context_frames=context))
    assert error(join(model.encode_stream(clip.split(11, 2), context_frames=context)), tokens) < 1e-4
    pixels = [join(model.decode_stream(tokens.split(size, 2), context_frames=context)) for size in (1, 8)]
    assert error(*pixels) < 1e-4


def test_a_stream_reads_no_further_than_it_must_and_its_state_stops_growing():
    model, taken = tiny("tiny-CV4"), []

    def camera():
        buffer = torch.empty(1, 3, 4, 8, 8)
        while True:
            taken.append(noise(len(taken), buffer.shape))
            yield buffer.copy_(taken[-1])

    def state_bytes():
        streams = [item for item in gc.get_objects() if type(item) is StreamState and item.context == 3]
        return sum(past.untyped_storage().nbytes() for stream in streams for past in stream.past.values())

    stream, tokens, sizes = model.encode_stream(camera(), context_frames=9), [], []
    for count in range(1, 13):
        tokens.append(next(stream))
        assert len(taken) == count
        assert torch.is_grad_enabled()
        if count in (4, 12):
            sizes.append(state_bytes())
    assert sizes[0] == sizes[1] > 0
    assert error(join(tokens[:3]), model.encode(join(taken)[:, :, :9])) < 1e-4


def test_two_streams_share_one_model():
    model = tiny("tiny-CV")
    clips = [noise("a", (1, 3, 25, 16, 16)), noise("b", (2, 3, 25, 8, 24))]
    streams = [model.decode_stream(model.encode_stream(clip.split(8, 2))) for clip in clips]
    for clip, chunks in zip(clips, zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert error(join(chunks), model.decode(model.encode(clip))) < 1e-4


def test_a_stream_keeps_its_size():
    with pytest.raises(ValueError, match=r"began with .* \(1, 16, 16\), but a chunk has \(1, 16, 8\)"):
        list(tiny("tiny-CV").encode_stream([torch.zeros(1, 3, 2, 16, 16), torch.zeros(1, 3, 2, 16, 8)]))


@pytest.mark.parametrize(("name", "window"), [("tiny-CV", 17), ("tiny-CV4", 17), ("tiny-DV", 12), ("tiny-CI", 17)])
def test_windows_are_padded_evenly_and_coded_apart(name, window):
    model, clip = tiny(name), noise("clip", (1, 3, 38, 21, 6))
    tokens, pixels = [], []
    for part in clip.split(window, 2):
        extra = (1 - part.shape[2]) % 8 if model.config.is_video else 0
        padded = np.pad(part, [(0, 0), (0, 0), (extra // 2, extra - extra // 2), (0, 0), (0, 0)], mode="edge")
        padded = np.pad(padded, [(0, 0)] * 3 + [(5, 6), (5, 5)], constant_values=-1)
        tokens.append(model.encode(torch.from_numpy(padded)))
        pixels.append(model.decode(tokens[-1])[:, :, extra // 2 : extra // 2 + part.shape[2], 5:26, 5:11])
    tokens, pixels = join(tokens), join(pixels)
    assert tokens.shape[1:] == padding.token_shape(model.config, padding.ClipShape(38, 21, 6), window)
    assert_same_tokens(model.encode(clip, window=window), tokens)
    assert_same_tokens(join(model.encode_stream(clip.split(5, 2), window=window)), tokens)
    assert error(join(model.decode_stream(tokens.split(2, -3), shape=clip.shape, window=window)), pixels) < 1e-4


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 20))
def test_tiles_overlap_and_blend_to_what_they_agree_on(height, width, tile):
    spans = tiles.spans(height, tile)
    assert (spans[0].start, spans[-1].stop) == (0, height)
    assert all(left.stop - right.start >= tile / 4 for left, right in pairwise(spans))
    picture = noise("picture", (1, 1, 1, height, width))

    def enlarge(x, stream):
        return x.repeat_interleave(2, 3).repeat_interleave(2, 4)

    assert error(tiles.TiledCoder(enlarge, tile, (1, 2), lambda: None)(picture), enlarge(picture, None)) < 1e-6


def distance(found, expected):
    return float((found - expected).square().mean().sqrt() / expected.square().mean().sqrt())


@pytest.mark.parametrize("name", [*TINY, *PUBLISHED])
def test_tiles_stay_near_the_plain_result(name):
    """Random weights of width 4 are the worst case. Unrelated outputs would be at a distance of 1 or more."""
    model = tiny(name) if name in TINY else seeded(narrow(name))
    cell = model.config.spatial_compression
    still, tile = noise("still", (1, 3, 4 * cell - 3, 27 * cell)), 16 * cell
    tokens, tiled = model.encode(still), model.encode(still, tile=tile)
    assert (tiled.shape, tiled.dtype) == (tokens.shape, tokens.dtype)
    assert distance(*(model.network._to_codes(found.unsqueeze(-3)) for found in (tiled, tokens))) < 0.35
    pixels = model.decode(tokens, shape=still.shape, tile=tile)
    assert 0 < distance(pixels, model.decode(tokens, shape=still.shape)) < (0.15 if model.config.is_video else 0.55)

    # The second tile starts at token 11, so before it there is nothing but the first tile's own result.
    assert_same_tokens(tiled[..., :11], model.encode(still[..., :tile])[..., :11])
    alone = model.decode(tokens[..., :16])
    assert error(pixels[..., : 11 * cell], alone[..., : still.shape[2], : 11 * cell]) < 1e-5


def test_tiles_stream():
    model, clip = tiny("tiny-CV"), noise("clip", (1, 3, 17, 40, 40))
    tokens = model.encode(clip, tile=32)
    assert error(join(model.encode_stream(clip.split(9, 2), tile=32)), tokens) < 1e-4
    assert error(join(model.decode_stream(tokens.split(2, 2), tile=32)), model.decode(tokens, tile=32)) < 1e-4
    assert torch.equal(model.encode(clip, tile=40), model.encode(clip))
