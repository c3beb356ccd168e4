"""k-means on lattice points that fit on one device. N points, K centroids, D dimensions."""

import math

import numpy as np
import torch
from torch import Tensor

from deixis_core.device import get_default_device
from deixis_core.nn.layers.linear import compute_matmul
from deixis_distill.curation.lattice import project_to_sphere
from deixis_distill.curation.sampling import sample_uniform

_MAX_ITERATIONS = 50
_MIN_RELATIVE_IMPROVEMENT = 2e-4
_SEEDING_POINTS_PER_CLUSTER, _MIN_SEEDING_POINTS = 32, 4096
# The points and centroids in one tile of the score matrix: small enough for a CPU's cache, or saturating a GPU.
_CPU_TILE, _GPU_TILE = (1024, 4096), (8192, 32768)


def to_tensor(points: np.ndarray) -> Tensor:
    # Exact sums need float64, which MPS lacks.
    device = get_default_device()
    return torch.from_numpy(points).to(device if device.type == "cuda" else "cpu").float()


def find_nearest(points_ND: Tensor, centroids_KD: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each point's nearest centroid (the lowest in a tie) and its squared distance, both (N,)."""
    rows, columns = _GPU_TILE if points_ND.is_cuda else _CPU_TILE
    rows *= max(1, min(columns // len(centroids_KD), 8))
    offsets_K = centroids_KD.square().sum(1) / -2
    labels_N = points_ND.new_zeros(len(points_ND), dtype=torch.int64)
    best_N = points_ND.new_full((len(points_ND),), -torch.inf)
    for start in range(0, len(centroids_KD), columns):
        tile = slice(start, start + columns)
        for points, labels, best in zip(points_ND.split(rows), labels_N.split(rows), best_N.split(rows)):
            scores, indices = _find_best_scores(points, centroids_KD[tile], offsets_K[tile])
            torch.where(scores > best, indices + start, labels, out=labels)
            torch.maximum(scores, best, out=best)
    return labels_N, torch.einsum("nd,nd->n", points_ND, points_ND) - 2 * best_N


def _find_best_scores(points_ND: Tensor, centroids_KD: Tensor, offsets_K: Tensor) -> tuple[Tensor, Tensor]:
    if points_ND.is_cuda:
        # float16 represents lattice coordinates exactly.
        return torch.mm(points_ND.half(), centroids_KD.half().T, out_dtype=torch.float32).add_(offsets_K).max(1)
    scores_NK = compute_matmul(points_ND, centroids_KD, offsets_K)
    # NumPy's argmax is vectorized, and several times as fast as torch's.
    indices_N = torch.from_numpy(scores_NK.numpy().argmax(1))
    return scores_NK.gather(1, indices_N[:, None])[:, 0], indices_N


class LloydStep:
    """One Lloyd iteration, accumulated over chunks of points."""

    def __init__(self, centroids_KD: Tensor) -> None:
        self._centroids_KD = centroids_KD
        self.sums_KD = torch.zeros_like(centroids_KD, dtype=torch.float64)
        self.counts_K = self.sums_KD.new_zeros(len(centroids_KD))

    def add_points(self, points_ND: Tensor) -> float:
        """Add points to the sums of their clusters, and return their inertia."""
        labels_N, distances_N = find_nearest(points_ND, self._centroids_KD)
        for points, labels in zip(points_ND.split(8192), labels_N.split(8192)):
            self.sums_KD.index_add_(0, labels, points.double())
        self.counts_K += torch.bincount(labels_N, minlength=len(self.counts_K))
        return float(distances_N.sum(dtype=torch.float64))

    def compute_centroids(self, spherical: bool) -> Tensor:
        """Return the rounded cluster means. An empty cluster keeps its centroid."""
        counts_K1 = self.counts_K[:, None]
        means_KD = (self.sums_KD / counts_K1).round().float()
        return torch.where(counts_K1 > 0, project_to_sphere(means_KD) if spherical else means_KD, self._centroids_KD)


def fit_kmeans(points: np.ndarray, cluster_count: int, rng: np.random.Generator, spherical: bool = False) -> np.ndarray:
    """Return int16 centroids (K, D). K is less than `cluster_count` only if there are fewer distinct points."""
    points_ND, previous_inertia = to_tensor(points), math.inf
    seeding_indices = sample_uniform(len(points), count_seeding_points(cluster_count), rng)
    centroids_KD = _initialize_centroids(points_ND[seeding_indices], cluster_count, rng)
    for _ in range(_MAX_ITERATIONS):
        inertia = (step := LloydStep(centroids_KD)).add_points(points_ND)
        centroids_KD = step.compute_centroids(spherical)
        if inertia >= previous_inertia * (1 - _MIN_RELATIVE_IMPROVEMENT):
            break
        previous_inertia = inertia
    return centroids_KD.short().cpu().numpy()


def count_seeding_points(cluster_count: int) -> int:
    return max(_MIN_SEEDING_POINTS, _SEEDING_POINTS_PER_CLUSTER * cluster_count)


def _initialize_centroids(points_ND: Tensor, cluster_count: int, rng: np.random.Generator) -> Tensor:
    """Greedy k-means++: sample candidates by squared distance, and keep the one that minimizes the inertia."""
    norms_N = points_ND.square().sum(1)

    def compute_distances(candidates: Tensor) -> Tensor:
        return torch.addmm(norms_N, points_ND[candidates], points_ND.T, alpha=-2).add_(norms_N[candidates, None])

    random_values = torch.from_numpy(rng.random((cluster_count, 2 + int(math.log(cluster_count))))).to(points_ND.device)
    seeds = [(random_values[0, :1] * len(points_ND)).long()]
    closest_N = compute_distances(seeds[0])[0]
    for values in random_values[1:]:
        cumulative_N = closest_N.cumsum(0, dtype=torch.float64)
        if cumulative_N[-1] == 0:
            break
        candidates = torch.searchsorted(cumulative_N, values * cumulative_N[-1], right=True)
        candidate_distances = compute_distances(candidates).clamp_(max=closest_N)
        best = candidate_distances.sum(1, dtype=torch.float64).argmin(0, keepdim=True)
        seeds.append(candidates[best])
        closest_N = candidate_distances[best][0]
    return points_ND[torch.cat(seeds)]
