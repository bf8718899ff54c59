"""The Fréchet distance between Gaussians fitted to two sets of embeddings, as in FID and FVD."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


class Gaussian:
    """The mean and covariance of embeddings that arrive in parts. Its memory depends only on their width.

    It keeps a matrix M whose product MᵀM is that of the rows [1, embedding]. Such a matrix can be swapped for the R
    of its QR decomposition, which has at most as many rows as columns. Sums of squares would lose half of the digits.
    """

    def __init__(self) -> None:
        self.count = 0
        self._blocks: list[Tensor] = []
        self._rows = 0

    def add(self, embeddings: Tensor) -> None:
        """Count (items, width) embeddings, from any device."""
        self.count += len(embeddings)
        self._append(F.pad(embeddings.cpu().double(), (1, 0), value=1.0))

    def merge(self, other: "Gaussian") -> None:
        self.count += other.count
        for block in other._blocks:
            self._append(block)

    def mean_and_root(self) -> tuple[Tensor, Tensor]:
        """Return the mean, and a matrix A for which AᵀA is the unbiased covariance. It needs two embeddings."""
        # The column of ones comes first, so R's first row holds the mean, and the other rows what is left around it.
        triangle = self._triangle()
        return triangle[0, 1:] / triangle[0, 0], triangle[1:, 1:] / math.sqrt(self.count - 1)

    def _append(self, block: Tensor) -> None:
        self._blocks.append(block)
        self._rows += len(block)
        if self._rows > 2 * block.shape[1]:
            self._blocks = [self._triangle()]
            self._rows = len(self._blocks[0])

    def _triangle(self) -> Tensor:
        triangle: Tensor = torch.linalg.qr(torch.cat(self._blocks), mode="r").R
        return triangle


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """Return ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 √(Σ₁Σ₂)), or NaN if an embedding was not finite."""
    (first_mean, first_root), (second_mean, second_root) = first.mean_and_root(), second.mean_and_root()
    product = first_root @ second_root.T
    if not product.isfinite().all():
        return math.nan
    trace_of_root = torch.linalg.matrix_norm(product, "nuc")  # Σ₁Σ₂'s eigenvalues are its squared singular values.
    squares = sum(part.square().sum() for part in (first_mean - second_mean, first_root, second_root))
    return max(0.0, float(squares - 2 * trace_of_root))
