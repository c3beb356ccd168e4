"""Evaluation sets for encoders. The task is inferred from the contents of a directory or file."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from deixis_core.data.discovery import find_images
from deixis_core.errors import UserError
from deixis_distill.captions import locate_images, read_captions
from deixis_distill.open_clip_models import import_open_clip, import_timm

_TRAINING_SPLITS = ("train", "training")
_HELD_OUT_SPLITS = ("val", "valid", "validation", "test")
_LABEL_DIRECTORIES = ("annotations", "labels", "masks")


@dataclass(frozen=True)
class ClassificationData:
    directory_names: list[str]
    train: list[tuple[Path, int]]
    """The kNN reference images with their class indices. Empty if there is no training directory."""
    splits: dict[str, list[tuple[Path, int]]]

    def get_class_names(self) -> list[str]:
        """Return lowercase class names. ImageNet's WordNet ids are translated, and CUB's number prefixes removed."""
        names = self.directory_names
        if all(re.fullmatch(r"n\d{8}", name) for name in names):
            imagenet_names = import_open_clip("Zero-shot classification").IMAGENET_CLASSNAMES
            name_by_id = dict(zip(import_timm().data.ImageNetInfo().label_names(), imagenet_names))
            names = [name_by_id.get(name, name) for name in names]
        return [re.sub(r"^\d+\.(?=\D)", "", name).replace("_", " ").lower() for name in names]


@dataclass(frozen=True)
class RetrievalData:
    splits: dict[str, dict[Path, list[str]]]


@dataclass(frozen=True)
class SegmentationData:
    train: list[tuple[Path, Path]]
    """Pairs of an image and its label map."""
    splits: dict[str, list[tuple[Path, Path]]]
    zero_is_void: bool


EvaluationData = ClassificationData | RetrievalData | SegmentationData


def read_evaluation_data(path: Path, images: Path | None) -> EvaluationData:
    """Read a caption file (whose images are in `images`, or near it), a segmentation set or class directories."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_file():
        return _read_retrieval_data(path, images)
    children = _list_subdirectories(path)
    if "images" in children and (labels := next((name for name in _LABEL_DIRECTORIES if name in children), None)):
        return _read_segmentation_data(children["images"], children[labels])
    return _read_classification_data(path)


def _list_subdirectories(root: Path) -> dict[str, Path]:
    return {child.name: child for child in sorted(root.iterdir()) if child.is_dir() and child.name[0] not in "._"}


def _find_splits(root: Path) -> tuple[Path | None, dict[str, Path]]:
    """Return the training directory, and the held-out directories by split name."""
    children = {name.lower(): child for name, child in _list_subdirectories(root).items()}
    train = next((children[name] for name in _TRAINING_SPLITS if name in children), None)
    return train, {name: children[name] for name in _HELD_OUT_SPLITS if name in children}


def _read_classification_data(root: Path) -> ClassificationData:
    train, splits = _find_splits(root)
    if train and not splits:
        raise UserError(f"{root} has {train.name} but no val or test directory. Add one, with a directory per class.")
    splits = splits or {"all": root}
    names = sorted({name for split in filter(None, (train, *splits.values())) for name in _list_subdirectories(split)})
    if len(names) < 2 or not all(map(_list_subdirectories, splits.values())):
        raise UserError(f"{root} contains neither a directory per class nor images with label maps.")

    def list_samples(split: Path) -> list[tuple[Path, int]]:
        labels = {child: names.index(name) for name, child in _list_subdirectories(split).items()}
        return [(image, label) for child, label in labels.items() for image in find_images(child)]

    samples = {name: list_samples(split) for name, split in splits.items()}
    return ClassificationData(names, list_samples(train) if train else [], samples)


def _read_segmentation_data(images: Path, labels: Path) -> SegmentationData:
    train, splits = _find_splits(images)
    splits = {name: split for name, split in splits.items() if (labels / split.name).is_dir()}
    if train is None or not splits:
        raise UserError(f"{images} and {labels} must each contain a train and a val directory.")

    def list_pairs(split: Path) -> list[tuple[Path, Path]]:
        label_maps = {path.relative_to(labels).with_suffix(""): path for path in find_images(labels / split.name)}
        try:
            return [(image, label_maps[image.relative_to(images).with_suffix("")]) for image in find_images(split)]
        except KeyError as error:
            raise UserError(f"The image {images / error.args[0]} has no label map in {labels}. Add it.") from None

    is_ade20k = (images.parent / "objectInfo150.txt").exists()
    return SegmentationData(list_pairs(train), {name: list_pairs(split) for name, split in splits.items()}, is_ade20k)


def _read_retrieval_data(path: Path, images: Path | None) -> RetrievalData:
    rows = [row for row in read_captions(path) if row.image and row.text]
    if not rows:
        raise UserError(f"{path} has no row with both an image and a caption, so retrieval cannot be evaluated.")
    files = locate_images(rows, path, images)
    splits: dict[str, dict[Path, list[str]]] = defaultdict(dict)
    for row in rows:
        splits[row.split].setdefault(files[row.image], []).append(row.translation or row.text)
    return RetrievalData(dict(splits))
