"""File digests, and detection of corrupt files.

SHA-256 identifies content. XXH3, which is several times as fast, detects corruption. The hash of a large file is
memoized by the file's path, inode, size and timestamps, so each version of the file is read once.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from deixis_core.errors import UserError
from deixis_core.serialization.files import get_cache_directory, read_json
from deixis_core.serialization.migrations import FORMAT_VERSION, UNVERSIONED_FORMAT

CHECKSUMS_FILE = "checksums.json"
TENSOR_FILE_METADATA = {"deixis": f"format {FORMAT_VERSION}, xxh3 {'0' * 16}"}
"""Metadata for a new safetensors file. `embed_checksum` replaces the zeros."""

_METADATA_PATTERN = re.compile(rb'"deixis":"format (\d+), xxh3 ([0-9a-f]{16})"')
# safetensors writes the metadata at the start of its header.
_METADATA_SEARCH_BYTES = 256
_MIN_MEMOIZED_BYTES = 2**23
_HASH_FUNCTIONS: dict[str, Any] = {"sha256": hashlib.sha256, "xxh3": xxhash.xxh3_64}
_ZERO_RUN_BYTES = 256
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I8": 1}


def compute_cache_key(content: object) -> str:
    """Return 32 hexadecimal digits for bytes, or for plain values such as nested tuples of strings and numbers."""
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    return _hash_file(path, "sha256")


def compute_checksum(path: Path) -> str:
    """Return the 64-bit XXH3 of a file, in hexadecimal."""
    return _hash_file(path, "xxh3")


def _hash_file(path: Path, algorithm: str, offset: int = 0) -> str:
    status = path.stat()
    if status.st_size < _MIN_MEMOIZED_BYTES:
        return _read_and_hash(path, algorithm, offset)
    state = (algorithm, offset, path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo_path = get_cache_directory() / "digests-v1" / compute_cache_key(state)
    with suppress(OSError, ValueError):
        digest, memo_checksum = memo_path.read_text().split()
        if memo_checksum == compute_cache_key(digest):
            return digest
    digest = _read_and_hash(path, algorithm, offset)
    with suppress(OSError):
        memo_path.parent.mkdir(parents=True, exist_ok=True)
        memo_path.write_text(f"{digest} {compute_cache_key(digest)}")
    return digest


def _read_and_hash(path: Path, algorithm: str, offset: int) -> str:
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.file_digest(file, _HASH_FUNCTIONS[algorithm]).hexdigest()


def write_checksums(directory: Path, names: Iterable[str]) -> None:
    """Record the checksums of the named files of `directory` in its checksums.json."""
    checksums = {name: _read_and_hash(directory / name, "xxh3", 0) for name in sorted(names)}
    (directory / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2) + "\n", encoding="utf-8")


def verify_checksums(directory: Path) -> None:
    """Raise UserError if a file of `directory` differs from its entry in checksums.json, if there is one."""
    if not (directory / CHECKSUMS_FILE).exists():
        return
    expected = read_json(directory / CHECKSUMS_FILE)
    for path in directory.iterdir():
        if path.name in expected and compute_checksum(path) != expected[path.name]:
            raise UserError(
                f"{path} is damaged: its checksum does not match. Copy or download it again. "
                f"If you edited it, remove its line from {CHECKSUMS_FILE}."
            )


def embed_checksum(path: Path) -> None:
    """Complete a safetensors file that was written with TENSOR_FILE_METADATA. The checksum covers all later bytes."""
    match = _find_metadata(path)
    assert match is not None
    checksum = _read_and_hash(path, "xxh3", match.end())
    with path.open("rb+") as file:
        file.seek(match.start(2))
        file.write(checksum.encode())


def read_format_version(path: Path) -> int:
    """Return the format version that a safetensors file records."""
    match = _find_metadata(path)
    return int(match[1]) if match else UNVERSIONED_FORMAT


def verify_tensor_file(path: Path) -> None:
    """Raise UserError if a safetensors file is truncated, fails its checksum or, lacking one, has a zeroed tail."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            pass
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
    if match := _find_metadata(path):
        if _hash_file(path, "xxh3", match.end()) != match[2].decode():
            raise UserError(f"{path} is damaged: its checksum does not match. Copy or download it again.")
    elif _has_zeroed_tail(path):
        raise UserError(f"{path} is damaged: it ends in zeros, like an interrupted copy. Copy or download it again.")


def _find_metadata(path: Path) -> re.Match[bytes] | None:
    with path.open("rb") as file:
        return _METADATA_PATTERN.search(file.read(_METADATA_SEARCH_BYTES))


def _has_zeroed_tail(path: Path) -> bool:
    """Return whether dense values stop in the middle of a tensor's row, and only zeros follow until the file's end.

    Zero-initialized tensors and padding rows start at a row boundary, and so do not count.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        zeros_start, chunk_bytes = size, _ZERO_RUN_BYTES
        while zeros_start > 0:
            chunk_start = file.seek(max(0, zeros_start - chunk_bytes))
            nonzero_prefix = file.read(zeros_start - chunk_start).rstrip(b"\0")
            zeros_start, chunk_bytes = chunk_start + len(nonzero_prefix), 2**20
            if nonzero_prefix:
                break
        if size - zeros_start < _ZERO_RUN_BYTES:
            return False
        file.seek(0)
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if zeros_start < data_start:
            return True
        for name, entry in json.loads(file.read(data_start - 8)).items():
            if name == "__metadata__" or entry["dtype"] not in _ELEMENT_BYTES or not entry["shape"]:
                continue
            start, end = (data_start + offset for offset in entry["data_offsets"])
            if start < zeros_start < end:
                row_bytes = entry["shape"][-1] * _ELEMENT_BYTES[entry["dtype"]]
                preceding = file.read(zeros_start - file.seek(max(start, zeros_start - _ZERO_RUN_BYTES)))
                is_dense = preceding.count(0) < 0.6 * len(preceding)
                return is_dense and -(zeros_start - start) % row_bytes >= 16
    return False
