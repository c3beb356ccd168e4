"""Converts masks to polygons, for tools that cannot read RLE. A ring is a closed outline of shape (points, 2)."""

from collections import defaultdict
from functools import reduce

import numpy as np

_TOLERANCE = 0.8
"""The maximum distance of a polygon from the mask's edge, in pixels. A smaller one would follow every pixel step."""
_MIN_AREA_FRACTION = 0.005
"""Components and holes below this fraction of the largest component's area are dropped as noise."""


def extract_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return a ring for each component of a boolean mask, largest first. A zero-width cut connects each hole."""
    rings = sorted(_trace_contours(mask), key=lambda ring: -abs(_compute_signed_area(ring)))
    min_area = _MIN_AREA_FRACTION * _compute_signed_area(rings[0]) if rings else 0
    parts = [ring for ring in rings if _compute_signed_area(ring) >= min_area]
    polygons = [_simplify_ring(part) for part in parts]
    for hole in (ring for ring in rings if _compute_signed_area(ring) <= -min_area):
        smallest = max(index for index, part in enumerate(parts) if _contains_ring(part, hole))
        polygons[smallest] = _join_rings(polygons[smallest], _simplify_ring(hole))
    return polygons


def merge_polygons(polygons: list[np.ndarray]) -> np.ndarray:
    """Join all polygons with zero-width cuts, since YOLO has one polygon per object."""
    return reduce(_join_rings, polygons)


def _trace_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return rings through the midpoints of the boundary's pixel edges, with the mask on their right."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return []
    padded = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    # The four pixels around each corner.
    up_left, up_right, down_left, down_right = padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]
    edges = {
        (1, 0): down_right & ~up_right,
        (0, 1): down_left & ~down_right,
        (-1, 0): up_left & ~down_left,
        (0, -1): up_right & ~up_left,
    }
    outgoing_steps: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for step, starts in edges.items():
        for y, x in np.argwhere(starts).tolist():
            outgoing_steps[x, y].append(step)

    rings = []
    for x, y in list(outgoing_steps):
        points, step = [], (0, 0)
        while steps := outgoing_steps[x, y]:
            # Where two pixels touch diagonally, turning right keeps them in separate components.
            right_turn = (-step[1], step[0])
            step = right_turn if right_turn in steps else steps[0]
            steps.remove(step)
            points.append((x + step[0] / 2, y + step[1] / 2))
            x, y = x + step[0], y + step[1]
        if points:
            rings.append(np.array(points) + np.array([columns[0], rows[0]]))
    return rings


def _compute_signed_area(ring: np.ndarray) -> float:
    """Return the shoelace area, which is negative for a hole."""
    x, y = ring.T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def _contains_ring(part: np.ndarray, hole: np.ndarray) -> bool:
    """Test by ray casting whether `hole` lies inside `part`."""
    # Ring points are multiples of 0.5, so this ray passes through none of them.
    x, y = hole[0] + (0, 0.25)
    following = np.roll(part, -1, axis=0)
    crossings = ((part[:, 1] < y) != (following[:, 1] < y)) & (part[:, 0] + following[:, 0] > 2 * x)
    return bool(crossings.sum() % 2)


def _simplify_ring(ring: np.ndarray) -> np.ndarray:
    """Apply the Douglas-Peucker algorithm."""
    closed = np.concatenate([ring, ring[:1]])
    half = len(ring) // 2
    kept, spans = [0, half], [(0, half), (half, len(ring))]
    while spans:
        start, end = spans.pop()
        chord, offsets = closed[end] - closed[start], closed[start:end] - closed[start]
        along = (offsets @ chord / (chord @ chord)).clip(0, 1)
        distances = np.linalg.norm(offsets - along[:, None] * chord, axis=1)
        if distances.max() > _TOLERANCE:
            kept.append(farthest := start + int(distances.argmax()))
            spans += [(start, farthest), (farthest, end)]
    return ring[sorted(kept)] if len(kept) >= 3 else ring


def _join_rings(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return one ring that traverses both, connected at their closest points."""
    nearest = [np.square(first - point).sum(axis=1).min() for point in second]
    j = int(np.argmin(nearest))
    i = int(np.square(first - second[j]).sum(axis=1).argmin())
    return np.concatenate([first[: i + 1], second[j:], second[: j + 1], first[i:]])
