"""Formats scores as tables of text, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deixis_grounding.evaluation.detection import COCO_MAX_DETECTIONS
from deixis_grounding.evaluation.metrics import Scores

Table = list[list[str]]
"""A header row, followed by the body rows."""


class Column(NamedTuple):
    key: str
    title: str
    description: str


QUERY_COLUMNS = (
    Column("n", "queries", "Pairs of an image and a sentence or class name. A missing prediction is a miss."),
    Column("n_one_target", "one target", "Queries with one target, which the Acc columns use."),
    Column("acc50", "Acc@0.5", "The top box, whatever its score, has an IoU of at least 0.5 with the one target."),
    Column("acc75", "Acc@0.75", "The same at IoU 0.75."),
    Column("acc90", "Acc@0.9", "The same at IoU 0.9."),
    Column("n_masks", "one mask", "Queries with one target that has a mask, which mIoU uses."),
    Column("miou", "mIoU", "The mean IoU of the top mask, whatever its score."),
    Column("n_all_masks", "all masks", "Queries in which no target lacks a mask, which cIoU and gIoU use."),
    Column("ciou", "cIoU", "Total intersection over total union: of mIoU's masks if all have one target, else gIoU's."),
    Column(
        "giou", "gIoU", "The mean IoU of the union of the masks above the threshold. A correct empty result is 100."
    ),
    Column("n_no_target", "no target", "Queries with no target."),
    Column("n_acc", "rejected", "Queries with no target for which nothing reaches the threshold (gRefCOCO's N-acc)."),
    Column("t_acc", "answered", "Queries with a target for which something reaches the threshold (T-acc)."),
    Column("pr_f1", "exact match", "The boxes above the threshold match the targets one to one at IoU 0.5 (Pr@F1=1)."),
)
DETECTION_COLUMNS = (
    Column("n_objects", "objects", "Labeled objects, without crowds."),
    Column("ap", "AP", "COCO's average precision of boxes over IoUs from 0.5 to 0.95. It ignores the threshold."),
    Column("ap50", "AP50", "The same at IoU 0.5."),
    Column("ap75", "AP75", "The same at IoU 0.75."),
    Column("precision", "precision", "Boxes above the threshold that match an object of their class at IoU 0.5."),
    Column("recall", "recall", "Objects that a box of their class above the threshold matches at IoU 0.5."),
    Column("n_mask_objects", "with masks", "Objects in images where every object has a mask, which mask AP uses."),
    Column("mask_ap", "mask AP", "AP with the IoU of masks."),
    Column("mask_ap50", "mask AP50", "The same at IoU 0.5."),
    Column("mask_ap75", "mask AP75", "The same at IoU 0.75."),
)


def build_score_table(title: str, rows: Mapping[str, Scores], columns: Sequence[Column] = QUERY_COLUMNS) -> Table:
    """Return a table without the scores that no row has, and without counts that only repeat the first column."""
    total, *others = columns

    def is_shown(key: str) -> bool:
        if key.startswith("n_") and key != "n_acc":
            return any(row[key] not in (0, row[total.key]) for row in rows.values())
        return any(row[key] is not None for row in rows.values())

    shown = [total, *(column for column in others if is_shown(column.key))]
    body = [[name, *(format_score(row[column.key]) for column in shown)] for name, row in rows.items()]
    return [[title, *(column.title for column in shown)], *body]


def build_detection_tables(results: Mapping[str, Scores], combined: Scores) -> list[Table]:
    """Return AP, precision and recall by split and by class. `combined` holds the scores of all `results` together."""
    by_split = {split: scores for split, scores in results.items() if scores["by_class"]}
    if not by_split:
        return []
    by_class = {"all classes": combined} | dict(sorted(combined["by_class"].items()))
    tables = [build_score_table("split", by_split, DETECTION_COLUMNS)] if len(results) > 1 else []
    return [*tables, build_score_table("class", by_class, DETECTION_COLUMNS)]


def build_query_tables(results: Mapping[str, Scores], combined: Scores) -> list[Table]:
    """Return the scores of single queries by split and by kind."""
    by_split = dict(results) | ({"together": combined} if len(results) > 1 else {})
    return [build_score_table(*each) for each in (("split", by_split), ("kind", combined["by_kind"])) if each[1]]


def build_benchmark_table(results: Mapping[str, Scores]) -> Table:
    """Return the table that papers report, with a column for each split and a row for each headline metric."""
    keys = ("ap", "ap50", "acc50", "acc75", "acc90", "miou", "ciou")
    titles = {column.key: column.title for column in (*DETECTION_COLUMNS, *QUERY_COLUMNS)}
    rows = [[titles[key], *(format_score(scores[key]) for scores in results.values())] for key in keys]
    return [["metric", *results], *(row for row in rows if set(row[1:]) != {"-"})]


def describe_provenance(results: Mapping[str, Scores]) -> list[str]:
    """Return lines that say, for each split, which data the scores were computed on."""
    lines = []
    for split, scores in results.items():
        line = f"{split}: {scores['photos']:,} images, digest {scores['data_digest']}"
        if scores["trained_on"]:
            line += f"; {scores['trained_on']:,} more are excluded, since the model or an ancestor was trained on them"
        elif not scores["by_class"]:
            line += f"; the counts are those of {scores['official'] or 'no published RefCOCO split'}"
        lines.append(line + ".")
        if scores["max_detections"] > COCO_MAX_DETECTIONS:
            lines.append(
                f"{split}: an image has more than {COCO_MAX_DETECTIONS} objects, so AP counts up to "
                f"{scores['max_detections']:,} detections instead of COCO's {COCO_MAX_DETECTIONS}."
            )
        if scores["n_at_limit"]:
            lines.append(
                f"{split}: {scores['n_at_limit']:,} queries reached the model's limit on instances. Try --tiles."
            )
    return lines


def format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
