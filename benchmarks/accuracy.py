"""A grounder's scores on names outside its training classes. `deixis eval` gives the RefCOCO and COCO scores."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

import deixis
from deixis_core.reporting.console import print_result
from deixis_core.serialization.files import read_numbered_lines
from deixis_grounding.box_ops import compute_iou


def score_imagenette(grounder: deixis.Grounder, directory: Path, resolution: int | None = None) -> dict[str, float]:
    """Ask each image of a directory per class for every class name."""
    class_directories = sorted(directory.iterdir())
    names = [each.name.replace("_", " ") for each in class_directories]
    paths, labels = zip(
        *((path, label) for label, each in enumerate(class_directories) for path in sorted(each.iterdir()))
    )
    predictions = grounder.predict_each(((path, names) for path in paths), top=1, threshold=0, resolution=resolution)
    scores = np.array([[each.instances[0].score for each in of_image] for of_image in predictions])
    is_true, is_accepted = np.eye(len(names), dtype=bool)[list(labels)], scores >= grounder.config.threshold
    return {
        "right name first": 100 * (scores.argmax(1) == labels).mean(),
        "right name accepted": 100 * is_accepted[is_true].mean(),
        "wrong names rejected": 100 - 100 * is_accepted[~is_true].mean(),
    }


def score_top_instance(grounder: deixis.Grounder, path: Path, resolution: int | None = None) -> float:
    """Return the percentage of the rows in a JSON Lines file whose best instance has IoU >= 0.5 with any target."""
    rows_by_image = defaultdict(list)
    for _, line in read_numbered_lines(path):
        row = json.loads(line)
        rows_by_image[path.parent / row["image"]].append(row)
    queries = ((image, [row["text"] for row in rows]) for image, rows in rows_by_image.items())
    predictions = grounder.predict_each(queries, top=1, threshold=0, resolution=resolution)
    return 100 * fmean(
        compute_iou(np.array(prediction.instances[0].box), np.array(row["boxes"])).max() >= 0.5
        for rows, of_image in zip(rows_by_image.values(), predictions)
        for row, prediction in zip(rows, of_image)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--imagenette", type=Path, help="a directory with one subdirectory of images per class")
    parser.add_argument("--other-things", type=Path, help="JSON Lines of names outside COCO's classes")
    parser.add_argument("--resolution", type=int)
    arguments = parser.parse_args()
    grounder, scores = deixis.load(arguments.model), {}
    if arguments.imagenette:
        scores |= score_imagenette(grounder, arguments.imagenette, arguments.resolution)
    if arguments.other_things:
        scores["other things"] = score_top_instance(grounder, arguments.other_things, arguments.resolution)
    print_result(json.dumps({name: round(float(value), 1) for name, value in scores.items()}))


if __name__ == "__main__":
    main()
