"""Pascal VOC: one XML file for each image, with the splits in ImageSets/Main or in the directory names."""

import re
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

from deixis_core.data.discovery import IMAGE_SUFFIXES, get_file_name, is_image_directory
from deixis_core.data.splits import UNSPLIT, infer_split_from_subdirectory, is_label_directory, parse_directory_split
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.directories import (
    get_relative_name,
    iterate_label_files,
    list_files,
    list_subdirectories,
)
from deixis_grounding.data.formats.fields import make_annotation, parse_box, parse_class_name, parse_size
from deixis_grounding.data.formats.parsing import number_rows, read_rows, read_xml
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import Annotation, ImageRecord
from deixis_grounding.expressions.attributes import parse_attributes

_MARKER = rb"<annotation[\s>]"


def contains_voc(path: Path) -> bool:
    return any(iterate_label_files(path, ".xml", _MARKER)) if path.is_dir() else path.suffix.lower() == ".xml"


def read_voc(path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings) -> list[ImageRecord]:
    """Read the dataset at `path`, which is its root, its `Annotations` directory or one XML file."""
    path = path.absolute()
    directory = path if path.is_dir() else path.parent
    root = directory.parent if is_label_directory(directory.name) else directory
    listed_splits, index_images = _read_split_lists(root), cache(partial(_index_images, root))
    has_train_list = "train" in listed_splits.values()

    def read_file(file: Path, origin: str) -> ImageRecord | None:
        split = listed_splits.get(file.stem) or infer_split_from_subdirectory(root, file.parent)
        if split == UNSPLIT and has_train_list:
            warnings.add_warning("images that no split lists, skipped")
            return None
        if (element := read_xml(file)).tag != "annotation":
            raise UserError(f"{file} is not a Pascal VOC annotation. Export the labels as COCO, YOLO or Pascal VOC.")
        stated_name = _get_text(element, "filename") or f"{file.stem}.jpg"
        index, name = index_images(file.parent), get_file_name(stated_name)
        # The XML file's own stem comes first, because `filename` is stale once both files have been renamed.
        image = (index.get(name) if Path(name).stem == file.stem else None) or index.get(file.stem, index.get(name))
        size = parse_size(_get_text(element, "size/width"), _get_text(element, "size/height"), origin)
        rows = number_rows(f"{file}, object", element.findall("object"))
        objects = read_rows(rows, partial(_read_object, warnings=warnings), warnings)
        name = get_relative_name(root, image) if image else stated_name
        return ImageRecord(name, origin, size, image, objects=objects, split=split)

    files = iterate_label_files(path, ".xml", _MARKER) if path.is_dir() else [path]
    return read_rows(((str(file), file) for file in files), read_file, warnings)


def _read_split_lists(root: Path) -> dict[str, str]:
    """Return the split of each file stem. `trainval` includes `val`, so other lists override the training lists."""
    lists = [(parse_directory_split(file.stem), file) for file in list_files(root / "ImageSets" / "Main", ".txt")]
    splits = {}
    for split, file in sorted(((split, file) for split, file in lists if split), key=lambda pair: pair[0] != "train"):
        for _, line in read_numbered_lines(file):
            name = Path(get_file_name(line.strip()))
            splits[name.stem if name.suffix.lower() in (*IMAGE_SUFFIXES, ".xml") else name.name] = split
    return splits


def _index_images(root: Path, xml_directory: Path) -> dict[str, Path]:
    """Index by stem and name the images in `xml_directory`, and where an image directory replaces `Annotations`."""
    directories = [xml_directory]
    for labels in (xml_directory, *xml_directory.parents):
        if labels.is_relative_to(root) and is_label_directory(labels.name):
            siblings = list_subdirectories(labels.parent)
            siblings = [d for d in siblings if is_image_directory(d.name) and not parse_directory_split(d.name)]
            directories += [each / xml_directory.relative_to(labels) for each in (*siblings, labels.parent)]
    images = [image for directory in directories for image in list_files(directory, *IMAGE_SUFFIXES)]
    return {key: image for image in reversed(images) for key in (image.stem, image.name)}


def _read_object(element: Element, origin: str, warnings: LoadWarnings) -> Annotation | None:
    values = [_get_text(element, f"bndbox/{key}").replace(",", ".") for key in ("xmin", "ymin", "xmax", "ymax")]
    category = parse_class_name(_get_text(element, "name"), origin)
    box = parse_box(values, origin, "xmin, ymin, xmax and ymax in <bndbox>") if category else None
    attributes = {_get_text(each, "name"): _get_text(each, "value") for each in element.findall("attributes/attribute")}
    polygon = [each.text for each in element.findall("polygon/*") if re.fullmatch(r"[xy]\d+", each.tag)]
    if annotation := make_annotation(category, box, polygon, origin, warnings, float(attributes.get("rotation") or 0)):
        annotation.attributes = parse_attributes(attributes)
    return annotation


def _get_text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
