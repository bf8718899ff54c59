from collections.abc import Iterator
from contextlib import contextmanager

from treadle.trainloop.cli import is_out_of_memory


@contextmanager
def naming_out_of_memory(what: object, setting: str) -> Iterator[None]:
    """If memory runs out in the block, add to the error `what` was being worked on, and which `setting` to lower."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(f"That was for {what}. Try lowering {setting}.")
        raise
