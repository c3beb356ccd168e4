"""Balanced sampling: the budget is divided evenly among sibling clusters, from the top of the tree down."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from deixis_distill.curation.store import Rows, Shards, iter_labels, split_range, take_rows

# Above this population, `Generator.choice` may allocate over 1 GB of indices, so sampling is stratified.
_MAX_STRATUM_SIZE = 2**27


class ClusterTree:
    """A hierarchy of clusters, none of them empty. Level 0 clusters the points, and level i those of level i - 1.

    Args:
        labels: For each level, the cluster index of each item that it clusters. Only level 0 stays on disk.
        cluster_counts: The number of clusters at each level.
    """

    def __init__(self, labels: Sequence[Rows], cluster_counts: Sequence[int]) -> None:
        self.point_labels, self.cluster_counts = labels[0], cluster_counts
        self.parents = [level_labels[:] for level_labels in labels[1:]]

    def get_ancestors(self, level: int = -1) -> Rows:
        """Return each point's cluster index at `level`, lazily."""
        ancestors = np.arange(self.cluster_counts[0])
        for parents in self.parents[: level % len(self.cluster_counts)]:
            ancestors = parents[ancestors]
        return take_rows(ancestors, self.point_labels)

    def sum_sizes(self, leaf_sizes: np.ndarray) -> list[np.ndarray]:
        """Given a point count for each cluster of level 0, return the counts of every level's clusters."""
        sizes = [leaf_sizes]
        for parents in self.parents:
            sizes.append(np.bincount(parents, sizes[-1]).astype(np.int64))
        return sizes


def sample_uniform(population: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `max_count` distinct indices below `population`, in ascending order."""
    if population <= max_count:
        return np.arange(population)
    samples = []
    for stratum in split_range(population, _MAX_STRATUM_SIZE):
        count = stratum.stop * max_count // population - stratum.start * max_count // population
        indices = rng.choice(stratum.stop - stratum.start, count, replace=False, shuffle=False)
        samples.append(stratum.start + np.sort(indices))
    return np.concatenate(samples)


def select_lowest(chunks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], budgets: np.ndarray) -> np.ndarray:
    """Select the `budgets[label]` items with the lowest keys in each cluster, in memory proportional to the budgets.

    Args:
        chunks: Arrays of (indices, labels, keys), with ascending indices. The lower index wins a tie.
        budgets: The number of items to select from each cluster.

    Returns:
        The selected indices, in ascending order.
    """
    max_buffered, buffer = budgets.sum() * 3 // 2, list[Sequence[np.ndarray]]()
    key_limits = np.where(budgets > 0, np.inf, -np.inf)

    def prune_buffer() -> np.ndarray:
        indices, labels, keys = map(np.concatenate, zip(*buffer))
        buffer.clear()
        spare_capacity = budgets[labels] - _rank_within_groups(labels, keys)
        key_limits[labels[spare_capacity == 1]] = keys[spare_capacity == 1]
        buffer.append([column[spare_capacity > 0] for column in (indices, labels, keys)])
        return buffer[0][0]

    for indices, labels, keys in chunks:
        is_candidate = keys < key_limits[labels]
        buffer.append([column[is_candidate] for column in (indices, labels, keys)])
        if sum(len(columns[0]) for columns in buffer) > max_buffered:
            prune_buffer()
    return prune_buffer()


def _rank_within_groups(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each item's zero-based rank by key, among the items with the same label."""
    sizes, order = np.bincount(labels), np.lexsort((keys, labels))
    sorted_ranks = np.arange(len(labels))
    sorted_ranks -= np.repeat(sizes.cumsum() - sizes, sizes)
    ranks = np.empty_like(sorted_ranks)
    ranks[order] = sorted_ranks
    return ranks


def allocate_budgets(
    budgets: np.ndarray, parents: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Divide each parent's budget equally among its children, capped at their `sizes`, and return their budgets.

    `parents` holds each child's index into `budgets`. A remainder goes to random children with points to spare.
    """

    def sum_allocated(caps: np.ndarray) -> np.ndarray:
        return np.bincount(parents, np.minimum(caps[parents], sizes), len(budgets)).astype(np.int64)

    # A binary search, for all parents at once, for the largest cap per child that stays within the budget.
    caps = np.zeros_like(budgets)
    for bit in reversed(range(int(sizes.max()).bit_length())):
        caps += (sum_allocated(caps + (1 << bit)) <= budgets) << bit
    has_spare, remainders = sizes > caps[parents], budgets - sum_allocated(caps)
    gets_extra = _rank_within_groups(parents, rng.random(len(sizes)) - has_spare) < remainders[parents]
    return np.minimum(caps[parents], sizes) + (gets_extra & has_spare)


def sample_balanced(tree: ClusterTree, excluded: Shards | None, size: int, seed: int) -> np.ndarray:
    """Return the ascending indices of `size` distinct points. `excluded` holds indices in sorted one-column parts."""

    def iter_eligible() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for indices, labels in iter_labels(tree.point_labels):
            offsets = excluded.read_key_range(indices[0], indices[-1] + 1)[:, 0] - indices[0] if excluded else []
            yield np.delete(indices, offsets), np.delete(labels, offsets)

    rng, leaf_sizes = np.random.default_rng(seed), np.zeros(tree.cluster_counts[0], np.int64)
    for _, labels in iter_eligible():
        leaf_sizes += np.bincount(labels, minlength=len(leaf_sizes))
    sizes, budgets = tree.sum_sizes(leaf_sizes), np.array([size])
    for parents, level_sizes in reversed(list(zip([*tree.parents, np.zeros_like(sizes[-1])], sizes))):
        budgets = allocate_budgets(budgets, parents, level_sizes, rng)
    chunks = ((indices, labels, rng.random(len(indices), np.float32)) for indices, labels in iter_eligible())
    return select_lowest(chunks, budgets)
