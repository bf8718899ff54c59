"""`evaluate --reconstructions`: pairing files by name, what may differ between them, and the CSV report."""

import csv
import json
from pathlib import Path

import pytest
from skimage.metrics import peak_signal_noise_ratio
from tokenizer_fixtures import command
from training_fixtures import footage, write

from treadle.videotokenizer import Architecture, Tokenizer
from treadle.videotokenizer.evaluation.pairing import pair_files
from treadle.videotokenizer.video import VideoWriter, probe


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(folder, names):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).touch()


def paired(data="data", other="made"):
    """Each original's name in the report with its reconstruction's path, and the names of the unpaired files."""
    pairing = pair_files(data, other)
    found = {name: pairing.reconstructions.get(path) for name, path in pairing.originals.items()}
    return {name: path and path.relative_to(Path.cwd()).as_posix() for name, path in found.items()}, pairing.unpaired


def run(capsys, *arguments):
    """The report, or None if the command failed, and what it said on stderr."""
    status = command("evaluate", "data", "--reconstructions", "made", "--json", "--device", "cpu", *arguments)
    printed = capsys.readouterr()
    return json.loads(printed.out) if status == 0 else None, printed.err


@pytest.mark.parametrize(
    ("originals", "made", "pairs", "unpaired"),
    [
        ("a.mp4 x/b.v2.jpg", "a.webm x/b.v2.png", {"a.mp4": "a.webm", "x/b.v2.jpg": "x/b.v2.png"}, ""),
        ("a.mp4 a.mkv", "a.mp4.mkv a.mkv", {"a.mp4": "a.mp4.mkv", "a.mkv": "a.mkv"}, ""),
        ("a.mp4 a.mkv", "a.mkv", {"a.mp4": None, "a.mkv": "a.mkv"}, ""),
        ("X/Café.MOV b.mp4", "x/cafe\u0301.mp4 b.mp4", {"X/Café.MOV": "x/cafe\u0301.mp4", "b.mp4": "b.mp4"}, ""),
        ("x/a.mp4 y/a.mp4", "y/a.mp4 z/a.mp4", {"x/a.mp4": None, "y/a.mp4": "y/a.mp4"}, "z/a.mp4"),
        ("x/a.mp4 y/a.mp4", "y/a.mp4", {"x/a.mp4": None, "y/a.mp4": "y/a.mp4"}, ""),
        ("x/a.mp4 x/b.mp4", "x/a.mp4 x/b.mp4 c.mp4", {"a.mp4": "x/a.mp4", "b.mp4": "x/b.mp4"}, "c.mp4"),
        ("x/a.mp4 x/b.mp4", "a.mp4 b.mp4", {"a.mp4": "a.mp4", "b.mp4": "b.mp4"}, ""),
        ("a.v2.mp4 b.mp4", "a.v2/0.png a.v2/1.png b.mp4/0.png", {"a.v2.mp4": "a.v2", "b.mp4": "b.mp4"}, ""),
        ("a/0.jpg a/1.jpg b/0.jpg", "a.mp4 b/0.png", {"a": "a.mp4", "b/0.jpg": "b/0.png"}, ""),
        ("0.png 1.png 2.png", "0.png 1.png", {"0.png": "0.png", "1.png": "1.png", "2.png": None}, ""),
        ("a.mp4", "a.mp4 a/0.png a/1.png", {"a.mp4": "a.mp4"}, "a/0.png a/1.png"),
        ("a.mp4 a.mask.png b.mp4", "a.mp4 b_out.mp4", {"a.mp4": "a.mp4", "b.mp4": None}, "b_out.mp4"),
    ],
)
def test_files_are_paired_by_name(originals, made, pairs, unpaired):
    touch("data", originals)
    touch("made", made)
    assert paired() == ({name: path and f"made/{path}" for name, path in pairs.items()}, unpaired.split())


@pytest.mark.parametrize(
    ("originals", "made", "message"),
    [
        ("a.mp4", "a.mp4 a.mp4.mkv", "Both .* could be the reconstruction"),
        ("a.mov", "a.mp4 a.mkv", "Both .* could be the reconstruction"),
        ("train/0.mp4", "val/0.mp4", "No file in made is named like one in data"),
        ("a.mp4 a.mov", "a.mkv", "could be the reconstruction of .* or of"),
        ("a.mp4 b.mp4", "c.mp4 d.mp4", "No file in made is named like one in data"),
        ("a.mp4", "b.mp4", "No file in made is named like one in data"),
        ("a/1.png a/2.png a/3.png", "a/0.png a/1.png a/2.png", "numbered differently"),
        ("a/0.png a/1.png a/2.png a/3.png", "a/1.png a/2.png", "numbered differently"),  # From 1, and cut short.
        ("a/f01.png a/f02.png", "a/f00.png a/f01.png a/f02.png", "numbered differently"),  # From 0, and padded.
    ],
)
def test_names_that_leave_a_doubt_are_refused(originals, made, message):
    touch("data", originals)
    touch("made", made)
    with pytest.raises(ValueError, match=message):
        paired()


def test_other_ways_to_name_the_two_sides():
    touch("data", "a.mp4 b.mp4 out/a.mp4 out/b.mp4")
    touch(".", "other.mkv frames/0.png frames/1.png clips/a/1.png clips/a/2.png made/a/0.png made/a/1.png")
    Path("clips.txt").write_text("clips/a\n")
    assert paired("data", "data/out") == ({"a.mp4": "data/out/a.mp4", "b.mp4": "data/out/b.mp4"}, [])
    assert paired("data/out", "data") == ({"a.mp4": "data/a.mp4", "b.mp4": "data/b.mp4"}, [])
    assert paired("data/b*.mp4", "data/out") == ({"b.mp4": "data/out/b.mp4"}, ["a.mp4"])
    assert paired("data/a.mp4", "other.mkv") == ({"a.mp4": "other.mkv"}, [])
    assert paired("data/a.mp4", "frames") == ({"a.mp4": "frames"}, [])
    assert paired("frames", "other.mkv") == ({"frames": "other.mkv"}, [])
    assert paired("clips.txt", "made") == ({"a": "made/a"}, [])
    with pytest.raises(ValueError, match="name the same files"):
        paired("data", "./data/")


def test_a_part_of_one_side_is_found_in_the_whole_of_the_other():
    for folder in ("data", "made"):
        touch(folder, "train/0.png train/1.png val/0.png val/1.png")
    Path("val.txt").write_text("data/val/1.png\n")
    for part in ("val.txt", "data/val/1*", "data/val/1.png"):
        assert paired(part) == ({"1.png": "made/val/1.png"}, ["train/0.png", "train/1.png", "val/0.png"])
    assert paired("data", "made/val/*")[0]["val/1.png"] == "made/val/1.png"
    for folder in ("data", "made"):
        touch(folder, "1.png")
    for sides in [("val.txt", "made"), ("data", "made/val/*")]:
        with pytest.raises(ValueError, match="can be paired in two ways"):
            paired(*sides)


def test_a_lone_video_is_not_paired_with_the_frames_of_another():
    touch(".", "a.mp4 frames/b/0.png frames/b/1.png")
    for sides in [("a.mp4", "frames"), ("frames", "a.mp4")]:
        with pytest.raises(ValueError, match="is named like one in"):
            paired(*sides)


def test_a_list_in_a_linked_folder_names_the_same_originals_as_with_a_model():
    touch(".", "disk/videos/a.mp4 disk/lists/val.txt videos/a.mp4 made/a.mp4")
    Path("lists").symlink_to("disk/lists")
    Path("lists/val.txt").write_text("../videos/a.mp4\n")
    assert pair_files("lists/val.txt", "made").originals["a.mp4"].samefile("disk/videos/a.mp4")


def test_files_that_do_not_match_are_named_and_left_out_of_the_totals(capsys):
    frames = footage()[:6]
    for name in ("good", "missing", "short", "small"):
        write(Path(f"data/{name}.mkv"), frames)
    write(Path("made/good"), frames // 2)
    write(Path("made/short.mkv"), frames[:5])
    write(Path("made/small.mkv"), frames[:, :16, :24])
    write(Path("made/extra.mkv"), frames)
    report, warnings = run(capsys)
    assert list(report["files"]) == ["good.mkv"] and report["unpaired"] == ["extra.mkv"]
    assert report["files"]["good.mkv"]["reconstruction"] == str(Path.cwd() / "made/good")
    assert report["psnr"] == pytest.approx(peak_signal_noise_ratio(frames, frames // 2), rel=1e-5)
    reasons = {"missing.mkv": "no reconstruction", "short.mkv": "--max-frames 5", "small.mkv": "--short-side 16"}
    assert report["skipped"].keys() == reasons.keys()
    assert all(words in report["skipped"][name] and words in warnings for name, words in reasons.items())
    assert "extra.mkv" in warnings and not {"latent_mean", "perplexity"} & report.keys()


@pytest.mark.parametrize(
    ("length", "limit", "scored", "said"),
    [
        (8, 5, 5, ""),
        (5, 5, 5, ""),
        (7, 5, 5, "The first 5 are taken to match"),
        (9, 8, 8, "The first 8 are taken to match"),
        (4, 5, None, "has 4 frames"),
        (9, 20, None, "has 9 frames"),
    ],
)
def test_lengths_may_differ_only_past_max_frames(length, limit, scored, said, capsys):
    write(Path("data/a.mkv"), footage()[:8])
    write(Path("made/a.mkv"), footage()[:length])
    report, warnings = run(capsys, "--max-frames", limit)
    assert said in warnings and len(warnings.splitlines()) == bool(said)
    assert (report and (report["files"]["a.mkv"]["frames"], report["psnr"])) == (scored and (scored, 100))


def test_a_reconstruction_at_another_frame_rate_is_named(capsys):
    write(Path("data/a.mkv"), footage()[:8])
    with VideoWriter("made/a.mkv", rate=12.5, lossless=True) as writer:
        writer.write(footage()[:8:2])
    assert "at 12.5 and 25 a second" in run(capsys, "--max-frames", 4)[1]


def test_short_side_takes_a_reconstruction_of_that_size_and_warns_of_a_full_one(capsys):
    original = probe(write(Path("data/a.mkv"), footage()[:3]))
    write(Path("made/a.mkv"), original.clip(size=(16, 24)))
    report, warnings = run(capsys, "--short-side", 16)
    assert (report["psnr"], warnings) == (100, "")
    assert "is 24x16, but" in run(capsys, "--short-side", 20)[1]
    write(Path("made/a.mkv"), original.clip())
    report, warnings = run(capsys, "--short-side", 16)
    assert (
        report["psnr"] == 100 and "resized afterwards" in report["protocol"]["resolution"] and "resized 1" in warnings
    )


def test_flags_that_need_a_model_are_named_or_refused(capsys):
    for folder in ("data", "made"):
        write(Path(folder, "a.png"), footage()[:1])
    flags = ["--no-ema", "--precision", "fp32", "--window", "9", "--max-frames", "2", "--lpips-backbone", "x"]
    report, warnings = run(capsys, *flags)
    assert report and [line.split()[0] for line in warnings.splitlines()] == [f for f in flags if f.startswith("--")]
    assert warnings.count("--reconstructions runs no tokenizer") == 3
    for arguments, message in [
        (["--save-with-stats", "out"], "needs --model"),
        (["--csv", "data/a.png"], "name of a .csv file"),
        (["--csv", "data/a.png/scores.csv"], "not a folder"),
        (["--embedder", ""], "is empty"),
        (["--perceptual", ""], "is empty"),
    ]:
        report, error = run(capsys, *arguments)
        assert report is None and message in error
    for arguments in ([], ["--model", "m", "--reconstructions", "made"]):
        with pytest.raises(SystemExit):
            command("evaluate", "data", *arguments)
        assert "--reconstructions" in capsys.readouterr().err


def test_the_csv_file_replaces_an_earlier_report_but_no_other_table(capsys):
    for folder in ("data", "made"):
        write(Path(folder, "a.png"), footage()[:1])
    Path("val.csv").write_text("file,caption\na.png,A rabbit.\n")
    assert "holds no report" in run(capsys, "--csv", "val.csv")[1] and "rabbit" in Path("val.csv").read_text()
    Path("scores.csv").touch()
    assert run(capsys, "--csv", "scores.csv")[0] and run(capsys, "--csv", "scores.csv")[0]


def test_the_csv_file_has_the_reports_figures_and_keeps_names_as_text(capsys):
    Tokenizer(Architecture(channels=4, bottleneck="fsq", latent_channels=6)).save_pretrained("model")
    names = ["=1+1.png", "-2.png", "@a.png", "+b.png", "café, 2.png", "a;=1+1.png"]
    for name in names:
        write(Path("data", name), footage()[:1, :16, :16])
    Path("data/=broken.mp4").write_text("Not a video.")
    assert command("evaluate", "data", "--model", "model", "--json", "--csv", "new/scores.csv", "--device", "cpu") == 0
    report = json.loads(capsys.readouterr().out)
    with Path("new/scores.csv").open(encoding="utf-8", newline="") as file:
        *rows, broken, overall = csv.DictReader(file)
    assert {row["file"] for row in rows} == {*(f"'{name}" for name in names[:4]), names[4], "a;'=1+1.png"}
    for row, scores in zip([*rows, overall], [*report["files"].values(), report], strict=True):
        assert all(float(row[key]) == scores[key] for key in ("psnr", "ssim", "perplexity")) and not row["skipped"]
    assert (broken["file"], broken["psnr"], broken["skipped"]) == ("'=broken.mp4", "", report["skipped"]["=broken.mp4"])
    assert (overall["file"], overall["protocol.window"]) == ("overall", report["protocol"]["window"])
