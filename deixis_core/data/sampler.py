"""The shuffled order of a weighted mixture of datasets, as a pure function of the seed and the position.

Memory does not grow with the number of items, and items that are stored together are visited close together.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

# Datasets are interleaved within segments of about this many positions.
_SEGMENT_SIZE = 4096


@dataclass(frozen=True, eq=False)
class StorageBlocks:
    """The sizes of a dataset's shards or row groups, of which `window` at a time are shuffled together."""

    sizes: np.ndarray
    window: int = 1

    @classmethod
    def from_count(cls, count: int) -> "StorageBlocks":
        return cls(np.array([count]))

    def slice_items(self, start: int, count: int) -> "StorageBlocks":
        """Return the block sizes of `count` consecutive items from index `start`."""
        return StorageBlocks(np.diff((np.cumsum(self.sizes) - start).clip(0, count), prepend=0), self.window)


class _Permutation:
    """One shuffled pass over a dataset."""

    def __init__(self, blocks: StorageBlocks, seed: Sequence[int]) -> None:
        self._seed, self._sizes, self._starts = seed, blocks.sizes, np.cumsum(blocks.sizes) - blocks.sizes
        order = np.random.default_rng([*seed, 0]).permutation(len(blocks.sizes))
        self._windows = np.array_split(order, -(-len(order) // blocks.window))
        self._ends = np.cumsum([blocks.sizes[window].sum() for window in self._windows])
        self._get_items = lru_cache(maxsize=2)(self._shuffle_window)

    def __getitem__(self, index: int) -> int:
        window = int(self._ends.searchsorted(index, side="right"))
        return int(self._get_items(window)[index - self._ends[window]])

    def _shuffle_window(self, window: int) -> np.ndarray:
        items = np.concatenate([self._starts[block] + np.arange(self._sizes[block]) for block in self._windows[window]])
        return np.random.default_rng([*self._seed, 1, window]).permutation(items)


class MixtureSampler:
    """An epoch makes `weights[i]` passes over dataset i. A fractional pass continues in the next epoch."""

    def __init__(self, sets: Sequence[StorageBlocks], weights: Sequence[float] = (), seed: int = 0) -> None:
        self._sets, self._seed = sets, seed
        self._sizes = [int(blocks.sizes.sum()) for blocks in sets]
        weighted = zip(self._sizes, weights or [1] * len(sets))
        self._epoch_counts = np.array([max(1, round(size * weight)) if size else 0 for size, weight in weighted])
        self._segment_count = -(-len(self) // _SEGMENT_SIZE)
        self._permutations: dict[int, tuple[int, _Permutation]] = {}
        self._cached_segment: tuple[tuple[int, int], np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return int(self._epoch_counts.sum())

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the dataset index and the item index at `position`, which may lie in any epoch."""
        epoch, index = divmod(position, len(self))
        segment = bisect_right(range(self._segment_count), index, key=lambda n: self._count_before(n).sum()) - 1
        datasets, draw_indices = self._shuffle_segment(epoch, segment)
        counts_before = self._count_before(segment)
        offset = index - counts_before.sum()
        dataset = int(datasets[offset])
        draw_index = int(epoch * self._epoch_counts[dataset] + counts_before[dataset] + draw_indices[offset])
        pass_index, item = divmod(draw_index, self._sizes[dataset])
        if dataset not in self._permutations or self._permutations[dataset][0] != pass_index:
            permutation = _Permutation(self._sets[dataset], [self._seed, 2, dataset, pass_index])
            self._permutations[dataset] = pass_index, permutation
        return dataset, self._permutations[dataset][1][item]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_permutations": {}}

    def _count_before(self, segment: int) -> np.ndarray:
        """Return the number of items of each dataset in an epoch's earlier segments."""
        return self._epoch_counts * segment // self._segment_count

    def _shuffle_segment(self, epoch: int, segment: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the dataset at each position of a segment, and that dataset's earlier draws in the segment."""
        if self._cached_segment is None or self._cached_segment[0] != (epoch, segment):
            counts = self._count_before(segment + 1) - self._count_before(segment)
            rng = np.random.default_rng([self._seed, 3, epoch, segment])
            datasets = rng.permutation(np.repeat(range(len(counts)), counts))
            draw_indices = np.empty_like(datasets)
            draw_indices[datasets.argsort(kind="stable")] = np.concatenate([np.arange(count) for count in counts])
            self._cached_segment = (epoch, segment), datasets, draw_indices
        return self._cached_segment[1:]
