"""Exports run with torch alone, equal the model, and leave it as it was."""

import copy
from dataclasses import replace

import pytest
import torch
from tokenizer_fixtures import assert_same_model, assert_same_tokens, command, error, noise, run_one_block, seeded

from treadle.videotokenizer import Architecture, LatentStats, Tokenizer
from treadle.videotokenizer.export import BackgroundExporter, export, programs

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

# Tracing takes time by the layer, so these have as few as can be.
VIDEO = Architecture(spatial_compression=4, channels=4, channels_mult=(1,), latent_channels=6)
IMAGE = replace(VIDEO, media="image")

WITH_TORCH_ALONE = """
import os, sys, warnings
assert not any(name.startswith("treadle") for name in sys.modules)
sys.modules["treadle"] = None
import torch
os.chdir(folder)
warnings.simplefilter("ignore")
pixels, results = torch.load("pixels.pt"), {}
for suffix, load in (("jit", torch.jit.load), ("pt2", lambda path: torch.export.load(path).module())):
    whole, encoder, decoder = (load(f"out/tokenizer_{name}.{suffix}") for name in ("ema", "enc", "dec"))
    results[suffix] = [(encoder(pixels), decoder(encoder(pixels)), whole(pixels)) for _ in range(3)]
torch.save(results, "results.pt")
"""


@pytest.fixture
def one_block(monkeypatch):
    run_one_block(monkeypatch)


def test_programs_run_with_torch_alone_and_repeat_themselves(tmp_path, launch, one_block):
    model, pixels = seeded(replace(VIDEO, bottleneck="fsq")), noise("clip", (2, 3, 5, 8, 12))
    model.save_pretrained(tmp_path / "model")
    assert command("export", "--model", tmp_path / "model", "-o", tmp_path / "out", "--shape", "2x3x5x8x12") == 0
    torch.save(pixels, tmp_path / "pixels.pt")
    launch(exec, WITH_TORCH_ALONE, {"folder": tmp_path}).results()
    for first, *later in torch.load(tmp_path / "results.pt").values():
        assert_same_tokens(first[0], model.encode(pixels))
        assert max(error(decoded, model(pixels).video) for decoded in first[1:]) < 1e-5
        torch.testing.assert_close(later, [first, first], rtol=0, atol=0)
    for source in ("out", "out/tokenizer_ema.jit"):
        assert_same_model(Tokenizer.from_pretrained(tmp_path / source), model)


def test_torchscript_takes_other_sizes(tmp_path, one_block):
    sizes = {"spatial_compression": 8, "temporal_compression": 8, "channels_mult": (1, 1), "legacy_mode": True}
    model, pixels = seeded(replace(VIDEO, **sizes)), noise("clip", (2, 3, 25, 8, 24))
    export(model, tmp_path, formats=["jit"], shape=(1, 3, 9, 16, 16))
    program = torch.jit.load(tmp_path / "tokenizer_ema.jit")
    for clip in (pixels, pixels[:, :, :1]):
        assert error(program(clip), model(clip).video) < 1e-5


@pytest.mark.parametrize("bottleneck", ["vae", "residual_fsq", "lfq", "vq"])
def test_the_live_model_is_left_as_it_was(bottleneck, tmp_path, device, one_block):
    original = seeded(replace(IMAGE, bottleneck=bottleneck, codebook_size=32))
    live, pixels = copy.deepcopy(original).train(), noise("still", (1, 3, 8, 8)).to(device, torch.bfloat16)
    average = {key: value * 0.9 for key, value in live.state_dict().items()}
    random_state = torch.get_rng_state()
    export(live, tmp_path, weights=average, formats=["jit"], shape=pixels.shape, dtype=torch.bfloat16, device=device)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in live.modules())
    assert all(weight.requires_grad and weight.is_cpu for weight in live.parameters())
    assert_same_model(live, original)
    expected = Tokenizer.from_state_dict(average, preset=live.config).to(device, torch.bfloat16)
    assert error(torch.jit.load(tmp_path / "tokenizer_ema.jit")(pixels), expected(pixels).video) < 2e-2


def test_a_wrong_program_is_caught_and_the_earlier_export_stays(tmp_path, monkeypatch, one_block):
    model, forward = seeded(IMAGE), programs.Program.forward
    export(model, tmp_path / "out", formats=["folder"])
    monkeypatch.setattr(programs.Program, "forward", lambda self, x: forward(self, x) + 0.01 * torch.jit.is_tracing())
    with pytest.raises(ValueError, match=r"tokenizer_ema\.jit differs from the model"):
        export(model, tmp_path / "out", formats=["folder", "jit"], shape=(1, 3, 8, 8))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["README.md", "config.json", "model.safetensors", "out"]
    with pytest.raises(ValueError, match="when called again"):
        programs.check(lambda x: x + 1e-5 * torch.rand(100), torch.ones(100), torch.ones(100), "noisy")


def test_an_export_deletes_nothing_else_and_checks_its_options(tmp_path):
    model = seeded(VIDEO)
    model.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match=r"config\.json, which this export would delete"):
        export(model, tmp_path, formats=["jit"])
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        export(model, tmp_path)
    with pytest.raises(ValueError, match=r"1 \+ 4k frames"):
        export(model, tmp_path / "out", shape=(1, 3, 4, 8, 8))
    with pytest.raises(ValueError, match="folder, pt2, jit"):
        export(model, tmp_path / "out", formats=["onnx"])


def test_background_exports_hold_the_weights_of_the_call_and_report_failure(tmp_path):
    live, exporter, stats = copy.deepcopy(seeded(IMAGE)), BackgroundExporter(), LatentStats([0] * 6, [1] * 6)
    options = {"formats": ["folder", "jit"], "shape": (1, 3, 8, 8), "latent_stats": stats}
    exporter.submit(IMAGE, live.state_dict(), tmp_path / "good", **options)
    for weight in live.state_dict().values():
        weight.fill_(torch.nan)
    exporter.submit(IMAGE, live.state_dict(), tmp_path / "bad", **options)
    exported = Tokenizer.from_pretrained(tmp_path / "good")
    assert_same_model(exported, seeded(IMAGE))
    assert exported.latent_stats == stats
    with pytest.raises(OSError, match=r"bad failed: .* not finite"):
        exporter.wait()
    assert [path.name for path in tmp_path.iterdir()] == ["good"]
