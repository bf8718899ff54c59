"""Every number has a range, and a flag or key that does nothing says so."""

import dataclasses
import math
import re
import typing
from pathlib import Path

import pytest
import torch
import yaml
from tokenizer_fixtures import command, seeded, tiny
from training_fixtures import SHALLOW, footage, stills, write

from treadle.videotokenizer import Architecture, LatentStats, TokenFile
from treadle.videotokenizer.export import export
from treadle.videotokenizer.training import ExpandLossMask, TrainConfig

VIDEO = Architecture(spatial_compression=4, channels=4, channels_mult=(1,), latent_channels=6)


def numeric_keys(section, prefix=""):
    """Yield each key that holds numbers, with a template of its setting."""
    for name, kind in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            yield from numeric_keys(kind, f"{prefix}{name}.")
        elif re.search(r"\b(int|float)\b", str(kind)):
            container = re.search(r"list|tuple|dict|$", str(kind))[0]
            yield prefix + name, {"": "{0}", "dict": "{{5: {0}}}"}.get(container, "[{0}, {0}]")


def test_no_numeric_key_takes_nonsense():
    # The optimizer's numbers are trainloop's, which tests them.
    keys = {key: template for key, template in numeric_keys(TrainConfig) if not key.startswith("optimizer.")}
    assert {"clips.cache_mb", "losses.gram.later", "model.levels", "export.shape", "ema.decay"} <= keys.keys()
    taken = []
    for key, template in keys.items():
        for value in (".nan", ".inf", -(10**20), 10**400):
            try:
                build_section(key, template.format(value))
                taken.append((key, str(value)[:8]))
            except ValueError as error:
                assert key.rpartition(".")[2] in str(error)
    assert taken == []


def build_section(key, text):
    """Build the section of the config that has this key, as loading a config does."""
    *sections, name = key.split(".")
    chain = [TrainConfig()]
    for section in sections:
        chain.append(getattr(chain[-1], section))
    value = yaml.safe_load(text)
    for owner, field in zip(reversed(chain), reversed([*sections, name]), strict=True):
        value = dataclasses.replace(owner, **{field: value})


@pytest.mark.parametrize("key", ["model.num_res_blocks", "model.channels", "discriminator.layers", "export.shape"])
def test_a_size_that_could_never_be_built_is_refused_at_once(key):
    with pytest.raises(ValueError, match=key.partition(".")[2]):
        TrainConfig.from_arguments(f"{key}={10**12}")


@pytest.mark.parametrize("number", [math.nan, math.inf, -1])
def test_no_argument_takes_nonsense(number, tmp_path):
    model, clip = tiny("tiny-CV"), torch.zeros(1, 3, 1, 8, 8)
    tokens = TokenFile.open(Path(__file__).parent / "stored/tokens-v1.safetensors")
    calls = {
        "window": lambda: model.encode(clip, window=number),
        "tile": lambda: model.encode(clip, tile=number),
        "context_frames": lambda: model.encode_stream([clip], context_frames=number),
        "shape must": lambda: model.decode_stream([], shape=(1, number, 8)),
        "shape is": lambda: export(model, tmp_path, shape=(number, 3, 8, 8)),
        "latent_frames": lambda: list(tokens.chunks(number)),
        "size": lambda: ExpandLossMask(number),
        "std": lambda: LatentStats([0], [number]),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_widening_a_mask_without_limit_costs_no_more_than_covering_it():
    batch = {"loss_mask": torch.zeros(1, 1, 4, 6)}
    batch["loss_mask"][..., 0, 0] = 1
    ExpandLossMask(2**62 + 1).on_batch(None, batch)
    assert batch["loss_mask"].all()


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        (
            "encode clip.mkv -o t.safetensors --rate 25 --overwrite --tile 16 --no-ema",
            "--no-ema --rate --overwrite --tile",
        ),
        ("encode frames -o t.safetensors --rate 30 --tile 8 --context-frames 1 --chunk-frames 2", ""),
        ("encode 0.png -o t.safetensors --context-frames 121 --chunk-frames 8", "--context-frames --chunk-frames"),
        ("encode 0.png clip.mkv -o tokens --window 9 --overwrite", ""),
        ("reconstruct 0.png -o out.png --window 9 --lossless", "--window --lossless"),
        ("reconstruct clip.mkv -o out.mkv --lossless", ""),
        ("decode clip.safetensors -o out --lossless --allow-other-model", "--lossless --allow-other-model"),
        ("evaluate 0.png --max-frames 1 --window 9", "--max-frames --window"),
        ("evaluate clip.mkv --max-frames 2 --window 9", ""),
        ("export -o out --formats folder --shape 1,3,8,8 --no-strict --device cpu", "--shape --no-strict --device"),
        ("export -o out --formats folder --precision bf16", ""),
    ],
)
def test_a_flag_that_does_nothing_says_so(line, idle, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(stills(tmp_path, 1))
    seeded(VIDEO).save_pretrained("model")
    for name in ("clip.mkv", "frames"):
        write(Path(name), footage(size=(16, 16))[:3])
    if line.startswith("decode"):
        command("encode", "clip.mkv", "-o", "clip.safetensors", "--model", "model")
    assert command(*line.split(), "--model", "model") == 0
    lines = capsys.readouterr().err.splitlines()
    assert [re.search(r"(--[\w-]+) .*does nothing", line)[1] for line in lines] == idle.split()


def test_a_key_that_does_nothing_says_so_unless_a_ready_config_set_it(tmp_path, caplog):
    data = stills(tmp_path / "data", 1)
    idle = ("losses.flow.weight=0.5", "losses.gram.start=5", "export.strict=false", "model.codebook_size=8")
    assert command("train", *SHALLOW, *idle, f"data={data}", f"run_dir={tmp_path / 'a'}", "steps=0") == 0
    named = re.findall(r"(\S+) does nothing", caplog.text)
    assert sorted(named) == ["export.strict", "losses.flow", "losses.gram.start", "model.codebook_size"]
    caplog.clear()
    used = ("losses.perceptual.weight=0", "losses.gram.weight=0", "clips.crop=16", "workers=0", "precision=fp32")
    settings = (*used, f"init_from={tmp_path / 'a'}", f"data={data}", f"run_dir={tmp_path / 'b'}", "steps=0")
    assert command("train", "finetune", *settings) == 0
    assert "does nothing" not in caplog.text
