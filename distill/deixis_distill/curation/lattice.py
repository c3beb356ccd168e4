"""Quantizes embeddings to integer coordinates.

Within `RADIUS`, every product and sum in k-means is exact in float32, in any order. Clusters are therefore identical on
any device and with any number of threads or ranks. Rounding moves a point by about a thousandth of the radius.
"""

import numpy as np
import torch

from deixis_distill.curation.sampling import sample_uniform
from deixis_distill.curation.store import MappedRows, Rows

RADIUS = 2000
_SAMPLE_SIZE = 16384
# Points beyond twice the 99th percentile of distances are clipped, so that outliers cost the others no precision.
_CLIP_FACTOR, _CLIP_QUANTILE = 2, 0.99
# Points count as lying near a sphere if their norms have a lower coefficient of variation.
_MAX_NORM_VARIATION = 0.25


class Lattice:
    """A lazy int16 view of `vectors`, centered on their median and scaled to fit within `RADIUS`."""

    def __init__(self, vectors: Rows) -> None:
        sample = _sample_rows(vectors)
        self._vectors, center = vectors, np.median(sample, axis=0)
        distances = np.linalg.norm(sample - center, axis=1)
        extent = np.quantile(distances[distances > 0], _CLIP_QUANTILE, method="lower") if distances.any() else 1
        self._center, self._scale = torch.from_numpy(center), float(RADIUS / (_CLIP_FACTOR * extent))

    def __len__(self) -> int:
        return len(self._vectors)

    def __getitem__(self, selection: slice | np.ndarray) -> np.ndarray:
        vectors = torch.from_numpy(self._vectors[selection])
        points = torch.empty(vectors.shape, dtype=torch.int16)
        for chunk, output in zip(vectors.split(1024), points.split(1024)):
            offsets = chunk.double() - self._center
            output[:] = offsets.mul_((RADIUS / offsets.norm(dim=1, keepdim=True)).clamp(max=self._scale)).round_()
        return points.numpy()

    def dequantize_points(self, points: np.ndarray) -> np.ndarray:
        return points / self._scale + self._center.numpy()


def project_to_sphere(points_ND: torch.Tensor) -> torch.Tensor:
    exact_ND = points_ND.double()
    norms_N1 = exact_ND.square().sum(1, keepdim=True).sqrt().clamp(min=1)
    return (exact_ND * (RADIUS / _CLIP_FACTOR) / norms_N1).round().to(points_ND.dtype)


def normalize_rows(points: Rows) -> Rows:
    """Apply `project_to_sphere` lazily."""
    return MappedRows(points, lambda rows: project_to_sphere(torch.from_numpy(rows)).numpy())


def is_near_sphere(points: Rows) -> bool:
    norms = np.linalg.norm(_sample_rows(points), axis=1)
    return bool(norms.std() < _MAX_NORM_VARIATION * norms.mean())


def _sample_rows(rows: Rows) -> np.ndarray:
    return rows[sample_uniform(len(rows), _SAMPLE_SIZE, np.random.default_rng(0))].astype(np.float64)
