"""Work is resumed or skipped only for the same content, wherever that lies and whenever it was written."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizer_fixtures import command, seeded
from training_fixtures import SHALLOW, footage, run, stills, tensors, write

from treadle.videotokenizer import Architecture, TokenFile, media_index
from treadle.videotokenizer.input_files import content_digest
from treadle.videotokenizer.tokens.tensor_files import read_metadata
from treadle.videotokenizer.training import TrainConfig, index, train
from treadle.videotokenizer.video import probe

STORED = Path(__file__).parent / "stored"


def change_a_byte(path, at=None):
    """Change the file's middle, and keep its size and its modification time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 0xFF
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_digest_sees_any_byte_of_a_small_file_and_any_long_stretch_of_a_large_one(tmp_path):
    path, chance = tmp_path / "file", random.Random(0)
    for size, stretch in ((1 << 20, 1), (4 << 20, (4 << 20) // 15)):
        data = chance.randbytes(size)
        digests = set()
        for at in (None, 0, size - stretch, *chance.sample(range(size - stretch), 6)):
            inverse = b"" if at is None else bytes(255 - byte for byte in data[at : at + stretch])
            path.write_bytes(data if at is None else data[:at] + inverse + data[at + stretch :])
            digests.add(content_digest(path, whole=False))
        assert len(digests) == 9


def test_training_goes_on_with_moved_files_and_refuses_changed_ones(tmp_path):
    data, settings = stills(tmp_path / "data", 3, suffix=".bmp"), (*SHALLOW, "optimizer.decay=constant")
    write(data / "1.mask.bmp", footage()[:1])
    run(data, tmp_path / "whole", *settings)
    run(data, tmp_path / "run", *settings, "steps=1")
    cases = {"2.bmp": "fingerprint", "1.mask.bmp": "fingerprint", "0.bmp": "validated on other files"}
    for name, message in cases.items():
        change_a_byte(data / name)
        with pytest.raises(ValueError, match=f"{message}.*new_data"):
            run(data, tmp_path / "run", *settings)
        change_a_byte(data / name)
    moved = shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copyfile)
    assert run(moved, tmp_path / "run", *settings)["before"] is not None
    torch.testing.assert_close(tensors(tmp_path / "run"), tensors(tmp_path / "whole"), rtol=0, atol=0)

    with pytest.warns(UserWarning, match="fingerprint"):
        summary = run(stills(tmp_path / "other", 3, seed=1), tmp_path / "run", *settings, "steps=3", "new_data=true")
    assert (summary["step"], summary["before"]) == (3, None)  # That score was of another picture.


def test_scores_at_another_size_are_not_compared(tmp_path, caplog):
    data = stills(tmp_path / "data", 2)
    run(data, tmp_path / "run", *SHALLOW, "steps=0")
    assert run(data, tmp_path / "run", *SHALLOW, "steps=0", "clips.short_side=64")["before"] is not None
    assert run(data, tmp_path / "run", *SHALLOW, "steps=1", "clips.short_side=8")["before"] is None
    assert caplog.text.count("validation frames have changed") == 1


@pytest.fixture
def probed(monkeypatch):
    names, probe = [], media_index.probe
    monkeypatch.setattr(media_index, "probe", lambda path: names.append(path.name) or probe(path))
    return names


def index_of(data, cache):
    return index.build_index(str(data), cache, min_frames=1, max_skipped=0)[0]


def test_only_new_content_is_probed(tmp_path, probed):
    data, cache = stills(tmp_path / "data", 2), tmp_path / "index.json"
    write(data / "frames", footage()[:2])
    (data / "list.txt").write_text("0.png\n1.png\nframes\n")
    first = index_of(data / "list.txt", cache)
    moved = shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copyfile)
    assert [file.digest for file in index_of(moved / "list.txt", cache)] == [file.digest for file in first]
    assert sorted(probed) == ["0.png", "1.png", "frames"]
    for name in ("000000.png", "000001.png"):  # In place, which leaves the folder's own times as they are.
        (moved / "frames" / name).write_bytes((moved / "0.png").read_bytes())
    assert index_of(moved / "list.txt", cache)[2].video.width == 16
    assert probed[3:] == ["frames"]


def test_indexing_that_is_stopped_keeps_its_probes(tmp_path, monkeypatch, probed):
    data, probe = stills(tmp_path / "data", 2), media_index.probe

    def stopped(path):
        if path.name == "1.png":
            raise SystemExit(75)
        return probe(path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(media_index, "probe", stopped)
        index_of(data, tmp_path / "index.json")
    index_of(data, tmp_path / "index.json")
    assert probed == ["0.png", "1.png"]


def test_a_released_index_is_probed_again_and_tells_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    shutil.copy("index-v1.json", "run-v1/index.json")
    other = write(tmp_path / "other.mkv", index_of("clip.mkv", tmp_path / "index.json")[0].video.clip() // 2)
    with pytest.raises(ValueError, match=r"other files.*new_data=true"):
        train(TrainConfig.from_arguments("run-v1/config.yaml", "steps=3", f"data={other}"))

    stored = json.loads(Path("index-v1.json").read_text())
    (record,), status = stored["files"].values(), Path("clip.mkv").stat()
    record["stamp"], record["video"]["size"] = [status.st_size, status.st_mtime_ns], [1, 1]
    Path("run-v1/index.json").write_text(json.dumps({**stored, "files": {str(Path.cwd() / "clip.mkv"): record}}))
    summary = train(TrainConfig.from_arguments("run-v1/config.yaml", "steps=3"))
    assert summary["after"]["psnr"] == pytest.approx(summary["before"]["psnr"], abs=0.2)


def test_a_released_run_goes_on_without_the_files_that_it_could_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    Path("data").mkdir()
    shutil.copy("clip.mkv", "data")
    frames = [Image.new("RGB", (32, 32), (9 * index, 0, 0)) for index in range(20)]
    frames[0].save("data/made.webp", save_all=True, append_images=frames[1:])
    frames[0].save("data/photo.avif")
    stored = json.loads(Path("index-v1.json").read_text())
    stored["files"]["elsewhere/made.webp"] = {"stamp": [Path("data/made.webp").stat().st_size, 0], "error": "Damaged."}
    Path("run-v1/index.json").write_text(json.dumps(stored))

    def skipped(*settings):
        return list(train(TrainConfig.from_arguments("run-v1/config.yaml", "data=data", *settings))["skipped"])

    assert skipped("steps=3") == skipped("steps=4") == ["made.webp"]
    assert skipped("steps=5", "new_data=true") == skipped("steps=6") == []


def test_a_released_index_fits_files_that_share_a_mask(tmp_path):
    paths = [tmp_path / name for name in ("walk.png", "walk.jpg", "walk.mask.png")]
    for path in paths:
        Image.new("RGB", (32, 32), "white").save(path)
    records = {str(path): {"stamp": [path.stat().st_size, 0], "video": probe(path).to_record()} for path in paths}
    (tmp_path / "index.json").write_text(json.dumps({"version": 1, "files": records}))
    files, _ = index.build_index(str(tmp_path), tmp_path / "index.json", min_frames=1, max_skipped=0, must_match=True)
    assert [file.mask.path for file in files] == [paths[2]] * 2


@pytest.fixture
def encode(tmp_path, monkeypatch):
    """Encodes a batch, and returns the names of the inputs that it coded, or None if it was refused."""
    monkeypatch.chdir(tmp_path)
    config = Architecture(spatial_compression=8, patch_size=8, media="image", channels=4, channels_mult=(1,))
    seeded(config).save_pretrained("model")

    def encode(*arguments):
        before = {path: path.stat().st_ino for path in Path().glob("tokens/*")}
        if command("encode", *arguments, "-o", "tokens", "--model", "model", "--device", "cpu"):
            return None
        return sorted(path.stem for path in Path().glob("tokens/*") if before.get(path) != path.stat().st_ino)

    return encode


def test_a_batch_redoes_what_changed_anywhere_and_nothing_that_was_copied(encode):
    stills(Path("media"), 2, size=(600, 600), suffix=".bmp")
    assert encode("media") == ["0.bmp", "1.bmp"]
    change_a_byte(Path("media/1.bmp"), at=(1 << 16) + 100)  # Between two of the blocks that training would read.
    assert encode("media") == ["1.bmp"]
    assert encode(shutil.copytree("media", "copy", copy_function=shutil.copyfile)) == []
    assert encode("media", "--precision", "bf16") is None


def test_a_batch_sees_a_change_in_a_folder_of_frames_and_in_its_rate(encode):
    write(Path("frames"), footage()[:2])
    Path("list.txt").write_text("frames\n")
    assert (encode("list.txt"), encode("list.txt")) == (["frames"], [])
    assert encode("list.txt", "--rate", "30") is None
    write(Path("frames/000001.png"), footage()[5:6])
    assert encode("list.txt") == ["frames"]


def test_a_batch_of_the_release_goes_on(encode):
    stills(Path("media"), 2)
    encode("media")
    for path in Path("tokens").iterdir():
        added = ("source_stamp", "source_hash", "precision")
        save_file(load_file(path), path, {key: text for key, text in read_metadata(path).items() if key not in added})
    assert encode("media", "--precision", "bf16") is None
    stills(Path("media"), 1, size=(8, 8))
    assert encode("media") == ["0.png"]
    assert TokenFile.open("tokens/0.png.safetensors").width == 8
