"""Out-of-core arrays. Work is split into parts that do not depend on the world size, and finished parts are kept."""

import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from deixis_core.reporting.console import show_progress
from deixis_core.serialization.files import write_atomically
from deixis_core.training import distributed

VECTOR_CHUNK_ROWS = 2**16
# Per-image labels and indices are processed this many at a time, which takes about 1.5 GB.
LABEL_CHUNK_ROWS = 2**24


class Rows(Protocol):
    """An array that may be too large for memory. It can be indexed by a slice or by ascending indices."""

    def __len__(self) -> int: ...
    def __getitem__(self, selection: Any, /) -> np.ndarray: ...


def split_range(length: int, step: int = VECTOR_CHUNK_ROWS) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def split_labels(labels: Rows) -> list[slice]:
    return split_range(len(labels), LABEL_CHUNK_ROWS)


def iter_labels(labels: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and the values of `labels`, one chunk at a time."""
    return ((np.arange(chunk.start, chunk.stop), labels[chunk]) for chunk in split_labels(labels))


def count_labels(labels: Rows, cluster_count: int) -> np.ndarray:
    counts = np.zeros(cluster_count, np.int64)
    for chunk in split_labels(labels):
        counts += np.bincount(labels[chunk], minlength=cluster_count)
    return counts


class Shards:
    """A concatenation of arrays. Each is memory-mapped only while it is read, so that resident memory stays small."""

    def __init__(self, open_part: Callable[[int], np.ndarray], sizes: Sequence[int], dtype: Any = None) -> None:
        self._row_shape, self._dtype = open_part(0).shape[1:], dtype or open_part(0).dtype
        self._open_part, self.starts = open_part, np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, selection: slice | np.ndarray) -> np.ndarray:
        indices = np.arange(*selection.indices(len(self))) if isinstance(selection, slice) else selection
        bounds = indices.searchsorted(self.starts)
        rows = np.empty((len(indices), *self._row_shape), self._dtype)
        for part in np.flatnonzero(np.diff(bounds)).tolist():
            span = slice(bounds[part], bounds[part + 1])
            rows[span] = self._open_part(part)[indices[span] - self.starts[part]]
        return rows

    def read_key_range(self, start: int, stop: int) -> np.ndarray:
        """Merge step of an external sort: return the rows whose first column is in [start, stop), stably sorted by it.

        Each part must be two-dimensional, and sorted by its first column.
        """
        pieces = []
        for part in map(self._open_part, range(len(self.starts) - 1)):
            keys: Any = np.asarray(part)[:, 0]
            # np.searchsorted would copy the whole strided column.
            pieces.append(np.array(part[bisect_left(keys, start) : bisect_left(keys, stop)]))
        rows = np.concatenate(pieces)
        return rows[rows[:, 0].argsort(kind="stable")]


@dataclass(frozen=True)
class MappedRows:
    """The lazy result of `function(rows[selection])`."""

    rows: Rows
    function: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | np.ndarray) -> np.ndarray:
        return self.function(self.rows[selection])


def take_rows(rows: Rows, indices: Rows) -> Rows:
    """Return `rows[indices]` lazily. `indices` must be ascending unless `rows` is an in-memory array."""
    return MappedRows(indices, rows.__getitem__)


@dataclass(frozen=True)
class Store:
    """A directory of numbered .npy files. Its methods are collective: every rank must make the same calls."""

    path: Path

    def __truediv__(self, name: str) -> "Store":
        return Store(self.path / name)

    def map_parts[T](self, compute_part: Callable[[T], np.ndarray], jobs: Sequence[T], title: str) -> Shards:
        """Divide `jobs` among the ranks, compute the parts that are not yet stored, and return all of them."""
        local_indices = range(distributed.get_rank(), len(jobs), distributed.get_world_size())
        missing = [index for index in local_indices if not self._get_path(index).exists()]
        done_count = len(local_indices) - len(missing)
        with show_progress(title, len(local_indices), done_count, visible=len(missing) > 1) as advance:
            for index in missing:
                self._save_part(index, compute_part(jobs[index]))
                advance()
        distributed.barrier()
        return self.open_parts(len(jobs))

    def open_parts(self, part_count: int | None = None) -> Shards:
        """Open `part_count` parts, or by default all that exist."""

        def open_part(index: int) -> np.ndarray:
            return np.load(self._get_path(index), mmap_mode="r")

        indices = range(part_count) if part_count else takewhile(lambda index: self._get_path(index).exists(), count())
        return Shards(open_part, [len(open_part(index)) for index in indices])

    def has_rows(self, row_count: int) -> bool:
        """Return whether the stored parts hold `row_count` rows in total, as rank 0 sees them."""
        return distributed.gather_objects(self._get_path(0).exists() and len(self.open_parts()) == row_count)[0]

    def compute_once(self, compute_array: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the stored result of a computation in which every rank takes part, running it if necessary."""
        if not distributed.gather_objects(self._get_path(0).exists())[0]:
            array = compute_array()
            if distributed.get_rank() == 0:
                self._save_part(0, array)
            distributed.barrier()
        return np.load(self._get_path(0))

    def sort_by_label(self, labels: Rows) -> Shards:
        """Return rows of (label, index) in sorted parts, so that `read_key_range` lists the members of clusters."""

        def sort_chunk(chunk: slice) -> np.ndarray:
            order = (values := labels[chunk]).argsort(kind="stable")
            return np.stack([values[order], chunk.start + order], axis=1)

        return self.map_parts(sort_chunk, split_labels(labels), "Sorting")

    def remove_parts(self) -> None:
        distributed.barrier()
        if distributed.get_rank() == 0 and self.path.exists():
            shutil.rmtree(self.path)

    def _get_path(self, index: int) -> Path:
        return self.path / f"{index:06d}.npy"

    def _save_part(self, index: int, array: np.ndarray) -> None:
        with write_atomically(self._get_path(index)) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, array)
