import torch
from torch import Tensor, nn

from treadle.trainloop import Run, StepResult
from treadle.videotokenizer.evaluation.metrics import FileScores
from treadle.videotokenizer.losses.adversarial import discriminator_loss, generator_loss
from treadle.videotokenizer.losses.consistency import OverlappingWindows
from treadle.videotokenizer.losses.flow import FlowEstimator, FlowLoss
from treadle.videotokenizer.losses.masks import latent_mask, masked_mean, rms_loss
from treadle.videotokenizer.losses.perceptual import load_perceptual
from treadle.videotokenizer.networks.interface import Reconstruction
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.training.config import LossConfig
from treadle.videotokenizer.training.data import Batch

# The discriminator is a child of the tokenizer during training, so that it is saved and sharded with the rest.
DISCRIMINATOR = "discriminator"


class TokenizerObjective(nn.Module):
    """The step functions, with the frozen loss networks. Those are not in the model, so no checkpoint has them."""

    def __init__(self, config: LossConfig, flow_estimator: FlowEstimator | None = None) -> None:
        super().__init__()
        self.config = config
        needs_features = config.perceptual.first_step() is not None or config.gram.first_step() is not None
        self.perceptual = load_perceptual(config.backbone) if needs_features else None
        self.flow = FlowLoss(flow_estimator) if config.flow.first_step() is not None else None

    def tokenizer_step(self, model: Tokenizer, batch: Batch, run: Run) -> StepResult:
        """Return the weighted sum of the terms that are on at this step. Each is also reported alone, unweighted."""
        weights = {name: weight for name, each in self.config.weights().items() if (weight := each.at(run.step))}
        target, mask = batch["video"], batch["loss_mask"]
        video, terms = self._reconstruct(model, target, mask, windowed="consistency" in weights)
        if "colour" in weights:
            terms["colour"] = masked_mean((video - target).abs(), mask)
        if "rms" in weights:
            terms["rms"] = rms_loss(video, target, mask)
        if self.perceptual is not None and weights.keys() & {"perceptual", "gram"}:
            terms["perceptual"], terms["gram"] = self.perceptual(video, target, mask, gram="gram" in weights)
        if self.flow is not None and "flow" in weights:
            terms["flow"] = self.flow(video, target, mask)
        if "adversarial" in weights:
            terms["adversarial"] = generator_loss(model.get_submodule(DISCRIMINATOR), video, target, mask)
        terms = {name: term for name, term in terms.items() if name in weights}
        batch["reconstruction"] = video.detach()  # The discriminator's phase gets the same batch next.
        loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        return StepResult(loss, weight=mask.sum(), metrics={name: term.detach() for name, term in terms.items()})

    def discriminator_step(self, model: Tokenizer, batch: Batch) -> StepResult:
        mask = batch["loss_mask"]
        loss = discriminator_loss(model.get_submodule(DISCRIMINATOR), batch["reconstruction"], batch["video"], mask)
        return StepResult(loss, weight=mask.sum())

    def validation_step(self, model: Tokenizer, batch: Batch) -> StepResult:
        """Score one file on all its pixels. The loss is the masked L1, which no schedule changes."""
        target = batch["video"]
        scores = FileScores(None if self.perceptual is None else self.perceptual.distance)
        # Each file's size would be compiled anew, and use up the few variants that torch allows the training step.
        with torch.compiler.set_stance("force_eager"):
            output = model(target)
            scores.add(output.video[0], target[0])
        result = scores.result()
        loss = masked_mean((output.video - target).abs(), batch["loss_mask"])
        metrics = result | {f"psnr/{batch['name'][0]}": result["psnr"]}
        return StepResult(loss, weight=float(not batch["error"][0]), metrics=metrics, outputs=output)

    def _reconstruct(
        self, model: Tokenizer, target: Tensor, mask: Tensor, *, windowed: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the model, and return the reconstruction and the terms that need more than its pixels."""
        config, frames = self.config, target.shape[2]
        windows = None
        if windowed and frames > config.window_frames:
            windows = OverlappingWindows(frames, frames=config.window_frames, step=config.window_step)
            target, mask = windows.split(target), windows.split(mask)
        coarse = latent_mask(mask, space=model.config.spatial_compression, time=model.config.frames_per_token)
        output: Reconstruction = model(target, latent_mask=coarse)
        video = output.video.float()
        maps = {"kl": output.kl, "quantizer": output.quantizer_loss}
        terms = {name: masked_mean(values, coarse) for name, values in maps.items() if values is not None}
        if windows is None:
            return video, terms
        terms["consistency"] = windows.loss(video, mask, output.latents, coarse, model.config.frames_per_token)
        return windows.average(video), terms
