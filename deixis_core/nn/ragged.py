"""Index tensors for rows of unequal length that are concatenated along dimension 0."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deixis_core.device import move_to_device


class Ragged:
    """The layout of a ragged tensor. Indices are computed on the host, so using them never synchronizes a GPU."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = list(lengths), device
        self.total, self.max_length = sum(self.lengths), max(self.lengths, default=0)
        self._is_uniform = self.total == self.max_length * len(self.lengths)
        self._lengths = np.asarray(self.lengths, dtype=np.int64)
        self._starts = np.cumsum(self._lengths) - self._lengths

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(self.lengths)

    @cached_property
    def sizes(self) -> Tensor:
        """The length of each row."""
        return move_to_device(self._lengths, self.device)

    @cached_property
    def starts(self) -> Tensor:
        """The index of each row's first item."""
        return move_to_device(self._starts, self.device)

    @cached_property
    def offsets(self) -> Tensor:
        """`starts` followed by `total`, as int32: flash attention's `cu_seqlens`."""
        return move_to_device(np.append(self._starts, self.total).astype(np.int32), self.device)

    @cached_property
    def row_index(self) -> Tensor:
        """The row of each item."""
        return move_to_device(np.repeat(np.arange(self.count), self._lengths), self.device)

    @cached_property
    def position(self) -> Tensor:
        """The index of each item within its row."""
        return move_to_device(np.arange(self.total) - np.repeat(self._starts, self._lengths), self.device)

    @cached_property
    def valid(self) -> Tensor:
        """The (rows, max_length) mask that is False at padding."""
        return move_to_device(np.arange(self.max_length) < self._lengths[:, None], self.device)

    @cached_property
    def padded_index(self) -> Tensor:
        """The item index at each (rows, max_length) position."""
        index = self._starts[:, None] + np.arange(self.max_length)
        return move_to_device(np.minimum(index, self.total - 1), self.device)

    def pad(self, items: Tensor) -> Tensor:
        """Map (total, ...) to (rows, max_length, ...). Padding positions hold copies of other items."""
        padded = items if self._is_uniform else items.index_select(0, self.padded_index.flatten())
        return padded.unflatten(0, (self.count, self.max_length))

    def unpad(self, padded: Tensor) -> Tensor:
        """Map (rows, max_length, ...) to (total, ...)."""
        flat = padded.flatten(0, 1)
        return flat if self._is_uniform else flat.index_select(0, self.row_index * self.max_length + self.position)

    def average_rows(self, items: Tensor) -> Tensor:
        """Reduce (total, ...) to (rows, ...) by averaging. An empty row gives zero."""
        if self._is_uniform and self.total:
            return self.pad(items).mean(1)
        sums = items.new_zeros(self.count, *items.shape[1:]).index_add(0, self.row_index, items)
        return sums / self.sizes.clamp(min=1).view(-1, *[1] * (items.dim() - 1))
