"""Associates one text's detections across frames with BoT-SORT, and decides which tracks the text refers to."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile

import numpy as np
import supervision
from trackers import BoTSORTTracker

from deixis_grounding.box_ops import compute_pairwise_iou
from deixis_grounding.expressions.grammar import is_plural
from deixis_grounding.expressions.vocabulary import load_list
from deixis_grounding.inference.results import Instance, Prediction

# Words whose referent changes when objects move: "left", "closest", "behind".
_POSITION_WORDS = frozenset(load_list("grammar", "selectors")) - {"not", "no"} | {
    *("near", "next", "beside", "behind", "between", "above", "below", "under", "side", "corner", "most")
}
_AFTER_NOUN_WORDS = frozenset([*load_list("grammar", "prepositions"), *load_list("grammar", "clause_words"), "of"])
_GARMENT_WORDS = frozenset(["top", "bottom"])
_FILLER_WORDS = frozenset([*load_list("grammar", "articles"), "ones", "thing"])
_GENERIC_NOUN = "object"

# A detection continues a track at this fraction of the score that starts one.
_LOW_SCORE_RATIO = 1 / 4
# The lowest score that is used, as a fraction of the threshold.
MIN_SCORE_RATIO = _LOW_SCORE_RATIO**2
_MAX_DUPLICATE_IOU = 0.7
_LOST_TRACK_SECONDS = 2
# BoT-SORT has fixed cut-offs and multiplies IoU by confidence, so it gets these two values instead of scores.
_HIGH_CONFIDENCE, _LOW_CONFIDENCE = 1.0, 0.2
_MOTION_ESTIMATION_SIDE = 480


def extract_noun_phrase(text: str) -> str:
    """Remove the position from an expression: "the left dog on the sofa" gives "dog", and "the left one" "object"."""
    words = re.findall(r"\w+", text.lower())
    head = takewhile(lambda word: word not in _AFTER_NOUN_WORDS, words)
    return " ".join(word for word in head if word not in _POSITION_WORDS | _FILLER_WORDS) or _GENERIC_NOUN


def is_positional(text: str) -> bool:
    words = re.findall(r"\w+", text.lower())
    # "Top" is a position in "the top box" and "on top", but clothing in "the woman in a red top".
    is_garment = len(words) > 3 and words[-1] in _GARMENT_WORDS and words[-2] not in {"the", "on", "at"}
    return not _POSITION_WORDS.isdisjoint(words[:-1] if is_garment else words)


class TextTracker:
    """Tracks the objects that one text refers to.

    A track is selected when the text first scores at least `threshold` on it, and stays selected until it ends. When
    two objects cross, "the left dog" stops matching the selected one. So for such a text, the noun phrase "dog" is
    queried too and all dogs are tracked, and no other is selected while the first has a track.

    Args:
        text: A class name or a referring expression.
        threshold: The minimum score that selects a track.
        top: The maximum number of selected tracks. By default 1 for a singular positional text, otherwise unlimited.
        frame_rate: Frames per second.
        new_ids: Yields the track ids, and is shared by all texts.

    Attributes:
        queries: The texts whose predictions `update` requires.
    """

    def __init__(self, text: str, threshold: float, top: int | None, frame_rate: float, new_ids: Iterator[int]) -> None:
        self.text, self._threshold, self._new_ids = text, threshold, new_ids
        self._noun_phrase = extract_noun_phrase(text) if is_positional(text) else None
        is_singular = self._noun_phrase and not is_plural(self._noun_phrase) and "ones" not in text.lower().split()
        self._max_selected = top or (1 if is_singular else math.inf)
        self.queries = [text, self._noun_phrase] if self._noun_phrase else [text]
        self._id_by_tracker_id: dict[int, int] = {}
        self._tracker = BoTSORTTracker(
            lost_track_buffer=30 * _LOST_TRACK_SECONDS,
            frame_rate=frame_rate,
            # ORB excludes the detections. On a plain background, optical flow reports their motion as the camera's.
            cmc_method="orb",
            cmc_downscale=1,
        )

    def update(self, predictions: Mapping[str, Prediction], pixels: np.ndarray) -> dict[int, Instance]:
        """Advance by one frame, and return the selected instances that are visible in it, by track id.

        Args:
            predictions: For each of `queries`, with scores down to `MIN_SCORE_RATIO * threshold`.
            pixels: The RGB frame, for camera motion compensation.
        """
        instances, confidences, match_count = self._merge_detections(predictions)
        stride = math.ceil(max(pixels.shape) / _MOTION_ESTIMATION_SIDE)
        detections = supervision.Detections(
            _stack_boxes(instances) / stride,
            confidence=np.array(confidences),
            data={"index": np.arange(len(instances))},
        )
        tracked = self._tracker.update(detections, np.ascontiguousarray(pixels[::stride, ::stride]))
        alive = {track.tracker_id for track in self._tracker.tracks}
        selected = self._id_by_tracker_id = {key: id_ for key, id_ in self._id_by_tracker_id.items() if key in alive}
        visible = {}
        for index, tracker_id in sorted(zip(tracked.data.get("index", ()), tracked.tracker_id)):
            is_new_match = index < match_count and tracker_id >= 0 and tracker_id not in selected
            if is_new_match and len(selected) < self._max_selected:
                selected[tracker_id] = next(self._new_ids)
            if tracker_id in selected:
                visible[selected[tracker_id]] = instances[index]
        return dict(sorted(visible.items()))

    def _merge_detections(self, predictions: Mapping[str, Prediction]) -> tuple[list[Instance], list[float], int]:
        """Return the detections, their confidences, and how many at the start reach the threshold for the text."""
        matches = predictions[self.text].above(self._threshold).instances
        # The generic noun has low scores, so it gets a lower threshold.
        high_score = self._threshold * (_LOW_SCORE_RATIO if self._noun_phrase == _GENERIC_NOUN else 1)
        others = predictions[self.queries[-1]].above(high_score * _LOW_SCORE_RATIO).instances
        is_duplicate = (compute_pairwise_iou(_stack_boxes(others), _stack_boxes(matches)) > _MAX_DUPLICATE_IOU).any(1)
        others = [instance for instance, duplicate in zip(others, is_duplicate) if not duplicate]
        confidences = [_HIGH_CONFIDENCE if instance.score >= high_score else _LOW_CONFIDENCE for instance in others]
        return matches + others, [_HIGH_CONFIDENCE] * len(matches) + confidences, len(matches)


def _stack_boxes(instances: list[Instance]) -> np.ndarray:
    return np.array([instance.box for instance in instances], dtype=float).reshape(-1, 4)
