"""The report sections of a detection dataset: precision-recall curves, a confusion matrix and sample predictions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from itertools import batched

from deixis_core.reporting.plots import LINE_COLORS, create_axes, render_legend
from deixis_core.reporting.plots import render_figure as render_chart
from deixis_grounding.evaluation.average_precision import RECALL_LEVELS
from deixis_grounding.evaluation.detection import DetectionEvaluator, ImageMatches
from deixis_grounding.evaluation.figures import OTHER_COLOR, TARGET_COLOR, WRONG_COLOR, render_figure, render_gallery
from deixis_grounding.evaluation.metrics import Scores
from deixis_grounding.inference.visualization import Shape

_MAX_CLASSES, _MAX_LABELED_BOXES = 21, 8
_LEGEND = {"correct": OTHER_COLOR, "false positive": WRONG_COLOR, "missed object": TARGET_COLOR}


def render_detection_sections(evaluator: DetectionEvaluator, class_scores: Mapping[str, Scores]) -> list[str]:
    """Return the sections as HTML. Of many classes, the charts show those with the most objects."""
    names = sorted(class_scores, key=lambda name: -class_scores[name]["n_objects"])[:_MAX_CLASSES]
    note = f" Shown: the {len(names)} classes with the most objects." if len(names) < len(class_scores) else ""
    charts = [_render_curves(evaluator, group) for group in batched(sorted(names), len(LINE_COLORS))]
    return [
        f"<h2>Precision-recall curves</h2><p>Each curve is at IoU 0.5, and its area is AP50.{note}</p>",
        f'<div class="figures">{"".join(charts)}</div>',
        "<h2>Confusion matrix</h2><p>Objects by their true class (rows) and their predicted class (columns), at the "
        f"threshold and IoU 0.5. The last row counts predictions that match no remaining object.{note}</p>",
        _render_confusion_matrix(evaluator.confusion, sorted(names)),
        "<h2>Sample predictions</h2>",
        render_gallery(_LEGEND, [_render_sample(sample) for sample in evaluator.samples]),
    ]


def _render_curves(evaluator: DetectionEvaluator, names: Sequence[str]) -> str:
    axes = create_axes("recall", "precision")
    for name, color in zip(names, LINE_COLORS):
        axes.plot(100 * RECALL_LEVELS, 100 * evaluator.box_rankings[name].compute_precision_curves()[0], color=color)
    axes.set(xlim=(0, 101), ylim=(-1, 102))
    return render_chart(axes, render_legend(names))


def _render_confusion_matrix(confusion: Counter[tuple[str | None, str | None]], names: Sequence[str]) -> str:
    """Return a table whose cells are shaded by their fraction of the row."""
    indices: dict[str | None, int] = {name: index for index, name in enumerate(names)}
    titles = [*names, *(["other classes"] if any(n and n not in indices for pair in confusion for n in pair) else [])]
    indices[None] = len(titles)
    matrix = [[0] * (len(titles) + 1) for _ in range(len(titles) + 1)]
    for (true, predicted), count in confusion.items():
        matrix[indices.get(true, len(names))][indices.get(predicted, len(names))] += count
    vertical = "writing-mode:vertical-rl;rotate:180deg;text-align:left"
    header = "".join(f'<td><b style="{vertical}">{escape(title)}</b></td>' for title in [*titles, "missed"])
    rows = [f'<tr style="vertical-align:bottom"><td></td>{header}</tr>']
    for row, (title, counts) in enumerate(zip([*titles, "no object"], matrix)):
        cells = []
        for column, count in enumerate(counts):
            color = "31 111 208" if row == column < len(names) else "209 73 91"
            shade = f"rgb({color} / {0.1 + 0.5 * count / sum(counts):.2f})" if count else "none"
            cells.append(f'<td style="background:{shade};padding:.25rem">{count or "":}</td>')
        rows.append(f"<tr><td><b>{escape(title)}</b></td>{''.join(cells)}</tr>")
    return f'<div class="table"><table style="white-space:nowrap;font-size:13px">{"".join(rows)}</table></div>'


def _render_sample(sample: ImageMatches) -> str:
    record, true_positives, false_positives, missed = sample
    shapes = [Shape(each.target.box, None, each.category, TARGET_COLOR) for each in missed]
    for detections, color in ((false_positives, WRONG_COLOR), (true_positives, OTHER_COLOR)):
        shapes += [Shape(each.box, None, f"{name} {each.score:.2f}", color) for name, each in detections]
    if len(shapes) > _MAX_LABELED_BOXES:
        # Labels would cover a crowded image, so only some false positives keep theirs.
        labeled = range(len(missed), len(missed) + min(len(false_positives), _MAX_LABELED_BOXES))
        shapes = [shape if index in labeled else shape._replace(label="") for index, shape in enumerate(shapes)]
    caption = f"Correct: {len(true_positives)}. False positives: {len(false_positives)}. Missed: {len(missed)}."
    return render_figure(record, shapes, caption)
