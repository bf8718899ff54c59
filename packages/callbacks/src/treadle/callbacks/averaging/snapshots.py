"""Post-hoc EMA's snapshot files, and the synthesis of any average from them (Karras et al. 2024, section 3).

A snapshot is a safetensors file whose metadata has one JSON entry, "post_hoc_ema": version, step, updates, sigma_rel.
"""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from treadle.callbacks.averaging.average import VERSION, check_version, power_exponent

_METADATA_KEY = "post_hoc_ema"
_SUFFIX = ".ema.safetensors"
_PARTIAL = ".partial"  # A folder, since safetensors puts a temporary file of its own beside the one that it writes.
# A file's name begins with one of these. A run leaves final snapshots when it ends between two regular ones.
REGULAR, FINAL = "step", "final"


class Snapshot(NamedTuple):
    """A snapshot file, and what its metadata says."""

    path: Path
    step: int
    updates: int
    sigma_rel: float


def write(folder: Path, prefix: str, weights: Mapping[str, Tensor], step: int, updates: int, sigma_rel: float) -> None:
    """Write a snapshot atomically: the file appears whole or not at all, and is durable on return."""
    path, partial = folder / f"{prefix}_{step:09d}_{sigma_rel}{_SUFFIX}", folder / _PARTIAL / "snapshot"
    header = {"version": VERSION, "step": step, "updates": updates, "sigma_rel": sigma_rel}
    try:
        partial.parent.mkdir(exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # What the umask allows. safetensors makes its file for the owner only.
        save_file(dict(weights), partial, {_METADATA_KEY: json.dumps(header)})
        with suppress(OSError):  # Some file systems have no modes.
            partial.chmod(mode)
        _sync(partial)
        partial.replace(path)
        _sync(folder)
    except (SafetensorError, OSError) as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    finally:
        clear_partial(folder)


def clear_partial(folder: Path) -> None:
    """Remove what a write that failed or was killed has left."""
    shutil.rmtree(folder / _PARTIAL, ignore_errors=True)
    with suppress(OSError):
        (folder / _PARTIAL).unlink()  # Version 0.1 wrote a file of this name.


def _sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def find(folder: Path, prefix: str = "") -> list[Snapshot]:
    """Return the snapshots in a folder, oldest first. Only their headers are read."""
    snapshots = []
    for path in folder.glob(f"{prefix}*{_SUFFIX}"):
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_METADATA_KEY])
            check_version(header, str(path))
            snapshots.append(Snapshot(path, header["step"], header["updates"], header["sigma_rel"]))
        except (SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is damaged or is no snapshot ({error}). Move it away to use the rest.") from None
    return sorted(snapshots, key=lambda each: (each.step, each.sigma_rel))


def synthesize(folder: Path, sigma_rel: float, step: int | None) -> dict[str, Tensor]:
    """Return the blend of all snapshots that is closest to the wanted average, reading one tensor at a time."""
    exponent = power_exponent(sigma_rel)
    if not (snapshots := find(folder)):
        raise ValueError(f"{folder} holds no post-hoc EMA snapshots.")
    updates_at = {each.step: each.updates for each in snapshots}
    if step is not None and step not in updates_at:
        raise ValueError(f"{folder} has no snapshot of step {step}; it has steps {list(updates_at)}.")
    step = snapshots[-1].step if step is None else step
    target = (updates_at[step], exponent)

    # Snapshots with only skipped steps between them are the same, and would make the system singular.
    distinct = {(each.updates, power_exponent(each.sigma_rel)): each.path for each in snapshots}
    shapes = {path: _shapes(path) for path in distinct.values()}
    wanted = _shapes(next(each.path for each in snapshots if each.step == step))
    for (updates, _), path in distinct.items():
        # A layer that joined after `step` cannot be given the value that it had then.
        has_more = updates >= updates_at[step] and not shapes[path].keys() <= wanted.keys()
        if has_more or shapes[path].keys().isdisjoint(wanted):
            raise ValueError(
                f"{path} holds other weights than the snapshots of step {step}, so they cannot be blended."
            )

    # A layer that began to train during the run, or a buffer that was resized, is only in some of the snapshots.
    keys_by_profiles = defaultdict(list)
    for key, shape in wanted.items():
        keys_by_profiles[tuple(each for each, path in distinct.items() if shapes[path].get(key) == shape)].append(key)

    total: dict[str, Tensor] = {}
    for profiles, keys in keys_by_profiles.items():
        shares = np.linalg.solve(_inner_products(profiles, profiles), _inner_products(profiles, [target]))[:, 0]
        if len(profiles) < len(distinct):
            shares /= shares.sum()  # With few snapshots the sum is far enough from 1 to shrink the weights.
        for profile, share in zip(profiles, shares.tolist(), strict=True):
            with safe_open(distinct[profile], "pt") as file:
                for key in keys:
                    if key in total:
                        total[key].add_(file.get_tensor(key), alpha=share)
                    else:
                        total[key] = file.get_tensor(key) * share
    return total


def _shapes(path: Path) -> dict[str, list[int]]:
    with safe_open(path, "pt") as file:
        keys = file.keys()
        return {key: file.get_slice(key).get_shape() for key in keys}


def _inner_products(rows: Sequence[tuple[int, float]], columns: Sequence[tuple[int, float]]) -> np.ndarray:
    """Return the inner products of two lists of averaging profiles, as float64 [rows, columns].

    A profile (length s, exponent γ) says how an average weights the updates: by a density ∝ t^γ on [0, s].
    """
    length, exponent = np.array(rows, dtype=np.float64).T[:, :, None]
    other_length, other_exponent = np.array(columns, dtype=np.float64).T[:, None, :]
    shorter, longer = np.minimum(length, other_length), np.maximum(length, other_length)
    overlap = (shorter / longer) ** np.where(length < other_length, other_exponent, exponent)
    return np.asarray((exponent + 1) * (other_exponent + 1) * overlap / ((exponent + other_exponent + 1) * longer))
