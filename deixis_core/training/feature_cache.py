"""Caches the outputs of frozen networks in memory and on disk, for runs with more than one epoch."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from io import FileIO
from typing import NamedTuple

import torch
from torch import Tensor

from deixis_core.device import move_to_device
from deixis_core.serialization.files import get_cache_directory

Features = tuple[Tensor, ...]

# Disk space that is left for checkpoints.
_MIN_FREE_BYTES = 8 * 2**30


class FeatureCache:
    """Fills memory, then the disk, and then stores no more. Each epoch is reshuffled, so eviction would not help."""

    def __init__(self, memory_gb: float, disk_gb: float = 0) -> None:
        self.is_enabled = memory_gb + disk_gb > 0
        self._free_bytes, self._disk = int(memory_gb * 2**30), _SpillFile(int(disk_gb * 2**30))
        self._entries: dict[Hashable, Features | _DiskEntry] = {}
        self._fill_seconds, self._is_full = 0.0, False

    def estimate_fill_seconds(self, entry_count: int) -> tuple[float, float]:
        """Return the time that the stored entries took to compute, and the time left until there are `entry_count`."""
        missing_count = 0 if self._is_full else max(0, entry_count - len(self._entries))
        return self._fill_seconds, self._fill_seconds * missing_count / max(1, len(self._entries))

    def get_or_compute(
        self, keys: Sequence[Hashable], compute: Callable[[list[int]], Sequence[Features]], device: torch.device
    ) -> Features:
        """Return each feature of all `keys`, concatenated along dimension 0 on `device`.

        `compute` receives indices into `keys`, one for each key that is not cached, and returns their features.
        """
        if not self.is_enabled:
            return _concatenate_features(compute(list(range(len(keys)))), device)
        missing = list({key: index for index, key in enumerate(keys) if key not in self._entries}.values())
        start_time = time.monotonic()
        if device.type == "cpu":
            # Rounding depends on the batch, and a resumed run starts with an empty cache. Computing each item alone
            # costs a CPU little, and keeps a resumed run bit-identical.
            results = [compute([index])[0] for index in missing]
        else:
            results = list(compute(missing)) if missing else []
        computed = {keys[index]: features for index, features in zip(missing, results)}
        for key, features in computed.items():
            byte_count = sum(tensor.nbytes for tensor in features)
            if byte_count <= self._free_bytes:
                self._free_bytes -= byte_count
                self._entries[key] = tuple(tensor.to("cpu", copy=True) for tensor in features)
            elif entry := self._disk.write_features(features, byte_count):
                self._entries[key] = entry
            else:
                self._is_full = True
        if missing and not self._is_full:
            self._fill_seconds += time.monotonic() - start_time
        entries = (computed.get(key) or self._entries[key] for key in keys)
        rows = [self._disk.read_features(entry) if isinstance(entry, _DiskEntry) else entry for entry in entries]
        return _concatenate_features(rows, device)


class _DiskEntry(NamedTuple):
    offset: int
    layouts: list[tuple[torch.Size, torch.dtype]]


class _SpillFile:
    """An unnamed temporary file, which the system frees however the process ends."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._end = capacity_bytes, 0

    @cached_property
    def _file(self) -> FileIO:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=get_cache_directory(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write_features(self, features: Features, byte_count: int) -> _DiskEntry | None:
        """Return None if the file or the disk is full."""
        if self._end + byte_count > self._capacity_bytes:
            return None
        entry = _DiskEntry(self._file.seek(self._end), [(tensor.shape, tensor.dtype) for tensor in features])
        if shutil.disk_usage(get_cache_directory()).free < byte_count + _MIN_FREE_BYTES:
            return None
        if sum(self._file.write(_as_bytes(tensor.cpu().contiguous())) for tensor in features) < byte_count:
            return None
        self._end += byte_count
        return entry

    def read_features(self, entry: _DiskEntry) -> Features:
        features = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in entry.layouts)
        self._file.seek(entry.offset)
        for tensor in features:
            self._file.readinto(_as_bytes(tensor))
        return features


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _concatenate_features(rows: Sequence[Features], device: torch.device) -> Features:
    return tuple(torch.cat([move_to_device(tensor, device) for tensor in column]) for column in zip(*rows))
