"""Tracing a tokenizer into `torch.export` and TorchScript files, each checked against the eager model."""

import io
import json
import warnings
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from treadle.videotokenizer.loading.model_folder import architecture_record
from treadle.videotokenizer.loading.nvidia import ARCHITECTURE_FILE
from treadle.videotokenizer.networks.interface import Half, Network
from treadle.videotokenizer.tokens.chunks import FRAMES

# Each program's file name, as NVIDIA names them, and the half that it runs.
PROGRAMS: dict[str, Half | None] = {"tokenizer_ema": None, "tokenizer_enc": "encoder", "tokenizer_dec": "decoder"}
# TorchScript optimises a graph on its second call, and runs the result from the third.
_CALLS = 3


class Program(nn.Module):
    """One half of a network, or both, as a function of one tensor. It has the weights under their published keys."""

    def __init__(self, network: Network, half: Half | None, *, stills: bool) -> None:
        super().__init__()
        self._half, self.stills, self.dtype = half, stills, next(network.parameters()).dtype
        # Only the children that run are registered, so that a file holds no other weights.
        self.network: Network
        vars(self)["network"] = network
        self.quantizer = network.quantizer
        for name, child in network.named_children():
            if f"{name}." in network._key_prefixes(half):
                setattr(self, name, child)

    def forward(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(FRAMES) if self.stills else x
        if self._half != "decoder":
            x = self.network._to_tokens(self.network._to_latents(x))
        if self._half != "encoder":
            x = self.network.decode(self.network._to_codes(x).to(self.dtype))
        return x.squeeze(FRAMES) if self.stills else x


# With gradients on, a clip goes through whole and no layer works in place. The weights need none, so none is kept.
@torch.enable_grad()
def write_programs(network: Network, folder: Path, pixels: Tensor, formats: Collection[str], *, strict: bool) -> None:
    """Write each program of a frozen network in each of `formats`, for inputs like `pixels`."""
    programs = {name: Program(network, half, stills=pixels.ndim == 4).eval() for name, half in PROGRAMS.items()}
    tokens = programs["tokenizer_enc"](pixels)
    decoded = programs["tokenizer_dec"](tokens)
    for name, program in programs.items():
        given = tokens if PROGRAMS[name] == "decoder" else pixels
        expected = tokens if PROGRAMS[name] == "encoder" else decoded
        # Traced on another input than it is checked on, so that a value baked into the graph shows.
        example = torch.zeros_like(given)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
            warnings.filterwarnings("ignore", r".*LeafSpec|The given buffer is not writable")
            warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)  # type: ignore[attr-defined]
            if "pt2" in formats:
                exported = torch.export.export(program, (example,), strict=strict)
                exported.example_inputs = None
                with _saved(folder / f"{name}.pt2", partial(torch.export.save, exported)) as file:
                    check(torch.export.load(file).module(), given, expected, f"{name}.pt2")
            if "jit" in formats:
                traced = torch.jit.trace(program, example, strict=strict, check_trace=False)
                extra = {ARCHITECTURE_FILE: json.dumps(architecture_record(network.config))}
                with _saved(folder / f"{name}.jit", partial(torch.jit.save, traced, _extra_files=extra)) as file:
                    check(torch.jit.load(file), given, expected, f"{name}.jit")


def _saved(path: Path, save: Callable[[io.BytesIO], None]) -> io.BufferedReader:
    """Write what `save` gives to `path`, and open that for reading.

    torch's own writer aborts the process on a full disk, and takes no path that is not UTF-8.
    """
    save(buffer := io.BytesIO())
    path.write_bytes(buffer.getbuffer())
    return path.open("rb")


@torch.no_grad()
def check(program: Callable[[Tensor], Tensor], given: Tensor, expected: Tensor, name: str) -> None:
    """Refuse a program that differs from the eager model, or from itself on a later call."""
    first = program(given)
    if (first.shape, first.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"{name} gives {first.dtype} {tuple(first.shape)}, unlike the model. Nothing was exported.")
    if not bool(expected.isfinite().all()):
        raise ValueError(f"The model's output for {name} is not finite. Nothing was exported.")
    error = float((first.cpu().double() - expected.cpu().double()).abs().max())  # MPS has no float64.
    share = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-3}.get(expected.dtype, 0)
    if not error <= share * float(expected.abs().max()):
        raise ValueError(f"{name} differs from the model by up to {error:.3g}. Nothing was exported.")
    if not all(torch.equal(program(given), first) for _ in range(_CALLS - 1)):
        raise ValueError(f"{name} gives another output when called again. Nothing was exported.")
