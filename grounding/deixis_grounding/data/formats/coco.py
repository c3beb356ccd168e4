"""COCO-style files: instance labels, LVIS's federated labels, and MDETR's export with one sentence per image entry."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deixis_core.data.images import Size
from deixis_core.errors import UserError
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.fields import (
    XYWH,
    group_phrases,
    infer_style,
    make_annotation,
    make_expression,
    make_target,
    parse_box,
    parse_class_name,
    parse_size,
)
from deixis_grounding.data.formats.parsing import RECORD_ERRORS, read_rows, wrap_record_errors
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import Annotation, Dataset, ImageRecord, Target
from deixis_grounding.expressions.attributes import parse_attributes

NO_TARGET_ID = -1
_MDETR_KEYS = {"original_id", "dataset_name", "tokens_negative"}
# Fewer annotations than this may fit a pattern by coincidence.
_MIN_PATTERN_COUNT = 5

Entry = dict[str, Any]


def normalize_id(value: Any) -> int | str:
    """Return one key for 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return int(text) if text.removeprefix("-").isdecimal() and text == str(int(text)) else text


class CocoIndex:
    """The images and categories of a COCO-style file by id, and its annotations."""

    def __init__(self, path: Path, content: Entry) -> None:
        self.path, self.content = path, content
        with wrap_record_errors(str(path)):
            self.images = self._index_by_id(content["images"], "image")
            self.categories = self._index_by_id(content.get("categories") or [], "category")
            self.annotations: list[Entry] = content["annotations"]
            if not all(isinstance(annotation, dict) for annotation in self.annotations):
                raise TypeError("`annotations` must be a list of objects")

    @property
    def is_mdetr(self) -> bool:
        """Other files may have captions too, but they have categories and one entry for each image."""
        images = self.images.values()
        if not any("caption" in image for image in images):
            return False
        repeats_images = len({str(image.get("file_name")) for image in images}) < len(images)
        return not self.categories or repeats_images or any(_MDETR_KEYS & image.keys() for image in images)

    def make_record(self, image_id: Any) -> ImageRecord:
        """Return a record without labels for an entry of `images`."""
        origin = f"{self.path}, image {image_id}"
        if (image := self.images.get(normalize_id(image_id))) is None:
            raise UserError(f"{origin} is referred to, but is not in `images`. Add it there.")
        size = parse_size(image.get("width"), image.get("height"), origin)
        # LVIS has only a URL, which ends with COCO's directory and file name.
        is_url = "file_name" not in image and "coco_url" in image
        name = "/".join(image["coco_url"].split("/")[-2:]) if is_url else str(image["file_name"])
        return ImageRecord(name.strip(), origin, size)

    def make_target(self, annotation: Entry) -> Target:
        with wrap_record_errors(origin := f"{self.path}, annotation {annotation.get('id')}"):
            return make_target(annotation["bbox"], annotation.get("segmentation"), origin, XYWH)

    def group_annotations(self, warnings: LoadWarnings) -> list[tuple[str, tuple[Any, list[Entry]]]]:
        """Return a row for each image, which holds its id and its annotations."""
        grouped = defaultdict(list)
        for annotation in self.annotations:
            grouped[normalize_id(annotation.get("image_id"))].append(annotation)
        for annotation in (each for key, group in grouped.items() if key not in self.images for each in group):
            warnings.add_error(
                f"{self.path}, annotation {annotation.get('id')} is of image {annotation.get('image_id')!r}, "
                "which is not in `images`. Add the image, or remove the annotation."
            )
        return [(f"{self.path}, image {key}", (key, grouped[key])) for key in self.images]

    def _index_by_id(self, entries: Iterable[Entry], noun: str) -> dict[int | str, Entry]:
        index: dict[int | str, Entry] = {}
        for entry in entries:
            if index.setdefault(normalize_id(entry["id"]), entry) != entry:
                raise UserError(f"{self.path} has two different records for {noun} {entry['id']}. Make the ids unique.")
        return index


def read_mdetr(index: CocoIndex, split: str, warnings: LoadWarnings) -> list[ImageRecord]:
    def read_image(row: tuple[Any, list[Entry]], origin: str) -> ImageRecord:
        image_id, annotations = row
        image, record = index.images[image_id], index.make_record(image_id)
        targets = [index.make_target(a) for a in annotations if normalize_id(a.get("category_id")) != NO_TARGET_ID]
        style = infer_style(image.get("dataset_name", index.path.name))
        record.expressions.append(make_expression(image.get("caption"), targets, split, origin, style))
        return record

    return read_rows(index.group_annotations(warnings), read_image, warnings)


def read_instances(index: CocoIndex, split: str, config: LabelsConfig, warnings: LoadWarnings) -> Dataset:
    if index.annotations and not any("bbox" in each or "segmentation" in each for each in index.annotations):
        raise UserError(f"{index.path} holds no boxes. Give a COCO instances file.")
    reader = _InstanceReader(index, split, config, warnings)
    records = read_rows(index.group_annotations(warnings), reader.read_image, warnings)
    image_directory = None
    match index.content.get("info"):
        # `deixis label` writes this key.
        case {"images": str(directory)} if (index.path.parent / directory).is_dir():
            image_directory = index.path.parent / directory
    name = "LVIS" if reader.is_federated else "COCO"
    return Dataset(index.path, name, records, (index.path,), image_directory, reader.is_federated)


class _InstanceReader:
    def __init__(self, index: CocoIndex, split: str, config: LabelsConfig, warnings: LoadWarnings) -> None:
        self._index, self._split, self._warnings = index, split, warnings
        self._origin_prefix = f"{index.path}, annotation"
        self.is_federated = any("neg_category_ids" in image for image in index.images.values())
        with wrap_record_errors(f"A category of {index.path}"):
            self._names = {
                key: parse_class_name(category["name"], f"{index.path}, category {key}")
                for key, category in index.categories.items()
            }
        parents = {name: index.categories[key].get("supercategory") for key, name in self._names.items() if name}
        self._parents = {name: p for name, p in parents.items() if isinstance(p, str) and p.lower() not in ("", "none")}
        self._categories = self._list_real_categories()
        warnings.add_warning("placeholder classes, dropped", len(self._names) - len(self._categories))
        self._is_xyxy = (config.box_format or infer_box_format(self._iterate_boxes(), index.path)) == "xyxy"
        self._crowds = config.crowds or _infer_crowd_meaning(index)

    def read_image(self, row: tuple[Any, list[Entry]], origin: str) -> ImageRecord:
        image_id, entries = row
        record = self._index.make_record(image_id)
        self._phrases: list[tuple[Any, Target]] = []
        rows = [(f"{self._origin_prefix} {entry.get('id')}", entry) for entry in entries]
        record.split, annotations = self._split, read_rows(rows, self._read_annotation, self._warnings)
        if self._index.content.get("exhaustive") is False:
            record.regions = annotations
            return record
        record.objects, record.categories, record.supercategories = annotations, self._categories, self._parents
        if self._phrases:
            record.expressions = group_phrases(self._phrases, self._split, origin)
        if self.is_federated:
            # Files that are cut down to some classes keep the ids of the others in these lists.
            negative, not_exhaustive = (
                [self._names.get(normalize_id(key)) for key in self._index.images[image_id].get(field) or ()]
                for field in ("neg_category_ids", "not_exhaustive_category_ids")
            )
            present = dict.fromkeys(annotation.category for annotation in annotations)
            record.categories = tuple(dict.fromkeys(filter(None, [*present, *negative])))
            record.not_exhaustive_categories = frozenset(name for name in present if name in not_exhaustive)
        return record

    def _list_real_categories(self) -> tuple[str, ...]:
        """Leave out the unused background and root categories that export tools add, which are not absent classes."""
        suspects = {parent.replace("_", " ").lower() for name, parent in self._parents.items() if parent != name}
        suspects.add("background")
        unused = {key for key, name in self._names.items() if not name or name.lower() in suspects}
        for annotation in self._index.annotations:
            if not unused:
                break
            unused.discard(normalize_id(annotation.get("category_id")))
        return tuple(name for key, name in self._names.items() if name and key not in unused)

    def _iterate_boxes(self) -> Iterable[tuple[Any, Any]]:
        for annotation in self._index.annotations:
            image = self._index.images.get(normalize_id(annotation.get("image_id")), {})
            yield annotation.get("bbox"), (image.get("width"), image.get("height"))

    def _read_annotation(self, entry: Entry, origin: str) -> Annotation | None:
        box, mask, attributes = entry.get("bbox"), entry.get("segmentation"), entry.get("attributes")
        if box and box != [0, 0, 0, 0]:
            x, y, width, height = box = parse_box(box, origin, XYWH)
            box = box if self._is_xyxy else (x, y, x + width, y + height)
        else:
            self._warnings.add_warning("missing boxes, computed from the mask", bool(mask))
            box = None
        degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
        if (key := normalize_id(entry.get("category_id"))) not in self._names:
            raise UserError(f"{origin}: category {entry.get('category_id')!r} is not in `categories`. Add it.")
        if (annotation := make_annotation(self._names[key], box, mask, origin, self._warnings, degrees)) is None:
            return None
        if entry.get("iscrowd"):
            annotation.is_crowd = self._is_crowd(entry, origin)
        if attributes:
            annotation.attributes = parse_attributes(attributes)
        if relations := entry.get("relations"):
            annotation.relations = tuple((r[0], r[1]) for r in relations if list(map(type, r)) == [str, str])
        if type(score := entry.get("score")) is float and 0 < score < 1:
            annotation.score = score
        if entry.get("noun_phrase") and not annotation.is_crowd:
            self._phrases.append((entry["noun_phrase"], annotation.target))
        return annotation

    def _is_crowd(self, entry: Entry, origin: str) -> bool:
        if str(entry["iscrowd"]).lower() in ("0", "false"):
            return False
        if not _is_marked_crowd(entry):
            raise UserError(f"{origin}: iscrowd must be 0 or 1, not {entry['iscrowd']!r}.")
        is_instance = self._crowds == "instances" or (self._crowds is None and _is_cvat_mask(entry))
        self._warnings.add_warning("masks marked as crowds, read as instances", is_instance)
        return not is_instance


def _is_marked_crowd(entry: Entry) -> bool:
    return entry.get("iscrowd") in (1, "1", "true", "True")


def _is_cvat_mask(entry: Entry) -> bool:
    """CVAT sets `iscrowd` on every mask that it writes as RLE, and gives every shape the attribute `occluded`."""
    attributes = entry.get("attributes")
    return isinstance(entry.get("segmentation"), dict) and isinstance(attributes, dict) and "occluded" in attributes


def _infer_crowd_meaning(index: CocoIndex) -> str | None:
    """Return "instances" if every annotation is a crowd mask, or None to decide for each annotation.

    True crowds are rare, and accompany instances of their class. Many crowds without instances are an error.
    """

    def get_group(entry: Entry) -> tuple[int | str, int | str]:
        return normalize_id(entry.get("image_id")), normalize_id(entry.get("category_id"))

    marked = [a for a in index.annotations if isinstance(a.get("segmentation"), dict) and _is_marked_crowd(a)]
    if len(marked) == len(index.annotations):
        return "instances"
    marked = [entry for entry in marked if not _is_cvat_mask(entry)]
    limit = max(_MIN_PATTERN_COUNT, len(index.annotations) / 10)
    if len(marked) >= limit:
        groups_with_instances = {get_group(entry) for entry in index.annotations if not _is_marked_crowd(entry)}
        if sum(get_group(entry) not in groups_with_instances for entry in marked) >= limit:
            raise UserError(
                f"{index.path} marks {len(marked):,} of {len(index.annotations):,} objects with iscrowd, as some tools "
                "do for every brush mask. Set labels.crowds=instances if each is one object, or labels.crowds=crowds."
            )
    return None


def infer_box_format(boxes: Iterable[tuple[Any, Size]], path: Path) -> str:
    """Return "xywh" for pairs of a raw box and its image's size, or raise a UserError if they look like another."""
    count = overhang_count = 0
    all_xyxy = all_normalized = True
    for box, size in boxes:
        try:
            x, y, a, b = parse_box(box, "", XYWH)
            width, height = parse_size(*size, "") or (0, 0)
        except RECORD_ERRORS:
            continue  # The reader reports it.
        count += 1
        overhang_count += x + a > width + 2 or y + b > height + 2
        all_xyxy &= x < a <= width + 2 and y < b <= height + 2
        all_normalized &= 0 < max(x, y, a, b) <= 1
        if not all_xyxy and not all_normalized:
            return "xywh"
    if count and all_normalized:
        raise UserError(f"The boxes of {path} look like fractions of the image size. Write them in pixels.")
    if count >= _MIN_PATTERN_COUNT and overhang_count:
        raise UserError(
            f"As [x, y, width, height], {overhang_count:,} of the {count:,} boxes of {path} exceed their images, and "
            "as [x1, y1, x2, y2] none does. Set labels.box_format=xyxy, or labels.box_format=xywh to clip them."
        )
    return "xywh"
