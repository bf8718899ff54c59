"""Extraction in workers, in batches, and in 16 bits."""

import shutil
import threading

import pytest
import torch
from flowaudio_standins import distance, write_mmaudio_files
from flowaudio_train_media import HALF_SECOND, contents, flowaudio, tone, write_media, write_sound, write_video

from treadle.flowaudio.cli import main
from treadle.flowaudio.data import encoding
from treadle.flowaudio.data.groups import Group
from treadle.flowaudio.data.media import MediaFile
from treadle.flowaudio.data.store import open_store
from treadle.flowaudio.parts.codecs import MelCodec


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = write_media(tmp_path_factory.mktemp("media"), videos=2, sounds=3)
    write_video(folder / "long.mkv", [0.2, 1.1, 1.6, 2.2], 2.4)  # One of its clips is silent.
    write_sound(folder / "quiet.wav", torch.zeros(800))
    (folder / "sound1b.wav").write_text("not sound")
    return folder


def arrays(path):
    store = open_store(path)
    names = {True: ("mean", "text", "clip", "sync"), False: ("mean", "text")}
    return [store.read(row, name) for row, item in enumerate(store.items) for name in names[item.has_video]]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_number_of_workers_changes_no_byte(media, tmp_path, batch_size):
    for workers in (1, 2, 9):
        options = ["--workers", workers, "--batch-size", batch_size, "--config", *HALF_SECOND]
        flowaudio("extract", media, "-o", tmp_path / str(workers), *options)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "9")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("decode")]


def test_files_are_decoded_at_once_and_batches_run_across_them(tmp_path, monkeypatch):
    for number in range(6):
        write_sound(tmp_path / f"media/{number}.wav", tone(0.5, 300 + number))
    together, decode, encode, sizes = threading.Barrier(3), encoding.decode_file, MelCodec.encode, []

    def decode_beside_two_others(file, *paths, **settings):
        if file.name < "3":
            together.wait(60)
        yield from decode(file, *paths, **settings)

    monkeypatch.setattr(encoding, "decode_file", decode_beside_two_others)
    monkeypatch.setattr(MelCodec, "encode", lambda self, wave: sizes.append(len(wave)) or encode(self, wave))
    flowaudio("extract", tmp_path / "media", "-o", tmp_path / "store", "--workers", 3, "--batch-size", 4)
    assert sizes == [4, 2]


def test_a_file_that_cannot_be_fetched_costs_none_of_those_before_it(tmp_path, monkeypatch):
    for number in range(5):
        write_sound(tmp_path / f"media/{number}.wav", tone(0.5, 300 + number))
    opened = MediaFile.opened
    monkeypatch.setattr(
        MediaFile, "opened", lambda file: (tmp_path / "x").open() if file.name == "3.wav" else opened(file)
    )
    assert main(["extract", str(tmp_path / "media"), "-o", str(tmp_path / "store"), "--workers", "8"]) == 1
    assert [file.name for file in Group.read(tmp_path / "store", 0).files] == ["0.wav", "1.wav", "2.wav"]


def test_batches_and_16_bits_give_the_same_features_to_rounding(media, tmp_path, capsys, device):
    few = tmp_path / "few"
    shutil.copytree(media, few, ignore=shutil.ignore_patterns("long.mkv"))
    model = ["--model", write_mmaudio_files(tmp_path / "files"), "--device", device.type, "--config", *HALF_SECOND]
    flowaudio("extract", few, "-o", tmp_path / "plain", "--batch-size", 1, *model)
    flowaudio("extract", few, "-o", tmp_path / "other", "--batch-size", 5, "--frame-batch", 64, *model)
    plain = arrays(tmp_path / "plain")
    assert open_store(tmp_path / "other").items == open_store(tmp_path / "plain").items
    assert max(map(distance, arrays(tmp_path / "other"), plain)) < (1e-5 if device.type == "cpu" else 1e-2)
    for precision in ("bf16", "fp16"):  # Each makes the store anew, for the same model.
        flowaudio("extract", few, "-o", tmp_path / "other", "--precision", precision, *model)
        assert "was extracted with other settings" in capsys.readouterr().err
        assert 1e-4 < max(map(distance, arrays(tmp_path / "other"), plain)) < 0.1


def test_a_precision_that_would_do_nothing_says_so(media, tmp_path, capsys):
    flowaudio("extract", media, "-o", tmp_path / "store", "--precision", "bf16")
    assert "--precision does nothing" in capsys.readouterr().err
    assert "precision" not in (tmp_path / "store/store.json").read_text()
