"""Near-duplicate detection, for held-out images and for a model's record of its training images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deixis_core.data.scanning import ScanInput, scan_images
from deixis_core.data.signatures import MAX_SKETCH_SIZE, compute_sketch_distances, have_same_size, is_copy
from deixis_core.errors import UserError
from deixis_core.reporting.console import IS_MAIN_PROCESS, log_info
from deixis_core.serialization.disk_cache import compute_cache_key
from deixis_core.serialization.files import get_cache_directory, write_atomically

SAME_FILE = "same file"
SAME_BYTES = "identical bytes"
SAME_PIXELS = "resized or re-encoded copy"
SAME_COCO_ID = "same COCO id"
SAME_ROBOFLOW_SOURCE = "augmented copy by its Roboflow name"

# Hash distances are in units of an image's contrast. Unrelated images are about 1.4 apart.
MAX_COCO_DISTANCE = 0.3
_MIN_SEARCH_RADIUS, _MAX_SEARCH_RADIUS = 0.04, 0.5
# The most that resizing and compression add to the hash distance, in gray levels.
_MAX_THUMBNAIL_NOISE = 4.0
# Blank images match only byte for byte.
_MIN_CONTRAST = 0.1
# These bound the work per query among the many frames of a fixed camera.
_MAX_CANDIDATES, _MAX_VERIFIED = 512, 4
_DISTANCES_PER_BLOCK = 2**21
_MAX_LOGGED_DUPLICATES = 50


class DuplicateMatch(NamedTuple):
    original: str
    """The name of the image that was matched."""
    reason: str


class NearDuplicateIndex:
    """Finds the reference image of which a query is a resized or re-encoded copy.

    The perceptual hash selects candidates, and their sketches decide.
    """

    def __init__(
        self,
        references: np.ndarray,
        hashes: np.ndarray,
        coco_ids: np.ndarray,
        load_sketches: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Index N reference images.

        Args:
            references: (N,) signatures, with at least the fields `size_code`, `digest`, `mean_color` and `sketch`.
            hashes: (N, 16) perceptual hashes.
            coco_ids: (N,) COCO ids, 0 where an image has none.
            load_sketches: returns signatures with the largest sketch for an array of reference indices. Without it,
                the sketches in `references` are used.
        """
        self._references, self._hashes = references, hashes.astype(np.float32)
        self._load_sketches = load_sketches or references.__getitem__
        self._sketch_size = MAX_SKETCH_SIZE if load_sketches else references["sketch"].shape[1]
        self._index_by_coco_id = {coco_id: index for index, coco_id in enumerate(coco_ids.tolist()) if coco_id}

    def find_matches(
        self, images: Sequence[ScanInput], signatures: np.ndarray, coco_ids: np.ndarray
    ) -> dict[int, tuple[int, str]]:
        """Map the index of each duplicate among `images` to its reference's index and the reason for the match.

        `signatures` is `scan_images(images)`, and `coco_ids` is as in the constructor.
        """
        matches = {index: (match, SAME_COCO_ID) for index, match in self._match_coco_ids(signatures, coco_ids)}
        candidates = {index: found for index, found in self._find_candidates(signatures) if index not in matches}
        if not candidates:
            return matches
        queries = scan_images([images[index] for index in candidates], self._sketch_size)
        reference_indices = np.unique(np.concatenate(list(candidates.values())))
        references = self._load_sketches(reference_indices)
        for (index, found), query in zip(candidates.items(), queries):
            match = self._verify_candidates(query, references[reference_indices.searchsorted(found)])
            if match is not None:
                matches[index] = int(found[match]), SAME_PIXELS
        return matches

    def count_candidates(self, signatures: np.ndarray) -> np.ndarray:
        """Return, for each signature, the number of references that only a sketch can tell from it."""
        counts = np.zeros(len(signatures), int)
        for index, candidates in self._find_candidates(signatures):
            counts[index] = len(candidates)
        return counts

    def _match_coco_ids(self, signatures: np.ndarray, coco_ids: np.ndarray) -> Iterator[tuple[int, int]]:
        """A shared id needs only roughly similar pixels. Not at equal sizes, which a fixed camera's frames have too."""
        for index, coco_id in enumerate(coco_ids.tolist()):
            if (match := self._index_by_coco_id.get(coco_id)) is not None:
                query = signatures[index]
                is_resized = not have_same_size(query, self._references[match])
                if is_resized and np.linalg.norm(query["hash"] - self._hashes[match]) <= MAX_COCO_DISTANCE:
                    yield index, match

    def _find_candidates(self, signatures: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        if not len(self._hashes):
            return
        indices = np.flatnonzero(signatures["contrast"] >= _MIN_CONTRAST)
        hashes, contrasts = signatures["hash"][indices], signatures["contrast"][indices]
        radii = np.minimum(_MIN_SEARCH_RADIUS + _MAX_THUMBNAIL_NOISE / contrasts, _MAX_SEARCH_RADIUS)
        # |q - r|^2 <= radius^2 is the same as [q, 1] . [-2r, |r|^2] <= radius^2 - |q|^2, which is one matmul.
        queries = np.column_stack([hashes, np.ones_like(radii)])
        references = np.vstack([-2 * self._hashes.T, (self._hashes**2).sum(1)])
        limits = radii**2 - (hashes**2).sum(1)
        block_size = max(32, _DISTANCES_PER_BLOCK // len(self._hashes))
        for start in range(0, len(indices), block_size):
            distances = queries[start : start + block_size] @ references
            for row in np.flatnonzero(distances.min(1) <= limits[start : start + block_size]):
                found = np.flatnonzero(distances[row] <= limits[start + row])
                nearest = found[distances[row, found].argsort()[:_MAX_CANDIDATES]]
                yield int(indices[start + row]), nearest.astype(np.int32)

    def _verify_candidates(self, query: np.void, candidates: np.ndarray) -> int | None:
        distances = compute_sketch_distances(query, candidates).sum(1, dtype=np.int32)
        nearest = distances.argsort(kind="stable")[:_MAX_VERIFIED].tolist()
        copies = [index for index in nearest if is_copy(query, candidates[index])]
        if len(copies) == _MAX_VERIFIED and self._sketch_size < MAX_SKETCH_SIZE:
            # This sketch cannot tell the references apart, so only the same bytes prove a copy.
            digests = candidates["digest"]
            copies = np.flatnonzero((digests == query["digest"].astype(digests.dtype)) & (distances == 0)).tolist()
        return copies[0] if copies else None


def log_duplicates(title: str, matches: Mapping[str, DuplicateMatch], list_path: Path | None = None) -> None:
    """Log `title`, and then each image name in `matches` with its match.

    The full list is written to `list_path` as tab-separated values. A long list is abbreviated in the log, and is
    written to the cache directory if there is no `list_path`.
    """
    rows = sorted(matches.items(), key=lambda item: item[1].reason == SAME_FILE)
    log_info(title)
    is_long, is_written = len(rows) > _MAX_LOGGED_DUPLICATES, False
    if IS_MAIN_PROCESS and rows and (list_path or is_long):
        text = "image\tmatch\treason\n" + "".join(f"{name}\t{match[0]}\t{match[1]}\n" for name, match in rows)
        list_path = list_path or get_cache_directory() / "duplicates" / f"{compute_cache_key(text)}.tsv"
        with suppress(OSError, UserError):
            with write_atomically(list_path) as temporary:
                temporary.write_text(text, "utf-8", "surrogateescape")
            is_written = True
    for name, match in rows[:_MAX_LOGGED_DUPLICATES] if is_written else rows:
        log_info(f"  {name} matches {match.original} ({match.reason})")
    if is_long and is_written:
        log_info(f"  All {len(rows):,} are listed in {list_path}.")
