"""SOAP: what it learns beside Adam, and its state under FSDP."""

import pytest
import torch
from torch import nn
from training_fixtures import SHALLOW, PreemptAt, run, stills, tensors

from treadle.videotokenizer.training import latent_stats, optimizers
from treadle.videotokenizer.training.config import TokenizerOptimizer
from treadle.videotokenizer.training.optimizers import build_optimizer


def error_after(name, mixing, steps=240):
    """Fit a convolution to another, on pictures whose channels are mixed so. Return the weights' relative error."""
    torch.manual_seed(0)
    wanted, made = (nn.Conv2d(8, 6, 3, bias=False) for _ in range(2))
    optimizer, scheduler = build_optimizer(made, TokenizerOptimizer(name=name, lr=0.02, warmup=0), steps)
    for _ in range(steps):
        pictures = (torch.randn(8, 8, 8, 8) @ mixing).movedim(3, 1)
        optimizer.zero_grad()
        (made(pictures) - wanted(pictures).detach()).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return ((made.weight - wanted.weight).norm() / wanted.weight.norm()).item()


def test_soap_learns_the_faint_mixtures_of_channels_that_adam_misses():
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(1)))[0]
    mixing = torch.logspace(0, -2, 8)[:, None] * rotation
    assert error_after("soap", mixing) < 0.05
    assert error_after("adamw", mixing) > 0.5


def train_whole_and_in_two_parts(folder):
    optimizers._FIRST_REFRESHES, optimizers._REFRESH_EVERY, latent_stats._CLIPS = 1, 2, 2  # In this process alone.
    settings = (*SHALLOW, "model.media=image", "optimizer.name=soap", "strategy=fsdp", "steps=3", "freeze=encoder")
    run(folder / "data", folder / "whole", *settings, callbacks=[PreemptAt(None)])
    with pytest.raises(SystemExit):
        run(folder / "data", folder / "broken", *settings, callbacks=[PreemptAt(1)])
    run(folder / "data", folder / "broken", *settings, callbacks=[PreemptAt(None)])


def test_soap_resumes_on_the_same_bits_with_sharded_weights(tmp_path, launch):
    stills(tmp_path / "data", 1, size=(24, 24))
    launch(train_whole_and_in_two_parts, tmp_path, ranks=2).results()
    whole = tensors(tmp_path / "whole")
    assert any(key.endswith("inputs_basis") for key in whole)
    torch.testing.assert_close(tensors(tmp_path / "broken"), whole, rtol=0, atol=0)
