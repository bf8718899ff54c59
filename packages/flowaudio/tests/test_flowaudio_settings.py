"""Every number has a range, and a setting that does nothing says so."""

import dataclasses
import math
import typing

import pytest
import torch
from flowaudio_train_media import flowaudio, refusal, tone, write_media, write_sound, write_video

from treadle.flowaudio import FlowAudio, ModelConfig, NetworkShape, flow_matching
from treadle.flowaudio.generation.generate import Generation
from treadle.flowaudio.generation.request import GenerationRequest
from treadle.flowaudio.training import TrainConfig
from treadle.flowaudio.training.config import READY_CONFIGS, MoreData
from treadle.flowaudio.training.unused_keys import unused_keys
from treadle.trainloop.config import OptimizerConfig, RunConfig, load_config

SHARED_KEYS = {field.name for kind in (RunConfig, OptimizerConfig) for field in dataclasses.fields(kind)}
CONTAINERS = {list: lambda x: [x], dict: lambda x: {"a": x}}
MAY_BE_NEGATIVE = {"t_mean", "guidance"}


def numeric_fields(section):
    """Yield (section, key, a function that puts a number in the key's form) for all of flowaudio's own keys."""
    for key, hint in typing.get_type_hints(type(section)).items():
        is_shared = isinstance(section, RunConfig | OptimizerConfig) and key in SHARED_KEYS
        if dataclasses.is_dataclass(value := getattr(section, key)):
            yield from numeric_fields(value)
        elif {int, float} & {hint, *typing.get_args(hint)} and not is_shared:
            yield section, key, CONTAINERS.get(typing.get_origin(hint), lambda x: x)


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, -1, 10**30])
def test_every_numeric_key_has_a_range(number):
    sections = (TrainConfig(), MoreData("folder"), NetworkShape(1, 16_000, 2, 4, 1, 1, 0))
    fields = [found for section in sections for found in numeric_fields(section)]
    assert len(fields) > 40
    for section, key, as_value in fields:
        if not (number == -1 and key in MAY_BE_NEGATIVE):
            with pytest.raises(ValueError, match=key):
                dataclasses.replace(section, **{key: as_value(number)})


@pytest.fixture(scope="module")
def model():
    return FlowAudio(ModelConfig(width=16, heads=2, joint_blocks=1, fused_blocks=0, duration_s=1))


@pytest.mark.parametrize("number", [math.nan, math.inf, -1e30, 10**30])
def test_every_numeric_argument_of_generate_has_a_range(model, number):
    keys = [key for _, key, _ in numeric_fields(GenerationRequest())]
    assert {"steps", "overlap_s"} < set(keys)
    for options in ({"prompt": {number: "rain"}}, *({key: number} for key in ("seed", *keys))):
        with pytest.raises(ValueError):
            model.generate(**options)


def test_flow_matching_refuses_numbers_that_are_not_finite():
    x = torch.ones(1)
    calls = [(flow_matching.solve, (torch.mul, x), key) for key in ("start", "end", "rtol", "atol")]
    calls += [(flow_matching.sample_times, (1,), key) for key in ("mean", "std")]
    calls += [(function, (x, x, x), "min_sigma") for function in (flow_matching.interpolate, flow_matching.loss)]
    for function, arguments, key in [*calls, (flow_matching.guide, (x, x), "strength")]:
        with pytest.raises(ValueError, match=f"{key} must be a finite number"):
            function(*arguments, **{key: math.nan})


@pytest.mark.parametrize(
    ("settings", "unused"),
    [
        (["captions=a.csv", "val_data=b", "val_fraction=0.2"], ["captions", "val_fraction"]),
        (
            ["lora.alpha=4", "model.text.source=t5", "model.codec.vae=a"],
            ["lora.alpha", "model.codec.vae", "model.text.source"],
        ),
        ([str(READY_CONFIGS / "small_16k.yaml"), "ema.tracked=[]", "previews.count=0", "inference.every=null"], []),
        (
            ["ema.tracked=[]", "ema.snapshot_every=7", "inference.every=null", "inference.keep=true"],
            ["ema.snapshot_every", "inference.keep"],
        ),
    ],
)
def test_keys_that_do_nothing_are_found(settings, unused):
    assert list(unused_keys(TrainConfig.from_arguments(*settings))) == unused


@pytest.mark.parametrize("path", sorted(READY_CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_no_ready_config_is_blamed_for_its_own_keys(path):
    reasons = {"video_weight": "the clips are all of one kind", "frame_batch": "no video is extracted"}
    assert unused_keys(load_config(TrainConfig, [str(path)]), reasons) == {}
    assert list(unused_keys(load_config(TrainConfig, [str(path), "video_weight=2"]), reasons)) == ["video_weight"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("settings")
    model.save_pretrained(folder / "model")
    write_media(folder / "sounds", videos=0, sounds=2)
    write_video(folder / "mute.mkv", [], 0.4, sound=False)
    (folder / "list.csv").write_text("prompt,seed,duration\nrain,1,\nhail,2,0.1\n")
    return folder


GENERATE = "generate --model model --steps 1 -o out.wav"
EVALUATE = "evaluate sounds --model model --steps 1 --cache cache"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (f"{GENERATE} --prompt a --duration 1.5 --overlap 0.1 --window 0.9 --negative-prompt b", []),
        (
            f"{GENERATE} --prompt a --guidance 1 --negative-prompt b --frame-batch 2",
            ["--negative-prompt", "--frame-batch"],
        ),
        (
            f"{GENERATE} --video mute.mkv --mix --frame-batch 2 --overlap 0.1 --window 2",
            ["--mix", "--overlap", "--window"],
        ),
        (
            f"{GENERATE} --prompt a --duration 0.1 --solver adaptive --no-ema",
            ["warning: model has only one", "--steps"],
        ),
        (f"{GENERATE}_ --list list.csv --prompt a --seed 3 --duration 0.2", ["--prompt", "--seed"]),
        (EVALUATE, []),
        (f"{EVALUATE} --videos 2 --frame-batch 2 --media sounds", ["The media folder", "--frame-batch", "--videos"]),
        (
            "extract sounds -o store --frame-batch 2 --config model.clip.source=a steps=5",
            ["model.clip.source", "--frame-batch"],
        ),
    ],
)
def test_an_option_that_does_nothing_says_so(folder, monkeypatch, capsys, command, said):
    monkeypatch.chdir(folder)
    flowaudio(*command.split())
    lines = [line for line in capsys.readouterr().err.splitlines() if " of 2: " not in line]
    assert len(lines) == len(said) and all(map(str.startswith, lines, said)), lines


def test_generate_names_the_file_that_is_too_much(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    write_sound(folder / "slow.wav", tone(15_000, rate=1), 1)
    assert "slow.wav is past the limit" in refusal(capsys, *GENERATE.split(), "--audio", "slow.wav", "--span", 0, 1)
    monkeypatch.setattr(Generation, "_fill", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    line = refusal(capsys, *GENERATE.split(), "--prompt", "rain")
    assert "Out of memory" in line and "out.wav" in line
