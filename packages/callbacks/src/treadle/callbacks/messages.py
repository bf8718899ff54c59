"""What the callbacks need for their warnings and errors."""

import logging
from collections.abc import Sequence

log = logging.getLogger("treadle.callbacks")


def join_names(names: Sequence[str], limit: int = 10) -> str:
    """Return the first `limit` names with commas between them, and say how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
