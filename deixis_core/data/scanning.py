"""Computes the signatures of many images, in parallel and through a disk cache.

One read of a file gives its size, digest, perceptual hash and smallest sketch, which is all that validation, held-out
detection, the data digest and a large training record need.
"""

import os
import stat
import struct
import threading
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from filelock import FileLock

from deixis_core.data.images import ImageBytes, Size
from deixis_core.data.prefetch import prefetch_map
from deixis_core.data.process_pool import count_usable_cores, map_in_processes
from deixis_core.data.signatures import MIN_SKETCH_SIZE, compute_signature, get_signature_dtype
from deixis_core.errors import UserError
from deixis_core.reporting.console import show_progress
from deixis_core.serialization.files import get_cache_directory, write_atomically

type ScanInput = str | Path | ImageBytes | None

_CACHE_FILE_COUNT = 64
# Fewer files are decoded faster than a large cache file is read.
_MIN_CACHED_BATCH = 16
# A worker process takes about as long to start as 256 small images take to decode.
_MIN_FILES_PER_PROCESS = 256
_FILES_PER_TASK = 128
# A file that changed this recently could change again without a new timestamp, so its signature is not cached.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_STAMP_BYTES = 24
_SCAN_THREAD = "ImageScan"

# Signatures by sketch size and absolute path, while `reuse_scans` is active.
_memo: ContextVar[dict[int, dict[str, bytes]] | None] = ContextVar("scan_memo", default=None)


@contextmanager
def reuse_scans() -> Iterator[None]:
    """Assume that no image file changes within this context, so that scanning it again needs no disk access."""
    token = _memo.set(_memo.get() or {0: {}})
    try:
        yield
    finally:
        _memo.reset(token)


def scan_images(images: Sequence[ScanInput], sketch_size: int = MIN_SKETCH_SIZE) -> np.ndarray:
    """Return one signature per image, as a structured array. It is all zeros for None and for a missing file."""
    dtype, keys = get_signature_dtype(sketch_size), _to_absolute_paths(images)
    rows = (_memo.get() or {}).setdefault(sketch_size, {})
    if new_paths := list(dict.fromkeys(key for key in keys if isinstance(key, str) and key not in rows)):
        rows |= _scan_files(new_paths, sketch_size)

    def get_row(key: str | ImageBytes | None) -> bytes:
        if isinstance(key, str):
            return rows[key]
        return compute_signature(key, sketch_size).tobytes() if key else bytes(dtype.itemsize)

    return np.frombuffer(b"".join(map(get_row, keys)), dtype)


def read_image_sizes(paths: Sequence[Path | None]) -> list[Size | None]:
    """Return the upright size of each image, or None if it is missing or cannot be decoded."""
    return [(width, height) if width else None for width, height in scan_images(paths)["size"].tolist()]


def read_file_digests(paths: Sequence[str | Path]) -> np.ndarray:
    """Return a uint64 digest of each file's bytes, without decoding any image."""
    scanned = (_memo.get() or {}).get(MIN_SKETCH_SIZE, {})
    are_scanned = all(path in scanned for path in _to_absolute_paths(paths))
    return scan_images(paths, MIN_SKETCH_SIZE if are_scanned else 0)["digest"]


def start_scan(images: Sequence[ScanInput]) -> threading.Thread:
    """Scan `images` in a background thread, so that a later `scan_images` finds the results. Returns the thread."""
    thread = threading.Thread(target=copy_context().run, args=[scan_images, images], name=_SCAN_THREAD, daemon=True)
    thread.start()
    return thread


def get_image_names(images: Sequence[ScanInput]) -> list[str]:
    return [image.name if isinstance(image, ImageBytes) else os.fspath(image or "") for image in images]


def _to_absolute_paths(images: Sequence[ScanInput]) -> list[str | ImageBytes | None]:
    # Strings, because pathlib is several times slower.
    prefix = os.path.join(Path.cwd(), "")  # noqa: PTH118
    names = (str(image) if isinstance(image, Path) else image for image in images)
    return [prefix + name if isinstance(name, str) and not os.path.isabs(name) else name for name in names]  # noqa: PTH117


def _scan_files(paths: Sequence[str], sketch_size: int) -> dict[str, bytes]:
    if len(paths) < _MIN_CACHED_BATCH:
        return {path: row[_STAMP_BYTES:] for path, row in _compute_rows(paths, sketch_size)}
    directory = get_cache_directory() / "image-signatures-v1" / str(sketch_size)
    shards: dict[int, list[str]] = {}
    for path in paths:
        shards.setdefault(zlib.crc32(os.fsencode(path.rpartition(os.sep)[0])) % _CACHE_FILE_COUNT, []).append(path)
    with ExitStack() as stack:
        # With several ranks, the first one scans on all cores and the others then read its results.
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory / ".lock"))
        cached = {shard: _read_cache_file(directory / f"{shard}.zip") for shard in shards}
        rows = {
            path: row
            for shard, shard_paths in shards.items()
            for path in shard_paths
            if (row := cached[shard].get(path)) and row[:_STAMP_BYTES] == _read_stamp(path)
        }
        computed = dict(_compute_rows([path for path in paths if path not in rows], sketch_size))
        for shard, shard_paths in shards.items():
            updates = {path: row for path in shard_paths if any((row := computed.get(path, b""))[:_STAMP_BYTES])}
            if updates:
                _write_cache_file(directory / f"{shard}.zip", cached[shard] | updates)
    return {path: row[_STAMP_BYTES:] for path, row in (rows | computed).items()}


def _compute_rows(paths: Sequence[str], sketch_size: int) -> Iterator[tuple[str, bytes]]:
    """Yield each path with its stamp and signature, concatenated."""
    scan_batch = partial(_scan_batch, sketch_size=sketch_size)
    worker_count = min(count_usable_cores(), len(paths) // _MIN_FILES_PER_PROCESS)
    if len(paths) <= 1:
        yield from scan_batch(paths)
        return
    if worker_count > 1:
        batches = map_in_processes(scan_batch, batched(paths, _FILES_PER_TASK), worker_count)
    else:
        batches = prefetch_map(scan_batch, batched(paths, 1))
    # A scan that runs beside training shows no progress bar.
    is_visible = (
        threading.current_thread().name in ("MainThread", _SCAN_THREAD) and len(paths) >= _MIN_FILES_PER_PROCESS
    )
    with show_progress("Scanning images", len(paths), visible=is_visible) as advance:
        for batch in batches:
            yield from batch
            advance(len(batch))


def _scan_batch(paths: Sequence[str], sketch_size: int) -> list[tuple[str, bytes]]:
    rows = []
    for path in paths:
        row = bytes(_STAMP_BYTES + get_signature_dtype(sketch_size).itemsize)
        with suppress(OSError):
            if stamp := _read_stamp(path):
                row = stamp + compute_signature(ImageBytes(path, Path(path).read_bytes()), sketch_size).tobytes()
        rows.append((path, row))
    return rows


def _read_stamp(path: str) -> bytes | None:
    """Return the file's size and timestamps; zeros if it has only just changed, and None if it is no regular file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    if abs(time.time_ns() - status.st_ctime_ns) < _TIMESTAMP_RESOLUTION_NS:
        return bytes(_STAMP_BYTES)
    return struct.pack("<3q", status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _read_cache_file(path: Path) -> dict[str, bytes]:
    """Return the rows by image path. A missing file, or one that fails its checksum, has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            paths, rows = os.fsdecode(archive.read("paths")).split("\0"), archive.read("rows")
    except (OSError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return {}
    row_size = len(rows) // len(paths)
    return {image_path: rows[index * row_size : (index + 1) * row_size] for index, image_path in enumerate(paths)}


def _write_cache_file(path: Path, rows: dict[str, bytes]) -> None:
    # The cache only saves time, so a full or read-only disk does not stop the job.
    with suppress(OSError, UserError), write_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr("paths", os.fsencode("\0".join(rows)))
        archive.writestr("rows", b"".join(rows.values()))
