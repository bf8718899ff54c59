"""The networks compute what NVIDIA's code computes."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizer_fixtures import DATA, PUBLISHED, TINY, error, manifest, noise, tiny, weights_of

from treadle.videotokenizer import PRESETS, Tokenizer, video
from treadle.videotokenizer.kernels import switch
from treadle.videotokenizer.presets import hub_id


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_matches(model, golden):
    pixels = noise("input", golden["shape"])
    tokens = model.encode(pixels)
    if model.config.is_discrete:
        assert tokens.dtype == torch.int32
        assert np.array_equal(tokens.cpu(), golden["indices"])
    else:
        assert error(tokens, golden["latent"]) < 1e-4
    assert error(model.decode(tokens), golden["reconstruction"]) < 1e-4


def assert_training_pass_matches(model, golden):
    result = model(noise("input", golden["shape"]).to(next(model.parameters()).device))
    assert error(result.latents, golden["latent"]) < 1e-4
    assert error(result.codes, golden.get("codes", golden["latent"])) < 1e-4
    assert error(result.video, golden["reconstruction"]) < 1e-4


@pytest.fixture
def winograd_everywhere(monkeypatch):
    monkeypatch.setattr(switch, "MIN_CHANNELS", 1)
    monkeypatch.setattr(switch, "MIN_POSITIONS", 1)


@pytest.mark.parametrize("name", TINY)
def test_tiny_goldens(name, device):
    model, golden = copy.deepcopy(tiny(name)).to(device), np.load(DATA / "golden" / f"{name}.npz")
    assert_matches(model, golden)
    assert_training_pass_matches(model, golden)


@pytest.mark.parametrize("name", TINY)
def test_tiny_goldens_through_winograd(name, winograd_everywhere):
    assert_matches(tiny(name), np.load(DATA / "golden" / f"{name}.npz"))


@pytest.mark.parity
@pytest.mark.parametrize("name", PUBLISHED)
def test_full_size_goldens(name, request):
    if "TREADLE_REFERENCE" not in os.environ:
        pytest.fail(
            "Set TREADLE_REFERENCE to the folder that holds videotokenizer/golden and videotokenizer/manifests."
        )
    folder = Path(os.environ["TREADLE_REFERENCE"]) / "videotokenizer"
    record, golden = manifest(name, folder / "manifests"), np.load(folder / "golden" / f"{name}.npz")
    model = Tokenizer.from_state_dict(weights_of(record))
    assert model.config == PRESETS[name]  # Recognised by its shapes alone.
    assert model.config.num_groups == record["config"]["num_groups"]
    assert hub_id(name) == record["config"]["hub_ids"][0]
    assert_matches(model, golden)
    if name in ("CV8x8x8-720p", "DV8x16x16-720p"):  # The goldens' clips are too small to take this path unasked.
        request.getfixturevalue("winograd_everywhere")
        assert_matches(model, golden)


@pytest.mark.published
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_published_weights():
    """Needs access to the repo. TREADLE_TOKENIZER names another hub id, or a folder with NVIDIA's two archives.

    This runs NVIDIA's TorchScript, to compare with. The package itself never does.
    """
    from huggingface_hub import snapshot_download

    source = os.environ.get("TREADLE_TOKENIZER", "nvidia/Cosmos-Tokenize1-CV8x8x8-720p")
    archives = ["encoder.jit", "decoder.jit"]
    folder = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=archives))
    model = Tokenizer.from_pretrained(source)
    clip = video.to_tensor(video.probe(video.sample_clips() / "rabbit.mp4").clip(0, 17)[:, :208])[None]
    pixels = clip if model.config.is_video else clip[:, :, 0]
    tokens = model.encode(pixels)
    ours = model.decode(tokens).cpu()
    assert 10 * torch.log10(4 / (ours - pixels).square().mean()) > 20

    if not torch.cuda.is_available():
        pytest.skip("The reconstruction is good. Comparing it with NVIDIA's archives needs a GPU.")
    encoder, decoder = (torch.jit.load(folder / name, "cuda") for name in archives)
    with torch.no_grad():
        theirs = encoder(pixels.to("cuda", torch.bfloat16))
        theirs = decoder(theirs[0] if isinstance(theirs, tuple) else theirs).float().cpu()
    # They run in bfloat16, which moves a few discrete tokens.
    assert 10 * torch.log10(4 / (ours - theirs).square().mean()) > (30 if model.config.is_discrete else 38)
