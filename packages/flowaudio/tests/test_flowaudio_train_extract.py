import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from flowaudio_train_media import (
    HALF_SECOND,
    contents,
    flowaudio,
    refusal,
    tone,
    write_media,
    write_mmaudio_store,
    write_sound,
    write_video,
)
from torch.testing import assert_close

from treadle.flowaudio import ModelConfig
from treadle.flowaudio.data import groups
from treadle.flowaudio.data.decoding import ExtractSettings
from treadle.flowaudio.data.groups import StoredClip
from treadle.flowaudio.data.store import item_shapes, open_store
from treadle.flowaudio.model_config import PRESETS
from treadle.flowaudio.parts.frozen_parts import FrozenParts

CONFIG = ModelConfig(duration_s=0.5)
PARTS = FrozenParts.from_config(CONFIG)


def extracted(media, store, *options):
    flowaudio("extract", media, "-o", store, *options, "--config", *HALF_SECOND)
    return open_store(store)


def latents_of(samples):
    return PARTS.codec.encode(torch.nn.functional.pad(samples, (0, 16 * 512 - len(samples)))[None]).mean[0]


@pytest.mark.parametrize(
    ("length_s", "starts_s"), [(0.01, [0]), (2.03, [0]), (3.0, [0]), (3.1, [0, 2]), (6.0, [0, 2, 4])]
)
def test_a_last_clip_is_kept_if_over_half_of_it_is_there(length_s, starts_s):
    assert ExtractSettings(2.0).starts_s(length_s) == starts_s
    assert ExtractSettings(2.0, max_clips=2).starts_s(length_s) == starts_s[:2]


def test_sound_is_downmixed_resampled_normalised_and_padded(tmp_path):
    # The 12 kHz tone would fold down to 4 kHz under a poor resampler.
    fade = torch.hann_window(14_400)
    left, right = fade * tone(0.3, 1000, 48_000, 0.8), fade * tone(0.3, 12_000, 48_000, 0.8)
    write_sound(tmp_path / "media" / "stereo.flac", torch.stack([left, right]), 48_000)
    wanted = torch.hann_window(4800) * tone(0.3, 1000, level=1.0)
    assert_close(
        extracted(tmp_path / "media", tmp_path / "a").read(0, "mean"), latents_of(0.95 * wanted), atol=0.05, rtol=0
    )
    as_it_is = extracted(tmp_path / "media", tmp_path / "b", "--no-normalize")
    assert_close(as_it_is.read(0, "mean"), latents_of(0.4 * wanted), atol=0.05, rtol=0)


@pytest.mark.parametrize("fps", [12, 25, 60])
def test_each_clip_of_a_long_video_has_its_picture_and_sound_in_step(tmp_path, fps):
    write_video(tmp_path / "media" / "long.mkv", [0.25, 1.083], 1.5, fps=fps)
    store = extracted(tmp_path / "media", tmp_path / "store")
    items = {item.start_s: index for index, item in enumerate(store.items)}
    for start_s, time_s in [(0.0, 0.25), (1.0, 0.083)]:
        assert int(store.read(items[start_s], "mean")[:, 0].argmax()) * 0.032 == pytest.approx(time_s, abs=0.06)
        if fps <= 25:  # At 60 frames a second, a flash of one frame can fall between two that are picked.
            assert int(store.read(items[start_s], "sync")[:, 16].argmax()) / 25 == pytest.approx(time_s, abs=0.09)


def test_what_is_skipped_is_named_and_counted(tmp_path, capsys):
    media = write_media(tmp_path / "media", videos=1, sounds=1)
    write_sound(media / "gap.wav", torch.cat([tone(0.4), torch.zeros(10_400), tone(0.4)]))
    write_sound(media / "hush.wav", torch.zeros(4000))
    write_video(media / "mute.mp4", [], 0.5, sound=False)
    (media / "broken.mp3").write_bytes(b"not a sound")
    (media / "ghost.txt").write_text("no file")
    store = extracted(media, tmp_path / "store")
    out, err = capsys.readouterr()
    assert store.items == [
        StoredClip("gap.wav", 0.0, "", False),
        StoredClip("gap.wav", 1.0, "", False),
        StoredClip("sound0.wav", 0.0, "tone number 0", False),
        StoredClip("video0.mkv", 0.0, "a bang", True),
    ]
    assert "4 clips (1 with video), 4 skipped" in out
    for line in (
        "2 skipped (silent): gap.wav at 0.5 s; hush.wav",
        "1 skipped (no sound): mute.mp4",
        "1 captions with no file: ghost.txt",
        "4 files with no caption",
    ):
        assert line in err
    assert "1 skipped (unreadable): " in err and "broken.mp3" in err
    assert not any(str(tmp_path).encode() in data for data in contents(tmp_path / "store").values())


def test_the_same_clips_give_the_same_bytes_anywhere_and_at_any_frame_batch(tmp_path):
    shutil.copytree(write_media(tmp_path / "media"), tmp_path / "elsewhere", copy_function=shutil.copyfile)
    extracted(tmp_path / "media", tmp_path / "a")
    extracted(tmp_path / "elsewhere", tmp_path / "b", "--frame-batch", 1)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_clips_read_the_same_from_many_small_shards(tmp_path, monkeypatch):
    whole = extracted(write_media(tmp_path / "media"), tmp_path / "a")
    monkeypatch.setattr(groups, "SHARD_BYTES", 15_000)
    sharded = extracted(tmp_path / "media", tmp_path / "b")
    assert len(list(sharded.path.glob("*.safetensors"))) > 2
    assert sharded.items == whole.items
    for index, item in enumerate(whole.items):
        for name in ("mean", "std", "text", *(("clip", "sync") if item.has_video else ())):
            assert torch.equal(sharded.read(index, name), whole.read(index, name))


def test_a_store_is_refused_by_another_model_and_a_foreign_folder_is_left_alone(tmp_path, capsys):
    media, store = write_media(tmp_path / "media", videos=0, sounds=2), tmp_path / "store"
    extracted(media, store)
    before = contents(tmp_path)
    other = [*HALF_SECOND, "model.codec.channels=20"]
    assert "codec mel:16000:40 (the model has mel:16000:20)" in refusal(
        capsys, "train", f"data={store}", f"run_dir={tmp_path / 'run'}", *other
    )
    assert "duration_s 0.5 (the model has 2.0)" in refusal(capsys, "extract", media, "-o", store)
    assert "not a store" in refusal(capsys, "extract", media, "-o", media)
    assert contents(tmp_path) == before


def test_a_damaged_or_newer_store_is_named(tmp_path):
    store = extracted(write_media(tmp_path / "media", videos=0, sounds=1), tmp_path / "store")
    shard = store.path / "group_000000_0000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"group_000000_0000.safetensors is damaged"):
        store.read(0, "mean")
    manifest = store.path / "store.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(ValueError, match="version 2 store"):
        open_store(store.path)


def test_the_first_release_s_store_still_opens():
    store = open_store(Path(__file__).parent / "stored" / "store-v1")
    store.check(CONFIG, PARTS)
    assert store.items == [
        StoredClip("sound0.wav", 0.0, "tone number 0", False),
        StoredClip("video0.mkv", 0.0, "a bang", True),
    ]
    assert_close(store.read(0, "mean"), latents_of(tone(0.2, 300, level=0.95)), atol=0.05, rtol=0)
    assert_close(store.read(1, "text"), PARTS.text.encode(["a bang"])[0])
    assert int(store.read(1, "sync")[:, 16].argmax()) == 2


@pytest.mark.parametrize("with_video", [True, False])
def test_mmaudio_s_stores_open(tmp_path, with_video):
    folder = tmp_path / "vgg.train"
    arrays = write_mmaudio_store(folder, with_video=with_video)
    store = open_store(folder)
    assert store.items == [StoredClip("0012", 0.0, "rain", with_video), StoredClip("-x.y", 0.0, 'a "b"', with_video)]
    for stem, array in arrays.items():
        assert np.array_equal(store.read(1, stem.removesuffix("_features")), array[1])
    published = PRESETS["small_16k"]
    store.check(published, FrozenParts.from_config(published))
    assert item_shapes(FrozenParts.from_config(published), 8.0)["sync"] == (192, 768)
    with pytest.raises(ValueError, match="published codec"):
        store.check(CONFIG, PARTS)
    with pytest.raises(ValueError, match=r"\(250, 20\); this model needs \(345, 40\)"):
        store.check(PRESETS["small_44k"], FrozenParts.from_config(PRESETS["small_44k"]))
    (tmp_path / "vgg.train.tsv").write_text("id\tlabel\n0012\train\n")
    with pytest.raises(ValueError, match="has 1 row,"):
        open_store(folder)
