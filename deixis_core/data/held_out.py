"""Recognizes held-out images under another name, at another size or in another directory."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median_high

import numpy as np

from deixis_core.data.deduplication import (
    SAME_BYTES,
    SAME_COCO_ID,
    SAME_FILE,
    SAME_ROBOFLOW_SOURCE,
    DuplicateMatch,
    NearDuplicateIndex,
)
from deixis_core.data.discovery import (
    get_file_name,
    has_coco_prefix,
    infer_coco_ids,
    parse_coco_id,
    parse_roboflow_source,
)
from deixis_core.data.images import ImageBytes
from deixis_core.data.scanning import ScanInput, get_image_names, scan_images
from deixis_core.data.signatures import MAX_SKETCH_SIZE


class HeldOutImages:
    """A set of images that must not be trained on. `image in held_out` tests a path or an `ImageBytes`."""

    def __init__(self, images: Iterable[tuple[str, Path | None]]) -> None:
        """`images` holds the name of each image in its annotations, and its path if that is known."""
        images = list(dict.fromkeys(images))
        self._paths = [path for _, path in images]
        self._names = [str(path or name) for name, path in images]
        signatures, coco_ids = scan_images(self._paths), infer_coco_ids([name for name, _ in images])
        self._is_decodable = signatures["size"][:, 0] > 0
        self._index = NearDuplicateIndex(signatures, signatures["hash"], coco_ids, self._load_sketches)
        self._index_by_digest = {digest: index for index, digest in enumerate(signatures["digest"].tolist()) if digest}
        self._index_by_coco_id = {coco_id: index for index, coco_id in enumerate(coco_ids.tolist()) if coco_id}
        self._roboflow_sources = _parse_roboflow_sources(self._names)
        self._sketches: dict[int, np.void] = {}
        self.files = sorted({path for path, digest in zip(self._paths, signatures["digest"]) if path and digest})

    def __contains__(self, image: object) -> bool:
        return isinstance(image, Path | ImageBytes) and self.find_matches([image])[0] is not None

    def find_matches(self, images: Sequence[ScanInput]) -> list[DuplicateMatch | None]:
        """Return the held-out image that each of `images` duplicates, or None."""
        if not self._names:
            return [None] * len(images)
        names = get_image_names(images)
        signatures, coco_ids = scan_images(images), infer_coco_ids(names)
        matches = self._match_roboflow_sources(names)
        for index, (digest, coco_id) in enumerate(zip(signatures["digest"].tolist(), coco_ids.tolist())):
            if (match := self._index_by_digest.get(digest)) is not None:
                matches[index] = match, SAME_FILE if names[index] == self._names[match] else SAME_BYTES
            elif (match := self._index_by_coco_id.get(coco_id)) is not None:
                can_compare_pixels = signatures["size"][index, 0] and self._is_decodable[match]
                if not can_compare_pixels or (has_coco_prefix(names[index]) and has_coco_prefix(self._names[match])):
                    matches[index] = match, SAME_COCO_ID
        remaining = [index for index in range(len(images)) if index not in matches]
        copies = self._index.find_matches([images[i] for i in remaining], signatures[remaining], coco_ids[remaining])
        matches |= {remaining[index]: match for index, match in copies.items()}
        named = {index: DuplicateMatch(self._names[match], reason) for index, (match, reason) in matches.items()}
        return [named.get(index) for index in range(len(images))]

    def _match_roboflow_sources(self, names: Sequence[str]) -> dict[int, tuple[int, str]]:
        """Roboflow's flipped and cropped copies are recognizable only by name, but distinct uploads share names too.

        An augmented export has a fixed number of copies per source, so only a name that occurs about that often counts.
        """
        if not self._roboflow_sources:
            return {}
        sources = _parse_roboflow_sources(names)
        files = {get_file_name(names[index]): source for index, source in sources.items()}
        files |= {get_file_name(self._names[index]): source for index, source in self._roboflow_sources.items()}
        counts = Counter(files.values())
        if (copies_per_source := median_high(counts.values())) == 1:
            return {}
        index_by_source = {source: index for index, source in self._roboflow_sources.items()}
        return {
            index: (index_by_source[source], SAME_ROBOFLOW_SOURCE)
            for index, source in sources.items()
            if source in index_by_source and counts[source] <= copies_per_source + 1
        }

    def _load_sketches(self, indices: np.ndarray) -> np.ndarray:
        missing = [index for index in indices.tolist() if index not in self._sketches]
        self._sketches |= zip(missing, scan_images([self._paths[index] for index in missing], MAX_SKETCH_SIZE))
        return np.array([self._sketches[index] for index in indices.tolist()])


def group_identical_images(paths: Sequence[Path]) -> list[int]:
    """Return a group id for each path. A group has identical bytes, or one COCO-style number and matching pixels."""
    names = list(map(os.fspath, paths))
    first_by_digest: dict[int | str, int] = {}
    digests = scan_images(paths)["digest"].tolist()
    groups = [first_by_digest.setdefault(digest or names[index], index) for index, digest in enumerate(digests)]
    groups_by_number = defaultdict[int | None, list[int]](list)
    for group in dict.fromkeys(groups):
        groups_by_number[parse_coco_id(names[group])].append(group)
    merged: dict[int, int] = {}
    candidates = [each for number, each in groups_by_number.items() if number is not None]
    # Each round compares the groups that share a number with the first of them.
    while candidates := [each for each in candidates if len(each) > 1]:
        firsts = {names[first]: first for first, *_ in candidates}
        others = [group for _, *rest in candidates for group in rest]
        originals = HeldOutImages((name, paths[first]) for name, first in firsts.items())
        matches = originals.find_matches([paths[group] for group in others])
        merged |= {group: firsts[match.original] for group, match in zip(others, matches) if match}
        candidates = [[group for group in rest if group not in merged] for _, *rest in candidates]
    return [merged.get(group, group) for group in groups]


def _parse_roboflow_sources(names: Sequence[str]) -> dict[int, str]:
    return {index: source for index, name in enumerate(names) if (source := parse_roboflow_source(name))}
