"""Caches per-image results in a few large files.

Entries are keyed by content, so a copy of the cache directory serves another machine, and an interrupted run resumes
after its last shard. Each process appends its own shards, so none needs a lock.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from deixis_core.serialization.checksums import compute_cache_key
from deixis_core.serialization.disk_cache import DiskCache

KEY_BYTES = 16
_MAX_SHARD_BYTES = 2**27
_MAX_SHARD_SECONDS = 60


class ShardCache:
    """Maps keys of `KEY_BYTES` bytes to byte strings. `settings` holds everything else that a result depends on."""

    def __init__(self, name: str, settings: object) -> None:
        self._cache = DiskCache(f"{name}/{compute_cache_key(settings)}")

    def read_entries(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        """Return the cached entries among `keys`. A corrupt shard is skipped."""
        entries = {}
        for path in sorted(self._cache.directory.glob("*.safetensors")):
            if shard := self._cache.load_tensors(path.stem):
                data, offsets = shard["data"].numpy(), shard["offsets"].tolist()
                for row, start, end in zip(shard["keys"].numpy(), offsets, offsets[1:]):
                    if (key := row.tobytes()) in keys:
                        entries[key] = data[start:end].tobytes()
        return entries

    def write_through(self, entries: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
        """Yield `entries`, and store them. If they end in an error, those before it are still stored."""
        pending, pending_bytes, start_time = {}, 0, time.monotonic()
        try:
            for key, value in entries:
                pending[key], pending_bytes = value, pending_bytes + len(value)
                yield key, value
                if pending_bytes > _MAX_SHARD_BYTES or time.monotonic() - start_time > _MAX_SHARD_SECONDS:
                    self._write_shard(pending)
                    pending, pending_bytes, start_time = {}, 0, time.monotonic()
        finally:
            if pending:
                self._write_shard(pending)

    def _write_shard(self, entries: dict[bytes, bytes]) -> None:
        keys, data = (
            torch.from_numpy(np.frombuffer(bytearray().join(x), np.uint8)) for x in (entries, entries.values())
        )
        offsets = torch.tensor([0, *map(len, entries.values())]).cumsum(0)
        self._cache.save_tensors(uuid.uuid4().hex, {"keys": keys.view(-1, KEY_BYTES), "offsets": offsets, "data": data})


def load_text_embeddings(model_key: object, texts: list[str], embed: Callable[[list[str]], Tensor]) -> Tensor:
    """Return `embed(texts)` from the cache if it is there. Either way it is rounded to float16."""
    cache, key = DiskCache("prompts-v1"), compute_cache_key((model_key, texts))
    if (entry := cache.load_tensors(key)) is None:
        cache.save_tensors(key, entry := {"embeddings": embed(texts).cpu().half()})
    return entry["embeddings"].float()
