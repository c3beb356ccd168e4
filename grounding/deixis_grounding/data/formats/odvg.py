"""ODVG, the fine-tuning format of Grounding DINO: one line for each image, with `detection` or `grounding`."""

from typing import Any

from deixis_core.errors import UserError
from deixis_grounding.data.formats.fields import (
    XYXY,
    group_phrases,
    make_annotation,
    make_target,
    parse_box,
    parse_class_name,
    parse_size,
)
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import Annotation, ImageRecord, Target


def read_odvg_row(row: Any, origin: str, split: str, warnings: LoadWarnings) -> ImageRecord:
    size = parse_size(row.get("width"), row.get("height"), origin)
    record = ImageRecord(str(row["filename"]).strip(), origin, size, split=split)
    if "detection" in row:
        instances = row["detection"]["instances"]
        record.objects = [label for each in instances if (label := _read_instance(each, origin, warnings))]
    if "grounding" in row or "detection" not in row:
        phrases = [pair for region in row["grounding"]["regions"] for pair in _read_region(region, origin)]
        record.expressions = group_phrases(phrases, split, origin)
    return record


def _read_instance(instance: Any, origin: str, warnings: LoadWarnings) -> Annotation | None:
    if "category" not in instance:
        raise UserError(f"{origin}: an instance has no `category`. Write its class name there, next to `label`.")
    box = parse_box(instance["bbox"], origin, XYXY)
    if 0 < max(box) <= 1:
        raise UserError(f"{origin}: the box {list(box)} looks like fractions of the image size. Write it in pixels.")
    return make_annotation(parse_class_name(instance["category"], origin), box, None, origin, warnings)


def _read_region(region: Any, origin: str) -> list[tuple[Any, Target]]:
    """Pair each of a region's phrases with each of its boxes."""
    boxes = region["bbox"] if isinstance(region["bbox"][0], list) else [region["bbox"]]
    phrases = region["phrase"] if isinstance(region["phrase"], list) else [region["phrase"]]
    targets = [make_target(box, None, origin) for box in boxes]
    return [(phrase, target) for phrase in phrases for target in targets]
