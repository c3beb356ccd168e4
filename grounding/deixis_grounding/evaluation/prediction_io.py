"""Reads and writes predictions as JSON Lines, and pairs the lines with queries by file name and text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from deixis_core.data.discovery import get_file_name
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info
from deixis_grounding.data.formats.parsing import RECORD_ERRORS, make_record_error, read_json_lines
from deixis_grounding.data.queries import build_queries
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.evaluation.detection import compute_detection_limit
from deixis_grounding.evaluation.evaluator import Evaluator
from deixis_grounding.evaluation.samples import MISSING, Detection, ImagePredictions, QueryPrediction
from deixis_vlm.config import normalize_text

_MAX_VALUE = 1e30


class PredictionsFile(NamedTuple):
    path: Path
    predictions: dict[tuple[str | None, str], list[QueryPrediction]]
    """By record name and text. The name is None for an image that the dataset lacks."""
    trained_on: set[str | None]


def format_predictions(image: ImagePredictions) -> bytes:
    """Return one line for each query of `image`."""
    lines = []
    for query, prediction in zip(image.queries, image.predictions):
        instances = [
            {"box": box, "score": score, "mask": mask} if mask else {"box": box, "score": score}
            for box, score, mask in prediction.detections
        ]
        line = {
            "image": image.record.name,
            "text": query.text,
            "instances": instances,
            "threshold": prediction.threshold,
        }
        lines.append(to_json(line | {"at_limit": True} if prediction.at_limit else line) + b"\n")
    return b"".join(lines)


def format_trained_on(record: ImageRecord) -> bytes:
    """Return the lines that make `score` exclude a training image, as `eval` did."""
    lines = ({"image": record.name, "text": q.text, "instances": [], "trained_on": True} for q in build_queries(record))
    return b"".join(to_json(line) + b"\n" for line in lines)


def read_predictions(path: Path, record_names: Iterable[str]) -> PredictionsFile:
    names_by_file, file = defaultdict(list), PredictionsFile(path, {}, set())
    for record_name in record_names:
        names_by_file[get_file_name(record_name)].append(record_name)
    # Names and texts repeat on many lines.
    list_candidates, normalize = cache(lambda name: names_by_file[get_file_name(name)]), cache(normalize_text)
    for origin, line in read_json_lines(path):
        try:
            name = _select_record_name(line["image"], list_candidates(line["image"]), origin)
            if line.get("trained_on") is True:
                file.trained_on.add(name)
            else:
                file.predictions.setdefault((name, normalize(line["text"])), []).append(_parse_prediction(line, origin))
        except RECORD_ERRORS as error:
            raise make_record_error(origin, error) from None
    return file


def evaluate_file(file: PredictionsFile, splits: Mapping[str, Sequence[ImageRecord]]) -> dict[str, Evaluator]:
    """Score `file` on each split. A repeated query uses the file's lines for it in order, and then the last again."""
    predictions = file.predictions
    with_masks = any(d.mask for lines in predictions.values() for line in lines for d in line.detections)
    use_counts: Counter[tuple[str | None, str]] = Counter()
    missing = []
    # Other models return lowercase text, or spell class names with underscores as the label file does.
    folded_keys = {(name, _fold_text(text)): (name, text) for name, text in predictions}

    def take_prediction(name: str, text: str) -> QueryPrediction:
        key = (name, text) if (name, text) in predictions else folded_keys.get((name, _fold_text(text)))
        if key is None:
            missing.append((name, text))
            return MISSING
        use_counts[key] += 1
        return predictions[key][min(use_counts[key], len(predictions[key])) - 1]

    evaluators = {split: Evaluator(with_masks, compute_detection_limit(records)) for split, records in splits.items()}
    for split, records in splits.items():
        for record, queries in zip(records, map(build_queries, records)):
            paired = [take_prediction(record.name, query.text) for query in queries]
            evaluators[split].add_image(ImagePredictions(record, queries, paired))
    for key, count in use_counts.items():
        if len(lines := predictions[key]) > count and any(line.detections != lines[0].detections for line in lines):
            raise UserError(f"{lines[-1].origin} predicts {key[1]!r} on {key[0]} again, differently. Keep one line.")
    if missing and not use_counts:
        raise UserError(f"No line of {file.path} matches this data. Each needs a query's image and text: {missing[0]}.")
    if missing:
        total = len(missing) + use_counts.total()
        log_info(f"{len(missing):,} of {total:,} queries have no prediction and count as misses, such as {missing[0]}.")
    return evaluators


@lru_cache(maxsize=4096)
def _fold_text(text: str) -> str:
    return " ".join(text.replace("_", " ").casefold().split())


def _select_record_name(path: str, candidates: Sequence[str], origin: str) -> str | None:
    """Choose among the record names that have the file name of `path`, by the directories before it."""
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    if not (matches := [name for name in candidates if _normalize_path(path).endswith(_normalize_path(name))]):
        raise UserError(f"{origin}: {path} could be {candidates[0]} or {candidates[1]}. Write it as the data does.")
    return max(matches, key=len)


def _normalize_path(name: str) -> str:
    return "/" + name.replace("\\", "/").removeprefix("./").lstrip("/")


def _parse_prediction(line: Mapping[str, Any], origin: str) -> QueryPrediction:
    if not isinstance(line["instances"], list):
        raise TypeError("`instances` must be a list")
    detections = []
    for instance in line["instances"]:
        (x1, y1, x2, y2), score = instance["box"], instance["score"]
        # `abs` rejects text, and the comparison rejects NaN.
        if not abs(x1) + abs(y1) + abs(x2) + abs(y2) + abs(score) < _MAX_VALUE:
            raise ValueError(f"the box {instance['box']} and the score {score} must be finite numbers")
        detections.append(Detection((x1, y1, x2, y2), score, instance.get("mask")))
    if not abs(threshold := line.get("threshold", 0)) < _MAX_VALUE:
        raise ValueError(f"the threshold {threshold} must be a finite number")
    detections.sort(key=attrgetter("score"), reverse=True)
    return QueryPrediction(detections, line.get("threshold", -math.inf), origin, line.get("at_limit") is True)
