"""Loggers. Event files are read back with TensorBoard's own reader."""

import io
import json
import math
import os
import re
import resource
import struct
import subprocess
import sys
import wave
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from callbacks_parts import fit, follow, hooks, network
from omegaconf import OmegaConf
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.text.text_plugin import text_array_to_html

from treadle.callbacks import JSONLines, Logger, TensorBoard
from treadle.trainloop import Binned, Media, Run

ROWS = torch.zeros(10, 1)


def events(folder):
    """All that is on disk: the reader is not allowed to hide anything."""
    return EventAccumulator(str(folder), {"images": 0, "tensors": 0}, purge_orphaned_data=False).Reload()


def curve(kind, folder, name="x"):
    if kind is TensorBoard:
        return [(event.step, event.value) for event in events(folder).Scalars(name)]
    records = map(json.loads, (folder / "log.jsonl").read_bytes().splitlines())
    return [(record["step"], record[name]) for record in records if name in record]


def logger(kind, folder):
    return kind(folder if kind is TensorBoard else folder / "log.jsonl")


def logging_x(value):
    return hooks(on_step_end=lambda run, *_: run.log({"x": value}))


def logged(folder, media, **options):
    with Run(network(), callbacks=[TensorBoard(folder, **options)]) as run:
        run.start()
        run.log_media("m", media)
    return events(folder)


def picture(folder, media):
    (event,) = logged(folder, media, strict=True).Images("m")
    image = Image.open(io.BytesIO(event.encoded_image_string))
    assert image.size == (event.width, event.height)
    return image


both = pytest.mark.parametrize("kind", [TensorBoard, JSONLines])


@both
def test_the_loops_scalars_arrive(tmp_path, kind):
    run = fit([logger(kind, tmp_path)], 5, log_every=2, validate_every=4)
    assert [step for step, _ in curve(kind, tmp_path, "train/loss")] == [2, 4, 5]
    assert curve(kind, tmp_path, "val/loss")[-1] == (5, pytest.approx(run.logged["val/loss"]))


@both
def test_resumes_leave_no_doubled_or_orphaned_steps(tmp_path, kind):
    for value, start, end in [(1, 0, 8), (2, 6, 10), (3, 3, 5), (4, 4, 6)]:
        follow([logging_x(value), logger(kind, tmp_path)], ROWS[:end], start)
    assert curve(kind, tmp_path) == [(1, 1), (2, 1), (3, 1), (4, 3), (5, 4), (6, 4)]
    assert sum(path.stat().st_size for path in tmp_path.glob("*abandoned*")) > 0


@both
def test_a_fresh_start_replaces_a_run_that_died_before_its_first_checkpoint(tmp_path, kind):
    for value, end in [(1, 5), (2, 2)]:
        follow([logging_x(value), logger(kind, tmp_path)], ROWS[:end])
    assert curve(kind, tmp_path) == [(1, 2), (2, 2)]
    assert curve(kind, tmp_path, "parameters/total") == [(0, 1)]


@both
def test_what_follows_a_steps_checkpoint_is_logged_once(tmp_path, kind):
    early = hooks(on_restore=lambda run: run.log({"x": 2}), on_fit_end=lambda run: run.log({"x": 1}))
    for start in (0, 3, 3):
        follow([early, logger(kind, tmp_path)], ROWS[:3], start)
    assert curve(kind, tmp_path) == [(3, 1)]


@both
def test_a_write_torn_at_any_byte_loses_only_its_own_record(tmp_path, kind):
    follow([logging_x(1), logger(kind, tmp_path / "whole")], ROWS[:3])
    (path,) = (tmp_path / "whole").iterdir()
    # The last record is the loop's report of step 3.
    for lost in range(1, 45, 4):
        (tmp_path / str(lost)).mkdir()
        (tmp_path / str(lost) / path.name).write_bytes(path.read_bytes()[:-lost])
        follow([logging_x(2), logger(kind, tmp_path / str(lost))], ROWS[:4], 3)
        assert curve(kind, tmp_path / str(lost)) == [(1, 1), (2, 1), (3, 1), (4, 2)]


@both
def test_a_run_that_is_not_training_leaves_the_logs_alone(tmp_path, kind):
    follow([logging_x(1), logger(kind, tmp_path)], ROWS[:2])
    with Run(network(), callbacks=[logger(kind, tmp_path)]) as run:
        run.log({"x": 5})
    assert curve(kind, tmp_path) == [(1, 1), (2, 1)]


def test_a_running_tensorboard_forgets_the_lost_steps(tmp_path):
    follow([logging_x(1), TensorBoard(tmp_path)], ROWS)
    reader = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert len(reader.Tensors("x")) == 10
    follow([logging_x(2), TensorBoard(tmp_path)], ROWS[:6], 4)
    shown = [(each.step, each.tensor_proto.float_val[0]) for each in reader.Reload().Tensors("x")]
    assert shown == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2)]


def test_other_programs_event_files_are_left_alone(tmp_path):
    foreign = tmp_path / "events.out.tfevents.1700000000.host.1.0"
    foreign.write_bytes(b"theirs")
    follow([TensorBoard(tmp_path)], ROWS)
    assert foreign.read_bytes() == b"theirs"


@pytest.mark.parametrize("kind", [JSONLines, TensorBoard])
def test_a_write_that_fails_names_the_file_and_hides_no_later_record(tmp_path, kind):
    with Run(network(), callbacks=[logger(kind, tmp_path)]) as run:
        run.start()
        run.log({"before": 1})
        (path,) = tmp_path.iterdir()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with pytest.raises(OSError, match=path.name):
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
            try:
                run.log({"long" * 9999: 2})
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        run.log({"x": 3})
    assert (curve(kind, tmp_path, "before"), curve(kind, tmp_path)) == ([(0, 1)], [(0, 3)])


def test_the_bins_of_a_metric_share_a_chart(tmp_path):
    with Run(network(), callbacks=[TensorBoard(tmp_path)]) as run:
        run.start()
        for name, low in (("loss (by t)", 0.0), ("tiny", -1e-6)):
            run.metrics.add(name, Binned(torch.ones(2), torch.tensor([low, 1.0]), bins=2, low=low, high=low + 2e-6))
            run.log({**run.metrics.compute(), "loss (by t)/mean": 1.0})
    found = events(tmp_path)
    layout = Layout.FromString(found.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    lines = {
        chart.title: {tag for tag in found.Tags()["scalars"] if re.search(chart.multiline.tag[0], tag)}
        for chart in layout.category[0].chart
    }
    assert lines == {
        "loss (by t)": {"loss (by t)/0-1e-06", "loss (by t)/1e-06-2e-06"},
        "tiny": {"tiny/-1e-06-0", "tiny/0-1e-06"},
    }


def test_a_name_that_is_not_utf8_is_logged(tmp_path):
    with Run(network(), callbacks=[TensorBoard(tmp_path, strict=True)]) as run:
        run.start()
        run.log({"psnr/caf\udce9": 1})
        run.log_media("caf\udce9", Media("image", torch.zeros(3, 2, 2)))
    tags = events(tmp_path).Tags()
    assert (tags["scalars"][-1], tags["images"]) == ("psnr/caf\\udce9", ["caf\\udce9"])


def test_showing_a_bar_leaves_pythons_generator_alone():
    script = """
import random, torch
from treadle.callbacks import Progress
from treadle.trainloop import Run
with Run(torch.nn.Linear(1, 1), callbacks=[Progress()]) as run:
    before = random.getstate()
    run.start()
    print(random.getstate() == before)
"""
    screen, terminal = os.openpty()
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.close(screen), os.close(terminal)
    assert done.stdout == b"True\n"


def test_json_lines_stay_valid_json(tmp_path):
    scalars = {"nan": math.nan, "step": 7, 'é"\n': 1e300}
    follow([hooks(on_fit_start=lambda run: run.log(scalars)), JSONLines(tmp_path / "a" / "log")], ROWS)
    record = json.loads((tmp_path / "a" / "log").read_text().splitlines()[0], parse_constant=pytest.fail)
    assert record == {"step": 0, "time": record["time"], "nan": None, "step_": 7, 'é"\n': 1e300}


def test_json_lines_as_an_editor_saves_them_or_of_another_kind(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"step": 1, "x": 1}\r\n{"step": 2, "x": 1}')
    follow([logging_x(2), JSONLines(path)], ROWS[:3], 2)
    assert curve(JSONLines, tmp_path) == [(1, 1), (2, 1), (3, 2)]
    path.write_bytes(b'{"step": 1}\r{"step": 2}\r')
    with pytest.raises(ValueError, match="LF or CRLF"):
        follow([JSONLines(path)], ROWS, 2)
    path.write_text("\nid,caption\n")
    with pytest.raises(ValueError, match="Line 2 of"):
        follow([JSONLines(path)], ROWS)
    assert path.read_text() == "\nid,caption\n"


def test_json_lines_resume_after_a_power_cut_left_a_hole_of_zeros(tmp_path):
    lost = bytes(100) + b'"x": 1}\n{"step": 4, "x": 1}\n'
    (tmp_path / "log.jsonl").write_bytes(b'{"step": 1, "x": 1}\n' + lost)
    follow([logging_x(2), logger(JSONLines, tmp_path)], ROWS[:2], 1)
    assert curve(JSONLines, tmp_path) == [(1, 1), (2, 2)]
    assert (tmp_path / "log.jsonl.abandoned").read_bytes() == lost


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_an_image_grid_keeps_every_pixel(tmp_path, device, channels):
    images = torch.randint(256, (3, channels, 4, 5), dtype=torch.uint8)
    for index, data in enumerate([images, (images / 255).requires_grad_()]):
        grid = np.array(picture(tmp_path / str(index), Media("image", data.to(device))))
        assert grid.shape[:2] == (10, 12)
        for image, tile in zip(images, [grid[:4, :5], grid[:4, 7:], grid[6:, :5]], strict=True):
            assert (tile == image.permute(1, 2, 0).numpy()).all()


def test_values_out_of_range_do_not_wrap_around(tmp_path):
    data = torch.tensor([[[-0.5, 1.5, math.nan]]], dtype=torch.bfloat16)
    assert np.array(picture(tmp_path, Media("image", data)))[0, :, 0].tolist() == [0, 255, 0]


def test_a_video_grid_is_a_gif_at_its_rate(tmp_path):
    clips = torch.zeros(2, 3, 4, 6, 6)
    clips[0, 0], clips[1, 2] = torch.tensor([0, 0.2, 0.6, 1])[:, None, None], 1
    frames = [
        (each.convert("RGB").getpixel((0, 0)), each.convert("RGB").getpixel((8, 0)), each.info["duration"])
        for each in ImageSequence.Iterator(picture(tmp_path, Media("video", clips, rate=10)))
    ]
    assert frames == [((red, 0, 0), (0, 0, 255), 100) for red in (0, 51, 153, 255)]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_video_of_many_colours_stays_close_to_them(tmp_path, channels):
    coarse = torch.rand(1, channels, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    clip = torch.nn.functional.interpolate(coarse, (4, 32, 32), mode="trilinear")[0]
    frames = ImageSequence.Iterator(picture(tmp_path, Media("video", clip, rate=25)))
    shown = np.stack([np.array(each.convert("RGB")) for each in frames]) / 255
    # 256 colours spread evenly over the whole cube would be off by 0.04 on average.
    assert np.abs(shown - clip[:3].permute(1, 2, 3, 0).numpy()).mean() < 0.02


def test_a_spectrogram_is_brighter_where_louder_with_low_bands_below(tmp_path):
    bands = torch.tensor([-math.inf, -8, -6, -3, 0.0])[:, None].expand(5, 3)
    brightness = np.array(picture(tmp_path, Media("spectrogram", bands)).convert("L"))[::-1, 0].tolist()
    assert brightness[0] == brightness[1] < brightness[2] < brightness[3] < brightness[4]


def test_audio_is_a_wav_file(tmp_path):
    (event,) = logged(tmp_path, Media("audio", torch.tensor([[0, 0.5, 2], [-1, 0, 0]]), rate=16000)).Audio("m")
    with wave.open(io.BytesIO(event.encoded_audio_string)) as sound:
        assert (sound.getnchannels(), sound.getframerate(), event.length_frames) == (2, 16000, 3)
        assert struct.unpack("<6h", sound.readframes(3)) == (0, -32767, 16384, 0, 32767, 0)


@pytest.mark.parametrize("values", [[1, 2, 2, 5, math.nan], [3, 3], [1e30, 1e30]])
def test_a_histogram_counts_the_finite_values(tmp_path, values):
    (event,) = logged(tmp_path, Media("histogram", torch.tensor(values, dtype=torch.float64)), strict=True).Histograms(
        "m"
    )
    finite, found = [value for value in values if math.isfinite(value)], event.histogram_value
    assert (found.min, found.max, found.sum, sum(found.bucket)) == (min(finite), max(finite), sum(finite), len(finite))


@dataclass
class Settings:
    note: str = "*rain* <b>é</b>"
    folder: Path = Path("runs/a")
    more: object = field(default_factory=lambda: OmegaConf.create({"sizes": [1, 2]}))


def test_the_config_and_other_text_show_as_they_are(tmp_path):
    reader = logged(tmp_path, Media("text", "# *a*\n```\n<i>b</i>"), config=Settings())
    config, text = (reader.Tensors(tag)[0].tensor_proto.string_val[0] for tag in ("config", "m"))
    assert json.loads(config) == {"note": "*rain* <b>é</b>", "folder": "runs/a", "more": {"sizes": [1, 2]}}
    assert set(re.findall(r"<(\w+)", text_array_to_html(np.array(text), True))) == {"pre", "code"}


@pytest.mark.parametrize(
    ("media", "reason"),
    [
        (Media("image", torch.zeros(8, 8, 3)), "channels"),
        (Media("video", torch.zeros(3, 2, 8, 8)), "rate"),
        (Media("audio", torch.zeros(100, 2), rate=8000), r"\(100, 2\)"),
        (Media("histogram", torch.tensor([math.nan])), "finite"),
        (Media("spectrogram", torch.zeros(0, 4)), "empty"),
        (Media("mesh", torch.zeros(1)), "kind"),
    ],
)
def test_bad_media_warn_and_the_run_goes_on_unless_strict(tmp_path, media, reason):
    bad = hooks(on_step_end=lambda run, *_: run.log_media("m", media))
    with pytest.warns(UserWarning, match=f"could not log 'm'.*{reason}"):
        follow([bad, logging_x(1), TensorBoard(tmp_path)], ROWS[:2])
    assert len(curve(TensorBoard, tmp_path)) == 2
    with pytest.raises(ValueError, match=reason):
        follow([bad, TensorBoard(tmp_path, strict=True)], ROWS[:2])


def test_a_logger_of_your_own_is_reopened_by_a_rollback():
    calls = []

    class Mine(Logger):
        def open(self, step):
            calls.append(("open", step))

        def write_scalars(self, step, scalars):
            calls.append(step)

        def close(self):
            calls.append("close")

    with Run(network(), callbacks=[Mine()]) as run:
        run.start()
        for run.step in (5, 3):
            run.log({"x": 1})
    assert calls == [("open", None), 0, 5, "close", ("open", 3), 3, "close"]


def test_mistakes_show_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    for callback in (TensorBoard(tmp_path / "file"), JSONLines(tmp_path), Logger()):
        with pytest.raises((OSError, TypeError)), Run(network(), callbacks=[callback]) as run:
            run.start()
    with pytest.raises(ValueError, match="local folder"):
        TensorBoard("s3://bucket/run")
