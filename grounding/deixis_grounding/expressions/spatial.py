"""Finds the statements about position and size that are true of one box and false of its distractors."""

from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

from deixis_grounding.expressions.vocabulary import load_list

SIDES = ("left", "right", "top", "bottom")
# Distances are fractions of the image. Two centers must be this far apart for people to agree which is further left.
_MARGIN = 0.07
MAX_NEAR_GAP = 0.12
_MIN_AREA_RATIO = 1.4
_MAX_RANK = 3
_HELD, _WORN, _RIDDEN, _SEATS, _SURFACES = (
    frozenset(load_list("classes", key)) for key in ("held", "worn", "ridden", "seats", "surfaces")
)


class NormalizedBox:
    """A box in fractions of the image. Plain floats are several times as fast as NumPy for so few boxes."""

    __slots__ = ("area", "offsets", "x1", "x2", "y1", "y2")

    def __init__(self, x1: float, y1: float, x2: float, y2: float) -> None:
        self.x1, self.y1, self.x2, self.y2 = x1, y1, x2, y2
        self.area = (x2 - x1) * (y2 - y1)
        x, y = (x1 + x2 - 1) / 2, (y1 + y2 - 1) / 2
        self.offsets = {"left": -x, "right": x, "top": -y, "bottom": y}
        """The distance from the image's center to the box's, towards each side."""

    def compute_coverage(self, other: "NormalizedBox") -> float:
        """Return the fraction of this box that lies inside `other`."""
        width, height = min(self.x2, other.x2) - max(self.x1, other.x1), min(self.y2, other.y2) - max(self.y1, other.y1)
        return width * height / self.area if width > 0 and height > 0 else 0

    def compute_distance(self, other: "NormalizedBox") -> float:
        """Return the distance between the centers."""
        return hypot(self.offsets["left"] - other.offsets["left"], self.offsets["top"] - other.offsets["top"])

    def compute_gap(self, other: "NormalizedBox") -> float:
        """Return the distance between the nearest edges."""
        return hypot(max(self.x1 - other.x2, other.x1 - self.x2, 0), max(self.y1 - other.y2, other.y1 - self.y2, 0))


class Position(NamedTuple):
    name: str
    """A key of the `positions` templates."""
    x: str = ""
    y: str = ""
    rank: int = 0


def find_positions(box: NormalizedBox, distractors: Sequence[NormalizedBox]) -> list[Position]:
    """Return the sides, corners and "middle" that single out `box`."""
    found, offsets = [], box.offsets
    others = [other.offsets for other in distractors]
    horizontal_distance = min([abs(offsets["left"] - other["left"]) for other in others], default=0)
    for side in SIDES:
        if offsets[side] <= -0.12:
            continue
        # Objects stand side by side more often than one above another, so height must differ more to count.
        is_vertical = side in ("top", "bottom")
        margin = 2 * _MARGIN if is_vertical else _MARGIN
        lead = offsets[side] - max([other[side] for other in others], default=margin - 0.04)
        if lead > margin and (not is_vertical or lead > horizontal_distance / 2):
            found.append(Position(side))
    x, y = "left" if offsets["left"] > 0 else "right", "top" if offsets["top"] > 0 else "bottom"
    corner_offset = offsets[x] + offsets[y] - 2 * _MARGIN
    if min(offsets[x], offsets[y]) > 0.15 and all(corner_offset > other[x] + other[y] for other in others):
        found.append(Position("corner", x, y))
    if len(others) == 2:
        is_middle = _compute_rank(box, distractors, "left") == 1
    else:
        is_middle = offsets[x] < 0.13 and all(abs(other[x]) > offsets[x] + 1.5 * _MARGIN for other in others)
    return [*found, Position("middle")] if is_middle else found


def find_orders(box: NormalizedBox, distractors: Sequence[NormalizedBox]) -> list[Position]:
    """Return the ordinal positions of `box`, such as second from the left, among three or more."""
    if len(distractors) < 2:
        return []
    ranks = {side: _compute_rank(box, distractors, side) for side in ("left", "right")}
    max_rank = min(_MAX_RANK, len(distractors) - 1)
    return [Position("order", side, rank=rank) for side, rank in ranks.items() if rank is not None and rank <= max_rank]


def find_depths(box: NormalizedBox, distractors: Sequence[NormalizedBox]) -> list[Position]:
    """Return "front" or "back". Of similar objects, the nearer one is larger and stands lower in the image."""

    def is_nearer(a: NormalizedBox, b: NormalizedBox) -> bool:
        return (a.area > 1.15 * b.area and a.y2 > b.y2 + _MARGIN) or (a.area > 2 * b.area and a.y2 > b.y2 - 0.02)

    tests = {
        "front": [is_nearer(box, other) for other in distractors],
        "back": [is_nearer(other, box) for other in distractors],
    }
    return [Position(name) for name, results in tests.items() if distractors and all(results)]


def find_sizes(box: NormalizedBox, distractors: Sequence[NormalizedBox]) -> list[Position]:
    """Return the superlatives of size that hold. Heights are compared only between upright boxes on one level."""
    is_upright = box.y2 - box.y1 > 1.5 * (box.x2 - box.x1)
    is_level = is_upright and all(abs(box.y2 - other.y2) < _MARGIN for other in distractors)
    tests = {
        "biggest": [box.area > _MIN_AREA_RATIO * other.area for other in distractors],
        "smallest": [other.area > _MIN_AREA_RATIO * box.area for other in distractors],
        "tallest": [is_level and box.y1 < other.y1 - _MARGIN for other in distractors],
        "shortest": [is_level and box.y1 > other.y1 + _MARGIN for other in distractors],
    }
    return [Position(name) for name, results in tests.items() if distractors and all(results)]


def find_relations(
    box: NormalizedBox, distractors: Sequence[NormalizedBox], landmark: NormalizedBox, classes: tuple[str, str]
) -> list[str]:
    """Return the keys of the `relations` templates that link `box`, and no distractor, to `landmark`.

    Args:
        classes: The COCO classes of `box` and `landmark`, or "" for any other class.
    """

    def compute_overlap(other: NormalizedBox) -> float:
        return other.compute_coverage(landmark) if other.area < landmark.area else landmark.compute_coverage(other)

    overlap = compute_overlap(box)
    if overlap > 0.3 and all(compute_overlap(other) < overlap / 3 for other in distractors):
        return [_classify_contact(box, landmark, *classes) or "near"]
    found, distance = [], box.compute_distance(landmark)
    if box.compute_gap(landmark) < MAX_NEAR_GAP and all(
        other.compute_distance(landmark) > distance + 2 * _MARGIN for other in distractors
    ):
        found.append("near")
    for side in SIDES:
        origin = landmark.offsets[side]
        is_beyond = box.offsets[side] - origin > max(2 * _MARGIN, 0.8 * distance)
        if is_beyond and overlap < 0.3 and all(other.offsets[side] - origin < -0.03 for other in distractors):
            found.append(side)
    return found


def _classify_contact(box: NormalizedBox, other: NormalizedBox, own_class: str, other_class: str) -> str | None:
    is_above = box.offsets["top"] > other.offsets["top"]
    if own_class == "person":
        if other_class in _RIDDEN | _SEATS and is_above and box.y2 < other.y2 + _MARGIN and box.y2 > other.y1:
            return "riding" if other_class in _RIDDEN else "sitting"
        if other.area < box.area and other_class in _WORN | _HELD:
            return "wearing" if other_class in _WORN else "holding"
    elif other_class == "person":
        if own_class in _RIDDEN | _SEATS and _classify_contact(other, box, other_class, own_class):
            return "ridden"
        if own_class in _HELD and box.area < other.area:
            return "held"
    elif other_class in _SURFACES and own_class not in _SEATS and box.compute_coverage(other) > 0.8:
        return "on"
    elif other.compute_coverage(box) > 0.8:
        return "with"
    return None


def _compute_rank(box: NormalizedBox, distractors: Sequence[NormalizedBox], side: str) -> int | None:
    """Return how many distractors lie further towards `side`, or None if one is too close to tell."""
    leads = [other.offsets[side] - box.offsets[side] for other in distractors]
    return sum(lead > 0 for lead in leads) if all(abs(lead) > _MARGIN for lead in leads) else None
