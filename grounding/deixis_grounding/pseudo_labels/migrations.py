"""Reads the cache entries of release 0.3.0 that today's models would compute again: masks and crop embeddings."""

import json
import zlib
from collections.abc import Sequence

import numpy as np

from deixis_core.serialization.checksums import compute_cache_key, compute_file_digest
from deixis_core.serialization.disk_cache import DiskCache
from deixis_grounding.data.records import Annotation, Box, ImageRecord


def read_v1_masks(settings: object, record: ImageRecord, boxes: Sequence[Box]) -> list[str | None] | None:
    """Return the RLE of each of `boxes`, or None if 0.3.0 cached no masks for exactly these."""
    cache = DiskCache("regions-v1")
    if not cache.directory.exists():
        return None
    objects = [each for each in record.objects or () if not each.is_crowd]
    class_by_box = {tuple(round(float(x), 2) for x in each.target.box): each.category.lower() for each in objects}
    classes = tuple(class_by_box.get(box, "") for box in boxes)
    job = f"size={record.size}, boxes={tuple(boxes)}, classes={classes}, needs_mask={(True,) * len(boxes)}"
    key = f"({compute_cache_key(settings)!r}, {compute_file_digest(record.file)!r}, Job({job}, categories=None))"
    entry = cache.load_tensors(compute_cache_key(key.encode()))
    return json.loads(zlib.decompress(entry["found"].numpy().tobytes()))[0] if entry else None


def read_v1_crop_embeddings(
    settings: tuple[object, ...], selected: Sequence[tuple[ImageRecord, list[Annotation]]]
) -> np.ndarray | None:
    """Return one row for each annotation of `selected`, which is sorted by image name, or None if none is cached."""
    cache = DiskCache("traits-v1")
    if not cache.directory.exists():
        return None
    images = [
        (record.name, (status.st_size, status.st_mtime_ns), [each.target.box for each in annotations])
        for record, annotations in selected
        for status in [record.file.stat()]
    ]
    entry = cache.load_tensors(compute_cache_key((*settings, images)))
    return entry["embeddings"].numpy() if entry else None
