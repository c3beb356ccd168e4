"""Writes labeled images as COCO, as YOLO or as previews, holding one image in memory at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml
from PIL import Image
from pycocotools import mask as coco

from deixis_core.data.images import Size, load_image, load_preview
from deixis_grounding.auto_label.polygons import extract_polygons, merge_polygons
from deixis_grounding.auto_label.progress_log import Label, LabeledImage
from deixis_grounding.data import masks
from deixis_grounding.data.orientation import UPRIGHT, read_exif_orientation
from deixis_grounding.inference.visualization import Shape, draw_shapes

_CREDIT = "Model-labelled by Deixis"
_VALIDATION_FRACTION = 0.1
_PORTABLE_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}
_PREVIEW_SIDE = 1024
_CAPTION_LENGTH = 40


def write_coco(
    path: Path,
    images: Iterable[LabeledImage],
    classes: Sequence[str],
    directory: str,
    polygons: bool,
    root_category: str | None = None,
) -> None:
    """Write a COCO file. `directory` is the image directory relative to it, and masks are RLE unless `polygons`.

    Class ids start at 1. A `root_category` takes id 0 and is the supercategory of all classes.
    """
    info = {"description": _CREDIT, "images": directory}
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    if root_category:
        categories = [each | {"supercategory": root_category} for each in categories]
        categories.insert(0, {"id": 0, "name": root_category, "supercategory": "none"})
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {json.dumps(info)}, "categories": {json.dumps(categories)}, "annotations": [')
        records, count = [], 0
        for image_id, image in enumerate(images, 1):
            records.append({"id": image_id, "file_name": image.name, "width": image.size[0], "height": image.size[1]})
            for label in image.labels:
                count += 1
                annotation = {"id": count, "image_id": image_id} | _build_annotation(label, polygons)
                file.write(("\n" if count == 1 else ",\n") + json.dumps(annotation))
        file.write(f'],\n"images": {json.dumps(records)}}}\n')


def write_coco_splits(
    directory: Path, images: Iterable[LabeledImage], count: int, classes: Sequence[str], root: Path, polygons: bool
) -> None:
    """Write the `count` images under `root` as Roboflow exports COCO, which is the layout that RF-DETR reads."""
    named, holdout_count = _assign_unique_stems(images), _count_holdout_images(count)
    counts = {"valid": holdout_count, "test": holdout_count if count > 2 else 0}
    for split, split_count in ({"train": count - sum(counts.values())} | counts).items():
        (directory / split).mkdir(parents=True)
        copies = (
            image._replace(name=_copy_image(root / image.name, directory / split, stem))
            for stem, image in islice(named, split_count)
        )
        write_coco(directory / split / "_annotations.coco.json", copies, classes, ".", polygons, "objects")


def write_yolo(
    directory: Path, images: Iterable[LabeledImage], count: int, classes: Sequence[str], root: Path, polygons: bool
) -> None:
    """Write a YOLO dataset for the `count` images under `root`, which are copied because YOLO may rewrite them."""
    train_count = count - _count_holdout_images(count)
    for number, (stem, image) in enumerate(_assign_unique_stems(images)):
        split = "train" if number < train_count else "val"
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
        _copy_image(root / image.name, directory / "images" / split, stem)
        rows = "".join(_format_yolo_row(label, image.size, polygons) for label in image.labels)
        (directory / "labels" / split / f"{stem}.txt").write_text(rows, encoding="utf-8")
    # YOLO requires `val`, so a single image serves as both splits.
    splits = {"train": "images/train", "val": "images/val" if train_count < count else "images/train"}
    text = yaml.safe_dump(splits | {"nc": len(classes), "names": list(classes)}, allow_unicode=True, sort_keys=False)
    (directory / "data.yaml").write_text(f"# {_CREDIT}\n{text}", encoding="utf-8")


def write_previews(directory: Path, images: Iterable[LabeledImage], classes: Sequence[str], root: Path) -> None:
    directory.mkdir()
    for stem, image in _assign_unique_stems(images):
        preview = load_preview(root / image.name, _PREVIEW_SIDE)
        shapes = [
            Shape(
                label.box,
                _resize_mask(masks.decode_mask(label.mask), preview.size) if label.mask else None,
                f"{classes[label.category][:_CAPTION_LENGTH]} {label.score:.2f}",
                label.category,
            )
            for label in image.labels
        ]
        draw_shapes(preview, shapes, image.size).save(directory / f"{stem}.jpg", quality=90)


def _count_holdout_images(count: int) -> int:
    """Return the size of an evaluation split. It takes the last images, so adjacent video frames stay together."""
    return min(count - 1, max(1, round(count * _VALIDATION_FRACTION)))


def _copy_image(source: Path, directory: Path, stem: str) -> str:
    """Copy an image so that other tools see the pixels that were labeled, and return its file name.

    They reject formats such as GIF and HEIC, and some ignore EXIF rotation, so those images are converted.
    """
    with Image.open(source) as image:
        suffix, is_plain = _PORTABLE_SUFFIXES.get(image.format or ""), image.mode in ("RGB", "L")
        is_lossy = image.format in ("JPEG", "MPO", "HEIF", "AVIF")
    if suffix and is_plain and read_exif_orientation(source) == UPRIGHT:
        return Path(shutil.copyfile(source, directory / (stem + suffix))).name
    name = stem + (".jpg" if is_lossy else ".png")
    Image.fromarray(np.asarray(load_image(source))).save(directory / name, quality=95)
    return name


def _build_annotation(label: Label, polygons: bool) -> dict[str, Any]:
    x1, y1, x2, y2 = label.box
    width, height = round(x2 - x1, 2), round(y2 - y1, 2)
    annotation = {"category_id": label.category + 1, "bbox": [x1, y1, width, height], "iscrowd": 0}
    if label.mask is None:
        return annotation | {"area": width * height, "score": label.score}
    outlines = [polygon.ravel().tolist() for polygon in _extract_label_polygons(label)] if polygons else label.mask
    return annotation | {"segmentation": outlines, "area": int(coco.area(label.mask)), "score": label.score}


def _format_yolo_row(label: Label, size: Size, polygons: bool) -> str:
    x1, y1, x2, y2 = label.box
    points = (
        merge_polygons(_extract_label_polygons(label))
        if polygons
        else np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
    )
    return f"{label.category} {' '.join(f'{value:.6f}' for value in (points / size).ravel())}\n"


def _extract_label_polygons(label: Label) -> list[np.ndarray]:
    """Return the mask's polygons, or the box if the mask is empty, since tools reject an object without an outline."""
    assert label.mask is not None
    x1, y1, x2, y2 = label.box
    return extract_polygons(masks.decode_mask(label.mask)) or [np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])]


def _assign_unique_stems(images: Iterable[LabeledImage]) -> Iterator[tuple[str, LabeledImage]]:
    """Pair each image with a file stem that is unique in one directory, also on a case-insensitive file system."""
    taken: set[str] = set()
    for image in images:
        stem = base = "_".join(PurePosixPath(image.name).with_suffix("").parts)
        number = 1
        while stem.lower() in taken:
            number += 1
            stem = f"{base}_{number}"
        taken.add(stem.lower())
        yield stem, image


def _resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Resize to `size` by nearest neighbor, since a hundred full-size masks could exhaust memory."""
    (height, width), (columns, rows) = mask.shape, size
    return mask[np.arange(rows) * height // rows][:, np.arange(columns) * width // columns].copy()
