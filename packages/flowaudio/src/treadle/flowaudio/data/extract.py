"""Bringing a store of features up to date with a list of media files."""

import dataclasses
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from treadle.callbacks import progress_bar
from treadle.flowaudio.data import locks
from treadle.flowaudio.data import store as stores
from treadle.flowaudio.data.decoding import ExtractSettings
from treadle.flowaudio.data.encoding import Batching, encode_captions, encode_file, encode_files, text_arrays
from treadle.flowaudio.data.groups import (
    VIDEO_ARRAYS,
    EncodedClip,
    Group,
    GroupWriter,
    SkippedInput,
    SourceFile,
    write_json,
)
from treadle.flowaudio.data.media import MediaFile, MediaListing
from treadle.flowaudio.data.plan import Plan, SourceFiles, content_of, make_plan, store_key, whole_groups
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.trainloop import Ranks
from treadle.videotokenizer.video import note_lines

log = logging.getLogger(__name__)
T = TypeVar("T")
GONE = "files that are gone from the folder, and so leave the store"


@dataclass
class Extraction:
    """Extracts the files of one listing. Every rank must make the same calls."""

    media: MediaListing
    parts: FrozenParts
    cutting: ExtractSettings
    ranks: Ranks
    batching: Batching

    def __post_init__(self) -> None:
        self._sources = SourceFiles(self.media.files, self.ranks)
        cutting = self.cutting
        self._settings: dict[str, Any] = {  # The store's manifest while it is unfinished.
            "format": stores.FORMAT,
            "version": stores.VERSION,
            "made_by": stores.made_by(self.parts, cutting.duration_s),
            "cutting": {
                "duration_s": cutting.duration_s,
                "normalize": cutting.normalize,
                "max_clips": cutting.max_clips,
            },
            "groups": None,
        }
        if (dtype := self.parts.codec.dtype) != torch.float32:  # So that a store never mixes two precisions.
            self._settings["cutting"]["precision"] = str(dtype).removeprefix("torch.")

    def into_store(self, path: Path) -> list[str]:
        """Bring the store at `path` up to date, and return the files that it had and the folder has not."""
        self._report(self.media.notes)
        return self._update(path, [], wait=False)

    def into_cache(self, path: Path) -> Path:
        """Return an up-to-date store in the folder of `path`: one of the same files from another place, or `path`."""
        self._report(self.media.notes)
        others = self._on_main(lambda: {} if path.exists() else self._keys_of_like_stores(path.parent))
        if others:
            self._sources.hash_together(self._sources.media)
            key = store_key(self._settings, [self._sources[name] for name in self._sources.media])
            if key in others:
                return others[key]
        self._update(path, list(others.values()), wait=True)
        return path

    def _keys_of_like_stores(self, cache: Path) -> dict[str, Path]:
        found = {}
        for path in sorted(cache.glob("store_*")):
            with suppress(OSError, ValueError, KeyError):
                manifest = stores.read_manifest(path)
                if all(manifest[name] == self._settings[name] for name in ("made_by", "cutting")):
                    found[manifest["key"]] = path
        return found

    def _update(self, path: Path, others: Sequence[Path], *, wait: bool) -> list[str]:
        """Update the store, copying from it and from the `others` whatever they have encoded already."""
        with ExitStack() as claim:

            def read_groups() -> list[Group]:
                self._check_output(path)
                claim.enter_context(locks.sole_writer(path, wait=wait))
                self._check_output(path)  # Again, since another job may have been there in between.
                return [group for store in (*others, path) for group in whole_groups(store)]

            groups = self._on_main(read_groups)
            plan = make_plan(path, groups, self._sources, self._settings)
            if plan.new or plan.gone:
                self._on_main(lambda: self._mark_unfinished(path))
                self._report({GONE: plan.gone})
                self._make_groups(path, plan)
            self._on_main(lambda: self._finish(path, plan, [group for group in groups if group.store == path]))
        return plan.gone

    def _check_output(self, path: Path) -> None:
        if (path / stores.MANIFEST).is_file():
            stores.check_made_by(path, stores.read_manifest(path)["made_by"], self._settings["made_by"])
        elif path.is_file() or (path.is_dir() and any(not each.name.startswith(".") for each in path.iterdir())):
            raise FileExistsError(f"{path} is in use and is not a store that extract wrote. Choose a new folder.")

    def _mark_unfinished(self, path: Path) -> None:
        if not (path / stores.MANIFEST).exists():
            write_json(path / stores.MANIFEST, self._settings)
        elif (old := stores.read_manifest(path)) != self._settings:
            with locks.without_readers(path):
                write_json(path / stores.MANIFEST, self._settings)
            if old["cutting"] != self._settings["cutting"]:
                log.warning(
                    "%s was extracted with other settings, %s, so all of it is made again.", path, old["cutting"]
                )

    def _make_groups(self, path: Path, plan: Plan) -> None:
        ranks = self.ranks
        with progress_bar("Extracting", sum(len(names) for _, names in plan.new), show=ranks.is_main) as advance:
            # In rounds, so that no rank waits for the others longer than one group takes.
            for first in range(0, len(plan.new), ranks.world_size):
                this_round = plan.new[first : first + ranks.world_size]
                for rank, (number, names) in enumerate(this_round):
                    if rank == ranks.rank:
                        self._make_group(GroupWriter(path, number), names, plan, advance)
                ranks.barrier()
                advance(sum(len(names) for rank, (_, names) in enumerate(this_round) if rank != ranks.rank))
                for number, _ in this_round if ranks.is_main else ():
                    for group in plan.spent.get(number, ()):
                        group.delete()

    def _make_group(
        self, writer: GroupWriter, names: Sequence[str], plan: Plan, advance: Callable[[int], None]
    ) -> None:
        done: list[SourceFile] = []
        new = [self._sources.media[name] for name in names if content_of(self._sources[name]) not in plan.encoded]
        try:
            with closing(encode_files(new, self.parts, self.cutting, self.batching)) as results:
                for name in names:
                    source, file = self._sources[name], self._sources.media[name]
                    if content_of(source) in plan.encoded:
                        writer.add(self._copied(*plan.encoded[content_of(source)], file))
                    else:
                        writer.add(encode_file(file, results))
                    done.append(source)
                    advance(1)
                next(results, None)  # Lets the threads end.
        except BaseException:
            # A job that is preempted keeps its finished files, or it might never get through a group of long ones.
            with suppress(OSError):
                writer.finish(self._settings, done)
            raise
        writer.finish(self._settings, done)

    def _copied(self, group: Group, old: SourceFile, file: MediaFile) -> Iterator[EncodedClip | SkippedInput]:
        """Yield what `encode_file` would, from a group that has the same content, perhaps with other captions."""
        for skip in group.skipped:
            if skip.source == old.name:
                yield SkippedInput(skip.reason, skip.detail.replace(old.name, file.name), file.name)
        rows = [row for row in group.rows() if row.clip.source == old.name]
        if rows and (old.caption, old.more_captions) == (file.caption, file.more_captions):
            captions = enumerate((file.caption, *file.more_captions))
            texts = text_arrays(file, {caption: rows[0].read("text", index) for index, caption in captions})
        else:
            texts = encode_captions(file, self.parts)
        for row in rows:
            clip = dataclasses.replace(
                row.clip, source=file.name, caption=file.caption, more_captions=file.more_captions
            )
            names = ("mean", "std", *(VIDEO_ARRAYS if clip.has_video else ()))
            yield clip, {name: row.read(name) for name in names} | texts

    def _finish(self, path: Path, plan: Plan, found: Sequence[Group]) -> None:
        """Clear what the store no longer needs, and mark it as finished. `found` is what it had at the start."""
        groups = {group.number: group for group in plan.kept}
        groups |= {number: Group.read(path, number) for number, _ in plan.new}
        if not any(group.shards for group in groups.values()):
            self._report(stores.by_reason([skip for group in groups.values() for skip in group.skipped]))
            raise ValueError("No file gave a clip: each was silent, had no sound, or could not be read.")
        files = {file.name: file for group in groups.values() for file in group.files or ()}
        key = store_key(self._settings, [files[name] for name in self._sources.media])
        manifest = {**self._settings, "groups": max(groups) + 1, "key": key}
        if stores.read_manifest(path) != manifest or len(found) != manifest["groups"]:
            self._mark_unfinished(path)
            _remove_leftovers(path, groups)
            for number in set(range(max(groups))) - groups.keys():
                Group(path, number).write()  # An empty one, since groups are numbered without gaps.
            write_json(path / stores.MANIFEST, manifest)
        unlisted = {group.number for group in found if group.files is None}  # Those of version 0.1.0.
        for group in plan.kept:
            if group.number in unlisted:
                group.write()

    def _on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give all ranks its result or its refusal."""
        outcome: Any = None
        if self.ranks.is_main:
            try:
                outcome = work()
            except (ValueError, OSError) as error:
                outcome = error
        if isinstance(outcome := self.ranks.broadcast(outcome), Exception):
            raise outcome
        result: T = outcome
        return result

    def _report(self, notes: Mapping[str, Sequence[str]]) -> None:
        for line in note_lines(notes) if self.ranks.is_main else ():
            log.warning("%s", line)


def _remove_leftovers(path: Path, groups: Mapping[int, Group]) -> None:
    """Delete what a killed run was writing, and every group but these."""
    for entry in sorted(path.iterdir()):  # A group's index comes before its shards.
        of_a_group = re.fullmatch(r"group_(\d+)(\.json|_\d+\.safetensors)", entry.name)
        is_unfinished = re.fullmatch(r"\.(group_[\d_]+|store)\..*partial.*", entry.name)
        if is_unfinished and entry.is_dir():
            shutil.rmtree(entry)
        elif is_unfinished or (of_a_group and int(of_a_group[1]) not in groups):
            entry.unlink()
