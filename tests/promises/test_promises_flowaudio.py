"""Runs, configs, feature stores, adapters, EMA snapshots and exports that release 0.1 of flowaudio stored."""

import shutil

import pytest
from releases import Stop, beyond, differences, read, upgrade_midway

pytest_plugins = ["releases"]
pytestmark = pytest.mark.promises

PARTS = "model.duration_s=0.5 model.codec.channels=8"
TINY = f"{PARTS} model.width=16 model.heads=2 model.joint_blocks=2 model.fused_blocks=1"
SHORT = "steps=8 global_batch=4 checkpoint_every=2 validate_every=4 log_every=2 ema.snapshot_every=2 sampling.steps=2"
TRAIN = f"flowaudio train {SHORT} optimizer.warmup=2 optimizer.lr=0.02"
QUIET = "previews.count=0 inference.every=null"
EXTRACT = f"flowaudio extract media -o store --config {PARTS}"


def run_differences(runs, run="run"):
    found = runs.checkpoint_differences(f"{run}/checkpoints")
    for pattern in (
        "model/*.json",
        "model/*.safetensors",
        "ema/*.safetensors",
        "summary.json",
        "config.yaml",
        "metrics.jsonl",
    ):
        found |= runs.file_differences(f"{run}/{pattern}")
    return found


@pytest.fixture(scope="module")
def runs(old, new, media, tmp_path_factory):
    command = f"{TRAIN} {TINY} run_dir=run data=media previews.every=4 previews.count=1 inference.every=4"
    folder = tmp_path_factory.mktemp("flowaudio")
    return upgrade_midway(old, new, folder, command, stop=Stop(5), resumes_from=5, inputs=media)


@pytest.fixture
def finished(runs, tmp_path):
    """A copy of the working folder in which 0.1 finished its run."""
    return shutil.copytree(runs.unbroken, tmp_path / "finished")


@pytest.fixture(scope="module")
def with_store(old, media, tmp_path_factory):
    folder = shutil.copytree(media, tmp_path_factory.mktemp("store") / "work")
    old.run(folder, EXTRACT)
    return folder


def test_a_preempted_run_on_a_media_folder_goes_on(runs):
    assert run_differences(runs) == {}


def test_a_preempted_run_on_the_samples_goes_on(old, new, tmp_path):
    command = f"{TRAIN} {TINY} {QUIET} run_dir=run"
    assert run_differences(upgrade_midway(old, new, tmp_path, command, stop=Stop(5), resumes_from=5)) == {}


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("fsdp", 2)])
def test_a_preempted_run_on_a_feature_store_goes_on(old, new, with_store, tmp_path, strategy, ranks):
    command = f"{TRAIN} {TINY} {QUIET} run_dir=run data=store strategy={strategy}"
    runs = upgrade_midway(old, new, tmp_path, command, stop=Stop(5), resumes_from=5, inputs=with_store, ranks=ranks)
    assert run_differences(runs) == {}


def test_extracting_again_keeps_a_store_s_arrays_and_its_key(new, with_store, tmp_path):
    folder = shutil.copytree(with_store, tmp_path / "work")
    times = {path: path.stat().st_mtime_ns for path in folder.glob("store/*.safetensors")}
    new.run(folder, EXTRACT)
    assert {path: path.stat().st_mtime_ns for path in folder.glob("store/*.safetensors")} == times != {}
    assert read(folder / "store/store.json") == read(with_store / "store/store.json")


def test_a_killed_extraction_goes_on_after_its_finished_group(old, new, media, tmp_path):
    from treadle.flowaudio import Audio
    from treadle.flowaudio.data.store import open_store

    def clips(name):
        store = open_store(tmp_path / name)
        arrays = [[store.read(index, array) for array in ("mean", "text")] for index in range(len(store.items))]
        return {"key": store.key, "items": store.items, "arrays": arrays}

    tone = Audio.load(media / "media/tone0.wav")
    for index in range(40):  # A group has 32 files.
        Audio(tone.samples[..., 100 * index :], tone.sample_rate).save(tmp_path / f"media/{index}.wav")
    old.run(tmp_path, EXTRACT.replace("store", "unbroken"))
    old.run(tmp_path, EXTRACT, stop=Stop(kill_after="store/group_000000.json"))
    assert not (tmp_path / "store/group_000001.json").exists()
    written = (tmp_path / "store/group_000000_0000.safetensors").stat().st_mtime_ns
    new.run(tmp_path, EXTRACT)
    assert (tmp_path / "store/group_000000_0000.safetensors").stat().st_mtime_ns == written
    assert differences(clips("unbroken"), clips("store")) == {}


def test_a_finished_run_stays_finished_and_its_stored_config_trains_it_further(old, new, finished, tmp_path):
    upgraded = shutil.copytree(finished, tmp_path / "upgraded")
    assert new.run(upgraded, "flowaudio train run/config.yaml").updates == 0
    assert differences(*(read(folder / "run/model/model.safetensors") for folder in (finished, upgraded))) == {}
    for code, folder in ((old, finished), (new, upgraded)):
        assert code.run(folder, "flowaudio train run/config.yaml steps=10").updates == 2
    assert differences(*(read(folder / "run/model/model.safetensors") for folder in (finished, upgraded))) == {}


def exported_differences(old, new, folder, options):
    for code, name in ((old, "old"), (new, "new")):
        code.run(folder, f"flowaudio export -o {name} {options}")
    weights = [read(folder / name / "model.safetensors") for name in ("run/model", "old", "new")]
    assert differences(weights[0], weights[1]), "These options should give other weights than the run's own."
    return differences(weights[1], weights[2])


def test_post_hoc_ema_snapshots_give_the_same_average(old, new, finished):
    assert exported_differences(old, new, finished, "--model run --sigma-rel 0.2") == {}


def test_a_lora_run_goes_on_and_its_adapter_merges(old, new, finished, tmp_path):
    command = f"{TRAIN} {QUIET} run_dir=lora init_from=run data=media lora.rank=2"
    runs = upgrade_midway(old, new, tmp_path, command, stop=Stop(5), resumes_from=5, inputs=finished)
    assert run_differences(runs, "lora") | runs.file_differences("lora/adapter.safetensors") == {}
    assert exported_differences(old, new, runs.unbroken, "--model run --adapter lora/adapter.safetensors") == {}


def test_every_stored_form_of_the_model_makes_the_same_sound(old, new, finished):
    from treadle.flowaudio import Audio

    def sound(code, source):
        options = f"--video videos/0.mp4 --prompt bang --duration 0.5 --steps 4 --model {source}"
        code.run(finished, f"flowaudio generate -o sound.wav {options}")
        return Audio.load(finished / "sound.wav").samples

    old.run(finished, "flowaudio export --model run -o exported")
    expected = sound(old, "run")
    assert expected.abs().max() > 0.01
    for source in ("run", "run/model", "run/checkpoints/step_000000008", "exported"):
        # Sampling on a CPU rounds differently, as the changelog says. The tolerance is two steps of a 16-bit file.
        assert beyond({"*": 2 / 2**15}, differences(expected, sound(new, source))) == {}, source
