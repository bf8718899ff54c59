"""Extracting again after the media have changed, beside other jobs, and through mishaps."""

import errno
import itertools
import json
import os
import random
import shutil
import signal

import pytest
import torch
from flowaudio_train_media import QUICK, contents, disk_full_after, flowaudio, refusal, tone, write_media, write_sound

from treadle.flowaudio import Audio
from treadle.flowaudio.cli import main
from treadle.flowaudio.data import encoding, extract, groups, plan, recording
from treadle.flowaudio.data.store import open_store
from treadle.flowaudio.parts.codecs import MelCodec
from treadle.flowaudio.training import TrainConfig, train
from treadle.trainloop import Callback


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(plan, "GROUP_FILES", 3)
    monkeypatch.setattr("treadle.flowaudio.training.data._MIN_VALIDATION_ITEMS", 1)


@pytest.fixture
def encoded(monkeypatch):
    """The names of the files that have been encoded, as opposed to kept or copied."""
    names = []
    monkeypatch.setattr(
        extract, "encode_file", lambda file, *more: names.append(file.name) or encoding.encode_file(file, *more)
    )
    return names


@pytest.fixture
def media(tmp_path):
    return write_media(tmp_path / "media", videos=0, sounds=7)


def command(media, store):
    return ["extract", str(media), "-o", str(store), "--config", "model.duration_s=0.5", "model.codec.channels=8"]


def all_of(path):
    """Everything that a reader can get from a store."""
    store, arrays = open_store(path), []
    for index, item in enumerate(store.items):
        arrays += [store.read(index, name) for name in ("mean", "std", *(("clip", "sync") if item.has_video else ()))]
        arrays += [store.read(index, "text", caption) for caption in range(1 + len(item.more_captions))]
    return store.key, store.items, store.skipped, [array.numpy().tobytes() for array in arrays]


def assert_as_if_made_in_one_go(media, store):
    flowaudio(*command(media, store.with_name("fresh")))
    assert all_of(store) == all_of(store.with_name("fresh"))
    shutil.rmtree(store.with_name("fresh"))
    listed = [groups.Group.read(store, n) for n in range(json.loads((store / "store.json").read_text())["groups"])]
    needed = [file for each in listed for file in (each.index_file, *map(each.shard_file, range(len(each.shards))))]
    assert set(store.iterdir()) == {store / "store.json", *needed}


def test_after_any_changes_only_new_content_is_encoded_and_history_leaves_no_trace(tmp_path, encoded, monkeypatch):
    monkeypatch.setattr(groups, "SHARD_BYTES", 12_000)
    media, store, rng = tmp_path / "media", tmp_path / "store", random.Random(0)
    write_media(media, videos=1, sounds=4)
    write_sound(media / "gap.wav", torch.cat([tone(0.4), torch.zeros(10_400), tone(0.4)]))
    (media / "broken.wav").write_text("no sound")
    flowaudio(*command(media, store))
    for turn, change in enumerate(rng.sample(2 * ["add", "edit", "remove", "rename", "caption", "touch"], 12)):
        path, new_name = rng.choice(sorted(media.glob("*.wav"))), f"{rng.choice('amz')}{turn}.wav"
        if change in ("add", "edit"):
            write_sound(path := media / new_name if change == "add" else path, tone(0.3, 1000 + 10 * turn))
        elif change == "caption":
            (media / "captions.csv").write_text(
                f"id,caption\nvideo0,a\nvideo0,{turn}\n{path.name},{turn}\n{path.name},b"
            )
        elif change == "rename":
            path.rename(media / new_name)
        else:
            path.unlink() if change == "remove" else path.touch()
        encoded.clear()
        flowaudio(*command(media, store))
        assert encoded == ([path.name] if change in ("add", "edit") else []), change
        if turn % 3 == 2:
            assert_as_if_made_in_one_go(media, store)


def test_a_store_of_the_first_release_is_recognised_by_its_keys(media, tmp_path, encoded):
    write_sound(media / "sound1_hush.wav", torch.zeros(800))
    (media / "sound4_broken.wav").write_text("no sound")
    flowaudio(*command(media, store := tmp_path / "store"))
    for path in store.glob("group_*.json"):
        index = json.loads(path.read_text())
        skipped = [{"reason": skip["reason"], "detail": skip["detail"]} for skip in index["skipped"]]
        path.write_text(json.dumps({"key": index["key"], "shards": index["shards"], "skipped": skipped}))
    write_sound(media / "a.wav", tone(0.3, 2000))
    (media / "sound0.txt").write_text("another caption")
    write_sound(media / "sound6.wav", tone(0.3, 3000))
    encoded.clear()
    flowaudio(*command(media, store))
    assert encoded == ["a.wav", "sound4_broken.wav", "sound5.wav", "sound6.wav"]  # The last three shared a key.
    (media / "sound2.wav").unlink()
    encoded.clear()
    flowaudio(*command(media, store))
    assert encoded == []
    assert_as_if_made_in_one_go(media, store)


def test_the_result_names_the_files_that_left_the_store(media, tmp_path, capsys):
    flowaudio(*command(media, tmp_path / "store"))
    (media / "sound3.wav").unlink()
    flowaudio(*command(media, tmp_path / "store"))
    assert "1 files that are gone from the folder, and so leave the store: sound3.wav" in capsys.readouterr().out


def test_a_run_s_cache_follows_a_folder_that_moves_and_then_grows(media, tmp_path, encoded):
    run = ["train", *QUICK, "ema.tracked=[]", f"run_dir={tmp_path / 'run'}"]
    flowaudio(*run, "steps=0", f"data={media}")
    moved = shutil.copytree(media, tmp_path / "moved", copy_function=shutil.copyfile)
    encoded.clear()
    flowaudio(*run, "steps=0", f"data={moved}")
    assert (encoded, len(list(tmp_path.glob("run/cache/store_*")))) == ([], 1)
    write_sound(moved / "a.wav", tone(0.3, 2000))
    flowaudio(*run, "steps=0", f"data={moved}", "new_data=true")
    assert encoded == ["a.wav"]


def test_a_second_extraction_is_refused_and_changes_nothing(media, tmp_path, monkeypatch, capsys):
    store, other, lines = tmp_path / "store", write_media(tmp_path / "other", videos=0, sounds=1), []

    def encode_beside_another_job(file, *more):
        if file.name == "sound4.wav":
            before = contents(store)
            lines.append(refusal(capsys, *command(other, store)))
            assert contents(store) == before
        return encoding.encode_file(file, *more)

    monkeypatch.setattr(extract, "encode_file", encode_beside_another_job)
    flowaudio(*command(media, store))
    assert f"Another job is extracting into {store}" in lines[0]
    assert len(open_store(store).items) == 7


def test_a_store_cannot_be_changed_while_a_run_reads_it(media, tmp_path, capsys):
    flowaudio(*command(media, store := tmp_path / "store"))
    before, lines = contents(store), []

    class OtherJob(Callback):
        def on_fit_start(self, run):
            flowaudio(*command(media, store))  # Nothing has changed yet.
            write_sound(media / "sound0.wav", tone(0.3, 2000))
            lines.append(refusal(capsys, *command(media, store)))

    config = TrainConfig.from_arguments(*QUICK, "steps=1", f"data={store}", f"run_dir={tmp_path / 'run'}")
    train(config, callbacks=[OtherJob()])
    assert f"Another job is reading {store}" in lines[0]
    assert contents(store) == before
    flowaudio(*command(media, store))


def test_a_reader_notices_a_store_that_was_deleted_and_made_again(media, tmp_path):
    flowaudio(*command(media, tmp_path / "store"))
    store = open_store(tmp_path / "store")
    shutil.rmtree(store.path)
    (media / "sound0.wav").unlink()
    flowaudio(*command(media, store.path))
    with pytest.raises(ValueError, match="extracted again while this job was reading it"):
        store.read(0, "mean")


def test_a_preempted_extraction_keeps_every_finished_file(tmp_path, encoded, monkeypatch):
    media, store, encode, calls = tmp_path / "media", tmp_path / "store", MelCodec.encode, itertools.count(1)
    for number in range(6):
        write_sound(media / f"{number}.wav", tone(1.5, 300 + 100 * number))

    def preempted_in_the_fifth_file(self, wave):
        if next(calls) == 15:
            signal.raise_signal(signal.SIGTERM)
        return encode(self, wave)

    monkeypatch.setattr(groups, "SHARD_BYTES", 9000)
    monkeypatch.setattr(MelCodec, "encode", preempted_in_the_fifth_file)
    assert main(command(media, store)) == 75
    encoded.clear()
    (store / ".group_000007_0000.1234abcd.partial").mkdir()  # As a kill leaves it.
    flowaudio(*command(media, store))
    assert encoded == ["4.wav", "5.wav"]
    assert_as_if_made_in_one_go(media, store)


@pytest.mark.parametrize("shard_bytes", [9000, 1 << 20])
def test_a_full_disk_is_named_and_skips_no_file(media, tmp_path, capsys, monkeypatch, shard_bytes):
    monkeypatch.setattr(groups, "SHARD_BYTES", shard_bytes)
    with disk_full_after(5000):
        line = refusal(capsys, *command(media, store := tmp_path / "store"))
    assert f"Cannot write {store / 'group_000000_0000.safetensors'}" in line
    assert [path.name for path in store.iterdir()] == ["store.json"]
    flowaudio(*command(media, store))
    assert "7 clips (0 with video), 0 skipped" in capsys.readouterr().out


def short_of_descriptors(*arguments, **options):
    raise ValueError("Cannot read sound.") from OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@pytest.mark.parametrize(
    ("read", "cause"),
    [(lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8), "Out of memory"), (short_of_descriptors, "open files")],
)
def test_the_machine_s_trouble_names_the_file_and_is_not_held_against_it(media, tmp_path, capsys, read, cause):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "stream_audio", read)
        line = refusal(capsys, *command(media, tmp_path / "store"))
    assert cause in line and str(media / "sound0.wav") in line
    flowaudio(*command(media, tmp_path / "store"))
    assert "0 skipped" in capsys.readouterr().out


def test_a_recording_read_in_pieces_is_the_whole_sound(tmp_path, monkeypatch):
    samples = 0.1 * torch.randn(150_000, generator=torch.Generator().manual_seed(0))
    samples[140_000] = 0.9
    write_sound(tmp_path / "long.flac", samples, 22_050)
    whole, rng = Audio.load(tmp_path / "long.flac", sample_rate=16_000).samples, random.Random(0)
    monkeypatch.setattr(recording, "_READ_AHEAD", 5000)
    pieces, padded = recording.Recording(tmp_path / "long.flac", 16_000), torch.cat([whole, torch.zeros(50_000)])
    for turn in range(20):
        first, count = rng.randrange(len(whole) + 9000), rng.randrange(1, 20_000)
        assert pieces.read(first, count).equal(padded[first : first + count])
        assert len(pieces._held) < len(whole) // 2
        if turn % 7 == 1:
            assert pieces.measure() == (whole.abs().max(), len(whole))
