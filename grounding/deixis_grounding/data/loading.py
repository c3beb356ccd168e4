"""Detects a dataset's format from its content, and reads it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from deixis_core.data.discovery import IMAGE_SUFFIXES, list_files_with_suffix
from deixis_core.data.splits import UNSPLIT, infer_split_from_file, parse_file_split
from deixis_core.errors import UserError
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.serialization.files import read_text
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats import coco, referring
from deixis_grounding.data.formats.cvat import contains_cvat, read_cvat
from deixis_grounding.data.formats.directories import (
    contains_pattern,
    get_relative_name,
    list_files,
    list_label_directories,
    list_subdirectories,
)
from deixis_grounding.data.formats.fields import unify_categories
from deixis_grounding.data.formats.hugging_face import read_hugging_face
from deixis_grounding.data.formats.label_studio import is_label_studio_task, read_label_studio_task
from deixis_grounding.data.formats.labelme import contains_labelme, read_labelme
from deixis_grounding.data.formats.odvg import read_odvg_row
from deixis_grounding.data.formats.open_images import contains_open_images, read_open_images
from deixis_grounding.data.formats.parsing import (
    parse_annotation_file,
    read_parquet_schema,
    read_rows,
)
from deixis_grounding.data.formats.voc import contains_voc, read_voc
from deixis_grounding.data.formats.yolo import contains_yolo, read_yolo
from deixis_grounding.data.image_paths import locate_images
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.official_splits import mark_official_split, rename_lmms_splits
from deixis_grounding.data.records import Dataset, ImageRecord

_ANNOTATION_SUFFIXES = (".json", ".jsonl", ".p", ".pth", ".parquet")
# A directory with more JSON files has one for each image, as img2dataset and photo exports write them.
_MAX_ANNOTATION_FILES = 12
# The formats that are recognized by their files rather than by parsed rows, each with its detector and its reader.
_FILE_FORMATS = {
    "CVAT": (contains_cvat, read_cvat),
    "Pascal VOC": (contains_voc, read_voc),
    "labelme": (contains_labelme, read_labelme),
    "Open Images": (contains_open_images, read_open_images),
    "YOLO": (contains_yolo, read_yolo),
}


@pause_garbage_collection()
def read_dataset(path: Path, images: Path | None = None, config: LabelsConfig | None = None) -> Dataset:
    """Read the annotation file or dataset root at `path`.

    Images are located, under `images` if it is given, only where the format requires it. See `load_dataset`.
    """
    if not path.exists():
        raise UserError(f"Nothing at {path}. Check the path.")
    config, warnings = config or LabelsConfig(), LoadWarnings()
    dataset = _read_path(path, images, config, warnings)
    unify_categories(dataset.records, is_federated=dataset.is_federated)
    has_classes = any(record.objects is not None for record in dataset.records)
    if config.empty_photos == "skip":
        records = [record for record in dataset.records if record.objects != [] or record.expressions]
        warnings.add_warning("images without objects, skipped", len(dataset.records) - len(records))
        dataset = replace(dataset, records=records)
    warnings.report(path)
    if (has_classes or not dataset.records) and not any(any(record.iterate_targets()) for record in dataset.records):
        raise UserError(f"{path} holds no boxes. Give a dataset with labeled objects.")
    return dataset


def is_annotation_path(path: Path) -> bool:
    """Return whether `path` is an annotation file or a directory with one, as opposed to unlabeled images."""
    if list_files_with_suffix(path, ".tar"):
        return False
    if parquet_files := list_files_with_suffix(path, ".parquet"):
        return not {"raw_anns", "question_id", "objects"}.isdisjoint(read_parquet_schema(parquet_files[0]).names)
    if not path.is_dir():
        return path.is_file() and path.suffix.lower() not in (*IMAGE_SUFFIXES, ".txt")
    if any(file.name != "metadata.jsonl" for pattern in ("*refs(*", "*.jsonl") for file in path.glob(pattern)):
        return True
    files = list(islice(path.glob("*.json"), 2))
    return len(files) == 1 and '"annotations"' in read_text(files[0])


def is_dataset_root(path: Path) -> bool:
    """Return whether `path` is a directory with the label files of one whole dataset in or below it."""
    if not path.is_dir() or list_files_with_suffix(path, ".tar") or list_files_with_suffix(path, ".parquet"):
        return False
    if files := _find_files_with_boxes(path):
        return _is_one_dataset(files)
    return _detect_file_format(path) is not None or _detect_batch_format(list_subdirectories(path)) is not None


def _detect_file_format(path: Path) -> str | None:
    return next((name for name, (contains_format, _) in _FILE_FORMATS.items() if contains_format(path)), None)


def _detect_batch_format(directories: Sequence[Path]) -> str | None:
    """Return the format that all of several `directories` have, if they are batches of one dataset."""
    # A directory with its own data.yaml is a dataset by itself, whose classes may be unlabeled in the others.
    if any(list_files(each, "data.yaml") for each in directories):
        return None
    first = _detect_file_format(directories[0]) if len(directories) > 1 else None
    return first if first and all(_detect_file_format(each) == first for each in directories[1:]) else None


def _read_path(path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings) -> Dataset:
    def read_files(files: Sequence[Path]) -> Dataset:
        return _join_files(path, [_read_file(file, images, config, warnings) for file in files], images)

    def read_batches(name: str, batches: Sequence[Path]) -> Dataset:
        records = []
        for batch in batches:
            for record in _FILE_FORMATS[name][1](batch, images, config, warnings):
                record.name = record.name if batch == path else f"{batch.name}/{record.name}"
                record.split = record.split if config.split_from_name else UNSPLIT
                records.append(record)
        return Dataset(path, name, records, (path,), is_federated=name == "Open Images")

    if path.is_dir() and (files := _find_annotation_files(path)):
        return read_files(files)
    if name := _detect_file_format(path):
        return read_batches(name, [path])
    # A single file of an unknown format is read too, so that the error says what it lacks.
    if len(files := [path] if path.is_file() else list_files(path, *_ANNOTATION_SUFFIXES)) == 1:
        return read_files(files)
    directories = list_subdirectories(path)
    labeled = [
        each for each in directories if not each.is_symlink() and (is_dataset_root(each) or is_annotation_path(each))
    ]
    # An archive often unpacks into a directory of its own, and a labeling project into one for each batch.
    if len(labeled) == len(directories) == 1:
        return replace(_read_path(labeled[0], images, config, warnings), path=path)
    if name := _detect_batch_format(labeled):
        warnings.add_warning("directories without labels, skipped", len(directories) - len(labeled))
        return read_batches(name, labeled)
    if labeled:
        raise UserError(f"{path} is not one dataset. Name one in it: {', '.join(each.name for each in labeled[:6])}.")
    raise UserError(
        f"{path} holds no annotations. Give COCO, LVIS, {', '.join(_FILE_FORMATS)}, Label Studio, Hugging Face, ODVG, "
        "JSON Lines or RefCOCO data."
    )


def _find_annotation_files(root: Path) -> list[Path]:
    files = list_files(root, *_ANNOTATION_SUFFIXES)
    # Google's partition shares images between its splits, so it is read only when it is named or is the only one.
    refs = [file for file in files if re.match(r"g?refs\(", file.name)]
    refs = [file for file in refs if "google" not in file.name] or refs
    if not refs and (parquet_files := list_files_with_suffix(root, ".parquet")):
        return parquet_files
    files = refs or _find_files_with_boxes(root) or [file for file in files if file.suffix.lower() in (".p", ".pth")]
    if len(files) > 1 and (refs or not _is_one_dataset(files)):
        names = ", ".join(get_relative_name(root, file) for file in files[:6])
        raise UserError(f"{root} holds several annotation files. Name one: {names}.")
    return files


def _find_files_with_boxes(root: Path) -> list[Path]:
    """Prefer the files in `root` to those below it, and COCO's instances to its keypoints."""
    groups = (list_files(directory, ".json", ".jsonl") for directory in list_label_directories(root))
    files = [file for group in groups if len(group) <= _MAX_ANNOTATION_FILES for file in group if _has_box_key(file)]
    files = [file for file in files if file.parent == root] or files
    return [file for file in files if file.name.lower().startswith("instances_")] or files


def _has_box_key(file: Path) -> bool:
    if file.name == "metadata.jsonl":
        return contains_pattern(file, b'"objects"') and contains_pattern(file, b'"bbox"')
    return contains_pattern(file, b'"(?:bbox|boxes|original_width)"')


def _is_one_dataset(files: Sequence[Path]) -> bool:
    """Return whether each file is another split or CVAT subset. Other files may be versions of one another."""
    subsets = [file.parent.parent / "images" / file.stem.removeprefix("instances_") for file in files]
    splits = {infer_split_from_file(file) for file in files} - {UNSPLIT}
    return len(files) in (1, len(splits)) or all(directory.is_dir() for directory in subsets)


def _read_file(path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings) -> Dataset:
    content = parse_annotation_file(path)
    split = infer_split_from_file(path) if config.split_from_name else UNSPLIT
    # RefCOCO's evaluation files keep their split whatever the config says, so that they are never trained on.
    refcoco_split = split if split != UNSPLIT else parse_file_split(path)
    if isinstance(content, dict):
        index = coco.CocoIndex(path, content)
        if index.is_mdetr:
            return Dataset(path, "MDETR", coco.read_mdetr(index, refcoco_split, warnings), (path,))
        return coco.read_instances(index, split, config, warnings)
    if not content:
        raise UserError(f"{path} holds no records. Give an annotation file.")
    origin, first_row = content[0]
    keys = set(first_row) if isinstance(first_row, dict) else {type(first_row).__name__}
    if "objects" in keys and not keys & {"text", "boxes"}:
        return Dataset(path, "Hugging Face", read_hugging_face(path, content, split, images, config, warnings), (path,))
    read_row: Any
    if {"ann_id", "sentences"} <= keys and "raw_anns" not in keys:
        name, read_row = "RefCOCO", referring.make_refs_reader(path)
    elif "filename" in keys and keys & {"detection", "grounding"}:
        name, read_row = "ODVG", partial(read_odvg_row, split=split, warnings=warnings)
    elif keys & {"text", "boxes"}:
        name, read_row = "JSON Lines", partial(referring.read_native_row, split=split, dataset_name=path.name)
    elif any(isinstance(row, dict) and is_label_studio_task(row) for _, row in content):
        name, read_row = "Label Studio", partial(read_label_studio_task, split=split, warnings=warnings)
    elif name := next((name for name, (required, _) in referring.ROW_FORMATS.items() if required <= keys), ""):
        read_row = partial(referring.ROW_FORMATS[name][1], split=refcoco_split)
    else:
        raise UserError(f'{origin} is in no known format. Ours has {{"image", "text", "boxes"}} on each line.')
    return Dataset(path, name, read_rows(content, read_row, warnings), (path,))


def _join_files(path: Path, parts: Sequence[Dataset], images: Path | None) -> Dataset:
    files = tuple(part.path for part in parts)
    if len(parts) > 1 and files[0].suffix.lower() != ".parquet":
        _locate_each_part(path, parts, images)
    records = _group_by_image(record for part in parts for record in part.records)
    dataset_format = " and ".join(dict.fromkeys(part.format for part in parts))
    dataset = replace(
        parts[0],
        path=path,
        format=dataset_format,
        records=records,
        files=files,
        is_federated=any(part.is_federated for part in parts),
    )
    mark_official_split(records)
    if dataset_format == referring.LMMS:
        rename_lmms_splits(dataset)
    return dataset


def _locate_each_part(root: Path, parts: Sequence[Dataset], images: Path | None) -> None:
    """Locate each file's images separately, and prefix a name that then means two images with its directory."""
    for part in parts:
        locate_images(part, images)
    paths = {
        record: record.path or part.path.with_suffix("") / record.name for part in parts for record in part.records
    }
    path_counts = Counter(name for name, _ in {(record.name, path) for record, path in paths.items()})
    for record, path in paths.items():
        if path_counts[record.name] > 1:
            record.name = get_relative_name(root, path)


def _group_by_image(records: Iterable[ImageRecord]) -> list[ImageRecord]:
    """Combine the records of each image. Detection labels of different splits stay separate."""
    groups: dict[Hashable, ImageRecord] = {}
    for record in records:
        first = groups.setdefault(
            record.name if record.objects is None else (record.name, record.split, record.path), record
        )
        if first is record:
            continue
        if first.size != record.size:
            raise UserError(f"{record.origin} gives {record.name} another size than {first.origin} does. Correct one.")
        first.expressions += record.expressions
        first.objects = record.objects if first.objects is None else first.objects + (record.objects or [])
        first.regions = record.regions if first.regions is None else first.regions + (record.regions or [])
    return list(groups.values())
