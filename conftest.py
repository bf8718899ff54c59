"""Fixtures for the tests of every package."""

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once per kind of device. The `gpu` nox sessions select the CUDA case."""
    import torch

    return torch.device(request.param)
