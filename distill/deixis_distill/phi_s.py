"""PHI-S: a rotation and one scale factor that give every channel of a teacher's features unit variance."""

import math

import torch
from torch import Tensor, nn


class PhiS(nn.Module):
    """The transform `rotation @ (x - mean) / scale`. It is the identity until `fit_statistics` is called."""

    mean: Tensor
    rotation: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("rotation", torch.eye(width))
        self.register_buffer("scale", torch.ones(()))

    def fit_statistics(self, mean_C: Tensor, covariance_CC: Tensor) -> None:
        variances_C, eigenvectors_CC = torch.linalg.eigh(covariance_CC)
        self.mean.copy_(mean_C.float())
        self.scale.copy_(variances_C.clamp(min=0).mean().sqrt().clamp(min=1e-6).float())
        rotation_CC = _build_equalizing_rotation(variances_C.cpu()).to(eigenvectors_CC) @ eigenvectors_CC.T
        self.rotation.copy_(rotation_CC.float())

    def forward(self, x_TC: Tensor) -> Tensor:
        return (x_TC - self.mean) @ self.rotation.T / self.scale

    def fold_inverse(self, weight_CD: Tensor, bias_C: Tensor) -> tuple[Tensor, Tensor]:
        """Compose a linear layer that predicts standardized features with the inverse transform."""
        inverse_CC = self.scale * self.rotation.T
        return inverse_CC @ weight_CD, inverse_CC @ bias_C + self.mean


def _build_equalizing_rotation(variances_C: Tensor) -> Tensor:
    """Return an orthogonal matrix that maps uncorrelated channels with these variances to equal variances."""
    width = len(variances_C)
    if (matrix := build_hadamard(width)) is not None:
        return matrix / math.sqrt(width)
    # Without a Hadamard matrix, each Givens rotation of the largest and smallest channel makes one exactly average.
    rotation, variances = torch.eye(width, dtype=torch.float64), variances_C.double().clone()
    mean = float(variances.mean())
    for _ in range(width - 1):
        high, low = int(variances.argmax()), int(variances.argmin())
        if (gap := float(variances[high] - variances[low])) <= 1e-9 * abs(mean):
            break
        fraction = min(max((mean - float(variances[low])) / gap, 0), 1)
        cos, sin = math.sqrt(fraction), math.sqrt(1 - fraction)
        rotation[[high, low]] = rotation.new_tensor([[cos, sin], [-sin, cos]]) @ rotation[[high, low]]
        variances[low] += variances[high] - mean
        variances[high] = mean
    return rotation


def build_hadamard(order: int) -> Tensor | None:
    """Return a float64 Hadamard matrix from the Sylvester and Paley constructions, or None if they have none."""
    if order == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    sylvester = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64)
    if order % 2 == 0 and (half := build_hadamard(order // 2)) is not None:
        return torch.kron(sylvester, half)
    if order % 4 == 0 and _is_prime(order - 1):
        return _build_conference_matrix(order - 1, first_column=-1) + torch.eye(order)
    if order % 8 == 4 and _is_prime(order // 2 - 1):
        diagonal = torch.kron(torch.eye(order // 2, dtype=torch.float64), sylvester.new_tensor([[1, -1], [-1, -1]]))
        return torch.kron(_build_conference_matrix(order // 2 - 1, first_column=1), sylvester) + diagonal
    return None


def _build_conference_matrix(prime: int, first_column: int) -> Tensor:
    index = torch.arange(prime)
    quadratic_character = torch.full((prime,), -1.0, dtype=torch.float64).index_fill_(0, index**2 % prime, 1)
    matrix = torch.ones(prime + 1, prime + 1, dtype=torch.float64)
    matrix[1:, 0], matrix[1:, 1:] = first_column, quadratic_character[(index[:, None] - index) % prime]
    return matrix.fill_diagonal_(0)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
