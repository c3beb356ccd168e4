"""Text file reading, atomic writes and output locks."""

import errno
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from deixis_core.errors import UserError, WriteError

_STAGING_SUFFIX = ".partial"


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a BOM and with any line ending."""
    with _open_text(path) as file:
        return file.read()


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the non-blank lines of a UTF-8 file with their 1-based line numbers."""
    with _open_text(path) as file:
        yield from ((number, line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip())


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that contains one JSON object."""
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore the file.") from None


def get_error_number(error: BaseException) -> int | None:
    """Return the errno of an I/O error, including those that libraries report only in their message."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno
    # Libraries written in Rust: safetensors, tokenizers and hf_xet. On Windows the number is a Win32 error code.
    if match := re.search(r"\(os error (\d+)\)", str(error)):
        return OSError(int(match[1]), "", None, int(match[1])).errno
    # NumPy's `tofile`, and SQLite.
    return errno.ENOSPC if re.search(r"\d+ requested and \d+ written|disk is full", str(error)) else None


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise an I/O error that names no file (such as ENOSPC) or a staging file as a WriteError for `path`."""
    try:
        yield
    except Exception as error:
        filename = getattr(error, "filename", None)
        is_reported = isinstance(error, UserError) if filename is None else _STAGING_SUFFIX not in str(filename)
        if is_reported or (number := get_error_number(error)) is None:
            raise
        raise WriteError(number, os.strerror(number), str(path)) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden staging path for a file or directory, which is renamed to `path` once it is flushed to disk.

    Writers of one path are serialized, and each removes what a killed writer left. I/O errors name `path`.
    An existing empty directory is filled in place, because it cannot be replaced on Windows, nor anywhere if it is a
    mount point or the working directory.
    """
    path = path.absolute()
    fills_directory = is_empty_directory(path)
    staging_path = path / _STAGING_SUFFIX if fills_directory else path.with_name(f".{path.name}{_STAGING_SUFFIX}")
    with hold_lock(staging_path.with_name(f"{staging_path.name}.lock"), path), attach_path_to_errors(path):
        remove_path(staging_path)
        try:
            mode = _get_default_mode(staging_path)
            yield staging_path
            for file in list_files(staging_path):
                _flush_file(file, mode)
            if fills_directory and staging_path.is_dir():
                _move_entries(staging_path, path)
            else:
                staging_path.replace(path)
        finally:
            remove_path(staging_path)


@contextmanager
def lock_output(path: Path, *, is_directory: bool = False) -> Iterator[None]:
    """Lock a job's output. Raises at once if another job holds the lock or if `path` is not writable.

    Inspect the output only after entering. In a distributed job, rank 0 holds the lock for all ranks.
    """
    if os.environ.get("RANK", "0") != "0":
        yield
        return
    path = path.resolve()
    if is_directory and path.is_file():
        raise UserError(f"{path} is a file. Give a directory for --out.")
    lock_path = path / ".lock" if is_directory else path.with_name(f".{path.name}.lock")
    created_directories = [parent for parent in lock_path.parents if not os.path.lexists(parent)]
    try:
        with hold_lock(lock_path, path, blocking=False):
            yield
    finally:
        # A job that wrote nothing leaves no empty directory.
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


@contextmanager
def hold_lock(lock_path: Path, output: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an inter-process lock that guards `output`. The OS releases the lock of a killed process."""
    # Imported here because it loads asyncio, and prediction takes no lock.
    from filelock import FileLock, Timeout

    lock = FileLock(lock_path)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=blocking)
    except Timeout:
        raise UserError(f"Another job is writing {output}. Wait for it to end, or choose another --out.") from None
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(output)) from None
    try:
        yield
    finally:
        # Unlink before releasing: the next holder detects that its lock file is gone and creates a new one.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _get_default_mode(unused_path: Path) -> int:
    """Return the permissions of a new file. The umask cannot be read without changing it for every thread."""
    unused_path.touch()
    mode = stat.S_IMODE(unused_path.stat().st_mode)
    unused_path.unlink()
    return mode


def _flush_file(path: Path, mode: int) -> None:
    # safetensors writes through a temporary file that only its owner can read.
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _move_entries(source: Path, destination: Path) -> None:
    if not is_empty_directory(destination):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
    # Readers recognize a model by its config.json, so that file is moved last.
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == "config.json"):
        entry.replace(destination / entry.name)


def is_empty_directory(path: Path) -> bool:
    """Return whether `path` is a directory that contains at most hidden entries."""
    return path.is_dir() and not any(path.glob("[!.]*"))


def list_files(path: Path) -> list[Path]:
    """Return all files below a directory, or `[path]` for a file."""
    return sorted(file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return the directory for results that can be recomputed: $DEIXIS_CACHE, or ~/.cache/deixis."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deixis"
    return Path(os.environ.get("DEIXIS_CACHE") or default)
