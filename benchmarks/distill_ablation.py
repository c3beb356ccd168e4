"""Compares the relational losses (none, RKD and ARKD) in short distillation runs. Finished runs are reused."""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import deixis
from deixis_core.data.config import Resolution
from deixis_core.pretrained.text import SiglipTextEmbedder
from deixis_core.reporting.console import print_tables
from deixis_core.serialization.files import write_atomically
from deixis_distill.evaluation.data import ClassificationData, read_evaluation_data
from deixis_distill.evaluation.features import TEACHER_PREFIX, StudentExtractor
from deixis_distill.evaluation.knn import KnnClassifier
from deixis_distill.evaluation.metrics import compute_accuracy

RECIPE = "distill/laptop-dinov2"
RESOLUTION = Resolution(max_pixels=112**2, square=True)
# DINOv2-small is frozen, and its top four blocks get experts.
OVERRIDES: dict[str, Any] = {
    "sizes": [RESOLUTION.model_dump()],
    "warm_start.dense_layers": 8,
    "validation_images": 0,
    "train": {"max_epochs": None, "tokens": 32 * 69, "optimizer": "muon", "lr": 3e-3, "pretrained_lr_scale": 0},
}


class ClassificationScorer:
    """Scores the SigLIP2 heads of students on the first held-out split of a classification set."""

    def __init__(self, directory: Path, max_images: int) -> None:
        data = read_evaluation_data(directory, None)
        assert isinstance(data, ClassificationData)
        samples = next(iter(data.splits.values()))
        paths, labels = zip(*samples[:: max(1, len(samples) // max_images)])
        self.data, self._paths, self._labels = data, paths, torch.tensor(labels)
        self._teacher_vectors: Tensor | None = None

    @cached_property
    def _class_vectors(self) -> Tensor:
        tower = SiglipTextEmbedder("google/siglip2-base-patch16-224", torch.device("cpu"), torch.float32)
        return tower([f"a photo of a {name}." for name in self.data.get_class_names()])

    def score_run(self, run: Path, *, compare_with_teacher: bool = True) -> dict[str, float]:
        with_teachers = compare_with_teacher and self._teacher_vectors is None
        extractor = StudentExtractor(deixis.load(run, kind="student"), RESOLUTION, with_teachers=with_teachers)
        vectors, _ = extractor.gather_vectors(self._paths)
        self._teacher_vectors, student = (
            vectors.get(TEACHER_PREFIX + "siglip2", self._teacher_vectors),
            vectors["siglip2"],
        )
        # Each half of the images is the reference set of the other.
        votes = torch.zeros(len(student), len(self.data.directory_names))
        for half in (0, 1):
            classifier = KnnClassifier(student[half::2])
            classifier.add_references(student[1 - half :: 2], self._labels[1 - half :: 2])
            votes[half::2] = classifier.compute_votes(votes.shape[1])
        scores = {
            "zero-shot": compute_accuracy(student @ self._class_vectors.T, self._labels),
            "kNN": compute_accuracy(votes, self._labels),
        }
        if (teacher := self._teacher_vectors) is not None:
            distances = torch.stack([torch.pdist(student), torch.pdist(teacher)])
            scores["cosine with teacher, %"] = 100 * float(F.cosine_similarity(student, teacher).mean())
            scores["distance correlation, %"] = 100 * float(distances.corrcoef()[0, 1])
        return scores


def load_or_measure(path: Path, measure_scores: Callable[[], dict[str, float]]) -> dict[str, float]:
    """Return the scores stored at `path`, measuring and storing them first if necessary."""
    if not path.exists():
        scores = measure_scores()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(scores))
    return json.loads(path.read_text())


def print_results(title: str, results: dict[str, list[dict[str, float]]]) -> None:
    """Print the mean and the standard deviation of each setting's runs."""

    def format_cell(values: list[float]) -> str:
        return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")

    columns = list(next(iter(results.values()))[0])
    rows = [[name, *(format_cell([run[key] for run in runs]) for key in columns)] for name, runs in results.items()]
    print_tables([[[title, *columns], *rows]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="training images")
    parser.add_argument("--classes", required=True, type=Path, help="a classification set with a val directory")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--images", type=int, default=384, help="training images; half as many calibrate")
    parser.add_argument("--eval-images", type=int, default=300)
    arguments = parser.parse_args()
    scorer = ClassificationScorer(arguments.classes, arguments.eval_images)
    budget = {
        "train.steps": arguments.steps,
        "max_images": arguments.images,
        "calibration_images": arguments.images // 2,
    }

    def measure_run(relation: str, seed: int) -> dict[str, float]:
        run = arguments.out / f"{relation}-{seed}"
        overrides = {"loss.relation": relation, "train.seed": seed, "teacher_cache": arguments.out / "teachers"}
        deixis.train(RECIPE, arguments.data, out=run, overrides=OVERRIDES | budget | overrides, resume=True)
        return load_or_measure(arguments.out / f"{run.name}.json", lambda: scorer.score_run(run))

    relations, seeds = ("none", "rkd", "arkd"), range(arguments.seeds)
    print_results("relational loss", {name: [measure_run(name, seed) for seed in seeds] for name in relations})


if __name__ == "__main__":
    main()
