"""Parquet files with a column of encoded images, as img2dataset and the Hugging Face Hub write them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from deixis_core.data.images import ImageBytes
from deixis_core.data.sampler import StorageBlocks
from deixis_core.data.shards import Shards
from deixis_core.errors import UserError
from deixis_core.extras import require_extra

with require_extra("parquet", "Reading parquet files"):
    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet

_BATCH_ROWS = 128
_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
_CAPTION_COLUMNS = ("caption", "text", "txt")


class ParquetImages(Shards):
    chunk_size = _BATCH_ROWS

    def __init__(self, files: Sequence[Path]) -> None:
        sizes = [_read_row_group_sizes(file) for file in files]
        self._groups = np.array([(index, group) for index, each in enumerate(sizes) for group in range(len(each))])
        super().__init__(files, [sum(each) for each in sizes], StorageBlocks(np.concatenate(sizes)))

    def __getitem__(self, index: int) -> ImageBytes:
        file, group, row = self._locate_row(index)
        if (column := _read_column(file, group, _IMAGE_COLUMNS)) is None:
            raise UserError(f"{file} is damaged, or has no column of images. Download it again.")
        name, cell = f"{file}/group {group}, row {row}", column[row].as_py()
        if isinstance(cell, dict):
            name, cell = f"{name}/{cell.get('path') or ''}", cell.get("bytes")
        if not isinstance(cell, bytes):
            raise UserError(f"{file} has rows with no image.")
        return ImageBytes(name, cell)

    def get_caption(self, index: int) -> str:
        file, group, row = self._locate_row(index)
        column = _read_column(file, group, _CAPTION_COLUMNS)
        cell = None if column is None else column[row].as_py()
        return str((cell[0] if cell and isinstance(cell, list) else cell) or "")

    def _locate_row(self, index: int) -> tuple[Path, int, int]:
        block, row = self._locate_image(index)
        file_index, group = self._groups[block].tolist()
        return self.files[file_index], group, row


def is_metadata_only(file: Path) -> bool:
    """Return whether a parquet file has no image column, like those that img2dataset writes beside its images."""
    with suppress(pyarrow.ArrowException, OSError):
        return set(pyarrow.parquet.read_schema(file).names).isdisjoint(_IMAGE_COLUMNS)
    return False


def find_image_rows(file: Path) -> np.ndarray | None:
    """Return the indices of the rows that hold an image, or None if all do. img2dataset keeps failed downloads."""
    with suppress(pyarrow.ArrowException, OSError), pyarrow.parquet.ParquetFile(file) as parquet:
        names = parquet.schema_arrow.names
        if "status" in names and "error_message" in names:
            succeeded = pyarrow.compute.equal(parquet.read(["status"]).column(0), "success")
            has_image = succeeded.fill_null(False).to_numpy()
        elif (name := next((name for name in _IMAGE_COLUMNS if name in names), None)) and _has_nulls(parquet, name):
            batches = parquet.iter_batches(_BATCH_ROWS, columns=[name])
            has_image = np.concatenate([batch.column(0).is_valid().to_numpy(zero_copy_only=False) for batch in batches])
        else:
            return None
        return None if has_image.all() else np.flatnonzero(has_image).astype(np.int32)
    return None


def _has_nulls(parquet: pyarrow.parquet.ParquetFile, name: str) -> bool:
    """Reads only the statistics in the file's footer."""
    groups = (parquet.metadata.row_group(index) for index in range(parquet.num_row_groups))
    columns = (group.column(index) for group in groups for index in range(group.num_columns))
    return any(
        c.path_in_schema in (name, f"{name}.bytes") and c.statistics and c.statistics.null_count for c in columns
    )


def _read_row_group_sizes(file: Path) -> list[int]:
    try:
        metadata = pyarrow.parquet.read_metadata(file)
    except (pyarrow.ArrowException, OSError):
        return [1]
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)] or [0]


@lru_cache(maxsize=4)
def _read_column(file: Path, group: int, names: tuple[str, ...]) -> Any:
    """Return a row group's column with the first of `names` that the file has, or None."""
    with suppress(pyarrow.ArrowException, OSError), pyarrow.parquet.ParquetFile(file) as parquet:
        for name in (name for name in names if name in parquet.schema_arrow.names):
            return parquet.read_row_group(group, [name], use_threads=False).column(name)
    return None
