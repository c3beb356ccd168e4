"""Evaluates a student, its heads, their ensemble and its teachers on every task that a data set supports."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.data.batching import batch_by_tokens
from deixis_core.errors import UserError
from deixis_core.training import distributed
from deixis_distill.evaluation import metrics
from deixis_distill.evaluation.data import ClassificationData, EvaluationData, RetrievalData, SegmentationData
from deixis_distill.evaluation.features import (
    TEACHER_PREFIX,
    FeatureExtractor,
    StudentExtractor,
    TextEmbedder,
    Vectors,
    concatenate_vectors,
)
from deixis_distill.evaluation.knn import KnnClassifier
from deixis_distill.evaluation.segmentation import SegmentationProbe
from deixis_distill.open_clip_models import import_open_clip

Results = dict[str, dict[str, Any]]
"""Metrics by split, then by metric name, then by feature name. The key `n` holds a split's image count."""

# Reference vectors are searched in chunks of this many rows, which amortizes the top-k merge.
_KNN_CHUNK_ROWS = 2048


def evaluate_features(extractor: FeatureExtractor, data: EvaluationData, splits: Sequence[str]) -> Results:
    if isinstance(data, SegmentationData):
        if not isinstance(extractor, StudentExtractor):
            raise UserError("Segmentation needs patch features, which a CLIP model lacks. Give classes or captions.")
        probe = SegmentationProbe(extractor, data)
        return {split: {"n": len(data.splits[split]), "miou": probe.score_split(split)} for split in splits}
    towers = extractor.load_text_towers()
    if not towers and not (isinstance(data, ClassificationData) and data.train):
        raise UserError("No head of this student has a text tower. Give --teacher siglip2=DIRECTORY or --dinotxt FILE.")
    if isinstance(data, RetrievalData):
        return {split: _evaluate_retrieval(extractor, towers, data.splits[split]) for split in splits}
    class_vectors = {name: embed_class_names(tower, data.get_class_names()) for name, tower in towers.items()}
    return evaluate_classification(extractor, class_vectors, data, splits)


def embed_class_names(tower: TextEmbedder, names: Sequence[str]) -> Tensor:
    """Return unit vectors (classes, width), averaged over OpenAI's 80 ImageNet prompts. Ranks share the work."""
    templates = import_open_clip("Zero-shot classification").OPENAI_IMAGENET_TEMPLATES
    local = [tower([template(name) for template in templates]).mean(0) for name in distributed.get_local_shard(names)]
    return F.normalize(torch.stack([vector for part in distributed.gather_objects(local) for vector in part]))


def evaluate_classification(
    extractor: FeatureExtractor, class_vectors: Vectors, data: ClassificationData, splits: Sequence[str]
) -> Results:
    """Return kNN accuracy if `data` has training images, and zero-shot accuracy for each head in `class_vectors`."""
    samples = [sample for split in splits for sample in data.splits[split]]
    summaries, aligned = extractor.gather_vectors([path for path, _ in samples])
    scores_by_task = {
        "knn": _add_ensembles(_compute_knn_votes(extractor, summaries, data) if data.train else {}, votes=True),
        "zero_shot": _add_ensembles(_compute_cosines(aligned, class_vectors)),
    }
    labels, start = torch.tensor([label for _, label in samples]), 0
    results: Results = {split: {"n": len(data.splits[split])} for split in splits}
    for result in results.values():
        rows = slice(start, start := start + result["n"])
        for task, scores in scores_by_task.items():
            if scores:
                result[task] = {name: metrics.compute_accuracy(x[rows], labels[rows]) for name, x in scores.items()}
    return results


def _compute_knn_votes(extractor: FeatureExtractor, queries: Vectors, data: ClassificationData) -> Vectors:
    """Each rank embeds and searches its own shard of the training set, and discards each chunk after searching it."""
    classifiers = {name: KnnClassifier(x.to(extractor.device)) for name, x in queries.items()}
    samples, start = distributed.get_local_shard(data.train), 0
    labels = torch.tensor([label for _, label in samples], device=extractor.device)
    batches = (summaries for summaries, _ in extractor.iter_vectors([path for path, _ in samples]))
    for chunk in batch_by_tokens(batches, lambda summaries: len(summaries["student"]), _KNN_CHUNK_ROWS):
        references = concatenate_vectors(chunk)
        rows = slice(start, start := start + len(references["student"]))
        for name, classifier in classifiers.items():
            classifier.add_references(references[name], labels[rows])
    return {name: classifier.compute_votes(len(data.directory_names)) for name, classifier in classifiers.items()}


def _evaluate_retrieval(
    extractor: FeatureExtractor, towers: Mapping[str, TextEmbedder], captions: Mapping[Path, list[str]]
) -> dict[str, Any]:
    texts = [text for image_texts in captions.values() for text in image_texts]
    image_indices = torch.tensor([index for index, image_texts in enumerate(captions.values()) for _ in image_texts])
    _, aligned = extractor.gather_vectors(list(captions))
    cosines = _compute_cosines(aligned, {name: tower(texts) for name, tower in towers.items()})
    results: dict[str, dict[str, float]] = defaultdict(dict)
    for name, scores in _add_ensembles(cosines).items():
        for metric, value in metrics.compute_recalls(scores, image_indices).items():
            results[metric][name] = value
    return {"n": len(captions), **results}


def _compute_cosines(images: Vectors, texts: Vectors) -> Vectors:
    heads = {name: name.removeprefix(TEACHER_PREFIX) for name in images}
    return {name: F.normalize(images[name]) @ texts[head].T for name, head in heads.items() if head in texts}


def _add_ensembles(scores: Vectors, *, votes: bool = False) -> Vectors:
    """Add the ensemble of the student's heads, and that of the teachers, wherever there are at least two."""
    heads = {name: x for name, x in scores.items() if not name.startswith(TEACHER_PREFIX)}
    teachers = {name: x for name, x in scores.items() if name.startswith(TEACHER_PREFIX)}
    for group, ensemble_name in ((heads, "ensemble"), (teachers, TEACHER_PREFIX + "ensemble")):
        if len(members := [x for name, x in group.items() if name != "student"]) > 1:
            group[ensemble_name] = metrics.ensemble_scores(members, votes=votes)
    return heads | teachers
