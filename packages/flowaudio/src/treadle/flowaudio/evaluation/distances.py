"""Distances between generated and real sound, as published benchmarks define them."""

import torch
from torch import Tensor


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to two sets of embeddings, each [items >= 2, width].

    With A and B the centred sets over sqrt(items − 1), the trace of sqrt(AᵀA BᵀB) is the sum of the singular values
    of ABᵀ. That needs no matrix square root, so it stays accurate with fewer items than dimensions.
    """
    first, second = first.double(), second.double()
    # QR leaves each AᵀA as it is, and bounds the size of the product by the width.
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float((first.mean(0) - second.mean(0)).square().sum() + spread))


def paired_kl(real_logits: Tensor, generated_logits: Tensor) -> float:
    """Return the mean over pairs of KL(real ‖ generated), in nats, between softmaxes of [items, classes] logits."""
    real, generated = real_logits.double().log_softmax(1), generated_logits.double().log_softmax(1)
    return float((real.exp() * (real - generated)).sum(1).mean())


def inception_score(logits: Tensor) -> float:
    """Return exp(mean KL(p(class | item) ‖ p(class))) over the whole set: from 1 up to the number of classes."""
    log_p = logits.double().log_softmax(1)
    log_marginal = log_p.logsumexp(0).log_softmax(0)
    return float((log_p.exp() * (log_p - log_marginal)).sum(1).mean().exp())


def power_spectrogram(samples: Tensor, window: int, hop: int) -> Tensor:
    """Return [window/2 + 1, frames] power, frame i centred on sample i·hop. A full-scale sine has power 1."""
    hann = torch.hann_window(window, device=samples.device)
    spectrum = torch.stft(samples, window, hop, window=hann, pad_mode="constant", return_complex=True)
    return (spectrum.abs() * (2 / hann.sum())).square()


def log_spectral_distance(real: Tensor, generated: Tensor, sample_rate: int) -> float:
    """Return the RMS over frequency of the difference in dB, averaged over 64 ms frames, of two [samples] sounds.

    Power is floored at −100 dB, so that silence has a finite level.
    """
    window = round(0.064 * sample_rate)
    a, b = (10 * power_spectrogram(x, window, window // 4).clamp_min(1e-10).log10() for x in (real, generated))
    return float((a - b).square().mean(0).sqrt().mean())
