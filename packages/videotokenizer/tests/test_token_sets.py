"""Training sets: `encode` with its cutting options, and `TokenDataset`."""

import json
import os
import pickle
import random
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import video_fixtures
from tokenizer_fixtures import assert_same_tokens, command, seeded
from training_fixtures import footage, stills, write

from treadle.checkpointing import NewerFormatError
from treadle.trainloop import Loader
from treadle.videotokenizer import Architecture, TokenDataset, Tokenizer
from treadle.videotokenizer.sets import shards, workers
from treadle.videotokenizer.video import probe, reader, to_tensor
from treadle.videotokenizer.video.reader import FrameCursor

SMALL = Architecture(channels=4, spatial_compression=4, channels_mult=(1,), z_channels=6, latent_channels=6)
MODELS = {"ae": SMALL, "fsq": replace(SMALL, bottleneck="fsq"), "image": replace(SMALL, media="image")}
CUT = "--crop 16x24 --clip-frames 5"
STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    for name, config in MODELS.items():
        seeded(config).save_pretrained(folder / name)
    write(folder / "videos/rabbit.mkv", footage())  # 24 frames of 32×48, at 25 a second.
    write(folder / "videos/more/city.mp4", footage("city", 15, (40, 24)))
    return folder


@pytest.fixture
def encode(home, tmp_path, monkeypatch, capsys):
    """Runs `encode` in a copy of `home`, and returns its stderr. With `fails`, that must end in those words."""
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "work"))

    def encode(options=CUT, inputs="videos", output="set", model="ae", fails=None, device="cpu"):
        status = command("encode", inputs, "-o", output, "--model", model, "--device", device, *options.split())
        messages = capsys.readouterr().err
        assert status == (1 if fails else 0), messages
        assert not fails or fails in messages.splitlines()[-1]
        return messages

    return encode


def listed(folder="set"):
    return [(clip["source"], round(clip["start_s"], 4)) for clip in TokenDataset(folder)]


def contents(folder):
    files = [Path(folder, "manifest.json"), *shards.shard_files(Path(folder))]
    return {path.name: path.read_bytes() for path in files}


@pytest.mark.parametrize("name", MODELS)
def test_each_clip_is_resized_cropped_resampled_and_coded_from_its_own_start(name, encode, device):
    messages = encode("--short-side 24 --crop 16x20 --fps 15 --clip-frames 5 --stride 4", model=name, device=device)
    assert listed() == [
        ("more/city.mp4", 0),
        ("more/city.mp4", 0.2667),
        *(("rabbit.mkv", x) for x in (0, 0.2667, 0.5333)),
    ]
    assert "Clips in the set: 5. Encoded now: 5. Last clips dropped as too short: 1." in messages
    dataset, model, latents = TokenDataset("set"), Tokenizer.from_pretrained(name, device=device), []
    for clip in dataset:
        video = probe(Path("videos", clip["source"]))
        height, width = video.scaled(24)
        pictures = np.stack([picture for _, picture in video.sample([(15, (height, width))])])
        first, top, left = round(clip["start_s"] * 15), (height - 16) // 2, (width - 20) // 2
        pixels = to_tensor(pictures[first : first + 5, top : top + 16, left : left + 20])[None].to(device)
        assert_same_tokens(clip["tokens"], model.encode(pixels)[0])
        assert clip.keys() == {"tokens", "caption", "source", "start_s"}
        latents.append(model(pixels).latents.detach())
    std, mean = torch.std_mean(torch.cat(latents), (0, 2, 3, 4), correction=0)
    assert dataset.latent_stats.mean == pytest.approx(mean.tolist(), abs=1e-5)
    assert dataset.latent_stats.std == pytest.approx(std.tolist(), abs=1e-5)
    assert (dataset.settings["fps"], dataset.settings["crop"]) == (15, [16, 20])


@pytest.mark.parametrize("options", ["--workers 3", "--batch-size 1 --shard-clips 2", "--chunk-frames 1 --workers 2"])
def test_the_speed_options_change_no_clip(options, encode):
    encode("--crop 16 --clip-frames 9 --stride 3")
    encode(f"--crop 16 --clip-frames 9 --stride 3 {options}", output="other")
    assert listed("other") == listed()
    assert TokenDataset("other").fingerprint == TokenDataset("set").fingerprint
    for ours, theirs in zip(TokenDataset("other"), TokenDataset("set"), strict=True):
        assert_same_tokens(ours["tokens"], theirs["tokens"])
    assert options != "--workers 3" or contents("other") == contents("set")


@pytest.mark.parametrize("can_seek", [True, False])
def test_a_cursor_gives_the_frames_of_plain_decoding(can_seek, tmp_path, monkeypatch):
    frames = np.concatenate([footage(), footage("city")] * 2)
    video = probe(video_fixtures.encode(tmp_path / "a.mp4", frames, options={"g": "7"}))
    whole, starts = video.clip(size=(16, 24)), []
    assert video._can_seek()
    video._seek_works, play = can_seek, reader.play
    monkeypatch.setattr(reader, "play", lambda *arguments: starts.append(0) or play(*arguments))
    cursor, chance = FrameCursor(video, (16, 24)), random.Random(0)
    for start in range(0, 90, 3):
        assert np.array_equal(cursor.read(range(start, start + 5)), whole[start : start + 5])
    assert len(starts) == 1  # Overlapping clips took one pass.
    for _ in range(20):
        indices = sorted(chance.choices(range(96), k=4))
        assert np.array_equal(cursor.read(indices), whole[indices])


def test_a_variable_rate_is_resampled_by_time(encode):
    stamps_ms = [0, 100, 200, 220, 240, 260, 280, 300, 700, 800]
    video = video_fixtures.encode(Path("uneven.mkv"), footage()[:10], stamps_ms=stamps_ms)
    encode("--fps 10 --clip-frames 1", inputs=video, model="image")
    expected = seeded(MODELS["image"]).encode(to_tensor(probe(video).clip())[None])[0]
    found = torch.cat([clip["tokens"] for clip in TokenDataset("set")], 1)
    assert_same_tokens(found[:, :9], expected[:, [0, 1, 2, 7, 8, 8, 8, 8, 9]])


def test_stills_frame_folders_and_whole_files_are_clips(encode):
    stills(Path("videos"), 2), stills(Path("frames"), 6, seed=1), write(Path("videos/rabbit.mask.png"), footage()[:1])
    Path("list.txt").write_text("frames\nvideos/0.png\n")
    assert "differ in shape" in encode("--short-side 16")
    shapes = {clip["source"]: clip["tokens"].shape[1:] for clip in TokenDataset("set")}
    assert shapes == {"0.png": (1, 4, 4), "1.png": (1, 4, 4), "more/city.mp4": (5, 7, 4), "rabbit.mkv": (7, 4, 6)}
    messages = encode("--clip-frames 2 --fps 5 --rate 10", inputs="list.txt", output="other")
    assert listed("other") == [("frames", 0)]
    assert "1 files too short for one clip: videos/0.png" in messages
    assert "--clip-frames 1 or 5 fits" in messages


def test_what_had_to_be_made_up_is_said(encode):
    messages = encode("--short-side 24 --crop 24x30 --fps 50 --clip-frames 17")
    assert "1 files resized further, to cover the crop: more/city.mp4" in messages
    assert "2 files slower than --fps" in messages
    assert "multiples of 4" in messages
    assert {clip["tokens"].shape for clip in TokenDataset("set")} == {(6, 5, 6, 8)}


def captions_of(folder="set"):
    return {clip["source"]: clip["caption"] for clip in TokenDataset(folder)}


def test_captions_come_from_sidecars_and_tables_and_cost_no_encoding(encode):
    Path("videos/more/city.txt").write_text("\ufeffa city\r\n", encoding="utf-8")
    assert "1 files with no caption: rabbit.mkv" in encode()
    assert captions_of() == {"more/city.mp4": "a city", "rabbit.mkv": ""}
    before = TokenDataset("set").fingerprint

    Path("mine.csv").write_text("My clips\n\nFile Name;Caption\nRABBIT;=1+1, é\ngone.mp4;lost\n", encoding="utf-8")
    messages = encode(f"{CUT} --captions mine.csv")
    assert captions_of() == {"more/city.mp4": "a city", "rabbit.mkv": "=1+1, é"}
    assert "Encoded now: 0." in messages
    assert "1 captions with no file: gone.mp4" in messages
    assert TokenDataset("set").fingerprint != before

    Path("videos/metadata.csv").write_text("file,width\nrabbit.mkv,48\n")
    messages = encode()
    assert "tables that give no captions" in messages
    assert "had captions and now have none (is --captions missing?): rabbit.mkv" in messages
    Path("videos/metadata.csv").write_text("file_name,text\nrabbit.mkv,a rabbit\n")
    encode()
    assert captions_of()["rabbit.mkv"] == "a rabbit"
    encode(f"{CUT} --captions videos/more/city.txt", fails="needs a column")


@pytest.mark.parametrize("inputs", ["data/test/clips", "data/list.txt"])
def test_a_row_of_another_folder_gives_no_caption(inputs, encode):
    for split in ("train", "test"):
        for number in (1, 2):
            write(Path(f"data/{split}/clips/{number}.mkv"), footage()[number : number + 5])
    Path("data/list.txt").write_text("test/clips/1.mkv\ntest/clips/2.mkv\n")
    rows = "file,caption\ntrain/clips/1.mkv,wrong\ntrain/clips/2.mkv,wrong\ntest/clips/1.mkv,right\n"
    Path("data/captions.csv").write_text(rows)
    encode(CUT if inputs.endswith(".txt") else f"{CUT} --captions data/captions.csv", inputs=inputs)
    assert captions_of() == {"1.mkv": "right", "2.mkv": ""}
    shutil.copytree("data/test/clips", "moved")
    encode(f"{CUT} --captions data/captions.csv", inputs="moved", fails="may mean 1.mkv")
    Path("empty.csv").write_text("file,caption\n1.mkv,\n")
    encode(f"{CUT} --captions empty.csv", inputs="moved", fails="has no captions")


def test_a_set_follows_its_folder_and_encodes_only_what_is_new(encode):
    encode()
    Path("videos/rabbit.mkv").rename("videos/hare.mkv")
    shutil.copy("videos/hare.mkv", "videos/twin.mkv")
    write(Path("videos/a new one.mkv"), footage("city", 6))
    messages = encode()
    assert "Clips in the set: 12. Encoded now: 1." in messages
    assert "no longer lists" not in messages

    write(Path("videos/a new one.mkv"), footage("rabbit", 10))
    Path("videos/more/city.mp4").rename("city.mp4")
    messages = encode()
    assert "Encoded now: 2." in messages
    assert "1 files that the set no longer lists" in messages
    encode(output="fresh")
    updated, fresh = TokenDataset("set"), TokenDataset("fresh")
    assert (listed(), updated.fingerprint) == (listed("fresh"), fresh.fingerprint)
    assert updated.latent_stats.std == pytest.approx(
        torch.stack([x["tokens"] for x in fresh]).std((0, 2, 3, 4), correction=0)
    )
    for ours, theirs in zip(updated, fresh, strict=True):
        assert_same_tokens(ours["tokens"], theirs["tokens"])
    Path("city.mp4").rename("videos/city.mp4")
    assert "Encoded now: 0." in encode()


def test_nothing_is_mixed_into_a_set_or_lost_by_mistake(encode):
    encode("--clip-frames 99", fails="The longest, rabbit.mkv, has 24 frames")
    encode()
    before = contents("set")
    encode("--crop 16 --clip-frames 5", fails="made with --crop 16x24, not 16x16")
    encode(model="fsq", fails="another model")
    encode(f"{CUT} --precision bf16", fails="--precision fp32, not bf16")
    encode("", fails="--clip-frames 5, not unset")
    encode("--clip-frames 99 --overwrite", fails="No file is long enough")
    encode("--stride 2", fails="needs --clip-frames")
    encode("--short-side 9000 --clip-frames 5", output="huge", fails="None of the 2 files")
    encode(output="ae", fails="is no set of tokens")
    encode(output="one.safetensors", fails="which is a folder")
    assert command("decode", "set", "-o", "decoded", "--model", "ae") == 1
    assert contents("set") == before
    encode("--crop 16 --clip-frames 5 --overwrite")
    assert len(contents("set")) == 2
    assert TokenDataset("set")[-1]["tokens"].shape == (6, 2, 4, 4)


def test_bad_files_are_named_and_the_rest_is_finished(encode):
    Path("videos/broken.mp4").write_bytes(b"no video")
    stills(Path("frames"), 11)
    Path("frames/7.png").write_bytes(b"no picture")
    Path("list.txt").write_text("frames\nvideos/broken.mp4\nvideos/rabbit.mkv\nvideos/missing.mp4\n")
    for _ in range(2):
        encode(inputs="list.txt", fails="3 of 4 files failed")
        assert [source for source, _ in listed()] == ["frames", *["videos/rabbit.mkv"] * 4]
    skipped = json.loads(Path("set/manifest.json").read_text())["skipped"]
    assert skipped.keys() == {"frames", "videos/broken.mp4", "videos/missing.mp4"}


def make_set(folder, output, die_at_clip=None):
    os.chdir(folder)
    read, count = workers._Reader._fill, iter(range(100))

    def read_or_die(*arguments):
        if next(count) == die_at_clip:
            os.kill(os.getpid(), signal.SIGKILL)
        return read(*arguments)

    workers._Reader._fill = read_or_die
    options = f"{CUT} --stride 1 --shard-clips 4 --batch-size 2 --device cpu".split()
    return command("encode", "videos", "-o", output, "--model", "ae", *options)


def test_a_killed_job_goes_on_with_two_ranks_to_the_same_bytes(encode, launch):
    whole, killed = launch(make_set, Path.cwd(), "whole"), launch(make_set, Path.cwd(), "set", 14)
    killed.processes[0].join()
    finished = {path: path.stat().st_ino for path in shards.shard_files(Path("set"))}
    assert 2 <= len(finished) <= 3
    with pytest.raises(ValueError, match="not finished"):
        TokenDataset("set")
    assert launch(make_set, Path.cwd(), "set", ranks=2).results() == [0, 0]
    assert whole.results() == [0]
    assert contents("set") == contents("whole")
    assert len(contents("set")) == 1 + 8
    assert all(path.stat().st_ino == inode for path, inode in finished.items())


def test_a_damaged_set_says_so_and_is_mended(encode):
    encode(f"{CUT} --shard-clips 4")
    before, (first, second) = contents("set"), shards.shard_files(Path("set"))
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut off or damaged"):
        list(TokenDataset("set"))
    second.unlink()
    with pytest.raises(FileNotFoundError, match="lacks 1 of its shards"):
        TokenDataset("set")
    encode(f"{CUT} --shard-clips 4")
    assert contents("set") == before
    for left in (None, b'{"form'):
        Path("set/manifest.json").write_bytes(left) if left else Path("set/manifest.json").unlink()
        Path("set/probes.json").write_text("{}")
        encode("--crop 16", fails="another model or options")
        assert "Encoded now: 0." in encode(f"{CUT} --shard-clips 4")
        assert contents("set") == before
    Path("set/manifest.json").write_text('{"format": "treadle-token-set", "version": 2}')
    with pytest.raises(NewerFormatError, match="version 2"):
        TokenDataset("set")


def test_a_loader_reads_a_set_in_workers(encode):
    encode()
    dataset = pickle.loads(pickle.dumps(TokenDataset("set")))
    (batch,) = Loader(dataset, 7, workers=1)
    assert torch.equal(batch["tokens"], torch.stack([clip["tokens"] for clip in dataset]))
    dataset[0]["tokens"].zero_()
    assert torch.equal(dataset[np.int64(0)]["tokens"], batch["tokens"][0])


def test_a_folder_of_token_files_is_a_dataset_too(encode):
    assert "--workers does nothing" in encode("--workers 2", output="files")
    assert listed("files") == [("more/city.mp4", 0), ("rabbit.mkv", 0)]
    assert_same_tokens(TokenDataset("files")[1]["tokens"], seeded(SMALL).encode(to_tensor(footage())[None])[0])
    encode("", inputs="videos/rabbit.mkv", output="files/other.safetensors", model="fsq")
    with pytest.raises(ValueError, match="different models"):
        TokenDataset("files")


def test_the_stored_set_opens_and_is_not_encoded_again(encode):
    shutil.copytree(STORED / "token-set-v1", "set")
    dataset, model = TokenDataset("set"), Tokenizer.from_pretrained(STORED / "run-v1/model", device="cpu")
    assert [(clip["source"], clip["caption"], clip["start_s"]) for clip in dataset] == [
        ("clip.mkv", "a rabbit", start_s) for start_s in (0, 0.2)
    ]
    assert_same_tokens(dataset[1]["tokens"], model.encode(to_tensor(probe(STORED / "clip.mkv").clip(5, 5))[None])[0])
    Path("captions.csv").write_text("file,caption\nclip,a rabbit\n")
    options = "--clip-frames 5 --captions captions.csv"
    assert "Encoded now: 0." in encode(options, inputs=STORED / "clip.mkv", model=STORED / "run-v1/model")
    assert json.loads(Path("set/manifest.json").read_text()) == json.loads(
        (STORED / "token-set-v1/manifest.json").read_text()
    )
