"""Hierarchical k-means with resampling. Each level clusters the centroids of the level below, without weights."""

import math
from collections.abc import Sequence

import numpy as np

from deixis_core.reporting.console import log_info
from deixis_distill.curation.clustering import Clusters, assign_points, cluster_points, fit_centroids
from deixis_distill.curation.config import TreeConfig
from deixis_distill.curation.lattice import is_near_sphere, normalize_rows
from deixis_distill.curation.sampling import ClusterTree, select_lowest
from deixis_distill.curation.store import Rows, Store, count_labels, iter_labels, split_labels, split_range, take_rows


def get_default_levels(point_count: int) -> list[int]:
    first = max(1, round(min(point_count / 4, 10 * math.sqrt(point_count))))
    top = max(1, min(first, round(math.sqrt(point_count) / 2)))
    return sorted({first, round(math.sqrt(first * top)), top}, reverse=True)


def build_tree(points: Rows, config: TreeConfig, store: Store) -> tuple[ClusterTree, Rows]:
    """Cluster lattice `points`, reusing the levels that `store` holds. Return the tree and its top centroids."""
    # In high dimensions, the mean of dissimilar points lies near the center and thus close to every point. Level by
    # level, such a centroid would absorb most of the pool. Spherical k-means has no central position.
    labels, cluster_counts, is_spherical = [], [], config.spherical and is_near_sphere(points)
    for level, count in enumerate(config.levels or get_default_levels(len(points)), 1):
        level_store = store / f"level-{level}"
        if not (level_store / "labels").has_rows(len(points)):
            count = min(count, len(points))
            default_size = 1 if level == 1 else round(len(points) / count / 2)
            resample_size = config.resample[level - 1] if config.resample else default_size
            level_config = config.model_copy(update={"spherical": is_spherical and level > 1})
            points = normalize_rows(points) if level_config.spherical else points
            _build_level(points, count, resample_size, level_config, level_store, [config.seed, level])
        (level_store / "work").remove_parts()
        points = (level_store / "centroids").open_parts()
        labels.append((level_store / "labels").open_parts())
        cluster_counts.append(len(points))
    return ClusterTree(labels, cluster_counts), points


def _build_level(
    points: Rows, count: int, resample_size: int, config: TreeConfig, store: Store, seed: Sequence[int]
) -> None:
    """Write the level's centroids and then its labels, without empty clusters."""
    log_info(f"Clustering {len(points):,} points into {count:,}.")
    clusters = cluster_points(points, count, config, store / "work", [*seed, 0])
    for index in range(1, config.rounds + 1) if resample_size > 1 else ():
        round_store = store / f"work/round-{index}"
        clusters = _resample_clusters(points, clusters, resample_size, config, round_store, [*seed, index])
    is_used = count_labels(clusters.labels, len(clusters.centroids)) > 0
    centroids = take_rows(clusters.centroids, np.flatnonzero(is_used))
    labels = take_rows(is_used.cumsum(dtype=np.int32) - 1, clusters.labels)
    (store / "centroids").map_parts(centroids.__getitem__, split_range(len(centroids)), "Saving centroids")
    (store / "labels").map_parts(labels.__getitem__, split_labels(labels), "Saving labels")


def _resample_clusters(
    points: Rows, clusters: Clusters, resample_size: int, config: TreeConfig, store: Store, seed: Sequence[int]
) -> Clusters:
    """Refit on the `resample_size` points nearest each centroid, which are spread more uniformly than all points."""
    count = len(clusters.centroids)
    chunks = ((indices, rows[:, 0], rows[:, 1]) for indices, rows in iter_labels(clusters.assignments))
    subset = take_rows(points, select_lowest(chunks, np.full(count, resample_size)))
    return assign_points(points, fit_centroids(subset, count, config, store, seed), store / "assigned")
