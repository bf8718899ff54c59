"""LPIPS against torchmetrics, the Fréchet distance against SciPy, and the embedders against `transformers`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizer_fixtures import command
from torch import nn
from torchmetrics.functional.image import lpips as their_lpips
from training_fixtures import footage, write

from treadle.videotokenizer import Architecture, Tokenizer
from treadle.videotokenizer.evaluation.embedders import Embedder
from treadle.videotokenizer.evaluation.frechet import Gaussian, frechet_distance
from treadle.videotokenizer.evaluation.lpips import load_lpips
from treadle.videotokenizer.video import Video, to_tensor

CPU = torch.device("cpu")
LINEAR_LAYERS = Path(their_lpips.__file__).parent / "lpips_models"
TINY = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 16}
SIZES = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}


def torchvision_layers(name):
    """The `features` of torchvision's two networks, with seeded weights. torchvision itself is not installed."""
    torch.manual_seed(0)
    if name == "alex":
        plan = [(64, 11, 4, 2), (3, 2), (192, 5, 1, 2), (3, 2), (384, 3, 1, 1), (256, 3, 1, 1), (256, 3, 1, 1), (3, 2)]
    else:
        stages = [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]
        plan = [step for width, depth in stages for step in [*[(width, 3, 1, 1)] * depth, (2, 2)]]
    layers, inputs = [], 3
    for step in plan:
        if len(step) == 2:
            layers.append(nn.MaxPool2d(*step))
        else:
            layers += [nn.Conv2d(inputs, *step), nn.ReLU()]
            nn.init.kaiming_normal_(layers[-2].weight)
            inputs = step[0]
    return nn.Sequential(*layers)


def save_backbone(layers, path):
    torch.save(nn.ModuleDict({"features": layers, "classifier": nn.Linear(2, 2)}).state_dict(), path)
    return str(path)


def lpips_of_torchmetrics(name, layers, first, second, monkeypatch):
    monkeypatch.setattr(their_lpips, "_get_tv_model_features", lambda *_: layers)
    return their_lpips.learned_perceptual_image_patch_similarity(first, second, net_type=name).item()


def noisy(frames, level=40, seed=0):
    return (frames + np.random.default_rng(seed).normal(0, level, frames.shape)).clip(0, 255).astype(np.uint8)


def as_batch(frames):
    return to_tensor(frames).transpose(0, 1)


def report_of(capsys, *arguments):
    capsys.readouterr()
    assert command("evaluate", *arguments, "--json", "--device", "cpu") == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("alex", (45, 67)), ("vgg", (19, 27))])
def test_lpips_matches_torchmetrics(name, size, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers, frames = torchvision_layers(name), footage(frames=2, size=size)  # Odd sizes show how maps are pooled.
    first, second = as_batch(frames), as_batch(noisy(frames))
    ours = load_lpips(name, save_backbone(layers, "backbone.pth")).to(device)
    expected = lpips_of_torchmetrics(name, layers, first, second, monkeypatch)
    assert expected > 0.01
    assert ours(first.to(device), second.to(device)).mean().item() == pytest.approx(expected, rel=1e-5)
    smallest = torch.zeros(1, 3, ours.min_side, ours.min_side, device=device)
    assert ours(smallest, smallest) == 0


def test_the_command_averages_lpips_over_frames_and_then_files(capsys, monkeypatch):
    layers, expected = torchvision_layers("alex"), {}
    for name, frames in {"long.mkv": footage()[:18], "still.png": footage("city")[:1]}.items():
        write(Path("data", name), frames)
        write(Path("made", name), noisy(frames))
        expected[name] = lpips_of_torchmetrics("alex", layers, as_batch(frames), as_batch(noisy(frames)), monkeypatch)
    for folder in ("data", "made"):
        write(Path(folder, "small.png"), footage()[:1, :30])
    weights = ("--lpips", LINEAR_LAYERS / "alex.pth", "--lpips-backbone", save_backbone(layers, "alexnet.pth"))
    report, warnings = report_of(capsys, "data", "--reconstructions", "made", *weights)
    assert {name: report["files"][name]["lpips"] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert report["lpips"] == pytest.approx(np.mean(list(expected.values())), rel=1e-5)
    assert report["lpips_network"] == "alex" and "AlexNet from alexnet.pth" in report["protocol"]["lpips"]
    assert "leaves out 1 of 3 files" in report["protocol"]["lpips"]
    assert warnings == "LPIPS leaves out 1 of 3 files, those with a side under 31 pixels.\n"


def test_lpips_refuses_or_names_weights_that_are_not_its_own():
    backbone = save_backbone(torchvision_layers("alex"), "alexnet.pth")
    for arguments, message in [
        (["alex"], "needs --lpips-backbone"),
        (["vgg", backbone], "need torchvision's VGG-16"),
        ([backbone], "does not hold LPIPS's linear layers"),
        ([str(LINEAR_LAYERS / "squeeze.pth")], "does not hold LPIPS's linear layers"),
        (["squeeze"], "takes vgg, alex or the file"),
        (["alex", "weights/alexnet.pth"], "does not exist"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load_lpips(*arguments)
    layers = torch.load(LINEAR_LAYERS / "alex.pth", map_location="cpu")
    torch.save({key: 2 * value for key, value in layers.items()}, "other.pth")
    with pytest.warns(UserWarning, match="not the one that papers report"):
        assert "not the published ones" in load_lpips("other.pth", backbone).description


def frechet_of_scipy(first, second):
    first, second = (np.asarray(each, dtype=np.float64) for each in (first, second))
    one, other = np.cov(first.T), np.cov(second.T)
    root = scipy.linalg.sqrtm(one @ other).real
    return np.square(first.mean(0) - second.mean(0)).sum() + np.trace(one + other - 2 * root)


def gaussian_of(embeddings, parts=1):
    total = Gaussian()
    for part in embeddings.tensor_split(parts):
        one = Gaussian()
        one.add(part)
        total.merge(one)
    return total


@pytest.mark.parametrize(("offset", "parts"), [(0, 1), (0, 37), (1e6, 5)])
def test_the_frechet_distance_matches_scipy_however_the_embeddings_arrive(offset, parts):
    torch.manual_seed(0)
    first, second = (torch.randn(count, 12).double() @ torch.randn(12, 12).double() + offset for count in (300, 200))
    distance = frechet_distance(gaussian_of(first, parts), gaussian_of(second + 0.3, parts))
    assert distance == pytest.approx(frechet_of_scipy(first, second + 0.3), rel=1e-8)


def test_the_frechet_distance_is_exact_with_fewer_embeddings_than_dimensions():
    torch.manual_seed(0)
    points = torch.randn(5, 64).double()
    # A set that is stretched to twice its size around 0 is away by its mean's square and its total variance.
    expected = points.mean(0).square().sum() + points.var(0).sum()
    assert frechet_distance(gaussian_of(points), gaussian_of(2 * points)) == pytest.approx(expected.item(), rel=1e-12)
    assert math.isnan(frechet_distance(gaussian_of(points), gaussian_of(points * math.nan)))


def test_a_gaussian_takes_no_more_memory_for_more_embeddings():
    gaussian = gaussian_of(torch.randn(2000, 8), parts=400)
    assert gaussian.count == 2000 and sum(map(len, gaussian._blocks)) <= 2 * 9


def image_processor(name, **settings):
    """A processor that needs no torchvision. transformers 5 ends their names with Pil."""
    return (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**settings)


def save_embedder(kind):
    """Save a tiny model of a real class. Return a function that embeds frames with it and its own processor."""
    torch.manual_seed(0)
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    processor = image_processor("CLIPImageProcessor", **SIZES, **colours)
    if kind == "vit":  # A classifier, whose files have no pooler.
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY, patch_size=8))
        processor = image_processor("ViTImageProcessor", size={"height": 16, "width": 16})
        embed = lambda pixels: model.vit(pixels).last_hidden_state.mean(1)  # noqa: E731
    elif kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1], hidden_act="gelu")
        model = transformers.ResNetModel(config)
        embed = lambda pixels: model(pixels).pooler_output.flatten(1)  # noqa: E731
    elif kind == "clip":
        parts = {"vision_config": {**TINY, "patch_size": 8}, "text_config": {**TINY, "vocab_size": 8}}
        model = transformers.CLIPModel(transformers.CLIPConfig(**parts, projection_dim=5))
        embed = lambda pixels: model.visual_projection(model.vision_model(pixels).pooler_output)  # noqa: E731
    elif kind == "videomae":
        config = transformers.VideoMAEConfig(**{**TINY, "hidden_size": 4}, patch_size=8, num_frames=4)
        model = transformers.VideoMAEForVideoClassification(config)
        processor = image_processor("VideoMAEImageProcessor", **SIZES, **colours)
        embed = lambda pixels: model.videomae(pixels).last_hidden_state.mean(1)  # noqa: E731
    else:
        model = transformers.VivitModel(transformers.VivitConfig(**TINY, tubelet_size=[2, 8, 8], num_frames=4))
        processor = transformers.models.vivit.image_processing_vivit.VivitImageProcessor(**SIZES, **colours)
        embed = lambda pixels: model(pixels).pooler_output  # noqa: E731
    model.eval().save_pretrained(kind)
    processor.save_pretrained(kind)
    return torch.no_grad()(lambda frames: embed(processor(list(frames), return_tensors="pt")["pixel_values"]))


@pytest.mark.parametrize("kind", ["vit", "resnet", "clip", "videomae", "vivit"])
def test_an_embedder_gives_what_the_model_makes_of_its_own_processors_output(kind, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    frames = footage(frames=4, size=(16, 16))  # At the model's size, where no processor resizes or crops.
    expected, embedder = save_embedder(kind)(frames), Embedder(kind, torch.device(device))
    assert (embedder.clip_frames, embedder.width) == (4 if kind in ("videomae", "vivit") else 1, expected.shape[1])
    torch.testing.assert_close(embedder(embedder.preprocess(as_batch(frames).to(device))).cpu(), expected)


def test_frames_are_resized_whole_as_pillow_does():
    save_embedder("vit")
    frames = footage(frames=1)
    expected = np.asarray(Image.fromarray(frames[0]).resize((16, 16), Image.Resampling.BICUBIC))[None]
    assert (Embedder("vit", CPU).preprocess(as_batch(frames)) - as_batch(expected)).abs().max() < 1.5 / 127.5


def test_a_model_that_would_give_wrong_embeddings_is_refused():
    def refused(source, message):
        with pytest.raises((ValueError, OSError), match=message):
            Embedder(source, CPU)

    refused("./nowhere", "neither a model folder nor a hub id")
    save_embedder("vit")
    settings = json.loads(Path("vit/preprocessor_config.json").read_text())
    weights = load_file("vit/model.safetensors")
    save_file({k: v for k, v in weights.items() if "cls_token" not in k}, "vit/model.safetensors", {"format": "pt"})
    refused("vit", "lacks 1 of its model's weights")
    transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY, patch_size=4)).save_pretrained("masking")
    refused("masking", "preprocessor_config.json")
    for change, message in [
        ({}, "differently each time"),
        ({"size": 24}, "cannot embed pictures alone"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
    ]:
        Path("masking/preprocessor_config.json").write_text(json.dumps(settings | change))
        refused("masking", message)
    Path("masking/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoModel": "code.Model"}}))
    refused("masking", "bring their own code")


@pytest.mark.parametrize(("kind", "length", "count"), [("resnet", 1, 36), ("videomae", 4, 7)])
def test_the_command_gives_the_frechet_distance_of_the_files_that_were_scored(kind, length, count, capsys, monkeypatch):
    embed, sets = save_embedder(kind), ([], [])
    videos = {"a.mkv": footage(size=(16, 16))[:23], "b.mkv": footage("city", 10, (16, 16))}
    videos |= {"broken.mkv": footage(size=(16, 16)), "short.mkv": videos["a.mkv"][-3:]}
    for name, frames in videos.items():
        for folder, side, embeddings in zip(("data", "made"), (frames, noisy(frames)), sets, strict=True):
            write(Path(folder, name), side)
            if name != "broken.mkv":
                embeddings += [embed(side[at : at + length]) for at in range(0, len(side) - length + 1, length)]
    read_chunks = Video.chunks

    def failing_late(video, *arguments, **options):
        for chunk in read_chunks(video, *arguments, **options):
            yield chunk
            if video.path.name == "broken.mkv":
                raise OSError("The disk failed.")

    monkeypatch.setattr(Video, "chunks", failing_late)
    report, warnings = report_of(capsys, "data", "--reconstructions", "made", "--embedder", kind)
    assert report["frechet_distance"] == pytest.approx(frechet_of_scipy(*map(torch.cat, sets)), rel=1e-4)
    assert (report["embedder"], report["embeddings"], list(report["skipped"])) == (kind, count, ["broken.mkv"])
    assert "too few embeddings" in warnings and ("leaves out 1 of 3 files" in warnings) == (length > 1)
    protocol = report["protocol"]
    assert "not comparable with published FID or FVD" in protocol["frechet_distance"]
    assert protocol["embedder"].startswith(kind) and "16x16" in protocol["embedder_input"]
    assert ("8 frames that fill no clip" in protocol["embeddings"]) == (length > 1)


def test_too_few_frames_for_the_embedder_give_no_distance(capsys):
    save_embedder("videomae")
    for folder in ("data", "made"):
        write(Path(folder, "a.mkv"), footage()[:7])
    arguments = ("data", "--reconstructions", "made", "--embedder", "videomae")
    report, warnings = report_of(capsys, *arguments)
    assert (report["frechet_distance"], report["embeddings"]) == (None, 1) and "there is none" in warnings
    assert command("evaluate", *arguments, "--max-frames", 3) == 1
    assert "takes clips of 4 frames" in capsys.readouterr().err


def test_the_lossless_output_of_reconstruct_scores_as_its_model_does(capsys):
    torch.manual_seed(0)
    model = Tokenizer(Architecture(channels=4)).eval()
    model.save_pretrained("model")
    save_embedder("resnet")
    write(Path("data/sub/rabbit.mp4"), footage()[:11])
    write(Path("data/sub/city.jpg"), footage("city")[:1])
    assert command("reconstruct", "data", "-o", "made", "--model", "model", "--lossless", "--device", "cpu") == 0
    backbone = save_backbone(torchvision_layers("alex"), "alexnet.pth")
    measures = ("--lpips", "alex", "--lpips-backbone", backbone, "--embedder", "resnet")
    direct, _ = report_of(capsys, "data", "--model", "model", *measures)
    from_files, _ = report_of(capsys, "data", "--reconstructions", "made", *measures)

    assert list(from_files["files"]) == list(direct["files"]) == ["city.jpg", "rabbit.mp4"]
    for name, scores in direct["files"].items():
        del from_files["files"][name]["reconstruction"]
        assert from_files["files"][name] == pytest.approx(scores, rel=2e-3, abs=1e-4)
    for key in ("psnr", "lpips", "frechet_distance"):
        assert from_files[key] == pytest.approx(direct[key], rel=2e-3) and direct[key] > 0
