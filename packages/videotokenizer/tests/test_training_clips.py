"""The frame rate and shape of clips, and runs without validation: each for files and for tar shards."""

import json
import random
import tarfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from training_fixtures import SHALLOW, SMALL, run, write

from treadle.trainloop import Callback, Ranks
from treadle.videotokenizer import cli
from treadle.videotokenizer.training import TrainConfig, latent_stats
from treadle.videotokenizer.training.corpus import Corpus
from treadle.videotokenizer.training.index import kept_frames
from treadle.videotokenizer.video import VideoWriter, probe

HEIGHT, WIDTH = 32, 72


@pytest.fixture(autouse=True)
def few_clips_for_statistics(monkeypatch):
    monkeypatch.setattr(latent_stats, "_CLIPS", 4)


def write_numbered(path, frames, rate):
    """Write a video whose red is the frame's number, and whose green and blue are 3 times the row's and column's."""
    pixels = np.stack(np.meshgrid(range(frames), range(0, 3 * HEIGHT, 3), range(0, 3 * WIDTH, 3), indexing="ij"), -1)
    with VideoWriter(path, rate=rate, lossless=True) as writer:
        writer.write(pixels.astype(np.uint8))
    return pixels.astype(np.uint8)


@pytest.fixture(scope="module", params=["files", "shards"])
def source(request, tmp_path_factory):
    """Two videos of 36 frames at 30 a second. Their masks repeat red."""
    folder = tmp_path_factory.mktemp(request.param)
    for name in "ab":
        with VideoWriter(folder / f"{name}.mask.mkv", rate=30, lossless=True) as writer:
            writer.write(write_numbered(folder / f"{name}.mkv", 36, 30)[..., [0, 0, 0]])
    if request.param == "files":
        return folder
    with tarfile.open(folder / "set.tar", "w") as tar:
        for path in sorted(folder.glob("*.mkv")):
            tar.add(path, path.name)
    return folder / "set.tar"


def corpus(source, run_dir, *settings):
    settings = ("clips.flip=false", "clips.reverse=false", f"data={source}", f"run_dir={run_dir}", *settings)
    return Corpus(TrainConfig.from_arguments(*SMALL, *settings), Ranks("cpu"), resuming=False)


def draw(corpus, count):
    random.seed(0)
    return [corpus.training_set[index % len(corpus.training_set)] for index in range(count)]


def numbers(clip):
    return clip[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(("rate", "fps"), [(30, 10), (25, 16), (Fraction(30000, 1001), 29.97), (24, 0.9)])
def test_the_frames_kept_are_those_that_sampling_by_time_picks(tmp_path, rate, fps):
    write_numbered(tmp_path / "a.mkv", 50, rate)
    video = probe(tmp_path / "a.mkv")
    sampled = [picture[0, 0, 0] for _, picture in video.sample([(fps, (HEIGHT, WIDTH))])]
    assert list(kept_frames(video, fps)) == sorted(set(sampled))
    assert list(kept_frames(video, 1000)) == list(range(50))


@pytest.mark.parametrize("cache_mb", [0, 100])
def test_a_frame_rate_thins_training_validation_and_masks(source, tmp_path, cache_mb):
    found = corpus(source, tmp_path, "clips.fps=10", f"clips.cache_mb={cache_mb}", "clips.resize_chance=0")
    samples, held_out = draw(found, 12), found.validation_set[0]
    for sample in [*samples, held_out]:
        first = numbers(sample.pixels)[0]
        assert first % 3 == 0 and numbers(sample.pixels) == numbers(sample.mask) == list(range(first, first + 15, 3))
    trained = {(sample.name, number) for sample in samples for number in numbers(sample.pixels)}
    assert len(trained) > 5 and not trained & {(held_out.name, number) for number in numbers(held_out.pixels)}
    assert found.validation_set.record() != corpus(source, tmp_path).validation_set.record()


def test_a_rate_that_leaves_too_few_frames_or_thins_nothing_is_named(tmp_path, caplog):
    write_numbered(tmp_path / "data/fast.mkv", 12, 60)
    write_numbered(tmp_path / "data/slow.mkv", 12, 10)
    summary = run(tmp_path / "data", tmp_path / "run", *SHALLOW, "clips.fps=15", "steps=0")
    assert "has 3 frames at clips.fps, and clips.frames is 5" in summary["skipped"]["fast.mkv"]
    assert "clips.fps does nothing" in caplog.text


@pytest.mark.parametrize(("rows", "columns"), [(16, 48), (24, 12)])
def test_a_crop_that_is_not_square_is_shrunk_alike_both_ways(source, tmp_path, rows, columns):
    shrinks = []
    for sample in draw(corpus(source, tmp_path, f"clips.crop={rows}", f"clips.crop_width={columns}"), 12):
        assert sample.pixels.shape == (5, 3, rows, columns) and sample.mask.shape == (5, 1, rows, columns)
        _, down, across = (sample.pixels[0, :, -1, -1].float() - sample.pixels[0, :, 0, 0]).tolist()
        shrinks.append(down / 3 / (rows - 1))
        assert across / 3 / (columns - 1) == pytest.approx(shrinks[-1], abs=0.08)  # Windows are whole pixels.
    assert max(shrinks) > 1.2


@pytest.mark.parametrize(("columns", "turns"), [(16, {0, 1, 2, 3}), (24, {0, 2})])
def test_turns_take_the_mask_along(tmp_path, columns, turns):
    pixels = write_numbered(tmp_path / "data/a.mkv", 12, 30)
    write(tmp_path / "data/a.mask.mkv", pixels[..., [2, 2, 2]])
    settings = ("clips.turn=true", f"clips.crop_width={columns}", "clips.resize_chance=0")
    seen = set()
    for sample in draw(corpus(tmp_path / "data", tmp_path, *settings), 30):
        assert sample.pixels.shape == (5, 3, 16, columns) and torch.equal(sample.mask[:, 0], sample.pixels[:, 2])
        seen |= {k for k in range(4) if (sample.pixels[0, 2].rot90(-k).int().diff() == 3).all()}
    assert seen == turns


def test_a_run_pads_files_that_are_narrower_than_its_crop(source, tmp_path):
    seen = set()

    class Watch(Callback):
        def on_step_end(self, run, batch, result):
            seen.add((batch["video"].shape[2:], batch["valid"][0].sum().item()))

    settings = (*SHALLOW, "clips.fps=15", "clips.crop_width=80", "clips.held_out_files=0")
    run(source, tmp_path, *settings, callbacks=[Watch()])
    assert seen == {((5, 16, 80), 5 * 16 * WIDTH)}


def test_without_validation_every_frame_is_trained_on_and_no_score_is_claimed(source, tmp_path, capsys, caplog):
    found = corpus(source, tmp_path / "index", "clips.held_out_files=0", "clips.frames=31", "clips.resize_chance=0")
    assert len({(sample.name, number) for sample in draw(found, 24) for number in numbers(sample.pixels)}) == 2 * 36

    command = ["train", *SMALL, *SHALLOW, f"data={source}", f"run_dir={tmp_path / 'run'}", "validate_every=1"]
    assert cli.main([*command, "steps=1"]) == 0
    assert "PSNR" in capsys.readouterr().out
    # The scores of step 1 must not pass for those of step 2.
    assert cli.main([*command, "clips.held_out_files=0", "new_data=true"]) == 0
    assert "at step 2, and has no validation scores" in capsys.readouterr().out
    assert "validate_every does nothing" in caplog.text
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["step"], summary["before"], summary["after"]) == (2, None, None)
