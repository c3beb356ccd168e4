"""Formats of referring expressions: our JSON Lines, and RefCOCO as each project distributes it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from deixis_core.data.discovery import get_file_name
from deixis_core.errors import UserError
from deixis_grounding.data.formats.coco import NO_TARGET_ID, CocoIndex, normalize_id
from deixis_grounding.data.formats.fields import XYWH, infer_style, make_expression, make_target, parse_size
from deixis_grounding.data.formats.parsing import parse_annotation_file, wrap_record_errors
from deixis_grounding.data.image_paths import extract_embedded_image
from deixis_grounding.data.records import ImageRecord, Target

LMMS, LMMS_PREFIX = "lmms-lab parquet", "lmms-"


def make_refs_reader(path: Path) -> Callable[[Any, str], ImageRecord]:
    """Return the row reader for the original RefCOCO file at `path`, or for gRefCOCO, whose `ann_id` is a list."""
    instances = path.with_name("instances.json")
    if not isinstance(content := parse_annotation_file(instances), dict):
        raise UserError(f"{instances} is not a COCO file. Use the one that came with {path.name}.")
    index = CocoIndex(instances, content)
    with wrap_record_errors(f"An annotation of {instances}"):
        annotations = {normalize_id(annotation["id"]): annotation for annotation in index.annotations}

    def read_ref(ref: Any, origin: str) -> ImageRecord:
        is_list = isinstance(ref["ann_id"], list)
        ids = [key for key in map(normalize_id, ref["ann_id"] if is_list else [ref["ann_id"]]) if key != NO_TARGET_ID]
        if unknown := [key for key in ids if key not in annotations]:
            raise UserError(f"{origin}: annotation {unknown[0]} is not in {instances}. Use the files of one download.")
        targets = [index.make_target(annotations[i]) for i in ids if not (is_list and annotations[i].get("iscrowd"))]
        record, split = index.make_record(ref["image_id"]), ref["split"]
        record.expressions = [make_expression(s["sent"], targets, split, origin, "referring") for s in ref["sentences"]]
        return record

    return read_ref


def read_native_row(row: Any, origin: str, split: str, dataset_name: str) -> ImageRecord:
    """Read a line of our own format. `split` and `dataset_name` apply unless the row has `split` and `dataset`."""
    name, boxes, masks, style = row["image"], row["boxes"], row.get("masks"), row.get("style")
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"{origin}: `image` must be a path, not {name!r}.")
    if not isinstance(boxes, list) or not all(isinstance(box, list) for box in boxes):
        raise UserError(f"{origin}: `boxes` must be a list of boxes, [[x1, y1, x2, y2], ...], or [] for no target.")
    if masks and (not isinstance(masks, list) or len(masks) != len(boxes)):
        raise UserError(f"{origin}: `masks` must be a list with one mask for each of the {len(boxes)} boxes.")
    if style not in (None, "literal", "referring"):
        raise UserError(f'{origin}: `style` must be "literal" or "referring", not {style!r:.60}.')
    targets = [make_target(box, mask, origin) for box, mask in zip(boxes, masks or [None] * len(boxes))]
    split = split if row.get("split") is None else row["split"]
    style = style or infer_style(row.get("dataset", dataset_name))
    expression = make_expression(row["text"], targets, split, origin, style, row.get("kind"))
    return ImageRecord(name.strip(), origin, expressions=[expression])


def _make_record(name: str, texts: Iterable[Any], target: Target, split: str, image: Mapping[str, Any]) -> ImageRecord:
    """Return the record of one RefCOCO object. `image` may state `width` and `height`."""
    size = parse_size(image.get("width"), image.get("height"), target.origin)
    expressions = [make_expression(text, [target], split, target.origin, "referring") for text in texts]
    return ImageRecord(name, target.origin, size, expressions=expressions)


def _strip_object_suffix(name: str) -> str:
    return re.sub(r"(?<=\d{12})_\d+(?=\.jpg$)", "", name)


def _read_minigpt_row(row: Any, origin: str, split: str) -> ImageRecord:
    name = _strip_object_suffix(f"{row['img_id']}.jpg")
    return _make_record(name, [row["sents"]], make_target(row["bbox"], None, origin, XYWH), split, row)


def _read_transvg_row(row: Any, origin: str, split: str) -> ImageRecord:
    return _make_record(row[0], [row[3]], make_target(row[2], None, origin, XYWH), split, {})


def _read_internvl_row(row: Any, origin: str, split: str) -> ImageRecord:
    return _make_record(get_file_name(row["image"]), [row["sent"]], make_target(row["bbox"], None, origin), split, row)


def _read_jxu124_row(row: Any, origin: str, split: str) -> ImageRecord:
    # Loaders disagree on the format of the `bbox` column, so the box comes from the embedded COCO annotation.
    annotation, image = json.loads(row["raw_anns"]), json.loads(row["raw_image_info"])
    target = make_target(annotation["bbox"], annotation.get("segmentation"), origin, XYWH)
    return _make_record(image["file_name"], [each["sent"] for each in row["sentences"]], target, row["split"], image)


def _read_lmms_row(row: Any, origin: str, split: str) -> ImageRecord:
    target = make_target(row["bbox"], row.get("segmentation"), origin, XYWH)
    record = _make_record(_strip_object_suffix(row["file_name"]), row["answer"], target, split, {})
    if content := (row.get("image") or {}).get("bytes"):
        record.path = extract_embedded_image(record.name, content)
    return record


ROW_FORMATS: dict[str, tuple[set[str], Callable[..., ImageRecord]]] = {
    "MiniGPT-v2": ({"img_id", "sents"}, _read_minigpt_row),
    "TransVG": ({"tuple"}, _read_transvg_row),
    "InternVL": ({"image", "sent", "bbox"}, _read_internvl_row),
    "jxu124 parquet": ({"raw_anns", "sentences"}, _read_jxu124_row),
    LMMS: ({"question_id", "answer"}, _read_lmms_row),
}
"""For each format, the keys that identify its rows and the function that reads one."""
