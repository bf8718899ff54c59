"""Single files of weights: NVIDIA's TorchScript archives and training checkpoints, and state dicts such as Wan's."""

import ast
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.videotokenizer.loading import wan
from treadle.videotokenizer.loading.model_folder import parse_architecture
from treadle.videotokenizer.loading.weights import FoundWeights, only_half

# Our own TorchScript exports carry their architecture as this extra file.
ARCHITECTURE_FILE = "architecture.json"
_MAX_TEXT_BYTES = 1 << 24
_WRAPPERS = re.compile(r"^module\.|_orig_mod[.-]")
# Buffers that follow from the architecture: NVIDIA's, and ours, which TorchScript exports hold.
_CONSTANTS = re.compile(
    r"\.((un)?patcher(3d)?|haar)\.|^inv_quant\.|^quantizer\.(.*\.)?(_?levels|_basis|radix|implicit_codebook)$"
)


def read(files: Sequence[Path], *, ema: bool) -> FoundWeights:
    """Read one file, or an encoder's and a decoder's together."""
    found = FoundWeights({})
    for file in files:
        # Of a training checkpoint only the model is read, as its optimizer is twice the size.
        is_checkpoint = any(key.startswith("model.") for key in read_weights(file, meta=True).tensors)
        tensors = read_weights(file, prefix="model." if is_checkpoint else "").tensors
        found.weights |= published_weights(tensors, ema=ema)
        found.offers_raw |= any("network." in key for key in tensors)
        corrections = _stored_levels(tensors) | _traced_groups(file)
        if clash := [name for name, value in corrections.items() if found.corrections.get(name, value) != value]:
            raise ValueError(f"{files[0]} and {file} are from different models: they disagree on {clash[0]}.")
        found.corrections |= corrections
        exported = next(_archive_texts(file, "extra/", ARCHITECTURE_FILE), None)
        found.config = None if exported is None else parse_architecture(json.loads(exported), file)
    found.half = only_half(found.weights)
    if found.config is None and wan.is_wan(found.weights):
        found.latent_stats = wan.published_stats(found.weights, files[0])
    return found


def published_weights(state: Mapping[str, Tensor], *, ema: bool) -> dict[str, Tensor]:
    """Return the learned weights under their published keys, from a plain state dict or NVIDIA's training one."""
    weights = {_WRAPPERS.sub("", key).removeprefix("model."): value for key, value in state.items()}
    if any(key.startswith("network.") for key in weights):
        # The rest of such a checkpoint is its losses and optimizer. Frozen weights have no average.
        averages = _under("ema.network-", weights) if ema else {}
        weights = _under("network.", weights) | {key.replace("-", "."): value for key, value in averages.items()}
    return {key: value for key, value in weights.items() if not _CONSTANTS.search(key)}


def _under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def newest_checkpoint(pointer: Path) -> Path:
    """Return the file that a `latest_checkpoint.txt` names."""
    name = Path(pointer.read_text(encoding="utf-8-sig", errors="replace").strip()).name
    if not name.isprintable() or not (pointer.parent / name).is_file():
        raise FileNotFoundError(f"{pointer} names {name!r}, which is not beside it. Pass a checkpoint file itself.")
    return pointer.parent / name


def _stored_levels(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return FSQ's levels if the file has them. No shape shows them, so other levels would pass for a preset's."""
    for key, value in tensors.items():
        if key.endswith("quantizer._levels") and not value.is_floating_point() and bool((value > 1).all()):
            return {"levels": tuple(value.flatten().tolist())}
    return {}


def _traced_groups(file: Path) -> dict[str, Any]:
    """Return the number of groups in the archive's `group_norm` calls. The code is parsed, not run."""
    lines = (line for text in _archive_texts(file, "code/", ".py") for line in text.splitlines())
    counts = {count for line in lines if "group_norm(" in line for count in _group_counts(line)}
    if len(counts) > 1:
        raise ValueError(f"{file} has norms of {sorted(counts)} groups; a Cosmos tokenizer has one number throughout.")
    return {"num_groups": counts.pop()} if counts else {}


def _group_counts(statement: str) -> Iterator[int]:
    try:
        tree = ast.parse(statement.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # The head of a definition, say.
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr="group_norm"), args=[_, ast.Constant(value=int(groups)), *_]):
                yield groups


def _archive_texts(file: Path, folder: str, ending: str) -> Iterator[str]:
    if not zipfile.is_zipfile(file):
        return
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                inner = entry.filename.partition("/")[2]
                if inner.startswith(folder) and inner.endswith(ending) and entry.file_size <= _MAX_TEXT_BYTES:
                    yield archive.read(entry).decode(errors="replace")
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} is damaged: {error}. Is the file complete?") from None
