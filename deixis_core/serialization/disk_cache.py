"""A disk cache for results that can be recomputed.

A key covers everything that its entry depends on, so entries never become stale. Writes are atomic, any process may
write any entry, and a corrupt entry counts as absent.
"""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from deixis_core.errors import UserError, WriteError
from deixis_core.serialization.checksums import compute_cache_key as compute_cache_key
from deixis_core.serialization.checksums import compute_checksum
from deixis_core.serialization.checksums import compute_file_digest as compute_file_digest
from deixis_core.serialization.files import (
    get_cache_directory,
    hold_lock,
    list_files,
    remove_path,
    write_atomically,
)

# Label readers use the cache, and must not import torch.
if TYPE_CHECKING:
    from torch import Tensor


class DiskCache:
    """The entries in `root / name`. `root` defaults to the user's cache directory. Keys may contain slashes."""

    def __init__(self, name: str, root: Path | None = None) -> None:
        self.directory = (root or get_cache_directory()) / name

    def load_tensors(self, key: str) -> dict[str, "Tensor"] | None:
        """Return the tensors stored under `key`, or None if they are absent or corrupt."""
        from deixis_core.serialization.weights import read_weights

        with suppress(UserError):
            return read_weights(self.directory / f"{key}.safetensors")
        return None

    def save_tensors(self, key: str, tensors: Mapping[str, "Tensor"]) -> None:
        """Store tensors under `key`. There can be millions of such entries, so this takes no lock and does no fsync."""
        from deixis_core.serialization.weights import save_weights

        path = self.directory / f"{key}.safetensors"
        staging_path = path.with_name(f".{uuid.uuid4().hex}")
        with self._report_write_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                # safetensors rejects tensors that share memory.
                save_weights({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, staging_path)
                staging_path.replace(path)
            finally:
                staging_path.unlink(missing_ok=True)

    def ensure_entry(self, key: str, write: Callable[[Path], object]) -> Path:
        """Return the path of a file or directory entry. If it is absent or corrupt, `write(path)` builds it first."""
        path = self.directory / key
        record_path = path.with_name(f".{path.name}.checksums")
        if _is_intact(path, record_path):
            return path
        with self._report_write_errors(), hold_lock(path.with_name(f".{path.name}.lock"), path):
            # Workers tend to request the same entry at the same time. The first one builds it.
            if not _is_intact(path, record_path):
                remove_path(path)
                with write_atomically(path) as staging_path:
                    write(staging_path)
                record_path.write_bytes(_serialize_checksums(path))
        return path

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, UserError) or error.errno is None:
                raise
            raise WriteError(error.errno, error.strerror, str(error.filename or self.directory)) from error


def _serialize_checksums(path: Path) -> bytes:
    return json.dumps({str(file.relative_to(path)): compute_checksum(file) for file in list_files(path)}).encode()


def _is_intact(path: Path, record_path: Path) -> bool:
    try:
        return path.exists() and record_path.read_bytes() == _serialize_checksums(path)
    except OSError:
        return False
