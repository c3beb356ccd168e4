"""Computes one level of clusters, over points that need not fit in memory, on any number of ranks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deixis_core.reporting.console import show_progress
from deixis_core.training import distributed
from deixis_distill.curation import kmeans
from deixis_distill.curation.config import TreeConfig
from deixis_distill.curation.sampling import sample_uniform
from deixis_distill.curation.store import MappedRows, Rows, Store, split_labels, split_range, take_rows

# k-means++ reads its points once per centroid. Beyond either limit, two-stage k-means is faster.
_MAX_SEEDING_READS = 2e9
_MAX_SINGLE_STAGE_CLUSTERS = 4096
_REFINEMENT_ITERATIONS = 3


class Clusters(NamedTuple):
    centroids: Rows
    assignments: Rows
    """Integer rows of (cluster index, squared distance to its centroid), one for each point."""

    @property
    def labels(self) -> Rows:
        return MappedRows(self.assignments, lambda rows: rows[:, 0])


def cluster_points(points: Rows, count: int, config: TreeConfig, store: Store, seed: Sequence[int]) -> Clusters:
    """Cluster lattice `points` into at most `count` clusters. Intermediate results in `store` allow resuming."""
    if count > config.refine_up_to:
        return _TwoStageKMeans(points, count, config, store, seed).assign_within_groups()
    return assign_points(points, fit_centroids(points, count, config, store, seed), store / "assigned")


def fit_centroids(points: Rows, count: int, config: TreeConfig, store: Store, seed: Sequence[int]) -> np.ndarray:
    """Return at most `count` int16 centroids, fitted on a uniform subset of `points`."""
    seeding_reads = count * min(len(points), kmeans.count_seeding_points(count)) * points[:1].shape[1]
    if count <= _MAX_SINGLE_STAGE_CLUSTERS and seeding_reads <= _MAX_SEEDING_READS:
        return (store / "seeded").compute_once(partial(_fit_on_subset, points, count, config, [*seed, 0]))
    subset = _sample_subset(points, count, config, np.random.default_rng([*seed, 1]))
    centroids = _TwoStageKMeans(subset, count, config, store, seed).centroids[:]
    for index in range(_REFINEMENT_ITERATIONS):
        centroids = (store / f"refined-{index}").compute_once(partial(_refine_centroids, subset, centroids, config))
    return centroids


def assign_points(points: Rows, centroids: np.ndarray, store: Store) -> Clusters:
    assign_chunk = partial(_assign_chunk, points, kmeans.to_tensor(centroids))
    return Clusters(centroids, store.map_parts(assign_chunk, split_range(len(points)), "Assigning"))


def _assign_chunk(points: Rows, centroids: Tensor, chunk: slice) -> np.ndarray:
    columns = kmeans.find_nearest(kmeans.to_tensor(points[chunk]), centroids)
    return np.stack([column.int().cpu().numpy() for column in columns], axis=1)


def _sample_subset(points: Rows, count: int, config: TreeConfig, rng: np.random.Generator) -> Rows:
    subset_size = max(count * config.fit_per_cluster, kmeans.count_seeding_points(1))
    return take_rows(points, sample_uniform(len(points), subset_size, rng))


def _fit_on_subset(points: Rows, count: int, config: TreeConfig, seed: Sequence[int]) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return kmeans.fit_kmeans(_sample_subset(points, count, config, rng)[:], count, rng, config.spherical)


def _refine_centroids(points: Rows, centroids: np.ndarray, config: TreeConfig) -> np.ndarray:
    """Run one Lloyd iteration, with the points sharded across ranks."""
    step, chunks = kmeans.LloydStep(kmeans.to_tensor(centroids)), distributed.get_local_shard(split_range(len(points)))
    with show_progress("Refining", len(chunks), visible=len(chunks) > 1) as advance:
        for chunk in chunks:
            step.add_points(kmeans.to_tensor(points[chunk]))
            advance()
    step.sums_KD, step.counts_K = map(distributed.all_reduce_sum, (step.sums_KD, step.counts_K))
    return step.compute_centroids(config.spherical).short().cpu().numpy()


class _TwoStageKMeans:
    """Finds about sqrt(count) coarse groups. One rank then splits each, into a number proportional to its inertia."""

    def __init__(self, points: Rows, count: int, config: TreeConfig, store: Store, seed: Sequence[int]) -> None:
        self._points, self._store = points, store
        coarse = (store / "coarse").compute_once(partial(_fit_on_subset, points, math.isqrt(count), config, [*seed, 2]))
        groups, inertia = assign_points(points, coarse, store / "grouped"), np.zeros(len(coarse))
        for chunk in split_labels(points):
            labels, distances = groups.assignments[chunk].T
            inertia += np.bincount(labels, distances + 1.0, len(coarse))
        self._members, self._groups = (store / "members").sort_by_label(groups.labels), np.flatnonzero(inertia)
        cumulative_counts = np.rint(inertia[self._groups].cumsum() / inertia.sum() * (count - len(self._groups)))
        cluster_counts = 1 + np.diff(cumulative_counts, prepend=0).astype(int)

        def split_group(index: int) -> np.ndarray:
            group_points = take_rows(points, self._read_members(index))
            return _fit_on_subset(group_points, cluster_counts[index], config, [*seed, 3, index])

        self.centroids = (store / "split").map_parts(split_group, range(len(self._groups)), "Splitting")

    def assign_within_groups(self) -> Clusters:
        """Assign each point to the nearest centroid of its own group."""

        def assign_group(index: int) -> np.ndarray:
            members, (start, stop) = self._read_members(index), self.centroids.starts[index : index + 2]
            points, centroids = take_rows(self._points, members), kmeans.to_tensor(self.centroids[start:stop])
            assignments = np.concatenate([_assign_chunk(points, centroids, x) for x in split_range(len(members))])
            return np.column_stack([members, assignments[:, 0] + start, assignments[:, 1]])

        def merge_chunk(chunk: slice) -> np.ndarray:
            return by_group.read_key_range(chunk.start, chunk.stop)[:, 1:].astype(np.int32)

        by_group = (self._store / "by-group").map_parts(assign_group, range(len(self._groups)), "Assigning")
        assignments = (self._store / "merged").map_parts(merge_chunk, split_labels(self._points), "Merging")
        return Clusters(self.centroids, assignments)

    def _read_members(self, index: int) -> np.ndarray:
        group = int(self._groups[index])
        return self._members.read_key_range(group, group + 1)[:, 1]
