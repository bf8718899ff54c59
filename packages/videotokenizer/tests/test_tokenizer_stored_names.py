"""Every name that reaches disk, spelt out. Users have files with these names, so a rename must not change them."""

import json

import pytest
from safetensors import safe_open
from tokenizer_fixtures import command, tiny
from training_fixtures import footage, run, write

from treadle.checkpointing import read_checkpoint
from treadle.videotokenizer import LatentStats
from treadle.videotokenizer.tokens.token_file import fingerprint
from treadle.videotokenizer.training.callbacks import ExpandLossMask, ReconstructionGrid, SkippedFiles


def names(text):
    return set(text.split())


def test_callbacks_keep_their_entries():
    callbacks = [ExpandLossMask(), ReconstructionGrid(), SkippedFiles([], {}, 0)]
    assert [callback.name for callback in callbacks] == ["expand_loss_mask", "reconstruction_grid", "skipped_files"]
    assert callbacks[2].state_dict() == {"named": [], "reasons": []}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("tiny-CV", "7499b933851d1943b60d91e6fa9af84c"), ("tiny-DI", "d30aee41a15f1228e690c1855944035f")],
)
def test_fingerprints_stay(name, expected):
    assert fingerprint(tiny(name).network) == expected


def test_the_keys_of_a_model_folder_and_a_token_file(tmp_path):
    tiny("tiny-CV").save_pretrained(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())["config"]
    assert config.keys() == {"architecture", "latent_stats"}
    assert config["architecture"].keys() == names(
        "media bottleneck spatial_compression temporal_compression patch_size channels channels_mult levels "
        "decoder_channels_mult num_res_blocks num_groups z_channels latent_channels num_quantizers codebook_size "
        "legacy_mode"
    )
    assert vars(LatentStats([0], [1])).keys() == {"mean", "std"}

    clip, tokens = write(tmp_path / "clip.mkv", footage()[:2]), tmp_path / "tokens.safetensors"
    always = names("format version fingerprint frames height width rate pixel_aspect source")
    always |= names("source_stamp source_hash precision")
    for options, more in ((["--tile", 32], {"context_frames", "tile"}), (["--window", 9], {"window"})):
        assert command("encode", clip, "-o", tokens, "--model", tmp_path / "model", *options) == 0
        with safe_open(tokens, "pt") as file:
            assert (file.keys(), file.metadata().keys()) == (["tokens"], always | more)


def test_the_keys_of_a_run(tmp_path):
    data = write(tmp_path / "a.mkv", footage())
    settings = ("init=random", "model.bottleneck=vq", "model.codebook_size=8", "losses.adversarial.weight=0.1")
    run(data, tmp_path / "run", *settings)
    state = read_checkpoint(tmp_path / "run/checkpoints").state
    assert {"optimizer.tokenizer", "optimizer.discriminator", "skipped_files"} <= state.keys()
    assert state["results"].keys() == names("before after validation latent_stats frozen_encoder")
    assert state["results"]["validation"].keys() == names("fingerprint cut")
    # An optimizer knows its parameters by position, so their order is stored too.
    children = list(dict.fromkeys(key.partition(".")[0] for key in state["model"]))
    assert children == ["encoder", "quant_conv", "quantizer", "post_quant_conv", "decoder", "discriminator"]
    assert [key for key in state["model"] if key.startswith(("quantizer", "discriminator")) and "weight" in key] == [
        "quantizer.embedding.weight",
        *(f"discriminator.{layer}.weight" for layer in ("convs.0", "convs.1", "score")),
    ]
    moments = state["optimizer.tokenizer"]["state"].values()
    assert {key for each in moments for key in each} == {"momentum", "squares", "step"}

    index = json.loads((tmp_path / "run/index.json").read_text())
    (record,) = index["files"].values()
    assert (index.keys(), record.keys()) == ({"version", "files", "videos"}, {"stamp", "digest"})
    assert index["videos"][record["digest"]].keys() == names(
        "size fractions flags stamps end keyframes orientation names decoder"
    )
