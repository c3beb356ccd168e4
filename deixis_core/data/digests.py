"""Digests that tell whether a resumed run has the same files, wherever they have been moved."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from deixis_core.data.prefetch import prefetch_map
from deixis_core.data.scanning import read_file_digests

MAX_HASHED_FILES = 200_000
# Above this total size shards are sampled, since reading all of them would take as long as an epoch.
_MAX_FULLY_HASHED_BYTES = 2**30
_SAMPLE_BYTES = 4096


def compute_name_digest(paths: Iterable[str | Path], *, with_sizes: bool = True) -> str:
    """Return a digest of the files' names and sizes."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(f"{os.path.basename(path)!a} {with_sizes and _get_file_size(path)}\n".encode())  # noqa: PTH119
    return digest.hexdigest()[:16]


def compute_content_digest(paths: Sequence[str | Path]) -> str:
    """Return a digest of all bytes of the image files, including their metadata."""
    return hashlib.sha256(read_file_digests(paths).tobytes()).hexdigest()[:16]


def compute_shard_digest(paths: Sequence[Path]) -> str:
    """Return a digest of the shards' bytes: all of them up to 1 GiB in total, else three blocks of each shard."""
    hash_shard = _hash_file if sum(map(_get_file_size, paths)) <= _MAX_FULLY_HASHED_BYTES else _hash_samples
    return hashlib.sha256(b"".join(prefetch_map(hash_shard, paths))).hexdigest()[:16]


def _get_file_size(path: str | Path) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except OSError:
        return 0


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _hash_samples(path: Path) -> bytes:
    digest, size = hashlib.sha256(), _get_file_size(path)
    with path.open("rb", buffering=0) as file:
        for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
