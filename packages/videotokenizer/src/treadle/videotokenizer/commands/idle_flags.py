"""Telling the user of flags that were given, but do nothing for these inputs."""

import argparse
import logging
from collections.abc import Collection, Mapping
from typing import Any

log = logging.getLogger(__name__)

_REASONS = {
    "--allow-other-model": "this model made the tokens",
    "--batch-size": "it is for a training set, which options such as --clip-frames make",
    "--chunk-frames": "it is for videos, and not stills",
    "--context-frames": "it is for videos, coded by a Cosmos video model",
    "--device": "only the formats pt2 and jit have a device",
    "--fps": "it is for videos, and not stills",
    "--lossless": "PNG files are always exact",
    "--lpips-backbone": "there is no --lpips",
    "--max-frames": "no file is longer",
    "--no-strict": "only the formats pt2 and jit are traced",
    "--overwrite": "it is for a batch, and a single output is always replaced",
    "--rate": "it is for a folder of frames, and a file keeps its own timing",
    "--shape": "only the formats pt2 and jit have a shape",
    "--tile": "no frame is larger than a tile",
    "--window": "each frame is coded alone already",
    "--workers": "it is for a training set, which options such as --clip-frames make",
}


class Noted(argparse.Action):
    """The action of a flag that may do nothing. It notes that the flag was given, even with its default value.

    With `nargs=0` it stores `const`.
    """

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, self.const if self.nargs == 0 else values)
        namespace.noted = [*getattr(namespace, "noted", ()), option_string]


def warn_of_idle_flags(
    args: argparse.Namespace, effective: Collection[str], reasons: Mapping[str, str] | None = None
) -> None:
    """Name each `Noted` flag that was given, and is not among those that had an effect. `reasons` are this call's."""
    for flag in dict.fromkeys(getattr(args, "noted", ())):
        if flag not in effective:
            log.warning("%s does nothing here, as %s.", flag, {**_REASONS, **(reasons or {})}[flag])
