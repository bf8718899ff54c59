"""Runs, configs, token files and exports that release 0.1 of the video tokenizer stored."""

import shutil
import sys

import pytest
from releases import Stop, beyond, differences, read, upgrade_midway

pytest_plugins = ["releases"]
pytestmark = pytest.mark.promises

TINY = "model.channels=8 model.z_channels=6 clips.crop=16 clips.frames=9 clips.held_out_frames=9"
TRAIN = f"videotokenizer train run_dir=run steps=8 checkpoint_every=4 validate_every=4 log_every=2 {TINY}"
ADVERSARIAL = "losses.adversarial.weight=0.1 discriminator.channels=4 discriminator.layers=2 optimizer.name=adamw"

# 0.1 measured the latent statistics on the validation data, and today's code measures them on the training data.
# They must still be there, and a test below compares them with today's own.
OTHER_STATISTICS = {"*:latent_stats:mean:*": sys.float_info.max, "*:latent_stats:std:*": sys.float_info.max}


def run_differences(runs):
    found = runs.checkpoint_differences("run/checkpoints")
    for pattern in ("model/*.json", "model/*.safetensors", "summary.json", "config.yaml", "metrics.jsonl"):
        found |= runs.file_differences(f"run/{pattern}")
    return beyond(OTHER_STATISTICS, found)


@pytest.fixture(scope="module")
def runs(old, new, media, tmp_path_factory):
    command = f"{TRAIN} data=videos export.formats=folder"
    folder = tmp_path_factory.mktemp("tokenizer")
    return upgrade_midway(old, new, folder, command, stop=Stop(5), resumes_from=5, inputs=media)


@pytest.fixture
def finished(runs, tmp_path):
    """A copy of the working folder in which 0.1 finished its run."""
    return shutil.copytree(runs.unbroken, tmp_path / "finished")


def test_a_preempted_run_goes_on(runs):
    assert run_differences(runs) == {}
    # The save at the preemption has one more export.
    assert runs.file_differences("run/exports/*[48]/model.safetensors") == {}


def test_it_ends_with_the_model_and_the_statistics_of_a_run_that_today_s_code_began(new, runs, media, tmp_path):
    folder = shutil.copytree(media, tmp_path / "work")
    new.run(folder, f"{TRAIN} data=videos")
    for name in ("run/latent_stats.json", "run/model/model.safetensors"):
        assert differences(read(folder / name), read(runs.upgraded / name)) == {}


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        pytest.param(f"data=videos model.bottleneck=fsq model.latent_channels=6 {ADVERSARIAL}", 1, id="adversarial"),
        pytest.param("data=videos val_data=media strategy=fsdp", 2, id="fsdp"),
    ],
)
def test_other_kinds_of_run_go_on(old, new, media, tmp_path, settings, ranks):
    command = f"{TRAIN} {settings}"
    runs = upgrade_midway(old, new, tmp_path, command, stop=Stop(5), resumes_from=5, inputs=media, ranks=ranks)
    assert run_differences(runs) == {}


def test_a_run_of_the_default_model_on_the_samples_goes_on(old, new, tmp_path):
    # Without gradients, layers of 128 channels or more round differently on large frames, as the changelog says of wide
    # models. The decoder's last layer is one. That reaches the validation scores, and no weight.
    scores = dict.fromkeys(["results:after:*", "run/summary.json:after:*", "run/metrics.jsonl:val*"], 1e-5)
    command = "videotokenizer train run_dir=run steps=4 clips.held_out_frames=5"
    runs = upgrade_midway(old, new, tmp_path, command, stop=Stop(2), resumes_from=2)
    assert beyond(scores, run_differences(runs)) == {}


def test_a_finished_run_stays_finished_and_its_stored_config_trains_it_further(old, new, finished, tmp_path):
    upgraded = shutil.copytree(finished, tmp_path / "upgraded")
    assert new.run(upgraded, "videotokenizer train run/config.yaml").updates == 0
    assert differences(*(read(folder / "run/model/model.safetensors") for folder in (finished, upgraded))) == {}
    for code, folder in ((old, finished), (new, upgraded)):
        assert code.run(folder, "videotokenizer train run/config.yaml steps=10 export.formats=[]").updates == 2
    assert differences(*(read(folder / "run/model/model.safetensors") for folder in (finished, upgraded))) == {}


@pytest.mark.parametrize("options", ["", "--window 9"])
def test_a_token_file_decodes_to_the_same_video(old, new, finished, options):
    from treadle.videotokenizer.video import probe

    old.run(finished, "videotokenizer encode videos/0.mp4 -o tokens.safetensors --model run", options)
    for code, name in ((old, "old.mkv"), (new, "new.mkv")):
        code.run(finished, f"videotokenizer decode tokens.safetensors -o {name} --lossless --model run")
    assert differences(*(probe(finished / name).clip(0, 24) for name in ("old.mkv", "new.mkv"))) == {}


def test_a_killed_batch_of_token_files_goes_on_after_the_finished_ones(old, new, finished):
    command, first = "videotokenizer encode videos --model run -o", "tokens/0.mp4.safetensors"
    old.run(finished, command, "unbroken")
    old.run(finished, command, "tokens", stop=Stop(kill_after=first))
    assert not (finished / "tokens/2.mp4.safetensors").exists()
    written = (finished / first).stat().st_mtime_ns
    new.run(finished, command, "tokens")
    assert (finished / first).stat().st_mtime_ns == written
    files = ({path.name: read(path) for path in finished.glob(f"{name}/[!.]*")} for name in ("unbroken", "tokens"))
    assert differences(*files) == {}


def test_every_stored_form_of_the_model_gives_the_same_tokens(old, new, finished):
    export = "videotokenizer export --model run -o exported --shape 1,3,5,16,16"
    old.run(finished, export)
    old.run(finished, "videotokenizer encode videos/0.mp4 -o old.safetensors --model run")
    in_the_run = ["run", "run/model", "run/checkpoints/step_000000008", "run/exports/step_000000008"]
    for source in [*in_the_run, "exported", "exported/tokenizer_ema.jit"]:
        new.run(finished, "videotokenizer encode videos/0.mp4 -o new.safetensors --model", source)
        assert differences(read(finished / "old.safetensors"), read(finished / "new.safetensors")) == {}, source
        (finished / "new.safetensors").unlink()

    files = {path.name for path in (finished / "exported").iterdir()}
    new.run(finished, export)  # An export replaces only a folder that it recognises as an earlier export.
    assert {path.name for path in (finished / "exported").iterdir()} == {*files, "README.md"}
