"""The step, the data mix and the ready configs, without a run."""

import collections
from contextlib import ExitStack

import pytest
import torch
from flowaudio_train_media import QUICK, write_media
from torch.testing import assert_close
from torch.utils.data import default_collate

from treadle.checkpointing import Checkpointer
from treadle.flowaudio import FlowNetwork, NetworkShape
from treadle.flowaudio.data.dataset import DatasetOpener
from treadle.flowaudio.model_config import PRESETS
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.training.config import ObjectiveConfig, TrainConfig
from treadle.flowaudio.training.data import ValidationDataset, hold_out, latent_statistics, load_data
from treadle.flowaudio.training.objective import FlowObjective
from treadle.flowaudio.training.recipe import build_trainer
from treadle.flowaudio.training.start import build_network
from treadle.trainloop import Loader, Ranks, RunFolder


class Watched(FlowNetwork):
    """Remembers what it was called with, and predicts no motion."""

    def forward(self, latent, t, **conditions):
        self.seen = {"latent": latent, "t": t, **conditions}
        return torch.zeros_like(latent)


def watched_step(objective, items=20_000, *, exist=True, std=0.0, device="cpu"):
    network = Watched(NetworkShape(1, 16_000, 2, 4, 1, 1, 0, 1, 1, 1, 1)).to(device)
    network.latent_mean.fill_(3.0)
    network.latent_std.fill_(2.0)
    batch = {"mean": torch.full((items, 1, 2), 7.0), "std": torch.full((items, 1, 2), std)}
    batch |= {name: torch.ones(items, 1, 1) for name in ("clip", "sync", "text")}
    batch |= {name: torch.full((items,), exist) for name in ("video_exist", "text_exist")}
    batch = {name: x.to(device) for name, x in batch.items()}
    before = {name: x.clone() for name, x in batch.items()}
    torch.manual_seed(0)
    result = objective.train_step(network, batch)
    assert_close(batch, before, atol=0, rtol=0)
    return result, network.seen


def test_conditions_are_dropped_independently_and_never_invented(device):
    objective = FlowObjective(ObjectiveConfig(drop_video=0.2, drop_text=0.4), 0.0)
    _, seen = watched_step(objective, device=device)
    video, text = ~seen["video_exist"], ~seen["text_exist"]
    assert [float(x.float().mean()) for x in (video, text, video & text)] == pytest.approx([0.2, 0.4, 0.08], abs=0.01)
    _, seen = watched_step(objective, 100, exist=False, device=device)
    assert not seen["video_exist"].any() and not seen["text_exist"].any()


def test_times_are_logit_normal():
    logits = watched_step(FlowObjective(ObjectiveConfig(t_mean=-0.5, t_std=1.5), 0.0))[1]["t"].logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((-0.5, 1.5), abs=0.03)


def test_latents_are_sampled_and_normalised_and_the_path_ends_at_min_sigma():
    # Normalised data is N(2, 1.5²). At t = 1 the path adds 0.5 of the noise, and the velocity takes off the other 0.5.
    result, seen = watched_step(FlowObjective(ObjectiveConfig(t_mean=30.0), 0.5), std=3.0)
    assert (float(seen["latent"].mean()), float(seen["latent"].var())) == pytest.approx((2, 1.5**2 + 0.25), abs=0.05)
    assert float(result.loss) == pytest.approx(2**2 + 1.5**2 + 0.25, abs=0.1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objective")
    write_media(folder / "media", videos=3, sounds=5)
    write_media(folder / "more", videos=0, sounds=2)
    return folder


def loaded(folder, *settings):
    config = TrainConfig.from_arguments(*QUICK, f"data={folder / 'media'}", f"run_dir={folder / 'run'}", *settings)
    parts = FrozenParts.from_config(config.model)
    return (
        config,
        parts,
        load_data(config, DatasetOpener(config.model, parts, Ranks("cpu"), folder / "cache", ExitStack())),
    )


def test_sets_are_mixed_by_weight_with_masks_for_what_they_lack(folder):
    (folder / "more" / "sound0.txt").unlink()
    (folder / "more" / "sound1.txt").unlink()
    config, _, data = loaded(folder, "video_weight=4", f"more_data=[{{path: {folder / 'more'}, weight: 2}}]")
    loader, kinds = Loader(data.mix(config.global_batch), 4, shuffle=True), collections.Counter()
    for batch in loader:
        kinds.update(zip(batch["video_exist"].tolist(), batch["text_exist"].tolist(), strict=True))
    # After one of each kind is held out: 2 videos × 4, 4 sounds × 1, and 2 uncaptioned sounds × 2.
    assert {kind: count / kinds.total() for kind, count in kinds.items()} == {
        (True, True): 0.5,
        (False, True): 0.25,
        (False, False): 0.25,
    }


def test_held_out_files_are_not_trained_on_and_a_lone_video_is(folder):
    _, _, data = loaded(folder)
    held = {item.source for item in data.held_out.items()}
    assert sorted(item.has_video for item in data.held_out.items()) == [False, True]
    assert not held & {item.source for clips in data.sets for item in clips.items()}
    training, held_out = hold_out(data.held_out.only(range(6)), 0.5)
    assert [item.source for item in training.items() if item.has_video] == ["video0.mkv"]
    assert len(held_out) == 2


def test_the_network_normalises_its_training_latents(folder):
    config, parts, data = loaded(folder, "video_weight=3")
    clips = [clips[index] for clips in data.sets for index in range(len(clips))]
    latents = torch.cat([clip["mean"] for clip in clips for _ in range(3 if clip["video_exist"] else 1)])
    assert_close(latent_statistics(data.sets, data.shares), (latents.mean(0), latents.std(0, correction=0)))
    normalised = build_network(config, parts, data, None).normalize(latents[None])[0]
    assert_close(normalised.mean(0), torch.zeros(8))
    # Half whitened: each channel's variance is its old deviation, over the mean of those.
    assert_close(normalised.var(0, correction=0), latents.std(0) / latents.std(0).mean())


@pytest.mark.parametrize("version", [1, 2])
def test_a_new_network_s_input_projection_carries_each_latent(folder, version):
    def unexplained(init):
        config, parts, data = loaded(folder, f"init={init}", f"model.version={version}", "model.width=32")
        latents = torch.randn(1, 1000, 8, generator=torch.Generator().manual_seed(0))
        projected = build_network(config, parts, data, None).audio_input_proj(latents)[0].detach()
        fit = torch.linalg.lstsq(projected, latents[0], driver="gelsd").solution
        return float((projected @ fit - latents[0]).var())

    assert unexplained("pass_through") < 0.15 < 0.8 < unexplained("random")


def test_the_validation_loss_depends_on_the_weights_alone(folder):
    config, parts, data = loaded(folder)
    network = build_network(config, parts, data, None)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    clips = ValidationDataset(data.held_out, config.objective)
    losses = []
    for config.seed, batch_size in [(0, 64), (1, 22)]:
        trainer = build_trainer(config, network, [], RunFolder(config, Checkpointer))
        losses.append(trainer.validate(Loader(clips, batch_size))["val/loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    logits = default_collate([clips[index] for index in range(len(clips))])["t"].logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((0, 1), abs=0.08)


@pytest.mark.parametrize("name", PRESETS)
def test_each_published_model_has_its_recipe(name):
    config = TrainConfig.from_arguments(name)
    assert config.model == PRESETS[name]
    assert (config.steps, config.global_batch, config.optimizer.lr) == (300_000, 512, 1e-4)
    assert [step - config.optimizer.warmup for step in config.optimizer.milestones] == [240_000, 270_000]
