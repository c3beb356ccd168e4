"""Builds the record of a stage's training images, which is stored with its model."""

import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from deixis_core.data.images import ImageBytes
from deixis_core.data.shards import ImageCollection, ImageFiles
from deixis_core.data.training_record import MAX_RECORDED_IMAGES, TrainingImageRecord
from deixis_core.errors import UserError
from deixis_distill.dataset import ImageSources
from deixis_grounding.data.splits import TrainingData

# The other half is reserved for the model's ancestors.
_MAX_STAGE_IMAGES = MAX_RECORDED_IMAGES // 2


class _ImageSet(NamedTuple):
    size: int
    get_image: Callable[[int], Path | ImageBytes | None]
    has_cheap_names: bool
    """Whether `get_image` returns without reading the image."""


def start_training_record(data: Any, initial_model: Path | None) -> Future[bytes]:
    """Build the serialized record in a background thread, so that it is ready when training ends."""
    future = Future[bytes]()

    def build_record() -> None:
        try:
            future.set_result(build_training_record(data, initial_model).to_bytes())
        except Exception as error:
            future.set_exception(error)

    # A daemon thread, so that an interrupted run exits without waiting for it.
    threading.Thread(target=copy_context().run, args=[build_record], daemon=True).start()
    return future


def build_training_record(data: Any, initial_model: Path | None) -> TrainingImageRecord:
    """Record the training and validation images of a stage's `data`, and those of the model that it starts from."""
    # Small sets are recorded completely, and the large ones divide the remaining capacity equally.
    image_sets, capacity, counts = sorted(_list_image_sets(data), key=lambda each: each.size), _MAX_STAGE_IMAGES, []
    for index, image_set in enumerate(image_sets):
        counts.append(min(image_set.size, capacity // (len(image_sets) - index)))
        capacity -= counts[-1]
    images = (image for each, count in zip(image_sets, counts) for image in _iterate_images(each, range(count)))
    unrecorded_names = [
        str(image)
        for each, count in zip(image_sets, counts)
        if each.has_cheap_names
        for image in _iterate_images(each, range(count, each.size))
    ]
    unrecorded_count = sum(each.size for each in image_sets) - sum(counts)
    record = TrainingImageRecord.from_images(images, sum(counts), unrecorded_names, unrecorded_count)
    return record.merge_ancestor(TrainingImageRecord.from_directory(initial_model)) if initial_model else record


def _list_image_sets(data: Any) -> list[_ImageSet]:
    if isinstance(data, TrainingData):
        paths = [record.file for records in (*data.sets, data.validation) for record in records]
        return [_ImageSet(len(paths), paths.__getitem__, has_cheap_names=True)]
    if isinstance(data, ImageSources):
        return [
            _ImageSet(len(each), partial(_get_training_image, each, data.held_out), isinstance(each, ImageFiles))
            for each in data.collections
        ]
    return [_ImageSet(int(items.blocks.sizes.sum()), partial(_get_item_image, items), False) for items in data.sets]


def _get_training_image(
    images: ImageCollection, held_out: Container[ImageBytes], index: int
) -> Path | ImageBytes | None:
    """Held-out files were removed before the run, but an image in a shard is checked only when it is read."""
    image = images[index]
    return None if isinstance(image, ImageBytes) and image in held_out else image


def _get_item_image(items: Any, index: int) -> Path | ImageBytes | None:
    return items[index].image


def _iterate_images(image_set: _ImageSet, indices: range) -> Iterator[Path | ImageBytes]:
    for index in indices:
        with suppress(UserError):
            if (image := image_set.get_image(index)) is not None:
                yield image
