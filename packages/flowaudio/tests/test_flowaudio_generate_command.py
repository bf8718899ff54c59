"""`flowaudio generate`, as a user types it."""

import sys
from pathlib import Path

import pytest
import torch
from flowaudio_standins import noise, small_model, write_mmaudio_files, write_steady_video

from treadle.flowaudio import Audio
from treadle.flowaudio.cli import main
from treadle.flowaudio.commands.list_file import RequestedSound, read_list_file
from treadle.flowaudio.generation.request import GenerationRequest
from treadle.videotokenizer.video import VideoWriter, probe, sample_clips


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.fixture
def generate(model, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `model` and `clip.mkv`, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    write_steady_video("clip.mkv", 1, sound=(0, Audio(noise("old", (2, 16_000), std=0.1), 16_000)))

    def run(line, *more):
        status = main(["generate", "--model", "model", "--device", "cpu", "--steps", "1", *line.split(), *more])
        return status, *capsys.readouterr()

    return run


def same_sound(path, audio):
    return torch.allclose(Audio.load(path).samples, audio.samples, atol=2**-15)


def test_the_app_names_its_extra_if_gradio_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["app", "--model", "model"]) == 1
    assert "with its extra [app]" in capsys.readouterr().err


def test_no_input_is_overwritten_under_another_name(generate):
    Path("CLIP.MKV").hardlink_to("clip.mkv")  # As on a file system that ignores letter case.
    assert "is an input too" in generate("--video CLIP.MKV -o clip.mkv")[2]
    with VideoWriter("frames", rate=25) as writer:
        writer.write(probe("clip.mkv").clip(0, 3))
    sound = min(Path("frames").glob("*.png")).with_suffix(".wav")
    assert "is an input too" in generate(f"--video frames -o {sound} --spectrogram")[2]


def test_a_video_and_a_prompt_give_a_video_with_that_sound(generate, model):
    status, out, _ = generate("--video clip.mkv --prompt rain --seed 3 -o new/out.mkv --spectrogram")
    assert (status, out.split()) == (0, ["new/out.mkv", "new/out.png"])
    assert same_sound("new/out.mkv", model.generate("clip.mkv", "rain", seed=3, steps=1))
    assert (probe("new/out.mkv").frames, probe("new/out.png").height) == (25, 160)


def test_every_option_reaches_the_model(generate, model):
    options = "--negative-prompt hiss --duration 1.5 --guidance 2 --solver midpoint --window 1 --overlap 0.5"
    _, out, _ = generate(f"--prompt rain --prompt-at 0.7 hail {options} --seed 4 --variations 2 -o a.flac")
    assert out.split() == ["a-seed4.flac", "a-seed5.flac"]
    settings = {"negative_prompt": "hiss", "duration_s": 1.5, "guidance": 2, "window_s": 1, "overlap_s": 0.5}
    expected = model.generate(prompt={0: "rain", 0.7: "hail"}, seed=5, steps=1, solver="midpoint", **settings)
    assert same_sound("a-seed5.flac", expected)


def test_mix_and_span_keep_the_old_sound(generate, model):
    old = Audio.load("clip.mkv", mono=False).samples
    generate("--video clip.mkv --mix -o mixed.wav")
    new = model.generate("clip.mkv", steps=1).samples
    torch.testing.assert_close(Audio.load("mixed.wav", mono=False).samples, old + new, atol=2**-15, rtol=0)
    generate("--video clip.mkv --span 0.25 0.5 --precision bf16 -o patched.mkv")
    changed = (Audio.load("patched.mkv", mono=False).samples - old).abs().amax(0).gt(2**-15).nonzero()
    assert (changed.min().item(), changed.max().item()) == pytest.approx((4000, 8000), abs=10)


def test_a_span_keeps_the_picture_that_outlasts_the_old_sound(generate):
    write_steady_video("long.mkv", 2, sound=(0, Audio(torch.zeros(8000), 16_000)))
    generate("--video long.mkv --span 1 1.5 -o out.mkv")
    assert (probe("out.mkv").frames, Audio.load("out.mkv").duration_s) == (50, 2)


def test_a_list_gives_each_row_the_sound_that_it_gets_alone(generate, model):
    Path("list.csv").write_text(
        "video,prompt,duration,seed,output\nclip.mkv,,,,\n,a bell,0.5,9,\nclip.mkv,x,,,b/c.mp4\n"
    )
    status, out, _ = generate("--list list.csv --prompt rain -o sounds")
    assert (status, out.split()) == (0, ["sounds/clip.flac", "sounds/0002.flac", "sounds/b/c.mp4"])
    assert same_sound("sounds/clip.flac", model.generate("clip.mkv", "rain", steps=1))
    assert same_sound("sounds/0002.flac", model.generate(prompt="a bell", duration_s=0.5, seed=9, steps=1))


@pytest.mark.parametrize(
    "text",
    [
        'prompt,duration,seed\n"rain, café",2.5,7\n',
        "\ufeffMy sounds\r\n\r\nPrompt; Duration (s); SEED\r\n;;\r\nrain, café; 2,5; 7\r\n",
        '```csv\nprompt,duration,seed\n"rain, café",2.5E+00,7\n```\n',
        'prompt,duration,seed\n"rain,\xa0café",2.5,7\n',
        "Seed\tCaption\tSeconds\tnotes\n7.0\train, café\t2.5 s\tfor the intro\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    requested = read_list_file(tmp_path / "list.csv", RequestedSound(GenerationRequest(), 0, Path("out")))
    assert requested == [
        RequestedSound(GenerationRequest(prompt="rain, café", duration_s=2.5), 7, Path("out/0001.flac"))
    ]


@pytest.mark.parametrize(
    ("line", "table", "message"),
    [
        ("--list list.csv -o out", "prompt,duration\nrain,2\nTotal,2\n", "line 3: 'Total' may be a spreadsheet's sum"),
        ("-o a.wav", None, "give --video, --prompt or both"),
        ("--video absent.mp4 -o a.wav", None, "absent.mp4"),
        ("--video model/config.json -o a.wav", None, "config.json"),
        ("--prompt x -o a.txt", None, "End its name with one of .wav"),
        ("--prompt x -o a.mp4", None, "would be a video"),
        ("--prompt x -o clip.mkv/a.wav", None, "clip.mkv is not a folder"),
        ("--video clip.mkv -o a.webm", None, "cannot hold the picture"),
        ("--video clip.mkv -o clip.mkv", None, "is an input too"),
        ("--prompt x --duration -1 -o a.wav", None, "duration must be over 0"),
        ("--prompt x --solver rk4 -o a.wav", None, "choose from euler"),
        ("--prompt x --prompt-at soon y -o a.wav", None, "'soon' is not a number"),
        ("--prompt x --mix -o a.wav", None, "--mix needs a --video"),
        ("--prompt x --span 0 1 -o a.wav", None, "give --audio"),
        ("--video clip.mkv --span 2 3 -o a.wav", None, "not a span of this 1.00 s sound"),
        ("--prompt x -o a.wav --model absent", None, "There is no model 'absent'"),
        ("--list list.csv -o out", "prompt,duration\nrain,1\nhail,1:30\n", "line 3: the duration '1:30'"),
        ("--list list.csv -o out", "prompt;duration\nrain;1,500\n", "line 2: the duration '1,500'"),
        ("--list list.csv -o out", "prompt,duraton\nrain,1\n", "Did you mean 'duration'"),
        ("--list list.csv -o out", "video\nclip.mkv\nabsent.mp4\n", "line 3: there is no file absent.mp4"),
        ("--list list.csv -o out", "video\nclip.mkv\nclip.mkv\n", "Two rows would both write"),
        ("--list list.csv -o out", "prompt,output\nrain,../a.wav\n", "inside the output folder"),
        ("--list list.csv -o out", "rain\nhail\n", "Start it with a line such as"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(generate, line, table, message):
    if table:
        Path("list.csv").write_text(table)
    before = sorted(Path().rglob("*"))
    status, out, err = generate(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parity
def test_small_16k_at_full_size(generate, tmp_path):
    files = write_mmaudio_files(tmp_path / "MMAudio", full_size=True)
    status, _, _ = generate(
        f"--model {files} --duration 1 --prompt rain -o out.mkv --video", f"{sample_clips()}/city.mp4"
    )
    sound = Audio.load("out.mkv")
    assert (status, sound.duration_s) == (0, 1)
    assert sound.samples.std() > 1e-3
