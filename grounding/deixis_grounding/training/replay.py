"""Replay of class labels, which prevents forgetting when a model is fine-tuned on sentences that all have a target."""

import random
from dataclasses import replace

from deixis_core.reporting.console import show_progress
from deixis_grounding.data.records import Expression, ImageRecord, Target
from deixis_grounding.data.splits import TrainingData
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.inference.prompts import Query
from deixis_grounding.inference.results import Prediction

_CLASSES_PER_IMAGE = 80
_MIN_POSITIVE_SCORE = 0.55
# A class is a negative if it scores below this fraction of the model's threshold.
_MAX_NEGATIVE_FRACTION = 0.7


def add_replay_labels(data: TrainingData, grounder: Grounder, max_images: int) -> TrainingData:
    """Return `data` with the initial model's confident predictions of its classes added to up to `max_images` images.

    Data that already has a negative is returned unchanged. Validation images get no pseudo-labels.
    """
    records, classes = [record for records in data.sets for record in records], grounder.config.card.classes
    if not classes or any(not expression.targets for record in records for expression in record.expressions):
        return data
    rng, threshold = random.Random(0), grounder.config.threshold
    selected = rng.sample(records, min(max_images, len(records)))
    prompts = [Query(name, "literal") for name in classes]
    queries = [(record.file, rng.sample(prompts, min(_CLASSES_PER_IMAGE, len(prompts)))) for record in selected]
    labelled: dict[ImageRecord, ImageRecord] = {}
    with show_progress("Pseudo-labelling images for replay", len(selected)) as advance:
        for record, predictions in zip(selected, grounder.predict_each(queries, threshold=threshold, at_least=1)):
            labels = _to_expressions(predictions, record, threshold)
            labelled[record] = replace(record, expressions=[*record.expressions, *labels])
            advance()
    return replace(data, sets=[[labelled.get(record, record) for record in records] for records in data.sets])


def _to_expressions(predictions: list[Prediction], record: ImageRecord, threshold: float) -> list[Expression]:
    sentences = " ".join(expression.text.lower() for expression in record.expressions)
    best_scores = {each.text: max((instance.score for instance in each.instances), default=0) for each in predictions}
    absent = [
        text
        for text, score in best_scores.items()
        if score < _MAX_NEGATIVE_FRACTION * threshold and text.lower() not in sentences
    ]
    # The hardest negatives are the ones that keep the threshold calibrated.
    absent.sort(key=best_scores.__getitem__, reverse=True)
    expressions = [Expression(text, (), kind="absent") for text in absent[: max(2, len(record.expressions) // 4)]]
    # Negatives alone would teach the model to miss whatever no sentence mentions.
    for prediction in predictions:
        if instances := prediction.above(max(_MIN_POSITIVE_SCORE, threshold)).instances:
            targets = tuple(Target(instance.box, None, record.origin) for instance in instances)
            expressions.append(Expression(prediction.text, targets, style="literal", is_exhaustive=False))
    return expressions
