"""Each loss falls as the fault that it targets is removed, and sees nothing outside the mask."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from training_fixtures import clip

from treadle.trainloop import Run
from treadle.videotokenizer import Architecture, Tokenizer
from treadle.videotokenizer.losses.adversarial import PatchDiscriminator, discriminator_loss, generator_loss
from treadle.videotokenizer.losses.consistency import OverlappingWindows
from treadle.videotokenizer.losses.flow import FlowLoss, LucasKanade, _warp
from treadle.videotokenizer.losses.masks import latent_mask, masked_mean, rms_loss
from treadle.videotokenizer.losses.perceptual import VGG16Features, load_perceptual
from treadle.videotokenizer.training import ExpandLossMask, TrainConfig
from treadle.videotokenizer.training.config import LossConfig, LossWeight
from treadle.videotokenizer.training.objective import TokenizerObjective


def ones(video):
    return torch.ones_like(video[:, :1])


def blurred(video):
    return F.avg_pool3d(video, (1, 5, 5), 1, (0, 2, 2), count_include_pad=False)


def assert_falls_to_zero(loss, faulty, target):
    values = [float(loss(torch.lerp(target, faulty, fault), target, ones(target))) for fault in (1.0, 0.5, 0.2, 0.0)]
    assert all(a > b for a, b in pairwise(values)), values
    assert values[-1] == pytest.approx(0, abs=1e-6)


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    """Random weights in a folder laid out as timm's."""
    torch.manual_seed(0)
    weights = {k: v * 2.4 if v.ndim > 1 else v for k, v in VGG16Features().state_dict().items()}
    assert [int(key.split(".")[1]) for key in weights][::2] == [0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28]
    folder = tmp_path_factory.mktemp("vgg")
    save_file({**weights, "head.fc.bias": torch.zeros(1000)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"architecture": "vgg16"}')
    return load_perceptual(str(folder))


@pytest.fixture(scope="module")
def losses(vgg):
    torch.manual_seed(0)
    discriminator = PatchDiscriminator(channels=4, layers=2, video=True)
    return {
        "colour": lambda made, target, mask: masked_mean((made - target).abs(), mask),
        "rms": rms_loss,
        "perceptual": lambda *clips: vgg.to(clips[0].device)(*clips, gram=False)[0],
        "gram": lambda *clips: vgg.to(clips[0].device)(*clips, gram=True)[1],
        "flow": FlowLoss(),
        "adversarial": lambda *clips: generator_loss(discriminator.to(clips[0].device), *clips),
    }


@pytest.mark.parametrize("name", ["colour", "rms", "perceptual", "gram"])
def test_picture_losses_fall_as_blur_is_removed(losses, name, device):
    target = clip(frames=1).to(device)
    assert_falls_to_zero(losses[name], blurred(target), target)


@pytest.mark.parametrize("name", ["colour", "rms", "perceptual", "gram", "flow", "adversarial"])
def test_masked_pixels_have_no_effect_and_get_no_gradient(losses, name, device):
    target = clip(frames=2, size=(16, 32)).to(device)
    mask = ones(target)
    mask[..., 16:] = 0
    made = blurred(target).requires_grad_()
    loss = losses[name](made, target, mask)
    loss.backward()
    assert made.grad[..., :16].any() and not made.grad[..., 16:].any()
    with torch.no_grad():
        assert losses[name](made + 5 * (1 - mask), target, mask).item() == pytest.approx(loss.item(), rel=1e-5)
        assert losses[name](made, target, 0 * mask) == 0


def test_a_transformers_folder_serves_as_backbone(tmp_path):
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])).save_pretrained(tmp_path)
    loss, target = load_perceptual(str(tmp_path)), clip(frames=1)
    assert_falls_to_zero(lambda *clips: loss(*clips, gram=False)[0], blurred(target), target)


@pytest.mark.parametrize("source", ["./vgg", "~/no-such-vgg", "models/old/vgg"])
def test_a_missing_backbone_folder_is_not_taken_for_a_hub_id(source):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_perceptual(source)


def test_real_features_mind_blur_more_than_an_equal_change_of_brightness():
    loss, target = load_perceptual("microsoft/resnet-50"), clip(frames=1, size=(96, 160))
    for term in (0, 1):
        assert_falls_to_zero(lambda *clips, term=term: loss(*clips, gram=True)[term], blurred(target), target)
    brighter = target + (blurred(target) - target).square().mean().sqrt()
    assert loss.distance(blurred(target), target) > 2 * loss.distance(brighter, target)


def pan(pixels_per_frame):
    still = clip("city", 1, (96, 160))
    return torch.cat([still.roll(frame * pixels_per_frame, 4) for frame in range(3)], dim=2)


def test_the_default_estimator_finds_a_known_motion(device):
    frames = blurred(pan(3)).to(device)
    flow = LucasKanade()(frames[:, :, 0], frames[:, :, 1])[0, :, 16:-16, 16:-16]
    assert flow.flatten(1).median(1).values.tolist() == pytest.approx([3, 0], abs=0.4)


def test_warping_and_its_gradients_are_those_of_grid_sample():
    torch.manual_seed(0)
    image = torch.rand(2, 1, 5, 7, dtype=torch.float64, requires_grad=True)
    flow = (3 * torch.randn(2, 2, 5, 7, dtype=torch.float64)).requires_grad_()
    x, y = (torch.arange(7) + 0.5 + flow[:, 0]) / 7, (torch.arange(5)[:, None] + 0.5 + flow[:, 1]) / 5
    expected = F.grid_sample(image, 2 * torch.stack([x, y], dim=3) - 1, padding_mode="border", align_corners=False)
    ours, theirs = (
        (each, *torch.autograd.grad(each.square().sum(), (image, flow))) for each in (_warp(image, flow), expected)
    )
    torch.testing.assert_close(ours, theirs)
    assert _warp(image, flow * torch.nan).isnan().all()


def test_flow_loss_has_a_gradient_with_deterministic_kernels(device):
    made, target = pan(2).to(device).requires_grad_(), pan(4).to(device)
    torch.use_deterministic_algorithms(True)
    try:
        FlowLoss()(made, target, ones(target)).backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert 0 < made.grad.abs().sum() < torch.inf


def test_flow_loss_falls_as_the_speed_comes_right():
    values = [FlowLoss()(pan(speed), pan(4), ones(pan(4))) for speed in (-2, 0, 2, 4)]
    assert values[0] > values[1] > values[2] > values[3] == 0


def test_an_estimator_may_return_a_list_as_raft_does():
    loss = FlowLoss(lambda first, second: [torch.full_like(first[:, :2], torch.nan), LucasKanade()(first, second)])
    assert loss(pan(0), pan(4), ones(pan(4))) == FlowLoss()(pan(0), pan(4), ones(pan(4)))


def test_consistency_falls_as_windows_come_to_agree():
    video, windows = torch.cat([clip(frames=17), clip("city", 17)]), OverlappingWindows(17, frames=9, step=2)
    stacked = windows.split(video)
    torch.testing.assert_close(windows.average(stacked), video)
    # Latents that depend only on the frames that they code.
    latents = latent_mask(stacked, space=8, time=4)
    masks = ones(stacked), ones(latents)
    drift = torch.arange(windows.count).repeat_interleave(2).view(-1, 1, 1, 1, 1)

    def loss(pixel_drift, latent_drift, masks=masks):
        return windows.loss(stacked + pixel_drift * drift, masks[0], latents + latent_drift * drift, masks[1], 4).item()

    # OverlappingWindows whose latents line up are two apart, so they have drifted twice as far.
    assert [loss(0.1, 0.1), loss(0.1, 0), loss(0, 0)] == pytest.approx([0.3, 0.1, 0], abs=1e-6)
    assert loss(0.1, 0.1, [0 * mask for mask in masks]) == 0


def test_a_trained_discriminator_prefers_less_blur():
    torch.manual_seed(0)
    target, discriminator = clip("city", 2), PatchDiscriminator(channels=8, layers=2, video=True)
    optimizer, history = torch.optim.Adam(discriminator.parameters(), 3e-3), []
    for _ in range(40):
        optimizer.zero_grad()
        history.append(discriminator_loss(discriminator, blurred(target), target, ones(target)))
        history[-1].backward()
        optimizer.step()
    assert history[-1] < history[0] / 2
    values = [
        generator_loss(discriminator, torch.lerp(target, blurred(target), x), target, ones(target)) for x in (1, 0.5, 0)
    ]
    assert values[0] > values[1] > values[2]


@pytest.mark.parametrize(("bottleneck", "term"), [("vae", "kl"), ("vq", "quantizer"), ("lfq", "quantizer")])
def test_latent_losses_fall_as_stray_latents_return_and_honour_the_mask(bottleneck, term):
    torch.manual_seed(0)
    model = Tokenizer(Architecture(channels=4, bottleneck=bottleneck, latent_channels=4, codebook_size=64))
    objective, video = TokenizerObjective(LossConfig()), clip()

    def value(stray, mask):
        def push(module, inputs, latents):
            latents[:, :, :, 3:, :4] += stray  # The right half.

        with torch.no_grad(), model.quant_conv.register_forward_hook(push):
            return objective.tokenizer_step(model, {"video": video, "loss_mask": mask}, Run(model)).metrics[term]

    assert value(8, ones(video)) > value(4, ones(video)) > value(0, ones(video))
    left = ones(video)
    left[..., 24:] = 0
    assert value(8, left) == value(0, left)


def test_the_total_counts_each_term_once_at_its_scheduled_weight():
    settings = (
        "losses.colour.weight=2",
        "losses.colour.later={20: 0.5}",
        "losses.flow.weight=3",
        "losses.flow.start=10",
    )
    objective = TokenizerObjective(TrainConfig.from_arguments(*settings).losses)
    model, video = Tokenizer(Architecture(channels=4)), clip()
    for step, weights in ((9, {"colour": 2}), (10, {"colour": 2, "flow": 3}), (20, {"colour": 0.5, "flow": 3})):
        run = Run(model)
        run.step = step
        with torch.no_grad():
            result = objective.tokenizer_step(model, {"video": video, "loss_mask": ones(video)}, run)
        assert result.metrics.keys() == {"rms", *weights}
        assert result.loss == pytest.approx(
            result.metrics["rms"] + sum(w * result.metrics[k] for k, w in weights.items())
        )
    assert (LossWeight().first_step(), LossWeight(0, later={7: 1}).first_step()) == (None, 7)


@pytest.mark.parametrize("frames", [(), (2,)])
def test_the_mask_expands_within_each_frame_but_not_into_padding(frames, device):
    mask = torch.zeros(1, 1, *frames, 9, 9, device=device)
    valid, expected = torch.ones_like(mask), torch.zeros_like(mask)
    valid[..., 7:] = 0
    mask.view(-1, 9, 9)[0, 4, 6] = 1
    expected.view(-1, 9, 9)[0, 2:7, 4:7] = 1
    batch = {"loss_mask": mask, "valid": valid}
    ExpandLossMask(5).on_batch(None, batch)
    assert torch.equal(batch["loss_mask"], expected)
