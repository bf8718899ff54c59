"""Making a checkpoint's model ready for use elsewhere: with its averaged weights, or as a peft adapter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.checkpointing.interop.adapters import ADAPTER_FILE, adapter_names, saved_key
from treadle.checkpointing.interop.source import Source
from treadle.checkpointing.state.parameters import some


def frozen_keys(source: Source) -> list[str]:
    """Return the keys of the weights that a trainer with `save_frozen=False` has left out of "model"."""
    trainer = source.state.get("trainer")
    trainer = trainer[0] if isinstance(trainer, list) and trainer else trainer  # A per-rank entry is a list.
    return list(trainer.get("frozen_weights") or ()) if isinstance(trainer, Mapping) else []


def lay_average_over(source: Source, path: str) -> None:
    """Replace each weight of "model" that has an average with that, in the weight's dtype."""
    model, ema = source.state["model"], source.state.get("ema")
    # An average that was converted from Cosmos is the weights themselves.
    average = ema.get("weights", ema) if isinstance(ema, Mapping) else None
    if not isinstance(ema, Mapping) or not isinstance(average, Mapping) or not average:
        raise ValueError(f"{path} has no average of the weights. Leave out --ema, or train with an EMA.")
    known = {*model, *frozen_keys(source)}
    if strays := [str(key) for key, value in average.items() if key not in known or not isinstance(value, Tensor)]:
        raise ValueError(f"The entry 'ema' of {path} is no average of its model, which lacks {some(strays)}.")
    if ema.get("updates") == 0:
        source.remarks.append("The average has had no update yet, so these are the model's own weights.")
        return
    source.state["model"] = model | {key: value.to(model.get(key, value).dtype) for key, value in average.items()}
    source.remarks.append("The model has the averaged weights.")


def keep_adapter(source: Source, path: str) -> None:
    """Cut "model" down to what `PeftModel.from_pretrained` needs beside the base model, under peft's own keys."""
    model = source.state["model"]
    adapters = adapter_names(model)
    if not adapters and any(".lora_" in key or ".ia3_l" in key for key in model):
        return  # It came from a file that peft wrote.
    if len(adapters) != 1:
        found = f"the adapters {some(adapters)}" if adapters else "no LoRA, DoRA or IA3 adapter"
        raise ValueError(f"{ADAPTER_FILE} holds one adapter, but {path} has {found}. Choose another name.")
    trained = _trained_keys(source.notes)
    # Some of the base model may train too. peft's own way is its biases, and those do no harm where they did not.
    keys = [
        key
        for key in model
        if adapter_names([key])
        or (key in trained if trained else key.endswith(".bias") and "original_module" not in key)
    ]
    source.state["model"] = {saved_key(key, adapters[0]): model[key] for key in keys}
    if len(keys) < len(model):
        source.left_out.append(f"{len(model) - len(keys)} tensors of the base model (peft loads that by itself)")


def _trained_keys(notes: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """Return the keys of the model's parameters that are in an optimizer and need a gradient."""
    return {
        name.removeprefix("model.")
        for each in notes.values()
        for group, frozen in zip(each.get("parameters", ()), map(set, each.get("frozen", ())), strict=False)
        for place, names in enumerate(group)
        for name in names
        if place not in frozen and name.startswith("model.")
    }
