"""Small Wan VAEs with seeded weights."""

from dataclasses import replace
from functools import cache

import torch

from treadle.videotokenizer import PRESETS, LatentStats, Tokenizer

VERSIONS = ["wan2.1", "wan2.2"]
STATS = LatentStats((0.5, -1, 0, 2), (1, 2, 0.5, 3))


def small(version, **changes):
    sizes = {"channels": 4, "decoder_channels": 6, "latent_channels": 4, "num_res_blocks": 1}
    return replace(PRESETS[version], **sizes | changes)


def vary_gains(model):
    """New gains are all 1, which would hide a norm that takes the wrong one."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("gamma"):
                parameter.uniform_(0.5, 1.5)
    return model.eval()


@cache
def wan(config):
    """Shared between tests: copy it before changing it."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = vary_gains(Tokenizer(config))
    model.latent_stats = STATS if config.latent_channels == 4 else None
    return model
