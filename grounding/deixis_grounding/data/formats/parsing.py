"""Parses annotation files into plain Python values, without running any code from them."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from xml.etree import ElementTree

from pydantic_core import from_json

from deixis_core.errors import UserError
from deixis_core.extras import require_extra
from deixis_core.serialization.files import read_numbered_lines, read_text
from deixis_grounding.data.load_warnings import LoadWarnings

Rows = list[tuple[str, Any]]
"""Pairs of an origin, such as "a.jsonl, line 3", and a parsed record."""

RECORD_ERRORS = (UserError, KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError)
"""The exceptions that a record of the wrong shape causes."""


def make_record_error(origin: str, error: Exception) -> UserError:
    """Convert one of `RECORD_ERRORS` into a UserError that names the record at `origin`."""
    if isinstance(error, UserError):
        return error
    if isinstance(error, KeyError):
        return UserError(f"{origin} lacks the key {error}. Add it, or remove the record.")
    return UserError(f"{origin} is not a valid record of this format ({error}).")


@contextmanager
def wrap_record_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except RECORD_ERRORS as error:
        raise make_record_error(origin, error) from None


def read_rows[T](
    rows: Iterable[tuple[str, Any]], read_row: Callable[[Any, str], T | None], warnings: LoadWarnings
) -> list[T]:
    """Return `read_row(row, origin)` for each row, except where it is None. Errors are added to `warnings`."""
    results = []
    for origin, row in rows:
        try:
            if (result := read_row(row, origin)) is not None:
                results.append(result)
        except RECORD_ERRORS as error:
            warnings.add_error(make_record_error(origin, error))
    return results


def parse_annotation_file(path: Path) -> Rows | dict[str, Any]:
    """Return the top-level object of a COCO-style file, or the rows of any other. The content decides the format."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if magic == b"PAR1":
        return number_rows(f"{path}, record", _read_parquet_rows(path))
    if magic.startswith((b"PK", b"\x80", b"(l", b"]")):
        return number_rows(f"{path}, record", _read_pickle(path, is_zip=magic.startswith(b"PK")))
    text = read_text(path)
    try:
        content = from_json(text)
    except ValueError as error:
        if text.strip() and "trailing characters" not in str(error):
            raise UserError(f"{path} is neither JSON nor JSON Lines ({error}). Give an annotation file.") from None
        return list(read_json_lines(path))
    if isinstance(content, dict) and ("images" in content or ("annotations" in content and "data" not in content)):
        return content
    return number_rows(f"{path}, record", content if isinstance(content, list) else [content])


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the origin and the parsed value of each non-blank line."""
    prefix = f"{path}, line"
    for number, line in read_numbered_lines(path):
        try:
            yield f"{prefix} {number}", from_json(line)
        except ValueError:
            raise UserError(f"{prefix} {number} is not JSON. Write one complete object on each line.") from None


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not XML ({error}). Export it again.") from None


def read_parquet_schema(path: Path) -> Any:
    """Return the file's `pyarrow.Schema`, which is empty if the file is unreadable."""
    with require_extra("parquet", "Reading Parquet files"):
        import pyarrow.parquet
    try:
        return pyarrow.parquet.read_schema(path)
    except (pyarrow.ArrowException, OSError):
        return pyarrow.schema([])


def number_rows(prefix: str, rows: Iterable[Any]) -> Rows:
    """Give each row the origin `prefix` followed by its position, from 1."""
    return [(f"{prefix} {number}", row) for number, row in enumerate(rows, 1)]


def _read_parquet_rows(path: Path) -> list[Any]:
    with require_extra("parquet", "Reading Parquet files"):
        import pyarrow.parquet
    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is a corrupt Parquet file ({error}). Download it again.") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it imports {module}.{name}, and only plain values are allowed")


def _read_pickle(path: Path, *, is_zip: bool) -> list[Any]:
    try:
        if is_zip:
            import torch

            rows = torch.load(path, weights_only=True)
        else:
            with path.open("rb") as file:
                # The original RefCOCO files come from Python 2, whose strings are bytes.
                pickles = (_PlainUnpickler(file, encoding="utf-8", errors="replace").load() for _ in range(4))
                # torch's legacy format has a magic number, a version and system information before the content.
                if isinstance(rows := next(pickles), int):
                    *_, rows = pickles
    except (pickle.UnpicklingError, EOFError, ValueError, RuntimeError, IndexError, KeyError) as error:
        raise UserError(f"Cannot read {path}: {str(error).splitlines()[0][:150]}. Give the original file.") from None
    if not isinstance(rows, list):
        raise UserError(f"{path} holds no list of records. Give an annotation file.")
    return rows
