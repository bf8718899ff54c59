"""The metrics against scikit-image and plain NumPy, and the `evaluate` command."""

import json

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from training_fixtures import clip, footage, two_videos, write

from treadle.videotokenizer import Architecture, Tokenizer, cli
from treadle.videotokenizer.evaluation.metrics import FileScores, TokenStats
from treadle.videotokenizer.video import probe, to_tensor


def reference_scores(made, target):
    made, target = ((x.cpu().double().numpy().clip(-1, 1).transpose(1, 2, 3, 0) + 1) / 2 for x in (made, target))
    options = {"data_range": 1, "channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = list(zip(target, made, strict=True))
    return {
        "psnr": peak_signal_noise_ratio(target, made, data_range=1),
        "frame_psnr": np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]),
        "ssim": np.mean([structural_similarity(*pair, **options) for pair in pairs]),
        "flicker": np.abs(np.diff(made, axis=0) - np.diff(target, axis=0)).mean(),
    }


@pytest.mark.parametrize("noise", [0.002, 0.1, 3.0])
def test_scores_match_scikit_image_for_small_and_large_errors(noise, device):
    torch.manual_seed(0)
    target = clip()[0].to(device)
    made = target + noise * torch.randn_like(target) * torch.arange(1, 6, device=device).view(5, 1, 1) / 5
    scores = FileScores()
    for part in (slice(0, 2), slice(2, 5)):
        scores.add(made[:, part], target[:, part])
    assert scores.result() == pytest.approx(reference_scores(made, target), rel=1e-4)


def test_flicker_ignores_a_steady_error():
    target, steady, blinking = clip()[0] / 2, FileScores(), FileScores()
    steady.add(target + 0.1, target)
    blinking.add(target + 0.1 * (-1) ** torch.arange(5).view(5, 1, 1), target)
    assert steady.result()["psnr"] == pytest.approx(blinking.result()["psnr"])
    assert (steady.result()["flicker"], blinking.result()["flicker"]) == pytest.approx((0, 0.1), abs=1e-6)


def test_usage_and_perplexity_of_known_counts():
    stats = TokenStats()
    for indices in ([7, 7], [1, 2]):
        stats.add_indices(torch.tensor(indices).view(1, 1, 1, 2))
    assert stats.codebook(10) == pytest.approx({"codebook_usage": 0.3, "perplexity": 2**1.5})


@pytest.mark.parametrize(("bottleneck", "window"), [("vae", None), ("fsq", None), ("ae", 9)])
def test_the_command_matches_a_calculation_on_whole_files(tmp_path, capsys, bottleneck, window):
    torch.manual_seed(0)
    model = Tokenizer(Architecture(channels=4, bottleneck=bottleneck, latent_channels=6)).eval()
    model.save_pretrained(tmp_path / "model")
    data = two_videos(tmp_path / "data")
    (data / "broken.mp4").write_text("Not a video.")
    command = ["evaluate", str(data), "--model", str(tmp_path / "model"), "--json", "--device", "cpu"]
    command += ["--save-with-stats", str(tmp_path / "saved"), *(["--window", str(window)] if window else [])]
    assert cli.main(command) == 0
    report = json.loads(capsys.readouterr().out)

    assert list(report["skipped"]) == ["broken.mp4"]
    assert {"pixel_range", "resolution", "window", "averaging", "weights"} <= report["protocol"].keys()
    videos = {name: to_tensor(probe(data / name).clip())[None] for name in ("more/city.mp4", "rabbit.mkv")}
    tokens = {name: model.encode(video, window=window) for name, video in videos.items()}
    for name, video in videos.items():
        expected = reference_scores(model.decode(tokens[name], shape=video.shape, window=window)[0], video[0])
        assert {key: report["files"][name][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert report["psnr"] == pytest.approx(np.mean([file["psnr"] for file in report["files"].values()]))
    if bottleneck == "fsq":
        assert report["codebook_usage"] == len(torch.cat([each.flatten() for each in tokens.values()]).unique()) / 64000
    else:
        latents = torch.cat([each[0].flatten(1) for each in tokens.values()], dim=1)
        stats = Tokenizer.from_pretrained(tmp_path / "saved").latent_stats
        assert stats.mean == pytest.approx(latents.mean(1).tolist(), abs=1e-5)
        assert stats.std == pytest.approx(latents.std(1, correction=0).tolist(), abs=1e-5)


def test_the_table_takes_stills_and_a_limit_on_frames(tmp_path, capsys):
    Tokenizer(Architecture(channels=4)).save_pretrained(tmp_path / "model")
    write(tmp_path / "data/still.png", footage()[:1])
    write(tmp_path / "data/video.mkv", footage())
    command = ["evaluate", str(tmp_path / "data"), "--model", str(tmp_path / "model"), "--max-frames", "18"]
    assert cli.main([*command, "--short-side", "17"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows[1:4]] == ["still.png", "video.mkv", "overall"] and rows[1][-1] == "-"
