"""Resolves the image names in annotations to files."""

import re
from pathlib import Path

from deixis_core.data.discovery import get_file_name, locate_files
from deixis_core.serialization.disk_cache import DiskCache, compute_cache_key
from deixis_grounding.data.records import Dataset

# Label Studio prefixes the name of an uploaded file, which the user's own copy still lacks.
_UPLOAD_PREFIX = re.compile(r"/data/upload/\d+/[0-9a-f]{8}-")


def locate_images(dataset: Dataset, image_directory: Path | None) -> None:
    """Set each record's `path`, searching `image_directory` if given, and otherwise near the annotations.

    A path stays None only if no directory holds any of the images.
    """
    records = [record for record in dataset.records if record.path is None]
    if not records:
        return
    annotations = dataset.files[0]
    if dataset.path.is_dir() and annotations.suffix.lower() == ".parquet":
        annotations = dataset.path / annotations.name
    paths = locate_files([record.name for record in records], annotations, image_directory or dataset.image_directory)
    for record in records:
        record.path = paths.get(record.name)
    uploads = [r for r in records if _UPLOAD_PREFIX.match(r.name) and not (r.path and r.path.is_file())]
    if names := ["/" + _UPLOAD_PREFIX.sub("", record.name) for record in uploads]:
        paths = locate_files(names, annotations, image_directory)
        is_unique = len(set(names)) == len(names)
        # Two uploads of one name are different images, so neither can be matched to a file.
        for record, name in zip(uploads, names):
            record.path = paths.get(name) if is_unique else None


def extract_embedded_image(name: str, content: bytes) -> Path:
    """Write an image that an annotation file embeds to the cache, and return its path."""
    safe_name = re.sub(r"[^\w.-]|^\.", "_", get_file_name(name))
    return DiskCache("photos").ensure_entry(
        f"{compute_cache_key(content)[:16]}/{safe_name}", lambda p: p.write_bytes(content)
    )
