"""Scores a grounder at its default settings on everyday queries, by kind.

Each line of the JSON Lines file has `image`, `text`, `kind`, `split`, and `boxes` with every target, which is empty if
the image has none. A prediction is "exact" if its instances match the targets one to one at IoU 0.5. It counts as
"top-1" if its best instance matches a target, or if both are empty.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

import deixis
from deixis_core.reporting.console import print_result, print_tables
from deixis_core.serialization.files import read_numbered_lines
from deixis_grounding.box_ops import compute_pairwise_iou
from deixis_grounding.matching import match_greedily, rank_pairs

MIN_IOU = 0.5


def score_prediction(predicted: list[list[float]], expected: list[list[float]]) -> tuple[bool, bool]:
    """Return whether the predicted boxes, best first, are an exact and a top-1 answer."""
    if not predicted or not expected:
        return (len(predicted) == len(expected),) * 2
    ious = compute_pairwise_iou(np.array(predicted), np.array(expected))
    matches = match_greedily(rank_pairs(ious, MIN_IOU))
    return len(matches) == len(predicted) == len(expected), bool(ious[0].max() >= MIN_IOU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("queries", type=Path)
    parser.add_argument("--split", default="val", help="choose settings on val, and report test")
    parser.add_argument("--errors", action="store_true", help="list the queries that are not answered exactly")
    arguments = parser.parse_args()

    rows_by_image = defaultdict(list)
    for _, line in read_numbered_lines(arguments.queries):
        if (row := json.loads(line))["split"] == arguments.split:
            rows_by_image[arguments.queries.parent / row["image"]].append(row)
    if not rows_by_image:
        parser.error(f"{arguments.queries} has no query in split {arguments.split}")

    model, results = deixis.load(arguments.model), defaultdict(list)
    for image, rows in rows_by_image.items():
        for row, prediction in zip(rows, model.predict(image, [row["text"] for row in rows]), strict=True):
            result = score_prediction([list(each.box) for each in prediction.instances], row["boxes"])
            results[row["kind"]].append(result)
            if arguments.errors and not result[0]:
                scores = [round(each.score, 2) for each in prediction.instances]
                print_result(f"{image.name} {row['text']!r}: {len(row['boxes'])} targets, scores {scores}")
    groups = dict(sorted(results.items())) | {"all": [each for group in results.values() for each in group]}
    table = [
        [kind, str(len(group)), *(f"{100 * fmean(column):.1f}" for column in zip(*group))]
        for kind, group in groups.items()
    ]
    print_tables([[["kind", "queries", "exact %", "top-1 %"], *table]])


if __name__ == "__main__":
    main()
