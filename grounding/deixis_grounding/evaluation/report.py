"""Renders scores as a self-contained HTML page, with the worst failures drawn and explained."""

from collections.abc import Sequence
from html import escape

from deixis_core.reporting import html
from deixis_grounding.data import masks
from deixis_grounding.evaluation.detection_report import render_detection_sections
from deixis_grounding.evaluation.evaluator import GROUPINGS, Evaluator
from deixis_grounding.evaluation.figures import OTHER_COLOR, TARGET_COLOR, WRONG_COLOR, render_figure, render_gallery
from deixis_grounding.evaluation.results import EvaluationResult
from deixis_grounding.evaluation.samples import MATCH_IOU, SampleResult
from deixis_grounding.evaluation.tables import (
    DETECTION_COLUMNS,
    QUERY_COLUMNS,
    Table,
    build_query_tables,
    build_score_table,
    describe_provenance,
)
from deixis_grounding.inference.visualization import Shape

_LEGEND = {"ground truth": TARGET_COLOR, "wrong prediction": WRONG_COLOR, "other predictions": OTHER_COLOR}
_STYLE = "td, th { white-space: nowrap } dt { font-weight: 600 } dd { margin: 0 0 .4rem }"


def render_report(title: str, result: EvaluationResult, threshold: float) -> str:
    """Return the page. For a detection dataset, it opens with the scores of each class."""
    combined, scores = result.combined, result.combined_scores
    leading, query_tables = result.build_leading_tables(), build_query_tables(result.results, scores)
    query_tables += [build_score_table(grouping, combined.compute_scores_by(grouping)) for grouping in GROUPINGS[1:]]
    markup = [
        f"<p>Scores are in percent. An instance counts as a prediction at a threshold of {threshold:g}.</p>",
        *map(html.render_table, leading),
        *(render_detection_sections(combined.detection, scores["by_class"]) if scores["by_class"] else ()),
        "<h2>Scores of single queries</h2>" if leading else "",
        *(html.render_table(table) for table in query_tables if len(table) > 1),
        _render_glossary(leading + query_tables),
        *(f"<p><small>{escape(line)}</small></p>" for line in describe_provenance(result.results)),
        *_render_failures(combined),
    ]
    return html.render_page(title, markup, _STYLE)


def _render_glossary(tables: Sequence[Table]) -> str:
    titles = {title for table in tables for title in table[0][1:]}
    columns = [column for column in (*DETECTION_COLUMNS, *QUERY_COLUMNS) if column.title in titles]
    entries = "".join(f"<dt>{escape(column.title)}</dt><dd>{escape(column.description)}</dd>" for column in columns)
    return f"<details><summary>What the columns mean</summary><dl>{entries}</dl></details>"


def _render_failures(evaluator: Evaluator) -> list[str]:
    count, shown = evaluator.failure_count, evaluator.worst_failures
    if not count:
        return ["<h2>Failures</h2><p>None.</p>"]
    figures = []
    for result in shown:
        shapes, reason = _describe_set_failure(result) if result.box_iou is None else _describe_top_failure(result)
        figures.append(render_figure(result.record, shapes, f"<b>{escape(result.expression.text)}</b><br>{reason}"))
    return [
        f"<h2>Failures</h2><p>Failed: {count:,}, by Acc@0.5 where there is one target and otherwise by exact match. "
        f"Shown: the {len(shown)} most confident, at most one per image. Not shown: {count - len(shown):,}.</p>",
        render_gallery(_LEGEND, figures),
    ]


def _describe_top_failure(result: SampleResult) -> tuple[list[Shape], str]:
    """Return the shapes and the reason for a query with one target, where only the top detection is scored."""
    target, prediction = Shape(result.expression.targets[0].box, None, "target", TARGET_COLOR), result.prediction
    if not prediction.detections:
        return [target], "The model returned no detection."
    top = prediction.detections[0]
    mask = masks.decode_mask(masks.to_rle(top.mask, result.record.image_size, prediction.origin)) if top.mask else None
    others = [Shape(detection.box, None, "", OTHER_COLOR) for detection in prediction.accepted[1:]]
    # The IoU is rounded down, so that a miss never reads as 0.50.
    reason = f"The top box has IoU {int((result.box_iou or 0) * 100) / 100:.2f} with the target, and needs {MATCH_IOU}."
    reason += "" if result.has_accepted else " Its score is below the threshold."
    return [*others, target, Shape(top.box, mask, f"top, score {top.score:.2f}", WRONG_COLOR)], reason


def _describe_set_failure(result: SampleResult) -> tuple[list[Shape], str]:
    """Return the shapes and the reason for a query with no or several targets, where the threshold applies."""
    accepted, targets, matches = result.prediction.accepted, result.expression.targets, result.matches
    correct = [Shape(accepted[index].box, None, "", OTHER_COLOR) for index in matches]
    extra = [
        Shape(d.box, None, f"extra {d.score:.2f}", WRONG_COLOR) for i, d in enumerate(accepted) if i not in matches
    ]
    missed = [Shape(t.box, None, "missed", TARGET_COLOR) for i, t in enumerate(targets) if i not in matches.values()]
    if not targets:
        return extra, f"There is no target, but the model found {len(extra)}."
    return (
        correct + extra + missed,
        f"Found {len(matches)} of {len(targets)} at IoU {MATCH_IOU}, with {len(extra)} extra.",
    )
