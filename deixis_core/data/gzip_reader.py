"""Random access to a gzip file without decompressing it to disk."""

import threading
import zlib
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple

_GZIP_WBITS = zlib.MAX_WBITS | 16
_CHUNK_BYTES = 2**16
# Each seek point takes 40 kB of memory, and a read decompresses half this interval on average before its first byte.
_SEEK_POINT_INTERVAL = 2**23


class _SeekPoint(NamedTuple):
    offset: int
    compressed_offset: int
    decompressor: Any


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


class GzipReader:
    """Gzip can only be read sequentially, so this reader saves the decompressor's state at regular offsets."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._seek_points = [_SeekPoint(0, 0, zlib.decompressobj(_GZIP_WBITS))]

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` decompressed bytes from `offset`, or fewer if the file ends or is corrupt."""
        parts = []
        with self._lock, self._path.open("rb") as file:
            start = self._seek_points[bisect_right(self._seek_points, offset, key=lambda point: point.offset) - 1]
            position, decompressor = start.offset, start.decompressor.copy()
            file.seek(start.compressed_offset)
            while position < offset + size and (chunk := file.read(_CHUNK_BYTES)):
                try:
                    block = decompressor.decompress(chunk)
                except zlib.error:
                    break
                if decompressor.eof:  # Another gzip member may follow.
                    file.seek(-len(decompressor.unused_data), 1)
                    decompressor = zlib.decompressobj(_GZIP_WBITS)
                parts.append(block[max(0, offset - position) : offset + size - position])
                position += len(block)
                if position >= self._seek_points[-1].offset + _SEEK_POINT_INTERVAL:
                    self._seek_points.append(_SeekPoint(position, file.tell(), decompressor.copy()))
        return b"".join(parts)
