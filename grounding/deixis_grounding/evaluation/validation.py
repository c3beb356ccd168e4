"""Validation during training: scores a model on held-out records, and fits its threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from deixis_core.reporting import html
from deixis_grounding.data.queries import ABSENT_RELATED, get_query_classes
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.evaluation.detection import DetectionEvaluator, compute_detection_limit
from deixis_grounding.evaluation.detection_report import render_detection_sections
from deixis_grounding.evaluation.evaluator import Evaluator, has_complete_targets
from deixis_grounding.evaluation.metrics import Scores
from deixis_grounding.evaluation.runner import MaskMode, SplitRequest, predict_splits
from deixis_grounding.evaluation.samples import ImagePredictions
from deixis_grounding.evaluation.tables import Table, format_score
from deixis_grounding.evaluation.threshold import THRESHOLDS, Samples, fit_threshold
from deixis_grounding.inference.predictor import Predictor

SELECTION_METRIC = "merit"
"""The key of the mean of `ap`, `acc50` and `pr_f1`, as far as the data has them. Higher is better."""
_CLASS_COLUMNS = {"ap": "AP", "ap50": "AP50", "precision": "precision", "recall": "recall"}


@dataclass(frozen=True)
class ValidationResult:
    scores: dict[str, float | None]
    """In percent, starting with detection's. Each class's are under `class/<name>/<metric>`. Empty without data."""
    class_scores: dict[str, Scores]
    """The same as `by_class` in the output of `eval`."""
    fitted_threshold: float | None
    """None if none was fitted, in which case the scores are at the predictor's own threshold."""
    image_count: int
    detection: DetectionEvaluator

    @property
    def selection_metric(self) -> float | None:
        return self.scores.get(SELECTION_METRIC)

    def build_class_table(self, initial_scores: Mapping[str, float]) -> Table:
        """Return each class's scores, after those in `initial_scores` (an earlier `scores`) if there are any."""

        def format_cell(key: str) -> str:
            current = format_score(self.scores.get(key))
            return f"{format_score(initial_scores.get(key))} → {current}" if initial_scores else current

        counts = {name: scores["n_objects"] for name, scores in sorted(self.class_scores.items())}
        rows = [("all classes", "", sum(counts.values())), *((n, f"class/{n}/", count) for n, count in counts.items())]
        body = [
            [name, f"{count:,}", *(format_cell(prefix + k) for k in _CLASS_COLUMNS)] for name, prefix, count in rows
        ]
        return [["class", "objects", *_CLASS_COLUMNS.values()], *body]

    def render_sections(self, initial_scores: Mapping[str, float]) -> list[str]:
        """Return the HTML fragments that open a run's report, which are none if the data has no classes."""
        if not self.class_scores:
            return []
        comparison = " Each cell shows the starting model, and then this one." if initial_scores else ""
        introduction = (
            f"<h2>Classes</h2><p>Scores in percent, on {self.image_count:,} validation images. Precision and recall "
            f"are at IoU 0.5 and at each model's own threshold.{comparison}</p>"
        )
        table = html.render_table(self.build_class_table(initial_scores))
        return [introduction, table, *render_detection_sections(self.detection, self.class_scores)]


def run_validation(predictor: Predictor, records: Sequence[ImageRecord], *, fit: bool = True) -> ValidationResult:
    """Score `predictor` on the expressions and the classes of `records`. Every rank must call it.

    With `fit`, the scores are at a threshold fitted to `records`, if they are enough for one. The caller must then
    give that threshold to the model. `predictor` is not modified.
    """

    def predict_records(selected: list[ImageRecord], threshold: float, masks: MaskMode) -> list[ImagePredictions]:
        requests = [SplitRequest(selected, masks)]
        return [image for _, image in predict_splits(predictor, requests, threshold)] if selected else []

    own_threshold = predictor.config.threshold
    with_sentences = [replace(record, objects=None) for record in records if record.expressions]
    with_classes = [replace(record, expressions=[]) for record in records if get_query_classes(record)]
    sentences = predict_records(with_sentences, min(float(THRESHOLDS[0]), own_threshold), "scored")
    # An image's top detections are enough, and an untrained model may accept thousands.
    classes = predict_records(with_classes, 1, "none")
    fitted = fit_threshold(_list_samples(sentences), _list_samples(classes)) if fit else None
    threshold = own_threshold if fitted is None else fitted
    class_evaluator = _evaluate_images(classes, threshold, with_masks=False)
    detection = class_evaluator.compute_scores()
    scores: dict[str, float | None] = {}
    if classes:
        scores |= {key: detection[key] for key in ("ap", "ap50", "ap75", "precision", "recall")}
    if sentences:
        sentence_scores = _evaluate_images(sentences, threshold, with_masks=True).compute_scores()
        scores |= {key: sentence_scores[key] for key in ("acc50", "miou", "n_acc", "t_acc", "pr_f1")}
    if classes:
        scores |= {f"class_{key}": detection[key] for key in ("t_acc", "n_acc")}
        scores["related_n_acc"] = detection["by_kind"].get(ABSENT_RELATED, {}).get("n_acc")
    if scores:
        terms = [term for key in ("ap", "acc50", "pr_f1") if (term := scores.get(key)) is not None]
        scores |= {"threshold": threshold, SELECTION_METRIC: fmean(terms) if terms else None}
    scores |= {f"class/{name}/{key}": row[key] for name, row in detection["by_class"].items() for key in _CLASS_COLUMNS}
    image_count = sum(1 for record in records if record.expressions or get_query_classes(record))
    return ValidationResult(scores, detection["by_class"], fitted, image_count, class_evaluator.detection)


def _list_samples(images: Sequence[ImagePredictions]) -> Samples:
    return [pair for image in images for pair in zip(image.queries, image.predictions) if has_complete_targets(pair[0])]


def _evaluate_images(images: Sequence[ImagePredictions], threshold: float, *, with_masks: bool) -> Evaluator:
    evaluator = Evaluator(with_masks, compute_detection_limit(image.record for image in images))
    for image in images:
        evaluator.add_image(image._replace(predictions=[p._replace(threshold=threshold) for p in image.predictions]))
    return evaluator
