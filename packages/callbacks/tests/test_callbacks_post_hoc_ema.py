import os
import resource
import shutil
import signal
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from callbacks_parts import follow, same_bits
from safetensors.torch import save_file

from treadle.callbacks import EMA, PostHocEMA
from treadle.callbacks.averaging import snapshots
from treadle.callbacks.averaging.average import power_exponent

# What the nitrous-ema library makes of ROWS, a random walk with steps of unit variance.
GOLDEN = np.load(Path(__file__).parent / "golden" / "posthoc_ema.npz")
ROWS = (
    torch.tensor(np.random.RandomState(zlib.crc32(b"/weights")).uniform(-(3**0.5), 3**0.5, (200, 8))).float().cumsum(0)
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(("mode", "stride"), [("plain", 1), ("corrected", 1), ("corrected", 4)])
def test_matches_the_reference(tmp_path, device, mode, stride):
    options = {"update_every": stride, "snapshot_every": 20, "step_size_correction": mode == "corrected"}
    _, state = follow([PostHocEMA(tmp_path, **options)], ROWS.to(device))
    tracked = torch.stack([each["weight"].cpu() for each in state["post_hoc_ema"]["averages"].values()])
    torch.testing.assert_close(tracked, torch.tensor(GOLDEN[f"tracked_{mode}_{stride}"]))
    synthesised = PostHocEMA(tmp_path).synthesize(0.08)["weight"]
    torch.testing.assert_close(synthesised, torch.tensor(GOLDEN[f"synthesised_{mode}_{stride}"]))
    assert [power_exponent(0.05), power_exponent(0.1)] == pytest.approx(GOLDEN["gammas"], 1e-12)


@pytest.mark.parametrize("step", [100, 200])
@pytest.mark.parametrize("sigma_rel", [0.075, 0.15])
def test_is_far_closer_to_a_tracked_average_than_either_stored_one(tmp_path, sigma_rel, step):
    def tracked(width):
        return follow([EMA(sigma_rel=width)], ROWS[:step])[0].full_weights("ema")["weight"]

    follow([PostHocEMA(tmp_path, snapshot_every=10, step_size_correction=False)], ROWS)
    expected = tracked(sigma_rel)
    error = (PostHocEMA(tmp_path).synthesize(sigma_rel, step=step)["weight"] - expected).norm()
    assert error < 0.1 * min((tracked(width) - expected).norm() for width in (0.05, 0.1))


def test_start_and_skipped_steps_do_not_count(tmp_path):
    padded = torch.cat([ROWS[:10] * 100, ROWS[:20], ROWS[:10] * 100, ROWS[20:35]])
    follow([PostHocEMA(tmp_path / "a", snapshot_every=10, start=10)], padded, skip=range(31, 41))
    follow([PostHocEMA(tmp_path / "b", snapshot_every=10)], ROWS[:35])
    same_bits(PostHocEMA(tmp_path / "a").synthesize(0.08), PostHocEMA(tmp_path / "b").synthesize(0.08))


def test_an_extended_run_leaves_the_files_of_an_unbroken_one(tmp_path):
    def callbacks(name):
        return [PostHocEMA(tmp_path / name, update_every=3, snapshot_every=10)]

    _, state = follow(callbacks("a"), ROWS[:25])
    assert sum("000025" in name for name in contents(tmp_path / "a")) == 2
    follow(callbacks("a"), ROWS[:47], 25, state)
    follow(callbacks("b"), ROWS[:47])
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_snapshots_of_lost_steps_are_set_aside(tmp_path):
    _, state = follow([PostHocEMA(tmp_path / "a", snapshot_every=10)], ROWS[:10])
    follow([PostHocEMA(tmp_path / "a", snapshot_every=10)], ROWS[:40] * 100, 10, state)
    follow([PostHocEMA(tmp_path / "a", snapshot_every=10)], ROWS[:20], 10, state)
    follow([PostHocEMA(tmp_path / "b", snapshot_every=10)], ROWS[:20])
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert len(list((tmp_path / "a").glob("*.abandoned"))) == 6


def test_one_snapshot_is_open_at_a_time(tmp_path, monkeypatch):
    follow([PostHocEMA(tmp_path, snapshot_every=10)], ROWS[:40])
    real, open_now, most = snapshots.safe_open, [], []

    class Counting:
        def __init__(self, path, framework):
            self.file = real(path, framework)

        def __enter__(self):
            open_now.append(self)
            most.append(len(open_now))
            return self.file.__enter__()

        def __exit__(self, *error):
            open_now.remove(self)
            return self.file.__exit__(*error)

    monkeypatch.setattr(snapshots, "safe_open", Counting)
    PostHocEMA(tmp_path).synthesize(0.08)
    assert max(most) == 1


def test_a_sweep_finds_the_width_that_scores_best(tmp_path):
    run, _ = follow([PostHocEMA(tmp_path, snapshot_every=10), EMA(sigma_rel=0.12)], ROWS)
    wanted = run.full_weights("ema")["weight"]
    scores = PostHocEMA(tmp_path).sweep([0.04, 0.08, 0.12, 0.16], lambda weights: (weights["weight"] - wanted).norm())
    assert min(scores, key=scores.get) == 0.12


def test_folders_that_cannot_be_blended(tmp_path):
    folder = tmp_path / "a [1]"
    with pytest.raises(ValueError, match="no post-hoc EMA snapshots"):
        PostHocEMA(folder).synthesize(0.1)
    follow([PostHocEMA(folder, snapshot_every=10)], ROWS[:20])
    with pytest.raises(ValueError, match=r"no snapshot of step 15; it has steps \[10, 20\]"):
        PostHocEMA(folder).synthesize(0.1, step=15)

    before, first = PostHocEMA(folder).synthesize(0.08), min(folder.iterdir())
    stray = Path(shutil.copy(first, folder / f"copy of {first.name}"))
    same_bits(PostHocEMA(folder).synthesize(0.08), before)
    stray.write_bytes(first.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"copy of .* is damaged"):
        PostHocEMA(folder).synthesize(0.1)
    save_file({}, stray, {"post_hoc_ema": '{"version": 2}'})
    with pytest.raises(ValueError, match="version 2"):
        PostHocEMA(folder).synthesize(0.1)


def test_mistakes_show_before_the_first_step(tmp_path):
    for widths in ([], [0.1, 0.1], [0.5]):
        with pytest.raises(ValueError, match="sigma_rel"):
            PostHocEMA(tmp_path, sigma_rels=widths)
    _, state = follow([PostHocEMA(tmp_path)], ROWS[:2])
    with pytest.raises(ValueError, match=r"tracked sigma_rels \[0.05, 0.1\]"):
        follow([PostHocEMA(tmp_path, sigma_rels=[0.2])], ROWS, 2, state)
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        follow([PostHocEMA(tmp_path / "file")], ROWS[:1])


def test_snapshots_that_version_0_1_stored_still_blend():
    """They follow one weight that is k after step k. They must never be made again: users have such folders."""
    blend = PostHocEMA(Path(__file__).parent / "stored/post-hoc-ema-v1").synthesize(0.08)
    assert blend["weight"].item() == pytest.approx(18.9634, abs=1e-4)


def test_snapshots_follow_the_umask_and_a_killed_writes_litter_is_cleared(tmp_path):
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial" / ".tmpAbC123").touch()
    before = os.umask(0o027)
    try:
        follow([PostHocEMA(tmp_path)], torch.ones(2, 1))
    finally:
        os.umask(before)
    assert [(path.suffix, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [(".safetensors", 0o640)] * 2


def write_to_a_full_disk(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    with pytest.raises(OSError, match=r"Cannot write .*final_000000002_0\.05"):
        follow([PostHocEMA(folder)], torch.ones(2, 1000))


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, launch):
    launch(write_to_a_full_disk, tmp_path / "snapshots").results()
    assert list((tmp_path / "snapshots").iterdir()) == []
