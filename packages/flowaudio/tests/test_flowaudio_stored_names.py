"""The names and digests that reach disk, spelled out as version 0.1.0 wrote them. No rename may change one."""

import hashlib
import json

import pytest
import torch
from flowaudio_standins import write_mmaudio_files
from flowaudio_train_media import QUICK, flowaudio, write_media, write_sound, write_video
from safetensors import safe_open

from treadle.checkpointing import read_checkpoint
from treadle.flowaudio import FlowAudio
from treadle.flowaudio.data.groups import digest
from treadle.flowaudio.training import TrainConfig
from treadle.flowaudio.training.callbacks import PeriodicInference, Previews

MADE_BY = {"codec": "mel:16000:8", "clip": "small-clip:1", "sync": "small-sync:1", "text": "small-text:1"}


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `media`, and the LoRA run `run` that was trained on it."""
    folder = tmp_path_factory.mktemp("names").resolve()
    media = write_media(folder / "media", videos=1, sounds=2)
    write_sound(media / "x.wav", torch.zeros(800))
    write_video(media / "y.mkv", [0], 0.2, sound=False)
    (media / "z.wav").write_text("not sound")
    settings = [*QUICK, "steps=1", "inference.every=1", "lora.rank=1", "lora.targets=[final_layer.conv]"]
    start = FlowAudio(TrainConfig.from_arguments(*QUICK).model)
    start.save_pretrained(folder / "start")
    flowaudio("train", *settings, f"init_from={folder / 'start'}", f"data={media}", f"run_dir={folder / 'run'}")
    return folder


def test_a_digest_is_of_sorted_json():
    assert digest({"b": [1.0, None], "a": "é"}) == "23dbfe706e11134e8835efc13850d42e"


def test_a_store_s_name_and_keys(folder):
    maker = {**MADE_BY, "duration_s": 0.5}
    store = folder / "run/cache" / f"store_{digest([[str(folder / 'media'), None], True, maker])}"
    index = read(store / "group_000000.json")
    assert read(store / "store.json") == {
        "format": "treadle.flowaudio.store",
        "version": 1,
        "made_by": maker,
        "cutting": {"duration_s": 0.5, "normalize": True, "max_clips": None},
        "groups": 1,
        "key": digest([index["key"]]),
    }
    assert list(index) == ["key", "shards", "skipped", "files"]
    sha256 = hashlib.sha256((folder / "media/sound0.wav").read_bytes()).hexdigest()
    assert index["files"][0] == {
        "name": "sound0.wav",
        "caption": "tone number 0",
        "sha256": sha256,
        "more_captions": [],
    }
    assert index["shards"][0][2] == {"source": "video0.mkv", "start_s": 0.0, "caption": "a bang", "has_video": True}
    assert index["skipped"][0] == {"reason": "silent", "detail": "x.wav", "source": "x.wav"}
    assert [skipped["reason"] for skipped in index["skipped"]] == ["silent", "no sound", "unreadable"]
    assert safe_open(store / "group_000000_0000.safetensors", "pt").keys() == ["clip", "mean", "std", "sync", "text"]


def test_a_group_s_key_covers_the_settings_and_each_file(tmp_path):
    write_sound(tmp_path / "media/a.wav", torch.full((800,), 0.5))
    flowaudio("extract", tmp_path / "media", "-o", tmp_path / "store", "--config", *QUICK)
    settings = {key: value for key, value in read(tmp_path / "store/store.json").items() if key != "key"}
    files = [["a.wav", "", hashlib.sha256((tmp_path / "media/a.wav").read_bytes()).hexdigest()]]
    assert read(tmp_path / "store/group_000000.json")["key"] == digest([settings | {"groups": None}, files])


def test_the_data_key_and_the_cache_of_real_sounds(folder):
    [manifest] = folder.glob("run/cache/store_*/store.json")
    key = read(manifest)["key"]
    results = read_checkpoint(folder / "run/checkpoints", entries=["results"]).state["results"]
    assert results["data_key"] == digest([[[key, 1], [key, 1]], [5.0, 1.0]])
    assert results.keys() == {"losses", "data_key", "scores", "held_out_key", "began_in_first_release"}
    [cached] = folder.glob("run/cache/real/*/*.safetensors")
    assert safe_open(cached, "pt").keys() == ["features", "logits", "samples"]


def test_an_adapter_s_keys(folder):
    adapter = safe_open(folder / "run/adapter.safetensors", "pt")
    assert adapter.keys() == ["final_layer.conv.down", "final_layer.conv.scale", "final_layer.conv.up"]
    assert adapter.metadata().keys() == {"treadle.flowaudio.adapter", "base", "base_model"}
    trained = read_checkpoint(folder / "run/checkpoints", entries=["model"]).state["model"]
    prefix = "final_layer.conv.parametrizations.weight."
    names = {key.removeprefix(prefix) for key in trained if key.startswith(prefix)}
    assert names == {"original", "0.down", "0.up", "0.scale"}


def test_the_identities_and_saved_names_of_the_published_parts(tmp_path):
    model = FlowAudio.from_pretrained(write_mmaudio_files(tmp_path / "files"), device="cpu")
    identities = model.parts.identities()
    assert (identities["codec"], identities["sync"]) == ("vae:16000:fc1a0bd877e6f87f", "synchformer:d087ee9ec2e37b0c")
    assert [identities[role].split(":")[0] for role in ("clip", "text")] == ["clip-vision", "clip-text"]
    model.save_pretrained(tmp_path / "saved")
    assert {path.name for path in (tmp_path / "saved").iterdir()} == {
        *("config.json", "model.safetensors", "vae.safetensors", "vocoder.safetensors", "synchformer.safetensors"),
        *("clip-vision", "clip-text", "README.md"),
    }


@pytest.mark.parametrize(("kind", "entry"), [(Previews, "previews"), (PeriodicInference, "periodic_inference")])
def test_a_callback_keeps_its_entry_under_another_class_name(kind, entry):
    name, kind.__name__ = kind.__name__, "Renamed"
    try:
        assert kind.__new__(kind).name == entry
    finally:
        kind.__name__ = name
