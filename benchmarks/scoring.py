"""Times `score` against pycocotools, and `eval` without its model."""

import contextlib
import gc
import io
import json
import math
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import deixis
from benchmarks.timing import require_close
from deixis.evaluation import evaluate_model
from deixis_core.reporting.console import print_tables
from deixis_grounding.inference.results import Instance, Prediction

WIDTH, HEIGHT = 640, 480
IMAGE_COUNT, CLASS_COUNT, OBJECTS_PER_IMAGE, DETECTIONS_PER_OBJECT = 5000, 80, 7, 14


def write_mask_files(directory: Path, count: int) -> tuple[Path, Path]:
    """Write predictions and labels whose masks are blobs of about RefCOCO's size."""
    rng, predictions, labels = np.random.default_rng(0), [], []

    def make_blob(center: complex) -> tuple[list[float], dict]:
        outline = center + rng.uniform(70, 110, 30) * np.exp(2j * math.pi * np.arange(30) / 30)
        (rle,) = coco.frPyObjects([outline.view(float).tolist()], HEIGHT, WIDTH)
        x, y, width, height = coco.toBbox(rle).tolist()
        return [x, y, x + width, y + height], rle | {"counts": rle["counts"].decode()}

    for index in range(count):
        query, center = {"image": f"{index // 7}.jpg", "text": f"object {index}"}, complex(*rng.uniform(150, 330, 2))
        (box, mask), (predicted_box, predicted_mask) = (
            make_blob(center),
            make_blob(center + complex(*rng.normal(0, 20, 2))),
        )
        labels.append(query | {"boxes": [box], "masks": [mask]})
        predictions.append(query | {"instances": [{"box": predicted_box, "score": 0.9, "mask": predicted_mask}]})
    for name, lines in {"predictions": predictions, "labels": labels}.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return directory / "predictions.jsonl", directory / "labels.jsonl"


def score_decoded_masks(predictions: Path, labels: Path) -> list[float]:
    areas = []
    with predictions.open() as predicted, labels.open() as expected, warnings.catch_warnings(action="ignore"):
        for prediction, label in zip(map(json.loads, predicted), map(json.loads, expected)):
            a, b = coco.decode(prediction["instances"][0]["mask"]), coco.decode(label["masks"][0])
            areas.append(((a & b).sum(), (a | b).sum()))
    intersection, union = np.array(areas).T
    return [100 * (intersection / union).mean(), 100 * intersection.sum() / union.sum()]


def score_with_deixis(predictions: Path, labels: Path, keys: Iterable[str]) -> list[float]:
    scores = deixis.score(predictions, labels)["all"]
    return [scores[key] for key in keys]


def score_with_cocoeval(results: Path, labels: Path) -> list[float]:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        evaluation = COCOeval(truth, truth.loadRes(str(results)), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return [100 * evaluation.eval["precision"].mean()]


class ReplayPredictor:
    """Returns stored predictions, on a detection set of the size of COCO's val2017 that it writes to `directory`."""

    config, training_image_record = SimpleNamespace(threshold=0.5), None

    def __init__(self, directory: Path) -> None:
        rng, images, annotations, self._predictions = random.Random(0), [], [], {}
        Image.new("RGB", (WIDTH, HEIGHT)).save(image := io.BytesIO(), "JPEG")
        for image_id in range(IMAGE_COUNT):
            (path := directory / f"{image_id}.jpg").write_bytes(image.getvalue())
            images.append({"id": image_id, "file_name": path.name, "width": WIDTH, "height": HEIGHT})
            scored_boxes = [[(0.01 * rng.random(), (0.0, 0.0, 9.0, 9.0))] for _ in range(CLASS_COUNT)]
            for category in rng.choices(rng.sample(range(CLASS_COUNT), 3), k=OBJECTS_PER_IMAGE):
                x, y = rng.randrange(20, 500), rng.randrange(20, 340)
                geometry = {"bbox": [x, y, 100, 100], "area": 10_000, "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image_id, "category_id": category, **geometry}
                )
                for _ in range(DETECTIONS_PER_OBJECT):
                    box = tuple(round(value + rng.gauss(0, 8), 2) for value in (x, y, x + 100, y + 100))
                    scored_boxes[category].append((rng.random() ** 6, box))
            self._predictions[path.name] = [
                Prediction(
                    "",
                    [Instance(box, score, (WIDTH, HEIGHT)) for score, box in sorted(each)[::-1]],
                    path,
                    (WIDTH, HEIGHT),
                    np.zeros(0),
                )
                for each in scored_boxes
            ]
        categories = [{"id": index, "name": f"class {index}"} for index in range(CLASS_COUNT)]
        self.labels = directory / "labels.json"
        self.labels.write_text(
            json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
        )

    def predict_each(self, inputs: Iterable[tuple[Path, Any]], **_: Any) -> Iterator[list[Prediction]]:
        return (self._predictions[path.name] for path, _ in inputs)


def convert_to_coco_results(predictions: Path) -> Path:
    results = []
    for line in map(json.loads, predictions.read_text().splitlines()):
        ids = {"image_id": int(Path(line["image"]).stem), "category_id": int(line["text"].split()[1])}
        for (x1, y1, x2, y2), score in ((each["box"], each["score"]) for each in line["instances"]):
            results.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score})
    (path := predictions.with_name("results.json")).write_text(json.dumps(results))
    return path


def measure_cpu_time(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def compare_scorers(title: str, ours: Any, reference: Any) -> list[str]:
    (our_scores, our_seconds), (scores, seconds) = measure_cpu_time(ours), measure_cpu_time(reference)
    require_close(torch.tensor(our_scores), torch.tensor(scores), 1e-4)
    return [title, f"{our_seconds:.1f}", f"{seconds:.1f}", f"{seconds / our_seconds:.1f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        files = write_mask_files(directory, 10_000)
        ours = partial(score_with_deixis, *files, ("miou", "ciou"))
        rows = [compare_scorers("score: 10,000 masks", ours, partial(score_decoded_masks, *files))]

        predictor, output = ReplayPredictor(directory), directory / "eval"
        # A real predictor does not hold a million objects for the garbage collector to traverse.
        gc.freeze()
        with mock.patch("deixis.models.load_model", return_value=predictor):
            evaluate = partial(evaluate_model, "replay", predictor.labels, (), None, output_directory=output)
            _, seconds = measure_cpu_time(evaluate)
        labels, predictions = predictor.labels, output / "predictions.jsonl"
        del predictor
        reference = partial(score_with_cocoeval, convert_to_coco_results(predictions), labels)
        title = f"{IMAGE_COUNT:,} images, {CLASS_COUNT} classes"
        rows.append(
            compare_scorers(f"score: {title}", partial(score_with_deixis, predictions, labels, ["ap"]), reference)
        )
        rows.append([f"eval without the model: {title}", f"{seconds:.1f}", "", ""])
    print_tables([[["CPU seconds", "Deixis", "pycocotools", "ratio"], *rows]])


if __name__ == "__main__":
    main()
