"""Finds near-duplicate images by the cosine of their embeddings."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.nn.layers.linear import compute_matmul
from deixis_distill.curation.kmeans import to_tensor
from deixis_distill.curation.sampling import ClusterTree
from deixis_distill.curation.store import Rows, Shards, Store, split_range

_MAX_MEAN_GROUP_SIZE = 8192
_MAX_PART_COUNT = 1024
_BATCH_SIZE = 2048
# A point is compared with at most this many earlier ones, so that one huge cluster does not take quadratic time.
_MAX_COMPARISONS = 32768
_COSINE_TOLERANCE = 1e-6


def get_search_groups(tree: ClusterTree) -> tuple[Rows, int]:
    """Return each point's search group and the group count: the highest level whose clusters are cheap to search."""
    point_count = len(tree.point_labels)
    if point_count <= _MAX_MEAN_GROUP_SIZE:
        return np.zeros(point_count, np.int32), 1
    level = max(0, sum(point_count / count <= _MAX_MEAN_GROUP_SIZE for count in tree.cluster_counts) - 1)
    return tree.get_ancestors(level), tree.cluster_counts[level]


def find_duplicates(vectors: Rows, tree: ClusterTree, min_cosine: float, store: Store) -> Shards:
    """Return the indices of points that are close to an earlier point of their group, in sorted one-column parts."""

    def search_groups(groups: slice) -> np.ndarray:
        labels, indices = members.read_key_range(groups.start, groups.stop).T
        by_group = np.split(indices, np.flatnonzero(np.diff(labels)) + 1)
        return np.sort(np.concatenate([_search_group(vectors, group, min_cosine) for group in by_group]))[:, None]

    labels, group_count = get_search_groups(tree)
    members = (store / "members").sort_by_label(labels)
    parts = split_range(group_count, math.ceil(group_count / _MAX_PART_COUNT))
    return (store / f"cosine-{min_cosine}").map_parts(search_groups, parts, "Finding near-duplicates")


def _search_group(vectors: Rows, indices: np.ndarray, min_cosine: float) -> np.ndarray:
    originals, duplicates = normalize_vectors(vectors[:0]), []
    for chunk in split_range(len(indices), _BATCH_SIZE):
        units = normalize_vectors(vectors[indices[chunk]])
        is_duplicate = (compute_matmul(units, units) >= min_cosine - _COSINE_TOLERANCE).tril(-1).any(1)
        is_duplicate |= has_neighbor(units, originals, min_cosine)
        originals = torch.cat([originals, units[~is_duplicate]])[-_MAX_COMPARISONS:]
        duplicates.append(indices[chunk][is_duplicate.cpu().numpy()])
    return np.concatenate(duplicates)


def normalize_vectors(vectors: np.ndarray) -> Tensor:
    return F.normalize(to_tensor(vectors))


def has_neighbor(units_ND: Tensor, references_MD: Tensor, min_cosine: float) -> Tensor:
    """Return whether each unit vector has at least `min_cosine` with some reference vector, with shape (N,)."""
    is_close_N = units_ND.new_zeros(len(units_ND), dtype=torch.bool)
    for chunk in split_range(len(references_MD), _BATCH_SIZE):
        is_close_N |= compute_matmul(units_ND, references_MD[chunk]).amax(1) >= min_cosine - _COSINE_TOLERANCE
    return is_close_N
