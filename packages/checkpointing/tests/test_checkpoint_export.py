"""`convert --ema` and peft's keys, read back by transformers and peft themselves."""

import pytest
import torch
from checkpoint_support import assert_same, network
from foreign_support import LORA, TOKENS, convert, gpt2, refusal
from safetensors.torch import load_file

from treadle.checkpointing import Checkpointer

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def save(folder, **state):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, state)


def moved(model):
    """Other values for each parameter that trains, in float32 and under all its keys, as the EMA callback has them."""
    values = {each: each.detach().float() + torch.randn(each.shape) / 10 for each in model.parameters()}
    return {key: values[each] for key, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}


def logits(model):
    return model.eval()(TOKENS).logits.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_loads_the_average(tmp_path, dtype):
    model = gpt2().to(dtype)
    model.transformer.wpe.requires_grad_(False)
    average = moved(model)
    save(tmp_path / "run", model=model, ema={"updates": 5, "weights": average})
    model.config.save_pretrained(tmp_path / "out")
    report = convert(tmp_path / "run", tmp_path / "out/model.safetensors", "--ema")
    assert (report["entries"], report["left_out"]) == (["model"], [])
    assert report["notes"] == ["The model has the averaged weights."]
    assert {each.dtype for each in load_file(tmp_path / "out/model.safetensors").values()} == {dtype}
    loaded, problems = type(model).from_pretrained(tmp_path / "out", output_loading_info=True, dtype=dtype)
    assert not any(problems.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert not logits(loaded).equal(logits(model))
    model.load_state_dict(average, strict=False)
    assert_same(logits(loaded), logits(model))


ADAPTERS = {
    "lora": LORA,
    "dora": LORA | {"use_dora": True},
    "saved modules": LORA | {"modules_to_save": ["ln_f", "lm_head"]},
    "biases": LORA | {"bias": "all"},
    "biases of a snapshot": LORA | {"bias": "all", "modules_to_save": ["ln_f"]},
    "embeddings": {"r": 2, "target_modules": ["wpe"]},
    "tokens": LORA | {"trainable_token_indices": {"wpe": [1, 3]}},
    "ia3": {"target_modules": ["c_attn", "c_fc"], "feedforward_modules": ["c_fc"]},
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_peft_loads_the_adapter_with_or_without_the_average(tmp_path, kind):
    peft = pytest.importorskip("peft")
    config = (peft.IA3Config if kind == "ia3" else peft.LoraConfig)(**ADAPTERS[kind])
    model = peft.get_peft_model(gpt2(), config, adapter_name="mine")
    model.load_state_dict(moved(model), strict=False)
    average = moved(model)
    optimizer = {} if "snapshot" in kind else {"optimizer": torch.optim.AdamW(model.parameters())}
    save(tmp_path / "run", model=model, ema={"weights": average}, **optimizer)
    config.save_pretrained(tmp_path / "out")
    for flags in ([], ["--ema"]):
        report = convert(tmp_path / "run", tmp_path / "out/adapter_model.safetensors", *flags)
        assert "of the base model" in report["left_out"][0]
        assert_same(logits(peft.PeftModel.from_pretrained(gpt2(), tmp_path / "out")), logits(model))
        model.load_state_dict(average, strict=False)
    if kind in ("lora", "dora", "ia3"):
        keys = peft.get_peft_model_state_dict(model, adapter_name="mine").keys()
        assert load_file(tmp_path / "out/adapter_model.safetensors").keys() == keys


def test_a_checkpoint_without_its_frozen_weights_says_so(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(gpt2(), config := peft.LoraConfig(**LORA))
    average = moved(model)
    trainer = {"frozen_weights": {key: "0" for key in model.state_dict() if key not in average}}
    save(tmp_path / "run", model=moved(model), ema={"weights": average}, trainer=trainer)
    report = convert(tmp_path / "run", tmp_path / "model.safetensors")
    assert ("save_frozen=False" in report["left_out"][0], "adapter_model" in report["notes"][0]) == (True, True)
    config.save_pretrained(tmp_path / "out")
    convert(tmp_path / "run", tmp_path / "out/adapter_model.safetensors", "--ema")
    model.load_state_dict(average, strict=False)
    assert_same(logits(peft.PeftModel.from_pretrained(gpt2(), tmp_path / "out")), logits(model))
    model.add_adapter("other", config)
    save(tmp_path / "two", model=model)
    assert "default, other" in refusal(tmp_path / "two", tmp_path / "adapter_model.safetensors")


def test_an_average_that_is_missing_foreign_or_unused(tmp_path):
    model, output = network(), tmp_path / "model.safetensors"
    save(tmp_path / "none", model=model)
    assert "no average" in refusal(tmp_path / "none", output, "--ema")
    assert "no LoRA" in refusal(tmp_path / "none", tmp_path / "adapter_model.safetensors")
    save(tmp_path / "other", model=model, ema={"shadow": moved(model)})
    assert "lacks shadow" in refusal(tmp_path / "other", output, "--ema")
    assert "--entry" in refusal(tmp_path / "other", output, "--ema", "--entry", "ema")
    save(tmp_path / "new", model=model, ema={"updates": 0, "weights": moved(model)})
    assert "no update yet" in convert(tmp_path / "new", output, "--ema")["notes"][0]
    assert load_file(output)["0.weight"].equal(model[0].weight)
