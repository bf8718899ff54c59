"""Taking the prefixes of `torch.compile` and DDP out of keys for a save, and putting them back for a load."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

COMPILED = "_orig_mod"
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def plain_key(key: str, module: nn.Module | None = None) -> str:
    """Return a key without wrappers' names. It takes `module` to tell DDP's "module" from a layer of that name."""
    if COMPILED not in key and "module" not in key:
        return key
    kept = []
    for name in key.split("."):
        if name != COMPILED and not (name == "module" and isinstance(module, _PARALLEL)):
            kept.append(name)
        module = module._modules[name] if module is not None and name in module._modules else None
    return ".".join(kept)


def stored_name(path: str, module: nn.Module | None = None) -> str:
    """Return the stored key for a parameter's path, which also names wrappers that hide in state dicts."""
    key = plain_key(path, module)
    return key.replace("_checkpoint_wrapped_module.", "").replace("_fsdp_wrapped_module.", "")


def unwrap_module_state(state: Any, module: nn.Module) -> Any:
    if not isinstance(state, Mapping) or all(plain_key(key, module) == key for key in state):
        return state
    plain = OrderedDict((plain_key(key, module), value) for key, value in state.items())
    if hasattr(state, "_metadata"):
        vars(plain)["_metadata"] = {plain_key(key, module): value for key, value in state._metadata.items()}
    return plain


def rewrap_module_state(state: Any, current: Any, module: nn.Module) -> Any:
    """Give `state` the keys that `current`, the module's own state dict, has."""
    if not isinstance(state, Mapping) or not isinstance(current, Mapping):
        return state
    names = {plain_key(key, module): key for key in current}
    wrapped = OrderedDict((names.get(key, key), value) for key, value in state.items())
    # Layers read their version from here. Weights that came without one are taken to be of today's layout.
    stored, own = getattr(state, "_metadata", {}), getattr(current, "_metadata", {})
    vars(wrapped)["_metadata"] = {key: stored.get(plain_key(key, module), value) for key, value in own.items()}
    return wrapped


def unwrap_state(state: Any) -> Any:
    """Take `torch.compile`'s prefix out of the state of an object that is no module, such as an average of weights."""
    return _rename(state, None, lambda mapping, _: _compiled_keys(mapping))


def rewrap_state(state: Any, current: Any) -> Any:
    """Put that prefix back wherever `current`, the object's own state, has it."""
    return _rename(state, current, lambda _, own: {plain: key for key, plain in _compiled_keys(own).items()})


def _compiled_keys(mapping: Mapping[Any, Any]) -> dict[str, str]:
    """Return the plain form of each tensor's key that has the prefix, or nothing if two keys would then clash."""
    names = {
        key: plain_key(key)
        for key, value in mapping.items()
        if isinstance(key, str) and f"{COMPILED}." in key and isinstance(value, Tensor)
    }
    clashes = len({names.get(key, key) for key in mapping}) < len(mapping)
    return {} if clashes else names


def _rename(
    state: Any, current: Any, new_names: Callable[[Any, Any], dict[str, str]], parents: tuple[int, ...] = ()
) -> Any:
    if not isinstance(state, dict) or id(state) in parents:
        return state
    own = current if isinstance(current, Mapping) else {}
    names = new_names(state, own)
    renamed = copy.copy(state)
    renamed.clear()
    for key, value in state.items():
        renamed[names.get(key, key)] = _rename(value, own.get(key), new_names, (*parents, id(state)))
    return renamed
