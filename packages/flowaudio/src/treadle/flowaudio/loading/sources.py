"""Finding a model's config and network weights, wherever they are kept."""

import dataclasses
import difflib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from treadle import checkpointing
from treadle.checkpointing import ModelCard
from treadle.flowaudio.loading import weight_files
from treadle.flowaudio.loading.cards import with_licence
from treadle.flowaudio.lora import merged_weights
from treadle.flowaudio.model_config import (
    PRESETS,
    CodecConfig,
    EncoderConfig,
    ModelConfig,
    network_settings,
    with_paths,
)
from treadle.flowaudio.networks.flow import FlowNetwork
from treadle.flowaudio.networks.flow_shape import NetworkShape
from treadle.trainloop.config import from_mapping, read_config

KIND = "flowaudio"  # What a model folder's config.json calls our models.
DEFAULT_PRESET = "large_44k_v2"


class FoundModel(NamedTuple):
    """What a source holds: a config, the flow network's weights, and where those came from."""

    config: ModelConfig
    weights: Mapping[str, Tensor]
    card: ModelCard


def read_model(source: str, *, ema: bool, revision: str | None) -> FoundModel:
    """Read a model from a path if there is one, and otherwise from the hub."""
    config, weights, card = _find(source, ema, revision)
    if not ema and not checkpointing.find_run(source):
        warnings.warn(f"{source} has only one set of weights. Only a run folder has raw ones too.", stacklevel=3)
    return FoundModel(config, weights, with_licence(card, config))


def network_of(config: ModelConfig, state: Mapping[str, Tensor], source: str) -> FlowNetwork:
    """Return the flow network that holds these weights. Its inputs are as wide as they say."""
    try:
        shape = NetworkShape(
            **network_settings(config),
            sample_rate=config.codec.sample_rate,
            latent_dim=state["latent_mean"].shape[-1],
            clip_dim=state["empty_clip_feat"].shape[-1],
            sync_dim=state["empty_sync_feat"].shape[-1],
            text_dim=state["empty_string_feat"].shape[-1],
            text_len=state["empty_string_feat"].shape[0],
        )
    except KeyError as error:
        raise ValueError(f"The weights of {source} lack the key {error}.") from None
    return FlowNetwork.from_state_dict(state, preset=shape)


def find_model_config(source: str) -> ModelConfig:
    """Return the config of the model that `source` names. For a preset, nothing is downloaded."""
    name = None if Path(source).expanduser().exists() else _preset_name(source)
    return PRESETS[name] if name else _find(source, ema=True, revision=None).config


def _find(source: str, ema: bool, revision: str | None) -> FoundModel:
    path = Path(source).expanduser()
    if revision is not None and source and path.exists():
        raise ValueError(f"{source} is a path here, and only a model on the hub has a revision. Leave it out.")
    if source and path.is_dir():
        return _from_folder(path, ema)
    if path.is_file():
        in_folder = path.name in ("config.json", "model.safetensors") and checkpointing.is_model_folder(path.parent)
        return _from_model_folder(path.parent) if in_folder else _from_mmaudio_file(path)
    if name := _preset_name(source):
        file = weight_files.download_file(weight_files.MMAUDIO, f"weights/mmaudio_{name}.pth", revision)
        return FoundModel(PRESETS[name], checkpointing.read_weights(file).tensors, _published_card(name))
    # A mistyped path inside a folder that exists is not sent to the hub.
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.exists():
        found = _from_model_folder(_download_folder(source, revision))
        return found._replace(card=dataclasses.replace(found.card, base_model=source))
    nearest = difflib.get_close_matches(source, PRESETS, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The presets are {', '.join(PRESETS)}."
    raise FileNotFoundError(f"There is no model {source!r}: it is not a file, a folder, a preset or a hub id. {hint}")


def _published_card(name: str) -> ModelCard:
    return ModelCard(base_model=weight_files.MMAUDIO, history=(f"MMAudio's published model {name}.",))


def _preset_name(source: str) -> str | None:
    return DEFAULT_PRESET if source == weight_files.MMAUDIO else source.lower() if source.lower() in PRESETS else None


def _from_folder(folder: Path, ema: bool) -> FoundModel:
    if checkpointing.is_model_folder(folder):
        return _from_model_folder(folder)
    if run := checkpointing.find_run(folder):
        return _from_run(run, folder, ema)
    files = sorted([*folder.glob("weights/mmaudio_*.pth"), *folder.glob("mmaudio_*.pth")])
    chosen = files if len(files) == 1 else [file for file in files if file.stem == f"mmaudio_{DEFAULT_PRESET}"]
    if chosen:
        return _from_mmaudio_file(chosen[0])
    if files:
        raise ValueError(f"{folder} holds several models. Name one of the files: {', '.join(map(str, files))}.")
    raise FileNotFoundError(f"{folder} is not a model folder, a run folder or a folder of MMAudio's weights.")


def _from_model_folder(folder: Path) -> FoundModel:
    config, weights = _folder_config(folder), checkpointing.read_model_weights(folder, kind=KIND)
    return FoundModel(config, weights, checkpointing.read_model_card(folder, kind=KIND))


def _folder_config(folder: Path) -> ModelConfig:
    def located(source: str) -> str:
        inside = source.startswith("./") or (folder / source).exists()
        return str(folder.absolute() / source) if inside else source

    return with_paths(from_mapping(ModelConfig, checkpointing.read_model_config(folder, kind=KIND)), located)


def _download_folder(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(**options: Any) -> Path:
        folder = Path(snapshot_download(repository, revision=revision, **options))

        def check_present(source: str) -> str:
            if source.startswith(str(folder)):
                Path(source).stat()
            return source

        # A download that was cut short leaves a snapshot with files missing.
        with_paths(_folder_config(folder), check_present)
        (folder / "model.safetensors").stat()
        return folder

    # Looking at the config first refuses another kind of repository before its weights are downloaded.
    checkpointing.read_model_config(weight_files.download_file(repository, "config.json", revision).parent, kind=KIND)
    return checkpointing.fetch_from_hub(repository, fetch)


def _from_run(run: Path, source: Path, ema: bool) -> FoundModel:
    if (weights := checkpointing.read_run_weights(source, ema=ema)) is None:
        return _from_model_folder(run / "model")
    settings = read_config(run / "config.yaml").get("model")
    if not isinstance(settings, dict) or "codec" not in settings:
        raise ValueError(f"{run} is not a flowaudio run.")
    card = checkpointing.read_model_card(run, kind=KIND)
    return FoundModel(from_mapping(ModelConfig, settings), merged_weights(weights), card)


def _from_mmaudio_file(file: Path) -> FoundModel:
    """Read a published network, or a final state, checkpoint or EMA snapshot of MMAudio's training."""
    keys = checkpointing.read_weights(file, meta=True).tensors
    prefix = next((start for start in ("", "weights.", "ema_model.") if f"{start}latent_mean" in keys), None)
    if prefix is None:
        raise ValueError(f"{file} does not hold a flow network. MMAudio's are the files weights/mmaudio_*.pth.")
    if any(key.startswith("ema.ema_models.") for key in keys):
        advice = "For the average that MMAudio evaluates, load the run's *_ema_final.pth."
        warnings.warn(f"{file} gives its raw weights, not its averages. {advice}", stacklevel=2)
    stored = checkpointing.read_weights(file, prefix=prefix).tensors
    state = {key.removeprefix(prefix): value for key, value in stored.items()}

    def count(blocks: str) -> int:
        return len({key.split(".")[1] for key in state if key.startswith(f"{blocks}.")})

    def beside(name: str) -> str | None:
        """Return a part's file if it is next to the network or where MMAudio keeps it. None means the hub's."""
        here = file.absolute().parent
        places = (folder / Path(name).name for folder in (here, here / "ext_weights", here.parent / "ext_weights"))
        return next((str(place) for place in places if place.exists()), None)

    try:
        width = len(state["clip_cond_proj.bias"])
        heads = width // len(state["joint_blocks.0.latent_block.attn.q_norm.weight"])
    except KeyError as error:
        raise ValueError(f"The weights of {file} lack the key {error}.") from None
    rate = 16_000 if state["latent_mean"].shape[-1] == 20 else 44_100
    vae, vocoder = beside(weight_files.VAE_FILES[rate][1]), beside(weight_files.VOCODER_FILES[rate][1])
    towers = EncoderConfig("clip", beside(weight_files.CLIP))
    config = dataclasses.replace(
        PRESETS[DEFAULT_PRESET],
        version=2 if "clip_input_proj.2.w1.weight" in state else 1,
        width=width,
        heads=heads,
        joint_blocks=count("joint_blocks"),
        fused_blocks=count("fused_blocks"),
        codec=CodecConfig("vae", rate, vae=vae, vocoder=vocoder),
        clip=towers,
        sync=EncoderConfig("synchformer", beside(weight_files.SYNCHFORMER_FILE[1])),
        text=towers,
    )
    name = file.stem.removeprefix("mmaudio_")
    return FoundModel(config, state, _published_card(name) if name in PRESETS else ModelCard.of_unknown_weights(file))
