"""How a layer or an optimizer looked when it was first loaded into or saved.

A checkpoint that differs from a newly built object may come from a run that changed it, which must resume, or from
another script, which must be refused. Only the process that saves can tell which.
"""

import weakref
from typing import Any, NamedTuple


class FirstSight(NamedTuple):
    """`before_training` says that it was a load that first met the object, as at the start of a run."""

    form: Any
    before_training: bool


_first_sights: weakref.WeakKeyDictionary[object, FirstSight] = weakref.WeakKeyDictionary()


def first_sight(target: object, form: Any, *, loading: bool = False) -> FirstSight:
    """Return how `target` first looked. If this is the first time, that is `form`."""
    return _first_sights.get(target) or _first_sights.setdefault(target, FirstSight(form, loading))
