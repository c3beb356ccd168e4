"""Reads caption files: COCO and Karpathy JSON, JSON Lines, tables with a header, and Flickr's headerless tables."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deixis_core.data.discovery import IMAGE_SUFFIXES, find_image_directory, join_path
from deixis_core.data.splits import UNSPLIT, infer_split_from_file
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines, read_text

_COLUMN_ALIASES = {
    "image": ("filepath", "image", "file_name", "filename", "image_path", "image_name", "path"),
    "text": ("caption", "text", "title", "comment"),
    "translation": ("translation",),
    "split": ("split",),
}
_MAX_LINES_BEFORE_HEADER = 20
TRAINING_SPLITS = ("all", "train", "restval")
_HELD_OUT_SPLITS = ("val", "valid", "validation", "test")


class Caption(NamedTuple):
    image: str = ""
    text: str = ""
    translation: str = ""
    split: str = "all"


def is_caption_file(path: Path) -> bool:
    """Return whether `path` holds captions, as opposed to images, a manifest, or annotations with boxes."""
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in (".json", ".jsonl", ".txt"):
        return suffix in (".csv", ".tsv", ".token")
    if suffix == ".json":
        text = read_text(path)
        # gRefCOCO stores boxes in another file, and refers to them by `ann_id`.
        has_boxes = re.search(r'"(bbox|ann_id)"\s*:', text) is not None
        return not has_boxes and ('"caption"' in text or '"sentences"' in text)
    first = next((line for _, line in read_numbered_lines(path)), "").strip()
    if suffix == ".jsonl":
        return not re.search(r'"(boxes|bbox|detection|grounding)"', first)
    return not re.fullmatch(r"(.*#)?\d*", first) and not first.lower().endswith(IMAGE_SUFFIXES)


def read_captions(path: Path) -> list[Caption]:
    """Return the rows that have an image or a text. Raises UserError for a malformed or ambiguous file."""
    text = read_text(path)
    try:
        if path.suffix.lower() == ".jsonl":
            rows = [_parse_json_line(line, f"line {number}") for number, line in read_numbered_lines(path)]
        else:
            rows = _parse_json(json.loads(text)) if text.lstrip()[:1] in ("{", "[") else _parse_table(text)
        if not any(row.text for row in rows):
            raise ValueError("it has no captions")
    except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        raise UserError(
            f"{path} is not a caption file ({error}). Use COCO or Flickr format, or a table or JSON Lines with the "
            "columns filepath and title."
        ) from None
    return [row for row in rows if row.image or row.text]


def read_training_captions(path: Path) -> list[Caption]:
    """Like `read_captions`, but rows without a split get the one in the name of their file or directory."""
    file_split = infer_split_from_file(path)
    file_split = "test" if file_split.startswith("test") else file_split
    rows = [row._replace(split=file_split) if row.split == UNSPLIT else row for row in read_captions(path)]
    for row in rows:
        if row.split not in (*TRAINING_SPLITS, *_HELD_OUT_SPLITS):
            raise UserError(f"{path} has the unknown split {row.split!r}. Use train, val or test.")
    return rows


def locate_images(rows: Sequence[Caption], path: Path, images: Path | None) -> dict[str, Path]:
    """Map each image name in `rows` to its file, in the directory `images` or else near the caption file `path`."""
    names = list(dict.fromkeys(row.image for row in rows if row.image))
    root = find_image_directory(names, path, images) if names else path
    # Paths in open_clip's tables are relative to the working directory.
    root = Path() if root is None and join_path(Path(), names[0]).is_file() else root
    if root is None:
        raise UserError(f"The images of {path}, such as {names[0]}, are not near it. Add --images DIRECTORY.")
    return {name: join_path(root, name) for name in names}


def _parse_json(content: dict[str, Any]) -> list[Caption]:
    if "annotations" in content:
        names = {image["id"]: image["file_name"] for image in content["images"]}
        return [
            Caption(names[annotation["image_id"]], _clean_text(annotation["caption"]))
            for annotation in content["annotations"]
        ]
    # Karpathy's format, which defines the standard splits of COCO and Flickr30k.
    return [
        Caption(
            str(Path(image.get("filepath", ""), image["filename"])), _clean_text(sentence["raw"]), "", image["split"]
        )
        for image in content["images"]
        for sentence in image["sentences"]
    ]


def _parse_json_line(line: str, location: str) -> Caption:
    try:
        record = json.loads(line)
        values = list(record.values())
        row = _make_caption(
            {field: values[column] or "" for field, column in _find_columns(list(record)).items()}, location
        )
    except (json.JSONDecodeError, AttributeError):
        raise ValueError(f"{location} is not a JSON object of strings") from None
    if not row.image and not row.text:
        raise ValueError(f"{location} has neither an image nor a caption")
    return row


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    names, columns = [re.sub(r"[\s-]+", "_", name.strip(' \t\xa0"#').lower()) for name in header], {}
    for field, aliases in _COLUMN_ALIASES.items():
        for alias in (alias for alias in aliases if alias in names and field not in columns):
            if names.count(alias) > 1:
                raise ValueError(f"the column {alias} appears twice")
            columns[field] = names.index(alias)
    return columns


def _make_caption(cells: Mapping[str, str], location: str) -> Caption:
    row = Caption(**{field: cell.strip() if field == "image" else _clean_text(cell) for field, cell in cells.items()})
    if row.translation and not row.text:
        raise ValueError(f"{location} has a translation and no caption")
    return row._replace(split=row.split.lower() or "all")


def _parse_table(text: str) -> list[Caption]:
    lines = text.split("\n")
    for start, line in enumerate(lines[:_MAX_LINES_BEFORE_HEADER]):
        if any(suffix in line.lower() for suffix in IMAGE_SUFFIXES):
            break
        separator = max("\t,;", key=line.count)
        if "text" in _find_columns(line.split(separator)):
            return list(_parse_table_with_header(lines, start, separator if separator in line else None))
    return _parse_flickr_table(text)


def _parse_table_with_header(lines: list[str], start: int, separator: str | None) -> Iterator[Caption]:
    table_lines = (line + "\n" for line in lines[start:])
    reader = csv.reader(table_lines, delimiter=separator or "\t", strict=True, skipinitialspace=separator != "\t")
    header = next(reader)
    columns = _find_columns(header)
    while True:
        line_number = start + reader.line_num + 1
        location = f"line {line_number}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise ValueError(f"{location} has a stray quotation mark; quote the caption and double the mark") from None
        if cells is None:
            return
        if columns["text"] == len(header) - 1 and separator == ",":
            # Flickr8k leaves commas in its captions unquoted.
            cells = [*cells[: len(header) - 1], ", ".join(filter(None, cells[len(header) - 1 :]))]
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"{location} has more cells than the header; quote a caption that holds the separator")
        row = _make_caption({field: "".join(cells[column : column + 1]) for field, column in columns.items()}, location)
        if _find_columns(cells) == columns:
            continue
        if row.image and not row.image.lower().endswith(IMAGE_SUFFIXES):
            raise ValueError(f"{location} has {row.image[:60]!r} instead of an image file name")
        if row.image and start + reader.line_num > line_number and any(s in row.text for s in IMAGE_SUFFIXES):
            raise ValueError(f"a quotation mark on {location} is not closed, and includes the next rows")
        if "image" not in columns and any(cell.strip().lower().endswith(IMAGE_SUFFIXES) for cell in cells):
            raise ValueError(f"{location} names an image, but no column is called filepath")
        yield row


def _parse_flickr_table(text: str) -> list[Caption]:
    """Parse rows of the form `name#0<tab>caption`, `name| 0| caption` or `name,caption`."""
    separator = re.search(r"[\t|,;]", text)
    if separator is None:
        raise ValueError("its lines are not an image and a caption")
    quoting: Any = csv.QUOTE_MINIMAL if separator[0] in ",;" else csv.QUOTE_NONE
    table = csv.reader(io.StringIO(text), delimiter=separator[0], quoting=quoting)
    rows = []
    for number, (name, *rest) in enumerate(row for row in table if "".join(row).strip()):
        name = re.sub(r"#\d+$", "", name.strip())
        caption = _clean_text(separator[0].join(rest[1:] if len(rest) > 1 and rest[0].strip().isdigit() else rest))
        if "." in name and caption:
            rows.append(Caption(name, caption))
        elif number:
            raise ValueError(f"row {number + 1} is not an image and a caption")
        elif "text" not in _find_columns(rest):
            raise ValueError("no column is called title or caption")
    return rows


def _clean_text(text: str) -> str:
    return " ".join(text.split())
