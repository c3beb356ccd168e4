"""Weighted kNN classification over a reference set that is streamed, and sharded across ranks.

Q queries, M reference rows, C channels, K neighbors. Memory does not depend on the size of the reference set.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.training import distributed

_NEIGHBOR_COUNT = 20
_VOTE_TEMPERATURE = 0.07
_MAX_SCORE_COUNT = 2**26


class KnnClassifier:
    """Keeps each query's nearest neighbors among the reference rows added so far, on the queries' device."""

    def __init__(self, queries_QC: Tensor) -> None:
        self._queries_QC = F.normalize(queries_QC)
        self._cosines_QK = queries_QC.new_full((len(queries_QC), _NEIGHBOR_COUNT), -torch.inf)
        self._labels_QK = torch.zeros_like(self._cosines_QK, dtype=torch.int64)

    def add_references(self, vectors_MC: Tensor, labels_M: Tensor) -> None:
        chunk_size = max(1, _MAX_SCORE_COUNT // len(self._queries_QC))
        for vectors, labels in zip(F.normalize(vectors_MC).split(chunk_size), labels_M.split(chunk_size)):
            cosines, indices = (self._queries_QC @ vectors.T).topk(min(_NEIGHBOR_COUNT, len(vectors)))
            self._merge_neighbors(cosines, labels[indices])

    def compute_votes(self, class_count: int) -> Tensor:
        """Merge the neighbors of all ranks, and return unnormalized vote totals (Q, class_count) on the CPU."""
        by_rank = distributed.gather_objects((self._cosines_QK.cpu(), self._labels_QK.cpu()))
        cosines_QK, labels_QK = _select_nearest(*zip(*by_rank))
        votes = cosines_QK.new_zeros(len(cosines_QK), class_count)
        return votes.scatter_add_(1, labels_QK, (cosines_QK / _VOTE_TEMPERATURE).exp())

    def _merge_neighbors(self, cosines: Tensor, labels: Tensor) -> None:
        self._cosines_QK, self._labels_QK = _select_nearest((self._cosines_QK, cosines), (self._labels_QK, labels))


def _select_nearest(cosines: tuple[Tensor, ...], labels: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    nearest = torch.cat(cosines, dim=1).topk(_NEIGHBOR_COUNT)
    return nearest.values, torch.cat(labels, dim=1).gather(1, nearest.indices)
