"""Whole runs: what they leave, how they resume, and how they fine-tune."""

import json
import math
import os
import re
import shutil
import signal
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_fixtures import SHALLOW, SMALL, clip, footage, run, tensors, two_videos, write

from treadle.checkpointing import list_steps
from treadle.trainloop import Callback
from treadle.trainloop.config import to_yaml
from treadle.videotokenizer import PRESETS, Architecture, Tokenizer, cli
from treadle.videotokenizer.training import TrainConfig
from treadle.videotokenizer.training.config import READY_CONFIGS

EVERYTHING = (
    *("model.bottleneck=vae", "clips.frames=9", "losses.window_frames=5", "losses.window_step=4"),
    *("losses.flow.weight=0.1", "losses.consistency.weight=0.1", "losses.adversarial.weight=0.1"),
    *("losses.adversarial.start=1", "checkpoint_activations=true", "steps=4", "checkpoint_every=2"),
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return two_videos(tmp_path_factory.mktemp("data"))


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


def test_the_command_learns_reports_and_then_has_nothing_left_to_do(data, tmp_path, capsys, device):
    command = ["train", *SMALL, f"data={data}", f"run_dir={tmp_path}", "steps=40", f"device={device.type}"]
    command += ["clips.crop=24", "optimizer.lr=2e-3", "optimizer.warmup=5", "debug=true"]
    assert cli.main(command) == 0
    printed, summary = capsys.readouterr().out, json.loads((tmp_path / "summary.json").read_text())
    assert summary["after"]["psnr"] > summary["before"]["psnr"] + 0.2
    assert f"{summary['after']['files']['rabbit.mkv']:.2f}" in printed

    # The figure is the saved average's, on the last five frames.
    model, held_out = Tokenizer.from_pretrained(tmp_path, device="cpu"), clip(frames=24)[:, :, -5:]
    error = (model.decode(model.encode(held_out)).clamp(-1, 1) - held_out).square().mean()
    assert summary["after"]["files"]["rabbit.mkv"] == pytest.approx(10 * torch.log10(4 / error).item(), abs=0.02)
    assert len(model.latent_stats.std) == 6

    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    assert {"train/loss", "val/psnr", "val_ema/ssim", "val_ema/flicker"} <= set(tags["scalars"])
    assert {"reconstruction/rabbit.mkv", "reconstruction_video/rabbit.mkv"} <= set(tags["images"])
    before = tensors(tmp_path)
    assert cli.main(["train", str(tmp_path / "config.yaml")]) == 0
    assert capsys.readouterr().out == printed
    assert_same_bits(before, tensors(tmp_path))


@pytest.mark.parametrize(
    ("media", "bottleneck"), [("image", "ae"), ("image", "vq"), ("video", "residual_fsq"), ("video", "lfq")]
)
def test_every_family_trains_on_stills_and_video_together(tmp_path, media, bottleneck):
    write(tmp_path / "data/a.mkv", footage())
    for index in range(3):
        write(tmp_path / f"data/{index}.png", footage("city")[index, None, : 12 + 8 * index])
    settings = (f"model.media={media}", f"model.bottleneck={bottleneck}", "model.codebook_size=64", "global_batch=4")
    after = run(tmp_path / "data", tmp_path / "run", *settings, "accumulate=2", "optimizer.name=adamw")["after"]
    assert after["files"].keys() == {"0.png", "a.mkv"}
    assert bottleneck == "ae" or (0 < after["codebook_usage"] <= 1 < after["perplexity"])
    assert Tokenizer.from_pretrained(tmp_path / "run").config.bottleneck == bottleneck


ARCHITECTURES = {
    name: replace(config, channels=8 * min(2, config.num_groups), num_groups=min(2, config.num_groups))
    for name, config in PRESETS.items()
    if name in ("CV4x8x8-360p", "0.1-CV4x8x8", "DV8x16x16-720p", "tiny-DV-legacy", "CI16x16", "0.1-DI8x8")
}
ARCHITECTURES |= {kind: Architecture(channels=16, bottleneck=kind, latent_channels=6) for kind in ("vae", "vq", "lfq")}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_linear_start_does_as_well_as_block_means(name):
    torch.manual_seed(0)
    model = Tokenizer(replace(ARCHITECTURES[name], num_res_blocks=1))
    config, space = model.config, model.config.spatial_compression
    long = torch.cat([clip(each, 72, (64, 96)) for each in ("rabbit", "city")])
    video = torch.cat(long.split(9 if config.is_video else 1, dim=2)[:: 2 if config.is_video else 4])
    model.network.fit_linear_start(torch.cat([video, video.flip(3)]))
    unseen = clip("rabbit", 72, (64, 96))[:, :, -9:].flip(4)
    block_means = F.interpolate(F.avg_pool3d(unseen, (1, space, space)), unseen.shape[2:])
    with torch.no_grad():
        error = F.mse_loss(model(unseen).video, unseen)
    # A few bits a token cannot quite match exact means.
    assert error < F.mse_loss(block_means, unseen) * {"lfq": 3, "vq": 1.3, "fsq": 1.3}.get(config.bottleneck, 1)


class Kill(Callback):
    """Dies in step 4, by when the checkpoint of step 2 is durable: a save waits for the one before."""

    def __init__(self, armed):
        self.armed = armed

    def on_step_end(self, run, batch, result):
        if run.step == 3:
            run.request_checkpoint()
        if run.step == 4 and self.armed:
            os.kill(os.getpid(), signal.SIGKILL)


def run_and_die(data, folder, settings):
    run(data, folder / "whole", *settings, callbacks=[Kill(False)])
    run(data, folder / "broken", *settings, callbacks=[Kill(True)])


def resume(data, folder, settings):
    return run(data, folder / "broken", *settings, callbacks=[Kill(False)])


@pytest.mark.parametrize(("ranks", "setting"), [(1, "workers=1"), (2, "strategy=ddp"), (2, "strategy=fsdp")])
def test_a_killed_run_with_every_stage_on_ends_on_the_same_bits(data, tmp_path, launch, ranks, setting):
    arguments = (data, tmp_path, (*EVERYTHING, setting))
    killed = launch(run_and_die, *arguments, ranks=ranks)
    assert -signal.SIGKILL in killed.wait(), killed.stderr()
    assert list_steps(tmp_path / "broken/checkpoints")[-1] in (2, 3)
    resumed = launch(resume, *arguments, ranks=ranks)
    summary = resumed.results()[0]
    whole = tensors(tmp_path / "whole")
    assert any(key.startswith("optimizer.discriminator") for key in whole) and "model/discriminator.score.bias" in whole
    assert_same_bits(whole, tensors(tmp_path / "broken"))
    expected = json.loads((tmp_path / "whole/summary.json").read_text())
    assert (summary["before"], summary["after"]) == (expected["before"], expected["after"])


def train_with_replicas(data, folder):
    meshes = []

    class Look(Callback):
        def on_fit_end(self, run):
            meshes.append(next(run.model.parameters()).device_mesh.shape)

    settings = (*EVERYTHING, "strategy=fsdp", "replicas=2", "precision=bf16", "global_batch=4")
    return run(data, folder, *settings, callbacks=[Look()])["after"], meshes


def test_the_key_replicas_shards_within_groups_of_ranks(data, tmp_path, launch, flattened):
    scores, meshes = launch(train_with_replicas, data, tmp_path, ranks=4).results()[0]
    assert meshes == [(2, 2)]
    assert scores and all(map(math.isfinite, flattened(scores).values()))


def test_fine_tuning_with_a_frozen_encoder_keeps_the_tokens_and_exports(data, tmp_path):
    torch.manual_seed(0)
    published, video = Tokenizer(PRESETS["tiny-DV"]), clip(frames=9)
    torch.save(published.state_dict(), tmp_path / "model.pt")
    command = ["train", "finetune", f"init_from={tmp_path / 'model.pt'}", "preset=tiny-DV", f"data={data}"]
    command += [f"run_dir={tmp_path / 'run'}", "steps=2", "global_batch=1", "workers=0", "freeze=encoder"]
    command += ["clips={frames: 10, crop: 16}", "losses={window_frames: 9, window_step: 1}", "optimizer.warmup=0"]
    command += ["losses.perceptual.weight=0", "losses.gram.weight=0", "export.formats=folder"]
    assert cli.main(command) == 0
    tuned = Tokenizer.from_pretrained(tmp_path / "run", device="cpu")
    tokens = published.encode(video)
    assert torch.equal(tuned.encode(video), tokens)
    moved = [(new - old).abs().max() for new, old in zip(tuned.parameters(), published.parameters(), strict=True)]
    assert 0 < max(moved) < 3e-5  # Two steps at a rate of 1e-5.
    exported = Tokenizer.from_pretrained(tmp_path / "run/exports/step_000000002", device="cpu")
    assert_same_bits(exported.state_dict(), tuned.state_dict())
    (tmp_path / "model.pt").unlink()  # A checkpoint wins over init_from.
    assert cli.main([*command, "export.formats=[]"]) == 0


def test_delayed_compile_reaches_the_network_and_the_losses(data, tmp_path):
    seen = {}

    class Watch(Callback):
        def on_step_end(self, run, batch, result):
            modules = run.callbacks["compile"]._modules
            seen[run.step] = {type(each).__name__ for each in modules if "forward" in vars(each)}

    settings = ("compile_after=2", "compile=eager", "losses.flow.weight=1", "losses.adversarial.weight=1")
    run(data, tmp_path, *settings, "clips.held_out_files=0", callbacks=[Watch()])
    assert seen == {1: set(), 2: {"CosmosEncoder", "CosmosDecoder", "FlowLoss", "PatchDiscriminator"}}


def test_validation_compiles_nothing(data, tmp_path):
    graphs = []

    @torch._dynamo.register_backend
    def counting_graphs(graph, inputs):
        graphs.append(graph)
        return graph

    settings = ("compile=counting_graphs", "init=random", "steps=0")
    assert len(run(data, tmp_path, *settings)["before"]["files"]) == 2
    assert len(graphs) == 0


def test_fewer_steps_than_the_run_has_done_change_nothing_and_say_so(data, tmp_path, caplog):
    summary = run(data, tmp_path, "init=random")
    config, before = (tmp_path / "config.yaml").read_text(), tensors(tmp_path)
    assert run(data, tmp_path, "init=random", "steps=1") == summary
    assert "at step 2, past steps=1" in caplog.text
    assert (tmp_path / "config.yaml").read_text() == config
    assert_same_bits(before, tensors(tmp_path))


@pytest.mark.hub
def test_a_run_trains_and_validates_with_the_real_resnet(data, tmp_path, device):
    settings = ("losses.backbone=microsoft/resnet-50", "losses.perceptual.weight=0.1", "losses.gram.weight=0.06")
    settings += ("init=random", "steps=1", "clips.held_out_files=1", "clips.held_out_frames=1", "debug=true")
    assert run(data, tmp_path, *settings, f"device={device.type}")["after"]["perceptual"] > 0
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    logged = {name: value for line in lines for name, value in json.loads(line).items()}
    terms = logged["train/rms"], 0.1 * logged["train/perceptual"], 0.06 * logged["train/gram"]
    assert min(terms) > 0 and logged["train/loss"] == pytest.approx(sum(terms))


def test_a_gram_term_that_is_most_of_the_loss_is_named_with_a_weight_that_mends_it(data, tmp_path, caplog):
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])).save_pretrained(tmp_path / "net")

    def first_share(name, weight):
        caplog.clear()
        settings = (f"losses.backbone={tmp_path / 'net'}", f"losses.gram.weight={weight}", "clips.held_out_files=0")
        run(data, tmp_path / name, *SHALLOW, *settings, "log_every=1")
        records = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return next(weight * each["train/gram"] / each["train/loss"] for each in records if "train/gram" in each)

    share = first_share("high", 1000)
    ((said, advised),) = re.findall(r"Gram term is (\d+%) of the loss.*losses.gram.weight=(\S+)", caplog.text)
    assert said == f"{share:.0%}"
    assert first_share("advised", float(advised)) == pytest.approx(0.1, abs=0.005)  # The advice has two digits.
    assert "Gram" not in caplog.text


def test_a_file_that_fails_during_training_is_named_once(tmp_path, caplog):
    class Delete(Callback):
        def on_fit_start(self, run):
            (tmp_path / "data/more/city.mp4").unlink()

    settings = ("steps=6", "global_batch=4", "clips.cache_mb=0", "init=random")
    summary = run(two_videos(tmp_path / "data"), tmp_path / "run", *settings, callbacks=[Delete()])
    assert caplog.text.count("city.mp4") == 1
    assert summary["after"]["files"].keys() == {"rabbit.mkv"}
    assert '"data/skipped_files": 1' in (tmp_path / "run/metrics.jsonl").read_text()


@pytest.mark.parametrize("name", [path.stem for path in READY_CONFIGS.glob("*.yaml")])
def test_ready_configs_load_and_can_be_shown_as_a_config(name, tmp_path):
    config = TrainConfig.from_arguments(name)
    (tmp_path / "shown.yaml").write_text(to_yaml(config))
    assert TrainConfig.from_arguments(str(tmp_path / "shown.yaml")) == config


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("clips.crops=9", "clips.crop"),
        ("clips.crop_width=4", "clips.crop_width is 4"),
        ("clips.fps=0", "clips.fps is 0"),
        ("validate_every=0", "without validation, set clips.held_out_files=0"),
        ("losses.rms.weight=0", "none of losses.colour"),
        ("losses.rms={weight: 0, start: 5, later: {0: 1}}", "At step 5, none of"),
        ("export={formats: [folder], device: gpu}", "export.device cannot be used"),
        ("losses.consistency.weight=1", "losses.window_frames"),
        ("optimizer.lr=nan", "optimizer.lr is nan"),
        ("freeze=encodr", "nearest is 'encoder'"),
        ("freeze=encoder,decoder", "nothing to train"),
        ("preset=CI8x8", "one or the other"),
        ("data=missing", "missing does not exist"),
    ],
)
def test_a_mistake_is_one_line(data, tmp_path, capsys, setting, message):
    assert cli.main(["train", *SMALL, f"data={data}", f"run_dir={tmp_path}", "init=random", setting]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "config.yaml").exists()


def test_a_resume_keeps_or_refuses_what_its_optimizer_holds_and_the_model_outlives_the_checkpoints(data, tmp_path):
    run(data, tmp_path, "init=random")
    for setting in ("optimizer.name=adamw", "freeze=encoder", "discriminator.lr=1"):
        with pytest.raises(ValueError, match=f"with another {setting.partition('=')[0].removesuffix('.lr')}"):
            run(data, tmp_path, setting, "steps=3")
    run(data, tmp_path, "optimizer.lr=0.1", "steps=3")
    assert TrainConfig.from_arguments(str(tmp_path / "config.yaml")).optimizer.lr == TrainConfig().optimizer.lr

    assert cli.main(["export", "--model", str(tmp_path), "--no-ema", "-o", str(tmp_path / "model")]) == 1
    averaged = Tokenizer.from_pretrained(tmp_path).state_dict()
    shutil.rmtree(tmp_path / "checkpoints")
    assert_same_bits(Tokenizer.from_pretrained(tmp_path).state_dict(), averaged)
    with pytest.raises(FileNotFoundError, match="only its averaged weights"):
        Tokenizer.from_pretrained(tmp_path, ema=False)
