"""Indexed image collections: image files and WebDataset tar shards. None keeps a Python object per image."""

import gzip
import json
import os
import tarfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from deixis_core.data.digests import MAX_HASHED_FILES, compute_content_digest, compute_name_digest, compute_shard_digest
from deixis_core.data.discovery import IMAGE_SUFFIXES
from deixis_core.data.gzip_reader import GzipReader, is_gzipped
from deixis_core.data.images import ImageBytes
from deixis_core.data.sampler import StorageBlocks
from deixis_core.errors import UserError
from deixis_core.serialization.disk_cache import DiskCache, compute_cache_key
from deixis_core.serialization.files import read_text

_SHARD_SHUFFLE_WINDOW = 4


class ImageCollection(ABC):
    blocks: StorageBlocks
    chunk_size = 1
    """The number of consecutive images that cost about as much to read as one."""

    def __len__(self) -> int:
        return int(self.blocks.sizes.sum())

    @abstractmethod
    def __getitem__(self, index: int) -> Path | ImageBytes: ...

    @abstractmethod
    def get_caption(self, index: int) -> str:
        """Return the image's caption, or an empty string if it has none."""

    @abstractmethod
    def get_manifest_line(self, index: int) -> str:
        """Return the line that refers to the image in a manifest."""

    @abstractmethod
    def compute_name_digest(self) -> str:
        """Return a digest of file names and sizes, which does not change when the data is moved."""

    @abstractmethod
    def compute_content_digest(self) -> str:
        """Return a digest of the files' bytes, or of a sample of them in a very large collection."""


class ImageFiles(ImageCollection):
    def __init__(self, paths: Iterable[Path], *, shuffled: bool = True) -> None:
        self._paths = np.array(list(map(os.fsencode, paths)), np.bytes_)
        if shuffled:
            # Shuffled once, so that any slice, such as the validation images, is a uniform sample.
            self._paths = self._paths[np.random.default_rng(0).permutation(len(self._paths))]
        self.blocks = StorageBlocks.from_count(len(self._paths))

    def __getitem__(self, index: int) -> Path:
        return Path(os.fsdecode(self._paths[index]))

    def get_caption(self, index: int) -> str:
        # img2dataset's `files` output has a .txt caption beside each image. Elsewhere such a file may hold YOLO labels.
        path = self[index]
        if not (path.parent.parent / f"{path.parent.name}_stats.json").exists():
            return ""
        return read_text(caption_path) if (caption_path := path.with_suffix(".txt")).exists() else ""

    def get_manifest_line(self, index: int) -> str:
        return str(self[index].absolute())

    def compute_name_digest(self) -> str:
        # File sizes matter only if the content digest covers just a sample.
        return compute_name_digest(map(os.fsdecode, self._paths), with_sizes=len(self) >= MAX_HASHED_FILES)

    def compute_content_digest(self) -> str:
        sample = self._paths[:: len(self) // MAX_HASHED_FILES + 1]
        return compute_content_digest(list(map(os.fsdecode, sample.tolist())))


class Shards(ImageCollection):
    def __init__(self, files: Sequence[Path], image_counts: Sequence[int], blocks: StorageBlocks) -> None:
        self.files, self.blocks, self._block_ends = files, blocks, np.cumsum(blocks.sizes)
        self.file_starts = np.cumsum([0, *image_counts])

    def get_manifest_line(self, index: int) -> str:
        file_index = int(self.file_starts.searchsorted(index, side="right")) - 1
        return f"{self.files[file_index].absolute()}#{index - self.file_starts[file_index]}"

    def compute_name_digest(self) -> str:
        return compute_name_digest(self.files)

    def compute_content_digest(self) -> str:
        return compute_shard_digest(self.files)

    def _locate_image(self, index: int) -> tuple[int, int]:
        """Return the index of the image's block, and the image's position in that block."""
        block = int(self._block_ends.searchsorted(index, side="right"))
        return block, int(index - self._block_ends[block] + self.blocks.sizes[block])


class TarShards(Shards):
    """WebDataset shards. One with an img2dataset `_stats.json` beside it is opened only when it is first read."""

    def __init__(self, files: Sequence[Path]) -> None:
        image_counts = [_count_tar_images(file) for file in files]
        super().__init__(files, image_counts, StorageBlocks(np.array(image_counts), _SHARD_SHUFFLE_WINDOW))

    def __getitem__(self, index: int) -> ImageBytes:
        block, position = self._locate_image(index)
        members = _load_tar_index(shard := self.files[block])
        if position >= len(members):
            raise UserError(f"{shard} is damaged after its first {len(members):,} images. Download it again.")
        offset, size, name = members[position]
        return ImageBytes(f"{shard}/{name.decode()}", _read_tar_member(shard, offset, size))

    def get_caption(self, index: int) -> str:
        block, position = self._locate_image(index)
        image = _load_tar_index(shard := self.files[block])[position]
        captions = _load_tar_index(shard, (".txt",))
        captions = captions[captions["name"] == image["name"].split(b".")[0] + b".txt"]
        if not len(captions):
            return ""
        # A key may repeat in several directories of a shard, and the files of one sample are adjacent.
        offset, size, _ = captions[np.abs(captions["offset"] - image["offset"]).argmin()]
        return _read_tar_member(shard, offset, size).decode("utf-8-sig", "replace")


def _read_tar_member(shard: Path, offset: int, size: int) -> bytes:
    if is_gzipped(shard):
        return _get_gzip_reader(shard, shard.stat().st_mtime_ns, os.getpid()).read(int(offset), int(size))
    with shard.open("rb") as file:
        file.seek(offset)
        return file.read(size)


@lru_cache(maxsize=2 * _SHARD_SHUFFLE_WINDOW)
def _get_gzip_reader(shard: Path, _mtime_ns: int, _process_id: int) -> GzipReader:
    """A forked worker gets its own reader, since a thread of its parent may have held the reader's lock."""
    return GzipReader(shard)


def _count_tar_images(shard: Path) -> int:
    with suppress(OSError, ValueError, KeyError):
        return int(json.loads(shard.with_name(f"{shard.stem}_stats.json").read_bytes())["successes"])
    # An unreadable shard counts as one image, so that it is reported when that image is read.
    return max(1, len(_load_tar_index(shard)))


@lru_cache(maxsize=4 * _SHARD_SHUFFLE_WINDOW)
def _load_tar_index(shard: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> np.ndarray:
    """Return the offset, size and name of each member with one of `suffixes`. Workers share it through the cache."""

    def write_index(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, _scan_tar(shard, suffixes))

    key = compute_cache_key((shard.resolve(), shard.stat().st_size, shard.stat().st_mtime_ns))
    key += "" if suffixes == IMAGE_SUFFIXES else suffixes[0]
    # Existing `shards-v1` caches may hold an empty index for a gzipped shard.
    cache = DiskCache("gzipped-shards-v1" if is_gzipped(shard) else "shards-v1")
    return np.load(cache.ensure_entry(f"{key}.npy", write_index))


def _scan_tar(shard: Path, suffixes: tuple[str, ...]) -> np.ndarray:
    members = []
    corruption_errors = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)
    with suppress(*corruption_errors), tarfile.open(shard, "r:gz" if is_gzipped(shard) else "r:") as archive:
        for member in archive:
            name = member.name.rsplit("/", 1)[-1]
            if member.isfile() and name.lower().endswith(suffixes) and not name.startswith("."):
                members.append((member.offset_data, member.size, name.encode("ascii", "replace")))
    name_length = max((len(name) for *_, name in members), default=1)
    return np.array(members, dtype=[("offset", np.int64), ("size", np.int64), ("name", f"S{name_length}")])
