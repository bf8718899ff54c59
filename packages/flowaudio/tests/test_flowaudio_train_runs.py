"""Whole runs of the commands, in this process."""

import csv
import json
import shutil

import pytest
import torch
from flowaudio_train_media import QUICK, TINY, contents, flowaudio, refusal, write_media, write_mmaudio_store
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from treadle.checkpointing import read_checkpoint
from treadle.flowaudio import Audio, FlowAudio, FlowNetwork
from treadle.flowaudio.evaluation.embedders import LogMelEmbedder
from treadle.flowaudio.model_config import PRESETS
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.small_encoders import SmallTextEncoder
from treadle.flowaudio.training.objective import FlowObjective
from treadle.trainloop.config import read_config
from treadle.videotokenizer.video import probe


@pytest.fixture(scope="module", autouse=True)
def few_validation_items():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.flowaudio.training.data._MIN_VALIDATION_ITEMS", 8)
        yield


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media"))


WATCHED = [
    "steps=12",
    "log_every=4",
    "optimizer.lr=0.01",
    "ema.snapshot_every=4",
    "previews.count=1",
    "previews.every=8",
    "inference.every=8",
    "inference.keep=true",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory, media):
    folder = tmp_path_factory.mktemp("run")
    flowaudio("train", *QUICK, *WATCHED, f"data={media}", f"run_dir={folder}")
    return folder


def weights(source):
    return FlowAudio.from_pretrained(source, device="cpu").network.state_dict()


def state(run, *entries):
    return read_checkpoint(run / "checkpoints", entries=entries).state


def changed(first, second):
    return {key for key in first if not torch.equal(first[key], second[key])}


def test_with_no_data_it_learns_from_the_samples(tmp_path, capsys):
    flowaudio("train", *QUICK, "model.duration_s=2", "steps=6", "optimizer.lr=0.01", f"run_dir={tmp_path}")
    out, err = capsys.readouterr()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["after"]["raw_loss"] < summary["before"]["loss"]
    assert f"{summary['before']['loss']:.4f} before, {summary['after']['raw_loss']:.4f} after 6 steps" in out
    assert "Training on 91 clips (3 with video), validating on 10." in err


def test_tensorboard_has_curves_sound_and_spectrograms(run):
    events = EventAccumulator(str(run / "tensorboard"), {"audio": 0, "images": 0, "scalars": 0}).Reload()
    tags = events.Tags()
    assert {
        "train/loss",
        "train/loss_by_t/0.4-0.5",
        "train/grad_norm",
        "val/loss",
        "val_ema/loss",
        "throughput/data_wait_fraction",
        "inference/frechet_distance",
    } <= set(tags["scalars"])
    assert set(tags["audio"]) == {f"{part}_0/{kind}" for part in ("train", "val") for kind in ("real", "generated")}
    assert set(tags["images"]) == {f"{tag}_spectrogram" for tag in tags["audio"]}
    assert [event.step for event in events.Audio("val_0/generated")] == [0, 8, 12]


def test_periodic_inference_is_kept_per_step_and_muxed(run):
    assert sorted(path.name for path in (run / "inference").iterdir()) == ["step_000000008", "step_000000012"]
    last = run / "inference" / "step_000000012"
    [video] = (last / "videos").iterdir()
    assert probe(video).has_sound and probe(video).frames == 12
    assert len(list((last / "generated").iterdir())) == json.loads((last / "scores.json").read_text())["clips"] == 2


def test_the_final_model_is_the_average_and_any_other_can_be_made(run, tmp_path):
    saved, final = state(run, "model", "ema"), weights(run / "model")
    assert_close(final, {**saved["model"], **saved["ema"]["weights"]}, atol=0, rtol=0)
    assert changed(final, saved["model"])
    flowaudio("export", "--model", run, "--sigma-rel", 0.1, "-o", tmp_path / "wide")
    tracked = load_file(run / "ema" / "step_000000012_0.1.ema.safetensors")
    assert_close(weights(tmp_path / "wide"), {**final, **tracked})


def test_watching_a_run_does_not_change_it_and_a_finished_run_does_no_more(run, media, tmp_path, capsys):
    quiet = [
        "train",
        *QUICK,
        "steps=12",
        "optimizer.lr=0.01",
        "validate_every=5",
        "workers=1",
        "ema.tracked=[]",
        f"data={media}",
    ]
    flowaudio(*quiet, f"run_dir={tmp_path}")
    assert not changed(weights(tmp_path), weights(run))
    first, checkpoints = capsys.readouterr().out, contents(tmp_path / "checkpoints")
    flowaudio("train", tmp_path / "config.yaml")
    assert capsys.readouterr().out == first
    assert contents(tmp_path / "checkpoints") == checkpoints


def test_a_resume_with_another_model_is_refused_and_changes_nothing(run, media, capsys):
    before = contents(run)
    line = refusal(capsys, "train", *QUICK, "model.min_sigma=0.1", f"data={media}", f"run_dir={run}")
    assert "another model.min_sigma" in line
    assert contents(run) == before


def test_a_run_past_its_steps_says_so_and_names_a_model_that_exists(run, tmp_path, capsys):
    killed = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("model", "summary.json"))
    flowaudio("train", run / "config.yaml", f"run_dir={killed}", "steps=5")
    out, err = capsys.readouterr()
    assert "at step 12, past steps=5" in err and f"The run is in {killed}\n" in out
    assert not changed(weights(killed), weights(run))
    assert (killed / "config.yaml").read_text() == (run / "config.yaml").read_text()


def test_a_resume_keeps_the_optimizer_s_settings_and_its_config_says_so(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    flowaudio("train", run / "config.yaml", f"run_dir={copy}", "optimizer.lr=0.5", "optimizer.rates={final_layer: 1}")
    assert "keeps its optimizer.lr=0.01, optimizer.rates={}" in capsys.readouterr().err
    assert read_config(copy / "config.yaml")["optimizer"] == read_config(run / "config.yaml")["optimizer"]


def test_a_resume_notices_a_changed_caption_but_not_a_moved_folder(tmp_path, capsys):
    settings = ["train", *QUICK, "ema.tracked=[]", f"run_dir={tmp_path / 'run'}"]
    flowaudio(*settings, "steps=0", f"data={write_media(tmp_path / 'media', videos=0, sounds=3)}")
    moved = (tmp_path / "media").rename(tmp_path / "moved")
    flowaudio(*settings, "steps=1", f"data={moved}")
    (moved / "sound0.txt").write_text("another caption")
    assert "new_data=true" in refusal(capsys, *settings, "steps=2", f"data={moved}")
    flowaudio(*settings, "steps=2", f"data={moved}", "new_data=true")
    assert state(tmp_path / "run", "run")["run"]["step"] == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["optimizer.lrr=1"], "optimizer.lr"),
        (["objective.drop_text=2"], "from 0 to 1"),
        (["lora.rank=4"], "needs init_from"),
        (["freeze=[fused_block]"], "fused_blocks"),
        (["compile=true"], "compile=inductor"),
        (["data=nowhere"], "nowhere is not a folder"),
        (["model.text.kind=hub"], "needs a source"),
    ],
)
def test_a_mistake_takes_one_line_before_any_step(media, tmp_path, capsys, settings, cause):
    assert cause in refusal(capsys, "train", *QUICK, f"data={media}", f"run_dir={tmp_path}", *settings)
    assert not (tmp_path / "checkpoints").exists()


def test_captioned_videos_alone_train_and_fine_tune_version_2_at_44_khz(tmp_path, device):
    common = [
        "steps=3",
        f"data={write_media(tmp_path / 'media', sounds=0)}",
        f"device={device}",
        "global_batch=2",
        "sampling.steps=1",
    ]
    flowaudio("train", *TINY, *common, "model.version=2", "model.codec.sample_rate=44100", f"run_dir={tmp_path / 'a'}")
    flowaudio("train", *common, f"init_from={tmp_path / 'a'}", "freeze=[joint_blocks]", f"run_dir={tmp_path / 'b'}")
    moved = changed(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert {"final_layer.conv.weight", "fused_blocks.0.adaLN_modulation.1.weight"} <= moved
    assert not any(key.startswith(("joint_blocks", "latent_")) for key in moved)
    audio = FlowAudio.from_pretrained(tmp_path / "b").generate(tmp_path / "media" / "video0.mkv", steps=1)
    assert (audio.sample_rate, len(audio.samples)) == (44_100, round(0.48 * 44_100))


def test_fine_tuning_starts_from_the_given_weights_until_it_has_a_checkpoint(run, media, tmp_path, capsys):
    source = shutil.copytree(run / "model", tmp_path / "source")
    tuning = ["train", f"init_from={source}", f"data={media}", "previews.count=0", "inference.every=null"]
    assert "model.width is 32, but init_from has 16" in refusal(
        capsys, *tuning, "model.width=32", f"run_dir={tmp_path / 'x'}"
    )
    flowaudio(*tuning, "steps=0", f"run_dir={tmp_path / 'b'}")
    assert not changed(weights(run), weights(tmp_path / "b"))
    shutil.rmtree(source)
    flowaudio(*tuning, "steps=1", f"run_dir={tmp_path / 'b'}")
    before = json.loads((tmp_path / "b" / "summary.json").read_text())["before"]["loss"]
    assert before == pytest.approx(json.loads((run / "summary.json").read_text())["after"]["loss"], rel=1e-6)


def test_a_lora_adapter_saves_alone_and_merges(run, media, tmp_path, capsys):
    tuned, base = tmp_path / "lora", weights(run)
    lora = ["lora.rank=2", "lora.alpha=6", "lora.targets=[fused_blocks.*.attn.qkv,'*.latent_block.ffn.w1']"]
    flowaudio(
        "train", *QUICK, *lora, "steps=3", "optimizer.lr=0.01", f"init_from={run}", f"data={media}", f"run_dir={tuned}"
    )
    layers = ["fused_blocks.0.attn.qkv", "joint_blocks.0.latent_block.ffn.w1", "joint_blocks.1.latent_block.ffn.w1"]
    adapter = load_file(tuned / "adapter.safetensors")
    assert adapter.keys() == {f"{layer}.{part}" for layer in layers for part in ("up", "down", "scale")}
    merged = weights(tuned)
    assert changed(base, merged) == {f"{layer}.weight" for layer in layers}
    update = 3 * adapter[f"{layers[1]}.up"] @ adapter[f"{layers[1]}.down"]
    assert_close(merged[f"{layers[1]}.weight"], base[f"{layers[1]}.weight"] + update.view(256, 16, 3))

    for base_model, output, warns in ((run, "merged", False), (tuned, "twice", True)):
        flowaudio("export", "--model", base_model, "--adapter", tuned / "adapter.safetensors", "-o", tmp_path / output)
        assert ("trained on another model's weights" in capsys.readouterr().err) == warns
    assert not changed(weights(tmp_path / "merged"), merged)
    assert not changed(weights(tuned / "checkpoints" / "step_000000003"), merged)
    # The merged network scores what the adapted one did.
    flowaudio(
        "train", *QUICK, "steps=0", f"init_from={tmp_path / 'merged'}", f"data={media}", f"run_dir={tmp_path / 'c'}"
    )
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (tuned, tmp_path / "c")]
    assert summaries[1]["before"]["loss"] == pytest.approx(summaries[0]["after"]["loss"], rel=1e-6)
    for own in (tuned, tuned / "model"):
        assert "holds the model itself" in refusal(capsys, "export", "--model", tuned, "--no-ema", "-o", own)
    wrong = run / "model" / "model.safetensors"
    assert "not a flowaudio adapter" in refusal(
        capsys, "export", "--model", run, "--adapter", wrong, "-o", tmp_path / "x"
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gradient_that_is_not_finite_reaches_neither_weights_nor_averages(
    media, tmp_path, monkeypatch, device, precision
):
    honest, dtypes = FlowObjective.train_step, []

    def poisoned(self, network, batch):
        result = honest(self, network, batch)
        dtypes.append(torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None)
        if len(dtypes) == 3:  # The loss stays finite, but the slope of a square root at zero is not.
            result.loss = result.loss + (0 * network.empty_clip_feat.sum()).sqrt()
        return result

    monkeypatch.setattr(FlowObjective, "train_step", poisoned)
    settings = ["steps=3", "global_batch=2", "checkpoint_every=1", f"precision={precision}", f"device={device}"]
    flowaudio("train", *QUICK, *settings, f"data={media}", f"run_dir={tmp_path}")
    assert dtypes == [{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]] * 3
    entries = ["model", "ema", "post_hoc_ema"]
    first, second, third = (
        read_checkpoint(tmp_path / "checkpoints", entries=entries, step=n, optional=["scaler"]).state for n in (1, 2, 3)
    )
    assert ("scaler" in third) == (precision == "fp16")
    assert changed(first["model"], second["model"])
    for pick in (lambda s: s["model"], lambda s: s["ema"]["weights"], lambda s: s["post_hoc_ema"]["averages"]["0.1"]):
        assert not changed(pick(second), pick(third))


def test_training_and_validation_are_compiled_apart(media, tmp_path):
    graphs = []

    @torch._dynamo.register_backend(name="flowaudio_counting")
    def counting(graph, inputs):
        graphs.append(torch.is_grad_enabled())
        return graph

    settings = [*QUICK, "model.joint_blocks=1", "model.fused_blocks=0", "steps=3", f"data={media}"]
    flowaudio("train", *settings, "compile=flowaudio_counting", f"run_dir={tmp_path / 'a'}")
    assert graphs == [False, True]
    flowaudio("train", *settings, f"run_dir={tmp_path / 'b'}")
    assert not changed(weights(tmp_path / "a"), weights(tmp_path / "b"))


@pytest.mark.parity
def test_small_16k_takes_a_step_at_full_size_on_mmaudio_s_store(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.flowaudio.training.data._MIN_VALIDATION_ITEMS", 1)
    config = PRESETS["small_16k"]
    network = FlowNetwork(FrozenParts.from_config(config).network_shape(config))
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 157
    FlowAudio(config, network=network).save_pretrained(tmp_path / "start", with_parts=False)
    write_mmaudio_store(tmp_path / "store")
    places = [f"init_from={tmp_path / 'start'}", f"data={tmp_path / 'store'}", f"run_dir={tmp_path / 'run'}"]
    one_step = ["steps=1", "global_batch=1", "workers=0", "compile=null", "precision=fp32", "optimizer.warmup=0"]
    flowaudio("train", "small_16k", *places, *one_step, "ema.tracked=[]", "previews.count=0", "inference.every=null")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["after"]["raw_loss"] < summary["before"]["loss"]
    shutil.rmtree(tmp_path)


def evaluated(capsys, *arguments):
    capsys.readouterr()
    flowaudio("evaluate", *arguments, "--steps", 2, "--json")
    return json.loads(capsys.readouterr().out)


def test_evaluate_writes_av_benchmark_s_layout_and_caches_the_real_clips(run, media, tmp_path, capsys, monkeypatch):
    table = tmp_path / "table.csv"
    table.write_text("file,caption\nsound0,=1+1\n")
    command = [media, "--captions", table, "--model", run, "--cache", tmp_path / "cache", "-o", tmp_path / "out"]
    scores = evaluated(capsys, *command, "--videos", 2)
    assert (scores["clips"], scores["reference"]) == (8, "recordings")
    assert "not comparable with published figures" in scores["embedder"]
    assert min(scores[name] for name in ("frechet_distance", "paired_kl", "log_spectral_distance_db")) > 0
    assert scores == json.loads((tmp_path / "out" / "scores.json").read_text())
    rows = list(csv.DictReader((tmp_path / "out" / "captions.csv").read_text().splitlines()))
    assert rows[0] == {"name": "sound0", "caption": " =1+1"}
    sounds = {f"{kind}/{row['name']}.flac" for kind in ("generated", "real") for row in rows}
    assert contents(tmp_path / "out").keys() == {
        *sounds,
        "videos/video0.mp4",
        "videos/video1.mp4",
        "captions.csv",
        "scores.json",
    }
    real = Audio.load(tmp_path / "out" / "real" / "sound1.flac").samples
    assert_close(real[:4000], Audio.load(media / "sound1.wav").samples, atol=1e-4, rtol=0)

    embed, calls = LogMelEmbedder.__call__, []
    monkeypatch.setattr(LogMelEmbedder, "__call__", lambda self, audio: calls.append(1) or embed(self, audio))
    assert evaluated(capsys, *command, "--videos", 0) == scores
    assert len(calls) == 8
    assert not (tmp_path / "out" / "videos").exists()
    (tmp_path / "out" / "generated" / "cache").mkdir()
    assert "cache was not written by evaluate" in refusal(capsys, "evaluate", *command)
    (tmp_path / "out" / "mine.txt").touch()
    assert "did not write" in refusal(capsys, "evaluate", *command)


def test_evaluate_in_16_bits_takes_a_store_and_keeps_its_real_clips_apart(run, tmp_path, capsys, monkeypatch):
    name = SmallTextEncoder.identity  # Rounding to float16 changes the digest of an encoder that has weights.
    monkeypatch.setattr(SmallTextEncoder, "identity", property(lambda self: name + "'" * (self.dtype != torch.float32)))
    for precision in ("fp16", "fp32"):
        options = ["--cache", tmp_path, "--limit", 1, "--precision", precision]
        assert evaluated(capsys, *run.glob("cache/store_*"), "--model", run, *options)["clips"] == 1
    assert len(list(tmp_path.glob("real/*/*"))) == 2


def test_evaluate_over_a_store_needs_no_media_and_gives_the_run_s_own_sounds(run, tmp_path, capsys):
    command = [*run.glob("cache/store_*"), "--model", run, "--cache", tmp_path / "cache", "-o", tmp_path / "out"]
    assert evaluated(capsys, *command, "--batch-size", 3)["reference"] == "decoded latents"
    for path in (run / "inference" / "step_000000012" / "generated").iterdir():
        assert_close(
            *(
                LogMelEmbedder()(Audio.load(each)).features
                for each in (path, tmp_path / "out" / "generated" / path.name)
            ),
            atol=0.01,
            rtol=0,
        )
    assert evaluated(capsys, *command, "--limit", 1)["frechet_distance"] is None
