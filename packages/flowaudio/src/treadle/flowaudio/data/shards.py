"""Listing the videos and sounds in tar shards, each with its captions."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from treadle.callbacks import progress_bar
from treadle.flowaudio.data.media import (
    NO_CAPTION,
    SOUND_SUFFIXES,
    MediaFile,
    MediaListing,
    Member,
    has_media,
    list_media,
    without_suffix,
)
from treadle.trainloop import Ranks
from treadle.videotokenizer.video import VIDEO_SUFFIXES, Captions, MediaShards, ShardConfig, find_shards

_Notes = dict[str, list[str]]  # For each kind of problem, the names that it affects.


class _Found(NamedTuple):
    """A video or a sound in a shard, in the form in which ranks tell each other of it."""

    name: str
    sample: int
    extension: str
    sha256: str
    captions: list[str]


def list_source(
    source: str, captions: Path | None, config: ShardConfig, ranks: Ranks, *, as_first_release: bool = False
) -> MediaListing:
    """List a media folder or tar shards. A folder with both is read for its media files. Every rank must call it."""
    folder, tars = Path(source).expanduser(), find_shards(source)
    if tars and not has_media(folder):
        return _list_shards(source, MediaShards(tars, config), captions, ranks)
    listing = list_media(folder, captions, as_first_release=as_first_release)
    if tars:
        listing.notes["tar files that are left out, as the folder has media files (a glob of them reads them)"] = tars
    return listing


def _list_shards(source: str, shards: MediaShards, table: Path | None, ranks: Ranks) -> MediaListing:
    notes: _Notes = collections.defaultdict(list)
    files: dict[str, MediaFile] = {}
    for found in _read_together(shards, ranks, notes):
        for file in _with_sound([_media_file(shards, each) for each in found]):
            if files.setdefault(file.name, file) is not file:
                raise ValueError(f"{file.name} is in its shard twice. Give each sample a key of its own.")
    if not files:
        raise ValueError(f"The shards {source} hold no videos or sounds (such as KEY.mp4, KEY.flac or KEY.mp3).")
    names = sorted(files)
    if table is not None:
        given = _captions_by_key(table, names, shards)
        for name, (caption, *more) in given.by_file.items():
            files[name] = dataclasses.replace(files[name], caption=caption, more_captions=tuple(more))
        for note, cases in given.notes.items():
            notes[note] += cases
    notes[NO_CAPTION] = [name for name in names if not files[name].caption]
    return MediaListing([files[name] for name in names], {note: cases for note, cases in notes.items() if cases})


def _read_together(shards: MediaShards, ranks: Ranks, notes: _Notes) -> Iterator[list[_Found]]:
    """Yield what each sample holds, and add to `notes`. Each shard is read by one of the ranks."""
    spans = list(shards.spans.values())
    with progress_bar("Listing", len(shards), show=ranks.is_main) as advance:
        # In rounds, so that no rank waits for the others longer than one shard takes.
        for first in range(0, len(spans), ranks.world_size):
            mine = spans[first + ranks.rank] if first + ranks.rank < len(spans) else range(0)
            own_notes: _Notes = collections.defaultdict(list)
            try:
                outcome: Any = [_read_sample(shards, index, own_notes) for index in mine]
            except (ValueError, OSError) as error:
                outcome = error
            for samples, their_notes in ranks.gather((outcome, own_notes)):
                if isinstance(samples, Exception):
                    raise samples
                for note, cases in their_notes.items():
                    notes[note] += cases
                yield from samples
                advance(len(samples))


def _read_sample(shards: MediaShards, index: int, notes: _Notes) -> list[_Found]:
    key, members = shards[index]
    names = {f"{key}.{extension}": extension for extension in members}
    texts = {
        name: _captions_in(name, members[extension], notes)
        for name, extension in names.items()
        if name.endswith((".txt", ".json"))
    }
    found, unused = [], {name for name in texts if name.endswith(".txt")}
    for name, extension in names.items():
        if _suffix(name) in VIDEO_SUFFIXES | SOUND_SUFFIXES:
            stems = (name, without_suffix(name), key)
            txt, json = (next((x + kind for x in stems if x + kind in texts), "") for kind in (".txt", ".json"))
            first, several = texts.get(txt, []), texts.get(json, [])
            # The JSON adds to a .txt only if it lists that caption too. Otherwise its text may be something else.
            captions = list(dict.fromkeys(first + several)) if set(first) <= set(several) else first
            found.append(_Found(name, index, extension, hashlib.sha256(members[extension]).hexdigest(), captions))
            unused.discard(txt)
    notes[Captions.UNMATCHED] += sorted(unused)
    notes["samples with no video or sound"] += [] if found else [key]
    return found


def _captions_in(name: str, data: bytes, notes: _Notes) -> list[str]:
    try:
        return Captions(notes=notes).read_sidecar(name, data)
    except ValueError as error:  # One member of a published set must not stop the extraction of millions.
        notes["captions that cannot be read"].append(str(error))
        return []


def _media_file(shards: MediaShards, found: _Found) -> MediaFile:
    caption, *more = found.captions or [""]
    return MediaFile(found.name, Member(shards, found.sample, found.extension, found.sha256), caption, tuple(more))


def _with_sound(files: list[MediaFile]) -> list[MediaFile]:
    """Make one file of a sample's `KEY.mp4` and `KEY.m4a`, which is how video2dataset stores a clip with sound."""
    videos = [file for file in files if _suffix(file.name) in VIDEO_SUFFIXES]
    sounds = [file for file in files if _suffix(file.name) in SOUND_SUFFIXES]
    if len(videos) == len(sounds) == 1 and without_suffix(videos[0].name) == without_suffix(sounds[0].name):
        return [dataclasses.replace(videos[0], sound=sounds[0])]
    return files


def _captions_by_key(table: Path, names: Sequence[str], shards: MediaShards) -> Captions:
    """Match a table with the members' own names, or with their shards' names in front if two shards share a key."""
    by_member = {}
    for name in names:
        shard = next(name[:at] for at, letter in enumerate(name) if letter == "/" and name[:at] in shards.spans)
        by_member[name.removeprefix(f"{shard}/")] = name
    if len(by_member) < len(names):
        return Captions.from_table(table, names)
    found = Captions.from_table(table, list(by_member))
    return Captions({by_member[member]: texts for member, texts in found.by_file.items()}, found.notes)


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix
