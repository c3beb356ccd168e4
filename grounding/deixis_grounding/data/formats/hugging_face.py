"""Hugging Face detection datasets: Parquet files or an image folder's metadata.jsonl, with an `objects` column."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deixis_core.data.discovery import get_file_name, locate_files
from deixis_core.data.scanning import read_image_sizes
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.coco import infer_box_format
from deixis_grounding.data.formats.fields import XYWH, make_annotation, parse_box, parse_class_name, parse_size
from deixis_grounding.data.formats.parsing import Rows, number_rows, read_parquet_schema, read_rows
from deixis_grounding.data.image_paths import extract_embedded_image
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import Annotation, ImageRecord

_CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "category_id")


def read_hugging_face(
    path: Path, rows: Rows, split: str, images: Path | None, config: LabelsConfig, warnings: LoadWarnings
) -> list[ImageRecord]:
    """Read the parsed `rows` of the file at `path`. Embedded images are written to the cache."""
    names = _read_class_names(path)

    def read_image(row: Any, origin: str) -> tuple[ImageRecord, list[Any]]:
        image = row["image"] if isinstance(row.get("image"), dict) else {"path": row.get("image")}
        name = row.get("file_name") or image.get("path") or f"{path.stem}-{origin.split()[-1]}.jpg"
        record = ImageRecord(name, origin, parse_size(row.get("width"), row.get("height"), origin), split=split)
        if image.get("bytes"):
            record.name, record.path = get_file_name(name), extract_embedded_image(name, image["bytes"])
        objects = row["objects"] or []
        if isinstance(objects, dict):
            columns = {key: value for key, value in objects.items() if value}
            objects = [dict(zip(columns, values)) for values in zip(*columns.values(), strict=True)]
        return record, [{"bbox": each["bbox"], **each} for each in objects]

    def read_object(entry: Any, origin: str) -> Annotation | None:
        category = entry[next((key for key in _CLASS_KEYS if key in entry), "category")]
        if type(category) is int:
            if not names:
                raise UserError(
                    f"{path} has class numbers but no names. Add classes.txt, with one name per line, next to it."
                )
            if not 0 <= category < len(names):
                raise UserError(f"{origin}: class {category} is not among the {len(names)} names, which start at 0.")
            category = names[category]
        x, y, a, b = parse_box(entry["bbox"], origin, XYWH)
        box = (x, y, a, b) if is_xyxy else (x, y, x + a, y + b)
        if annotation := make_annotation(
            parse_class_name(category, origin), box, entry.get("segmentation"), origin, warnings
        ):
            annotation.is_crowd = entry.get("iscrowd") == 1
        return annotation

    pairs = read_rows(rows, read_image, warnings)
    records = [record for record, _ in pairs]
    if unlocated := [record.name for record in records if record.path is None]:
        paths = locate_files(unlocated, path, images)
        for record in records:
            record.path = record.path or paths.get(record.name)
    # Datasets on the Hub use either box format, which only the image sizes can tell apart.
    sizes = read_image_sizes([None if record.size else record.path for record in records])
    boxes = (
        (each["bbox"], record.size or size or (0, 0))
        for (record, entries), size in zip(pairs, sizes)
        for each in entries
    )
    is_xyxy = (config.box_format or infer_box_format(boxes, path)) == "xyxy"
    categories = tuple(filter(None, (parse_class_name(name, str(path)) for name in names)))
    for record, entries in pairs:
        record.objects = read_rows(number_rows(f"{record.origin}, object", entries), read_object, warnings)
        record.categories = categories
    return records


def _read_class_names(path: Path) -> list[str]:
    """Return the names of the `ClassLabel` feature in a Parquet file, or else those in a nearby classes.txt."""
    if path.suffix.lower() == ".parquet":
        metadata = json.loads((read_parquet_schema(path).metadata or {}).get(b"huggingface", "{}"))
        for objects in _find_values(metadata, "objects"):
            features = (feature for key in _CLASS_KEYS for feature in _find_values(objects, key))
            if names := next((names for feature in features for names in _find_values(feature, "names")), None):
                return names
    for file in (directory / "classes.txt" for directory in path.absolute().parents[:2]):
        if file.is_file():
            return [line for _, line in read_numbered_lines(file)]
    return []


def _find_values(tree: Any, key: str) -> Iterator[Any]:
    """Yield the values of `key` at any depth, since each release of `datasets` nests features differently."""
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree if isinstance(tree, list) else ()):
        yield from [value] if name == key else _find_values(value, key)
