"""Decoding files in threads, ahead of the encoders. FFmpeg does its work without Python's lock."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from treadle.flowaudio.data.media import MediaFile

T = TypeVar("T")
Decode = Callable[[MediaFile, Path, Path], Iterator[T]]  # It takes a file, and the paths of its picture and its sound.
_AHEAD = 2  # Clips of each file.


def decode_ahead(files: Iterable[MediaFile], decode: Decode[T], workers: int) -> Generator[T | None, None, None]:
    """Yield what `decode` gives for each file, and None after each file. The order does not depend on `workers`."""
    pool, waiting = ThreadPoolExecutor(workers, "decode"), iter(files)
    started: deque[_OpenFile[T]] = deque()
    try:
        while True:
            for file in islice(waiting, workers + 1 - len(started)):
                started.append(_OpenFile(file, decode, pool))
            if not started:
                break
            yield from started[0]
            started.popleft().close()
            yield None
        pool.shutdown()  # A loader may fork next.
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for each in started:
            each.close()


class _OpenFile(Generic[T]):
    """A file whose next few clips are being decoded. Shards are not thread-safe, so the caller's thread opens it."""

    def __init__(self, file: MediaFile, decode: Decode[T], pool: ThreadPoolExecutor) -> None:
        self._pool, stack = pool, ExitStack()
        self.close = stack.close
        try:
            path = stack.enter_context(file.opened())
            sound = stack.enter_context(file.sound.opened() if file.sound else nullcontext(path))
        except (OSError, ValueError) as error:  # It waits for its turn, so that the files before it are finished.
            self._coming: Future[list[T]] = Future()
            self._coming.set_exception(error)
        else:
            self._results = decode(file, path, sound)
            self._coming = self._ask()

    def _ask(self) -> Future[list[T]]:
        return self._pool.submit(lambda: list(islice(self._results, _AHEAD)))

    def __iter__(self) -> Iterator[T]:
        while len(ready := self._coming.result()) == _AHEAD:
            self._coming = self._ask()
            yield from ready
        yield from ready
