"""Manifests: .txt files with one image per line, given as a path or as `shard.tar#index`."""

import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deixis_core.data.discovery import find_images, join_path, list_files_with_suffix
from deixis_core.data.images import ImageBytes
from deixis_core.data.sampler import StorageBlocks
from deixis_core.data.shards import ImageCollection, Shards, TarShards
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines

_SHARD_LINE = re.compile(r"(.+(\.tar|\.parquet))#(\d{1,9})", re.IGNORECASE)


class ShardSelection(ImageCollection):
    """A subset of the images in shards, in storage order."""

    def __init__(self, shards: Shards, indices_by_file: Sequence[Sequence[int] | np.ndarray], origin: Path) -> None:
        starts = shards.file_starts
        for file, indices, size in zip(shards.files, indices_by_file, np.diff(starts)):
            if np.max(indices, initial=-1) >= size:
                raise UserError(f"{origin} names image {max(indices)} of {file}, which has {size:,}. Curate it again.")
        self._indices = np.concatenate([start + np.sort(indices) for start, indices in zip(starts, indices_by_file)])
        self._shards, self.chunk_size = shards, shards.chunk_size
        sizes = np.diff(self._indices.searchsorted(shards.blocks.sizes.cumsum()), prepend=0)
        self.blocks = StorageBlocks(sizes, shards.blocks.window)

    def __getitem__(self, index: int) -> Path | ImageBytes:
        return self._shards[int(self._indices[index])]

    def get_caption(self, index: int) -> str:
        return self._shards.get_caption(int(self._indices[index]))

    def get_manifest_line(self, index: int) -> str:
        return self._shards.get_manifest_line(int(self._indices[index]))

    def compute_name_digest(self) -> str:
        return f"{self._shards.compute_name_digest()}{zlib.crc32(self._indices.data):08x}"

    def compute_content_digest(self) -> str:
        return self._shards.compute_content_digest()


def open_shards(source: Path, *, every_row: bool = False) -> ImageCollection | None:
    """Open the shards at `source`, or the shard images that the manifest `source` lists. Returns None for other data.

    Parquet rows without an image are skipped unless `every_row` is true.
    """
    if files := list_files_with_suffix(source, ".tar"):
        return TarShards(files)
    if files := list_files_with_suffix(source, ".parquet"):
        return _open_parquet(files, source, every_row)
    indices_by_file, suffix = defaultdict[str, Any](lambda: array("i")), ""
    for line_number, line in read_numbered_lines(source) if _is_manifest(source) else ():
        match = _SHARD_LINE.fullmatch(line.strip())
        if match is None and not indices_by_file:
            return None
        if match is None or match[2].lower() != (suffix := suffix or match[2].lower()):
            raise UserError(
                f"{source}, line {line_number}: the earlier lines refer to {suffix} shards, and this one does not. "
                "Move it to a separate manifest."
            )
        indices_by_file[match[1]].append(int(match[3]))
    files = [join_path(source.parent, name) for name in indices_by_file]
    for file in (file for file in files if not file.is_file()):
        raise UserError(f"{source} lists {file}, which is missing. Check the path.")
    if not files:
        return None
    if suffix == ".tar":
        return ShardSelection(TarShards(files), list(indices_by_file.values()), source)
    from deixis_core.data.parquet import ParquetImages

    return ShardSelection(ParquetImages(files), list(indices_by_file.values()), source)


def _open_parquet(files: Sequence[Path], source: Path, every_row: bool) -> ImageCollection | None:
    from deixis_core.data.parquet import ParquetImages, find_image_rows, is_metadata_only

    if source.is_dir() and is_metadata_only(files[0]):
        return None
    shards, image_rows = ParquetImages(files), [] if every_row else [find_image_rows(file) for file in files]
    if all(rows is None for rows in image_rows):
        return shards
    indices = [np.arange(size) if rows is None else rows for rows, size in zip(image_rows, np.diff(shards.file_starts))]
    if not any(len(rows) for rows in indices):
        raise UserError(f"No row of {source} has an image. Download them again.")
    return ShardSelection(shards, indices, source)


def list_images(source: Path) -> list[Path]:
    """Return the images below a directory, or those in a manifest, whose paths are relative to its own directory."""
    if not _is_manifest(source):
        return find_images(source)
    paths = [join_path(source.parent, line.strip()) for _, line in read_numbered_lines(source)]
    if any(path.is_file() for path in paths[:100]):
        return paths
    if paths and paths[0].name.isdigit():
        raise UserError(
            f"{source} lists row numbers. Run `deixis curate` again with --images, so that it lists images."
        )
    raise UserError(f"{source} lists no image that exists. Write one path per line, absolute or relative to the file.")


def _is_manifest(source: Path) -> bool:
    return source.suffix.lower() == ".txt" and source.is_file()
