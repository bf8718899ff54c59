"""Indexing, splitting and sampling."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from training_fixtures import footage, two_videos, write

from treadle.trainloop import Loader
from treadle.videotokenizer.training.config import ClipConfig
from treadle.videotokenizer.training.data import FrameReader, collate, split, training_set
from treadle.videotokenizer.training.index import build_index

CLIPS = ClipConfig(frames=5, crop=16, held_out_frames=5)


def index_of(folder, max_skipped=0.5):
    return build_index(str(folder), folder / ".index.json", min_frames=5, max_skipped=max_skipped)


def samples_of(folder, config=CLIPS, count=40):
    ranges, _ = split(index_of(folder)[0], config, config.frames)
    data = training_set(FrameReader(ranges, config.short_side, config.cache_mb), config, config.frames)
    random.seed(0)
    return [data[random.randrange(len(data))] for _ in range(count)]


def test_bad_files_are_named_once_counted_and_limited(tmp_path, caplog):
    two_videos(tmp_path)
    write(tmp_path / "short.mp4", footage()[:3])
    (tmp_path / "text.mp4").write_text("Not a video.")
    sources, skipped = index_of(tmp_path)
    assert ([source.name for source in sources], list(skipped)) == (
        ["more/city.mp4", "rabbit.mkv"],
        ["short.mp4", "text.mp4"],
    )
    assert (caplog.text.count("short.mp4 has 3 frames"), caplog.text.count("text.mp4")) == (1, 1)
    with pytest.raises(ValueError, match="2 of 4 files cannot be used"):
        index_of(tmp_path, max_skipped=0.1)


def test_clips_are_runs_of_frames_that_never_reach_those_kept_out(tmp_path):
    write(tmp_path / "a.mkv", np.arange(14, dtype=np.uint8).reshape(-1, 1, 1, 1) + np.zeros((24, 24, 3), np.uint8))
    assert [frames[1:] for frames in split(index_of(tmp_path)[0], CLIPS, 5)[1]] == [(9, 14)]
    seen = {tuple(sample.pixels[:, 0, 0, 0].tolist()) for sample in samples_of(tmp_path, count=120)}
    assert seen == {tuple(range(start, start + 5))[::way] for start in range(5) for way in (1, -1)}


def test_the_cache_does_not_change_a_sample(tmp_path):
    two_videos(tmp_path)
    config = replace(CLIPS, short_side=20)
    for cached, read in zip(*(samples_of(tmp_path, replace(config, cache_mb=mb), 12) for mb in (9, 0)), strict=True):
        assert torch.equal(cached.pixels, read.pixels)


def test_workers_do_not_change_the_batches(tmp_path):
    ranges, _ = split(index_of(two_videos(tmp_path))[0], CLIPS, 5)
    data = training_set(FrameReader(ranges, None, 0), CLIPS, 5)
    alone, helped = (next(iter(Loader(data, 4, shuffle=True, workers=n, collate_fn=collate))) for n in (0, 1))
    assert torch.equal(alone["video"], helped["video"])


@pytest.mark.parametrize("still_mask", [True, False])
def test_a_mask_file_follows_its_video_through_augmentation(tmp_path, still_mask):
    frames = np.zeros((12, 32, 48, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[8:, : 20 + (0 if still_mask else index)] = 255
    write(tmp_path / "a.mkv", frames)
    write(tmp_path / ("a.mask.png" if still_mask else "a.MASK.mkv"), frames[:1] if still_mask else frames)
    batch = collate(samples_of(tmp_path))
    assert set(batch["name"]) == {"a.mkv"} and 0.1 < batch["loss_mask"].mean() < 0.9
    assert (batch["loss_mask"] - (batch["video"][:, :1] + 1) / 2).abs().max() < 0.25  # The two filters differ at edges.


def test_stills_and_small_files_join_video_with_padding_that_does_not_count(tmp_path):
    write(tmp_path / "video.mkv", footage())
    write(tmp_path / "still.png", footage()[:1, :10])
    batch = collate(samples_of(tmp_path), size=(16, 16))
    assert batch["video"].shape == (40, 3, 5, 16, 16)
    counted = dict(zip(batch["name"], batch["loss_mask"].sum((1, 2, 3, 4)).tolist(), strict=True))
    assert counted == {"video.mkv": 5 * 16 * 16, "still.png": 10 * 16}
    assert torch.equal(batch["valid"], batch["loss_mask"])
