"""TensorBoard's event files: each record is a length, its checksum, an `Event`, and its checksum.

torch's `SummaryWriter` is not used. It names its files by the clock, so a resume's file may sort before an older one,
and it cannot sync them to disk. It and `RecordWriter` compute checksums in Python, which takes 0.15 s a megabyte.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]


def encode(event: Event) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join([length, _checksum(length), data, _checksum(data)])


def read(path: Path) -> Iterator[tuple[Event, int]]:
    """Yield each event with the offset of its end, up to the first record that is torn or damaged."""
    with path.open("rb") as file:
        while len(length := file.read(8)) == 8 and file.read(4) == _checksum(length):
            data = file.read(struct.unpack("<Q", length)[0])
            if file.read(4) != _checksum(data):
                return
            yield Event.FromString(data), file.tell()


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
