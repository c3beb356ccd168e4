"""AP of example prompts against class names alone, on a detection dataset, without fine-tuning.

The examples are random boxes of the train split. Each figure is the mean over several draws. With --cache, the model
runs once per image, so that later runs can compare `ExemplarSettings` in seconds:

    python -m benchmarks.exemplars chess/ --cache /tmp/chess --sweep ridge=0.1,0.3,1 sharing=0,0.5,1
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from deixis.api import DEFAULT_MODEL
from deixis_core.data.images import load_for_resolution
from deixis_core.device import get_inference_dtype
from deixis_core.reporting.console import print_tables
from deixis_core.serialization.checksums import compute_cache_key
from deixis_grounding.config import BASE_HEAD_SET, MASKED_LOGIT
from deixis_grounding.data.queries import build_queries
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.evaluation.evaluator import Evaluator
from deixis_grounding.evaluation.samples import Detection, ImagePredictions, QueryPrediction
from deixis_grounding.inference.exemplars import ExemplarSettings, score_exemplars
from deixis_grounding.inference.postprocess import PostprocessConfig, postprocess_detections
from deixis_grounding.inference.processor import scale_resolution
from deixis_grounding.inference.prompts import RoutedQuery
from deixis_grounding.inference.torch_backend import TorchBackend
from deixis_grounding.modeling.grounder import GroundingModel

type Tensors = dict[str, Tensor]

METRICS = ("ap", "ap50", "precision", "recall")
POOL_SIZE, MAX_POOL_BOXES_PER_IMAGE = 15, 2


class Experiment:
    """Holds what the model computes for each image, whatever the examples and the settings."""

    def __init__(self, model: GroundingModel, classes: Sequence[str], side: int | None, cache: Path | None) -> None:
        self.model, self.classes, self._cache = model, list(classes), cache
        self.head, self._patch_size = model.head_sets[BASE_HEAD_SET].head, model.config.vlm.encoder.patch_size
        self._resolution = scale_resolution(model.config.resolution, side, self._patch_size)
        self._backend = TorchBackend(model, get_inference_dtype(model.device))
        self._key = model.config.model_dump_json(), float(self.head.quality.weight.detach().sum()), side, self.classes

    def load_outputs(self, record: ImageRecord) -> Tensors:
        if self._cache is None:
            return self._compute_outputs(record)
        path = self._cache / f"{compute_cache_key((self._key, str(record.file)))}.safetensors"
        if not path.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            save_file({name: x.contiguous().clone() for name, x in self._compute_outputs(record).items()}, path)
        return load_file(path, device=str(self.model.device))

    def _compute_outputs(self, record: ImageRecord) -> Tensors:
        image, backend = load_for_resolution(record.file, self._patch_size, self._resolution), self._backend
        encoded = backend.encode_images([image.to_pixels(self._patch_size)], [BASE_HEAD_SET])[BASE_HEAD_SET]
        queries = [RoutedQuery(name, name, True, 0, BASE_HEAD_SET) for name in self.classes]
        names, regions = backend.decode_queries(encoded, [queries], BASE_HEAD_SET).candidates, encoded.head_state
        objects_M4 = np.array([each.target.box for each in record.objects or ()]).reshape(-1, 4) / (
            image.original_size * 2
        )
        descriptors = backend.describe_boxes(encoded, np.vstack([regions.boxes_BK4[0].cpu().numpy(), objects_M4]))
        outputs = {name: getattr(regions, name) for name in ("boxes_BK4", "quality_BK", "overlaps_BKK")}
        outputs |= dict(zip(("regions", "objects"), descriptors.split([regions.boxes_BK4.shape[1], len(objects_M4)])))
        first_logits = names.auxiliary.first_logits_BQK[0]
        return outputs | {"first_logits": first_logits, "logits": names.logits_BQK[0], "boxes": names.boxes_BQK4[0]}

    def build_pools(self, records: list[ImageRecord]) -> dict[str, list[Tensor]]:
        """Return up to `POOL_SIZE` descriptors of each class, from images in a fixed random order."""
        pools: dict[str, list[Tensor]] = defaultdict(list)
        rng = random.Random(0)
        for record in rng.sample(records, len(records)):
            by_class = defaultdict(list)
            for index, each in enumerate(record.objects or ()):
                if len(pools[each.category]) < POOL_SIZE and not each.is_crowd:
                    by_class[each.category].append(index)
            descriptors = self.load_outputs(record)["objects"] if by_class else torch.empty(0)
            for name, indices in by_class.items():
                pools[name] += descriptors[rng.sample(indices, min(len(indices), MAX_POOL_BOXES_PER_IMAGE))]
        return pools

    def evaluate(
        self, images: Sequence[tuple[ImageRecord, Tensors]], predict: Callable[[Tensors], tuple[Tensor, Tensor]]
    ) -> list[float]:
        evaluator, config = Evaluator(with_masks=False), self.model.config
        groups, selection = np.zeros((1, len(self.classes)), int), PostprocessConfig(config.threshold, None, 1, 100)
        for record, outputs in images:
            candidates = (tensor[None] for tensor in predict(outputs))
            found = postprocess_detections(torch, *candidates, groups, selection, config.head.instance_limit)  # type: ignore[call-arg]
            by_class = defaultdict(list)
            for query, box, score in zip(found.query_M, found.boxes_M4 * (record.size * 2), found.compute_scores()):
                by_class[self.classes[query]].append(Detection(tuple(box.tolist()), float(score), None))
            queries = build_queries(record)
            predictions = [QueryPrediction(by_class[query.text], config.threshold, "") for query in queries]
            evaluator.add_image(ImagePredictions(record, queries, predictions))
        scores = evaluator.compute_scores()
        return [scores[name] or 0.0 for name in METRICS]

    def make_scorer(
        self, examples: list[Tensor], settings: ExemplarSettings, *, with_names: bool, jointly: bool
    ) -> Callable[[Tensors], tuple[Tensor, Tensor]]:
        def predict(outputs: Tensors) -> tuple[Tensor, Tensor]:
            regions: Any = SimpleNamespace(**outputs)
            names = outputs["first_logits"] if with_names else torch.full_like(outputs["first_logits"], MASKED_LOGIT)
            parts = [slice(None)] if jointly else [slice(index, index + 1) for index in range(len(examples))]
            results = [
                score_exemplars(self.head, regions, outputs["regions"], examples[part], names[part], settings)
                for part in parts
            ]
            return torch.cat([logits for logits, _ in results]), torch.cat([boxes for _, boxes in results])

        return predict


@torch.no_grad()
def run_benchmark(model: GroundingModel, arguments: argparse.Namespace) -> None:
    records = load_dataset(arguments.data, None).records
    train, test = ([each for each in records if split in each.splits] for split in ("train", arguments.split))
    classes = sorted({each.category for record in train for each in record.objects or ()})
    experiment = Experiment(model, classes, arguments.resolution, arguments.cache)
    pools = experiment.build_pools(train)
    images = [(record, experiment.load_outputs(record)) for record in test[: arguments.images]]

    def measure(count: int, settings: ExemplarSettings, **options: bool) -> list[float]:
        results = []
        for rng in map(random.Random, range(arguments.draws)):
            examples = [torch.stack(rng.sample(pools[name], min(count, len(pools[name])))) for name in classes]
            results.append(experiment.evaluate(images, experiment.make_scorer(examples, settings, **options)))
        return [fmean(column) for column in zip(*results)]

    rows = {"names": experiment.evaluate(images, lambda outputs: (outputs["logits"], outputs["boxes"]))}
    sweep = {key: values.split(",") for key, values in (each.split("=") for each in arguments.sweep)}
    if sweep:
        for values in product(*sweep.values()):
            settings = ExemplarSettings(**dict(zip(sweep, map(float, values))))
            rows[" ".join(map("=".join, zip(sweep, values)))] = measure(5, settings, with_names=True, jointly=True)
    else:
        rows["1 example"] = measure(1, ExemplarSettings(), with_names=False, jointly=True)
        rows["5 examples, each class alone"] = measure(5, ExemplarSettings(), with_names=False, jointly=False)
        rows["5 examples"] = measure(5, ExemplarSettings(), with_names=False, jointly=True)
        rows["5 examples and names"] = measure(5, ExemplarSettings(), with_names=True, jointly=True)
    header = [f"{len(images)} images, {len(classes)} classes", *METRICS]
    print_tables([[header, *([name, *(f"{value:.1f}" for value in row)] for name, row in rows.items())]])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a detection dataset with a train split")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--split", default="val", help="the split to score; tune on val only")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--images", type=int, help="score only the first images of the split")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="a directory for the model's outputs")
    parser.add_argument("--sweep", nargs="+", default=[], metavar="SETTING=VALUE,...", help="with 5 examples and names")
    return parser.parse_args()


if __name__ == "__main__":
    parsed = parse_arguments()
    run_benchmark(GroundingModel.from_pretrained(parsed.model), parsed)
