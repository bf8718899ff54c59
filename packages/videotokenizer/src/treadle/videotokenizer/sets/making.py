"""Bringing a set up to date. Rank 0 looks at the files and writes the manifest, and all ranks encode."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from treadle.callbacks import progress_bar
from treadle.trainloop import Ranks
from treadle.trainloop.cli import is_out_of_memory
from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.input_files import digest_of, printable
from treadle.videotokenizer.loading.model_folder import stats_record
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.sets import plan, shards
from treadle.videotokenizer.sets.encoding import ShardEncoder
from treadle.videotokenizer.sets.manifest import earlier_manifest, is_set, write_manifest
from treadle.videotokenizer.sets.plan import Clip, Source, StoredClips
from treadle.videotokenizer.tokens.token_file import fingerprint
from treadle.videotokenizer.video import Captions, note_lines

log = logging.getLogger(__name__)

T = TypeVar("T")


class MadeSet(NamedTuple):
    """What rank 0 knows at the end: the set's manifest, its files, and how many of its clips this job has encoded."""

    manifest: dict[str, Any]
    sources: list[Source]
    new_clips: int


def check_folder(folder: Path) -> None:
    """Refuse an output that holds anything but a set."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but a set is a folder.")
    if folder.is_dir() and not is_set(folder):
        others = (path.name for path in folder.iterdir() if path.name != plan.INDEX_FILE and path.name[0] != ".")
        if other := min(others, default=None):
            raise FileExistsError(f"{folder} holds {printable(other)}, and is no set of tokens. Choose a new folder.")


def make_set(
    files: Mapping[str, Path],
    captions: Captions,
    folder: Path,
    encoder: ShardEncoder,
    ranks: Ranks,
    *,
    precision: str,
    folder_rate: float,
    shard_clips: int | None,
    overwrite: bool,
) -> MadeSet | None:
    """Encode the clips of `files` that the set lacks, and list them all. All ranks call it; rank 0 gets a result."""
    settings = json.loads(json.dumps({**vars(encoder.cutting), **vars(encoder.options), "precision": precision}))
    head = {"fingerprint": fingerprint(encoder.network), "settings": settings}
    recipe = digest_of([head["fingerprint"], *sorted(settings.items())])

    def begin() -> tuple[list[Source], dict[str, str], StoredClips]:
        is_new = overwrite or not shards.shard_files(folder)
        if not is_new and (earlier := earlier_manifest(folder)):
            _check_same(folder, earlier, head)
        elif not is_new and not any(shards.read_contents(folder, recipe)):
            raise ValueError(f"{folder} was made with another model or options. Use another folder, or --overwrite.")
        sources, failures = plan.find_sources(files, folder, encoder.cutting, folder_rate)
        _check_any_clip(sources, failures)
        if is_new:
            write_manifest(folder, {"finished": False, **head})
        for path in shards.shard_files(folder) if overwrite else ():
            path.unlink()
        return sources, failures, plan.find_stored(folder, recipe, sources)

    sources, failures, stored = _from_main(ranks, begin)

    def share() -> Iterator[list[Clip]]:
        return islice(plan.missing_shards(sources, stored, shard_clips), ranks.rank, None, ranks.world_size)

    stop: Exception | None = None
    try:
        with progress_bar("Clips", sum(map(len, share())), show=ranks.is_main) as advance:
            encoder.write(folder, recipe, share(), advance)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        stop = OSError("Out of memory. Lower --batch-size or --chunk-frames, or pass --tile 512.")
    except (OSError, FloatingPointError) as error:
        stop = error
    # Every rank waits here: one that left with an error would make torchrun stop the others.
    outcomes = ranks.gather((encoder.failures, stop))
    if not ranks.is_main:
        return None
    for unread, their_stop in outcomes:
        if their_stop is not None:
            raise their_stop
        failures |= {source.name: unread[source.digest] for source in sources if source.digest in unread}
    now = plan.find_stored(folder, recipe, sources)
    texts = {printable(name): each for name, each in captions.by_file.items()}
    manifest = {"finished": True, **head, **_contents(folder, recipe, sources, now, texts), "skipped": failures}
    _warn_of_losses(earlier_manifest(folder), manifest)
    write_manifest(folder, manifest)
    return MadeSet(manifest, sources, _count(now) - _count(stored))


def _from_main(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its result or its error."""
    outcome: T | Exception | None = None
    if ranks.is_main:
        try:
            outcome = work()
        except (ValueError, OSError) as error:
            outcome = error
    if isinstance(outcome := ranks.broadcast(outcome), Exception):
        raise outcome
    assert outcome is not None
    return outcome


def _check_same(folder: Path, found: Mapping[str, Any], head: Mapping[str, Any]) -> None:
    """Refuse to add to a set of another model or other settings, and name what differs."""

    def as_typed(value: object) -> str:
        return "x".join(map(str, value)) if isinstance(value, list) else str(value or "unset")

    before = found.get("settings", {})
    changes = [
        f"--{name.replace('_', '-')} {as_typed(before.get(name))}, not {as_typed(value)}"
        for name, value in head["settings"].items()
        if before.get(name) != value
    ]
    if changes := ["another model"] * (found.get("fingerprint") != head["fingerprint"]) + changes:
        raise ValueError(f"{folder} was made with {'; '.join(changes)}. Use another folder, or --overwrite.")


def _check_any_clip(sources: Sequence[Source], failures: Mapping[str, str]) -> None:
    if not sources:
        raise ValueError(f"None of the {len(failures)} files can be encoded, as said above.")
    if not any(source.cut.clips for source in sources):
        longest = max(sources, key=lambda source: source.video.duration_s)
        if longest.video.frames == 1:
            raise ValueError(
                "The inputs are stills, so leave out --clip-frames. If they are the frames of videos, give a .txt file "
                "that lists the folder of each, one a line."
            )
        raise ValueError(
            f"No file is long enough for a clip of {longest.cut.frames} frames. The longest, {longest.name}, has "
            f"{longest.video.frames} frames in {longest.video.duration_s:.3g} s. Lower --clip-frames."
        )


def _count(stored: StoredClips) -> int:
    return sum(int((places[:, 0] >= 0).sum()) for places in stored.places.values())


def _contents(
    folder: Path, recipe: str, sources: Sequence[Source], stored: StoredClips, captions: Mapping[str, list[str]]
) -> dict[str, Any]:
    """Return the part of the manifest that lists the clips."""
    entries = [
        {
            "name": source.name,
            "digest": source.digest,
            "captions": captions.get(source.name, []),
            "shape": [source.cut.frames, *source.cut.size],
            "runs": _runs(stored.places[source.digest].tolist()),
        }
        for source in sources
    ]
    # What was lost to damage, and not how the clips are spread over shards, tells one set from another.
    lost = ((digest, (places[:, 0] < 0).nonzero()[0].tolist()) for digest, places in stored.places.items())
    return {
        "id": digest_of([recipe, *((entry["digest"], entry["captions"]) for entry in entries), *lost]),
        "clips": sum(int((stored.places[source.digest][:, 0] >= 0).sum()) for source in sources),
        "dropped_clips": sum(source.cut.dropped for source in sources),
        "latent_stats": stats_record(_latent_stats(folder, recipe, sources, stored)),
        "shards": stored.shards,
        "sources": entries,
    }


def _runs(places: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return a file's clips as runs of [shard, first row, count]."""
    runs: list[list[int]] = []
    for shard, row in places:
        if runs and runs[-1][0] == shard and runs[-1][1] + runs[-1][2] == row:
            runs[-1][2] += 1
        elif shard >= 0:
            runs.append([shard, row, 1])
    return runs


def _latent_stats(folder: Path, recipe: str, sources: Sequence[Source], stored: StoredClips) -> LatentStats | None:
    """Return the statistics of exactly the clips that the set lists. Its shards may hold others."""
    copies, total = Counter(source.digest for source in sources), TokenStats()
    numbers = {name: number for number, name in enumerate(stored.shards)}
    for shard in shards.read_contents(folder, recipe):
        for row, (digest, number) in enumerate(shard.keys):
            if stored.place_of((digest, number)) == [numbers.get(shard.name), row]:
                for _ in range(copies[digest]):
                    total.merge(shard.stats(row))
    return LatentStats(*map(tuple, total.mean_and_std())) if total.positions else None


def _warn_of_losses(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Name what the set had, and a forgotten input or option has now taken from it."""
    by_name, by_digest = ({entry[key]: entry for entry in now["sources"]} for key in ("name", "digest"))
    gone, uncaptioned = [], []
    for old in before.get("sources", ()):
        new = by_name.get(old["name"]) or by_digest.get(old["digest"])
        if new is None and old["name"] not in now["skipped"]:
            gone.append(old["name"])
        elif new is not None and old["captions"] and not new["captions"]:
            uncaptioned.append(new["name"])
    losses = {
        "files that the set no longer lists, though their tokens stay in the shards": gone,
        "files that had captions and now have none (is --captions missing?)": uncaptioned,
    }
    for line in note_lines(losses):
        log.warning("%s", line)
