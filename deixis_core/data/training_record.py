"""A model's record of the images that it and its ancestors were trained on, so that evaluation can skip them.

The record holds a quantized signature and the COCO id of each image, and no name or path. The names stay in the
cache directory of the machine that trained the model, where they serve only to name a match.
"""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from deixis_core.data.deduplication import (
    MAX_COCO_DISTANCE,
    SAME_COCO_ID,
    SAME_PIXELS,
    DuplicateMatch,
    NearDuplicateIndex,
)
from deixis_core.data.discovery import infer_coco_ids
from deixis_core.data.images import ImageBytes
from deixis_core.data.prefetch import prefetch_map
from deixis_core.data.scanning import ScanInput, get_image_names, scan_images
from deixis_core.data.signatures import (
    HASH_SIZE,
    MAX_SKETCH_SIZE,
    MIN_PRECISE_SKETCH_SIZE,
    MIN_SKETCH_SIZE,
    SKETCH_SIZES,
)
from deixis_core.errors import UserError
from deixis_core.serialization.disk_cache import compute_cache_key
from deixis_core.serialization.files import get_cache_directory, write_atomically

TRAINING_RECORD_FILE = "training_photos.safetensors"
MAX_RECORDED_IMAGES = 400_000

# A stage uses the largest sketch with which its entries fit in this many bytes.
_MAX_STAGE_BYTES = 4_000_000
# It gets more if this fraction of a sample of its images resemble another, as the frames of fixed cameras do.
_MAX_SIMILAR_STAGE_BYTES, _MIN_SIMILAR_FRACTION, _SIMILARITY_SAMPLE_SIZE = 32_000_000, 0.25, 500
_HASH_SCALE = 127
# An entry begins with its hash and a short digest, which together identify its file.
_KEY_BYTES = HASH_SIZE + 2
_NAME_CACHE = "training-image-names-v1"
_UNNAMED_IMAGE = "a training image of the model"

# For hashes without a sketch, a copy's distance is at most a fraction of that to its sixth-nearest hash, within bounds.
_NEIGHBOR_RANK, _MAX_NEIGHBOR_RATIO, _COPY_DISTANCE_BOUNDS = 6, 0.08, (0.002, 0.05)


def _get_entry_dtype(sketch_size: int) -> np.dtype:
    fields = [("hash", "i1", HASH_SIZE), ("digest", "<u2"), ("coco_id", "<u4"), ("size_code", "<u2")]
    return np.dtype([*fields, ("mean_color", "u1", 3), ("sketch", "u1", sketch_size)])


@dataclass(frozen=True, eq=False)
class TrainingImageRecord:
    entries: dict[int, np.ndarray] = field(default_factory=dict)
    """One structured array of entries per sketch size."""
    hashes: np.ndarray = field(default_factory=lambda: np.zeros((0, HASH_SIZE), np.float16))
    """The perceptual hashes of images that have no entry. Models of format 2 store only these."""
    coco_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """The COCO ids of images that have no entry."""
    unrecorded_count: int = 0
    """The number of images that have neither an entry nor a hash."""

    @classmethod
    def from_images(
        cls,
        images: Iterable[Path | ImageBytes],
        image_count: int,
        unrecorded_names: Sequence[str] = (),
        unrecorded_count: int = 0,
    ) -> "TrainingImageRecord":
        """Record `images`, of which there are at most `image_count`.

        `unrecorded_count` further images were trained on. Of `unrecorded_names`, only the COCO ids are kept.
        """
        sketch_size = _select_sketch_size(image_count, _MAX_STAGE_BYTES)
        paths: list[str] = []

        def iterate_embedded_images() -> Iterable[ImageBytes]:
            for image in images:
                if isinstance(image, ImageBytes):
                    yield image
                else:
                    paths.append(os.fspath(image))

        # Images in shards are streamed, while files are scanned together, from the cache where possible.
        embedded = list(
            prefetch_map(lambda image: (image.name, _build_entries([image], sketch_size)), iterate_embedded_images())
        )
        names = [*(name for name, _ in embedded), *paths]
        if not embedded and sketch_size < MIN_PRECISE_SKETCH_SIZE and _has_many_similar_images(paths):
            sketch_size = min(MIN_PRECISE_SKETCH_SIZE, _select_sketch_size(image_count, _MAX_SIMILAR_STAGE_BYTES))
        entries = np.concatenate([*(entry for _, entry in embedded), _build_entries(paths, sketch_size)])
        entries["coco_id"] = infer_coco_ids(names)
        _cache_names(dict(zip(_get_keys(entries), names)))
        coco_ids = np.setdiff1d(infer_coco_ids(unrecorded_names), [0]).astype(np.int32)
        entries = _sort_unique(entries[entries["size_code"] > 0])
        return cls({sketch_size: entries}, coco_ids=coco_ids, unrecorded_count=unrecorded_count)

    @classmethod
    def from_directory(cls, directory: Path) -> "TrainingImageRecord":
        """Read the record in a model directory. It is empty if the directory has none."""
        path = directory / TRAINING_RECORD_FILE
        return cls.from_bytes(path.read_bytes(), str(path)) if path.is_file() else cls()

    @classmethod
    def from_bytes(cls, content: bytes | None, origin: str = TRAINING_RECORD_FILE) -> "TrainingImageRecord":
        """Parse the content of a record file. `origin` names it in error messages."""
        if content is None:
            return cls()
        try:
            arrays = safetensors.numpy.load(content)
            stored_sizes = (size for size in SKETCH_SIZES if f"entries_{size}" in arrays)
            entries = {size: np.frombuffer(arrays[f"entries_{size}"], _get_entry_dtype(size)) for size in stored_sizes}
            hashes = arrays["fingerprints"].reshape(-1, HASH_SIZE)
            return cls(entries, hashes, arrays["coco_ids"].ravel(), int(arrays["unrecorded"].item()))
        except (SafetensorError, KeyError, ValueError) as error:
            raise UserError(f"{origin} is damaged ({error}). Copy the model again.") from None

    def to_bytes(self) -> bytes:
        arrays = {f"entries_{size}": entries.view(np.uint8) for size, entries in self.entries.items()}
        arrays |= {"fingerprints": self.hashes, "coco_ids": self.coco_ids}
        return safetensors.numpy.save(arrays | {"unrecorded": np.array([self.unrecorded_count], np.int64)})

    def merge_ancestor(self, ancestor: "TrainingImageRecord") -> "TrainingImageRecord":
        """Add an ancestor's images, except those that this record holds too, up to `MAX_RECORDED_IMAGES` in all."""
        known_keys = {key for entries in self.entries.values() for key in _get_keys(entries)}
        merged, coco_ids = dict(self.entries), [self.coco_ids, ancestor.coco_ids]
        capacity = MAX_RECORDED_IMAGES - len(self.hashes) - sum(map(len, merged.values()))
        unrecorded_count = self.unrecorded_count + ancestor.unrecorded_count
        for size, entries in ancestor.entries.items():
            entries = entries[np.array([key not in known_keys for key in _get_keys(entries)], bool)]
            kept, dropped = entries[:capacity], entries[capacity:]
            merged[size] = _sort_unique(np.concatenate([merged.get(size, kept[:0]), kept]))
            coco_ids.append(dropped["coco_id"].astype(np.int32))
            capacity, unrecorded_count = capacity - len(kept), unrecorded_count + len(dropped)
        hashes = np.concatenate([self.hashes, ancestor.hashes[:capacity]])
        unrecorded_count += len(ancestor.hashes[capacity:])
        all_coco_ids = np.setdiff1d(np.concatenate(coco_ids), [0]).astype(np.int32)
        return TrainingImageRecord(merged, hashes, all_coco_ids, unrecorded_count)

    def find_matches(self, images: Sequence[ScanInput]) -> list[DuplicateMatch | None]:
        """Return the training image that each image duplicates, or None."""
        if not (self.entries or len(self.hashes) or len(self.coco_ids)):
            return [None] * len(images)
        signatures, coco_ids = scan_images(images), infer_coco_ids(get_image_names(images))
        matches = self._match_without_entries(images, signatures, coco_ids)
        # Quantized as the entries are, so that an identical file is the nearest candidate even among similar frames.
        signatures = signatures.copy()
        signatures["hash"] = _quantize_hashes(signatures["hash"]) / _HASH_SCALE
        found: dict[int, tuple[str, str]] = {}
        for _, entries in sorted(self.entries.items()):
            index = NearDuplicateIndex(entries, entries["hash"] / _HASH_SCALE, entries["coco_id"])
            for query, (match, reason) in index.find_matches(images, signatures, coco_ids).items():
                found[query] = _get_keys(entries[[match]])[0], reason
        names = _look_up_names({key for key, _ in found.values()})
        matches |= {query: DuplicateMatch(names.get(key, _UNNAMED_IMAGE), why) for query, (key, why) in found.items()}
        return [matches.get(query) for query in range(len(images))]

    def _match_without_entries(
        self, images: Sequence[ScanInput], signatures: np.ndarray, coco_ids: np.ndarray
    ) -> dict[int, DuplicateMatch]:
        """Match by `hashes` and `coco_ids`. Without a sketch, a copy must be much nearer than the next few hashes."""
        has_known_id = np.isin(coco_ids, self.coco_ids) & (coco_ids > 0)
        is_coco_match, is_pixel_match = has_known_id.copy(), np.zeros_like(has_known_id)
        if len(self.hashes):
            nearest, _ = self._compute_hash_distances(signatures["hash"])
            is_coco_match &= (nearest <= MAX_COCO_DISTANCE) | (self.unrecorded_count > 0)
            # These hashes were computed from a larger decoded image than a scan uses, which matters at short distances.
            close = np.flatnonzero(~is_coco_match & (nearest <= 2 * _COPY_DISTANCE_BOUNDS[1]))
            precise = scan_images([images[index] for index in close.tolist()], MAX_SKETCH_SIZE)
            nearest, neighbor = self._compute_hash_distances(precise["hash"])
            is_pixel_match[close] = nearest <= np.clip(_MAX_NEIGHBOR_RATIO * neighbor, *_COPY_DISTANCE_BOUNDS)
        return {
            index: DuplicateMatch(_UNNAMED_IMAGE, SAME_PIXELS if is_pixel_match[index] else SAME_COCO_ID)
            for index in np.flatnonzero(is_coco_match | is_pixel_match).tolist()
        }

    def _compute_hash_distances(self, queries: np.ndarray) -> np.ndarray:
        """Return the distances from each query to its nearest and its sixth-nearest hash, with shape (2, queries)."""
        hashes, distances = self.hashes.astype(np.float64), np.full((len(queries), 2), np.inf)
        squared_norms = (hashes**2).sum(1)
        for index, query in enumerate(queries.astype(np.float64)):
            squared = (squared_norms - 2 * (hashes @ query) + query @ query).clip(0)
            distances[index, 0] = squared.min()
            if len(hashes) >= _NEIGHBOR_RANK:
                distances[index, 1] = np.partition(squared, _NEIGHBOR_RANK - 1)[_NEIGHBOR_RANK - 1]
        return np.sqrt(distances.T)


def _select_sketch_size(image_count: int, max_bytes: int) -> int:
    sizes = (size for size in SKETCH_SIZES if image_count * _get_entry_dtype(size).itemsize <= max_bytes)
    return max(sizes, default=MIN_SKETCH_SIZE)


def _has_many_similar_images(paths: Sequence[str]) -> bool:
    signatures = scan_images(list(dict.fromkeys(paths)))
    sample = signatures[:: len(signatures) // _SIMILARITY_SAMPLE_SIZE + 1]
    counts = NearDuplicateIndex(signatures, signatures["hash"], np.zeros(0)).count_candidates(sample)
    # Each image is its own candidate.
    return bool(np.count_nonzero(counts > 1) > _MIN_SIMILAR_FRACTION * len(sample))


def _build_entries(images: Sequence[str | ImageBytes], sketch_size: int) -> np.ndarray:
    signatures, entries = scan_images(images, sketch_size), np.zeros(len(images), _get_entry_dtype(sketch_size))
    for name in ("digest", "size_code", "mean_color", "sketch"):
        entries[name] = signatures[name]
    # The hash depends slightly on the sketch size, and an entry's key must not.
    hashes = signatures["hash"] if sketch_size == MIN_SKETCH_SIZE else scan_images(images)["hash"]
    entries["hash"] = _quantize_hashes(hashes)
    return entries


def _quantize_hashes(hashes: np.ndarray) -> np.ndarray:
    return np.rint(hashes * _HASH_SCALE).clip(-_HASH_SCALE, _HASH_SCALE)


def _sort_unique(entries: np.ndarray) -> np.ndarray:
    """Sorting by content also hides the order of the data."""
    return np.unique(entries.view(f"V{entries.itemsize}")).view(entries.dtype)


def _get_keys(entries: np.ndarray) -> list[str]:
    content = entries.tobytes()
    return [content[start : start + _KEY_BYTES].hex() for start in range(0, len(content), entries.itemsize)]


def _cache_names(names_by_key: dict[str, str]) -> None:
    text = json.dumps(names_by_key)
    path = get_cache_directory() / _NAME_CACHE / f"{compute_cache_key(text.encode())}.json"
    with suppress(OSError, UserError), write_atomically(path) as temporary:
        temporary.write_text(text)


def _look_up_names(keys: set[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    paths = (get_cache_directory() / _NAME_CACHE).glob("*.json") if keys else ()
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        with suppress(OSError, ValueError):
            names = {key: name for key, name in json.loads(path.read_text()).items() if key in keys} | names
        if len(names) == len(keys):
            break
    return names
