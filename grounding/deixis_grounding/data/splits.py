"""Selects the records of a dataset that are used for training and for validation."""

import hashlib
import random
from dataclasses import dataclass, replace
from pathlib import Path

from deixis_core.data.discovery import parse_roboflow_source
from deixis_core.data.held_out import HeldOutImages
from deixis_core.data.splits import KNOWN_SPLITS, UNSPLIT
from deixis_core.errors import UserError
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.referring import LMMS_PREFIX
from deixis_grounding.data.image_paths import locate_images
from deixis_grounding.data.loading import read_dataset
from deixis_grounding.data.records import Dataset, ImageRecord, compute_training_digest

_TRAINING_SPLITS = ("train", UNSPLIT)
_IMAGES_PER_VALIDATION_IMAGE = 10


@dataclass(frozen=True)
class TrainingData:
    sets: list[list[ImageRecord]]
    """The records of each `--data`. A list is empty if all of its images were merged into other lists."""
    validation: list[ImageRecord]

    def compute_digest(self) -> str:
        digests = map(compute_training_digest, [*self.sets, self.validation])
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]

    def drop_expressions(self) -> "TrainingData":
        """Return the detection labels alone, in copied records and annotations that pseudo-labeling may modify."""

        def copy_record(record: ImageRecord) -> ImageRecord:
            objects, regions = (
                labels and [each.with_target(each.target) for each in labels]
                for labels in (record.objects, record.regions)
            )
            return replace(record, expressions=[], objects=objects, regions=regions)

        *sets, validation = (
            [copy_record(each) for each in records if each.objects is not None]
            for records in (*self.sets, self.validation)
        )
        if not any(sets):
            raise UserError("first_grounder needs detection labels, and no --data has any. Set first_grounder=null.")
        return TrainingData(sets, validation)


def load_dataset(path: Path, images: Path | None, config: LabelsConfig | None = None) -> Dataset:
    """Read the dataset at `path` and locate its images, under `images` if it is given."""
    dataset = read_dataset(path, images, config)
    locate_images(dataset, images)
    return dataset


def select_held_out_records(dataset: Dataset) -> list[ImageRecord]:
    """Return the records that have labels in any evaluation split."""
    return [record for record in dataset.records if not record.splits.issubset(_TRAINING_SPLITS)]


def select_training_records(dataset: Dataset) -> list[ImageRecord]:
    """Return the training records. An unknown split is an error, since a misspelled `train` would be held out."""
    known = {*KNOWN_SPLITS, f"{LMMS_PREFIX}val", f"{LMMS_PREFIX}test"}
    for expression in (each for record in dataset.records for each in record.expressions if each.split not in known):
        raise UserError(f"{expression.origin}: unknown split {expression.split!r}. Use train, val or test.")
    return dataset.select_records(_TRAINING_SPLITS)


def check_trainable(dataset: Dataset) -> None:
    if set(_TRAINING_SPLITS).isdisjoint(dataset.splits):
        raise UserError(
            f"{dataset.path} has only the splits {', '.join(dataset.splits)}. Training uses the split `train` and data "
            "without a split. If a file or directory name is misleading, rename it or set labels.split_from_name=false."
        )


def split_validation(sets: list[list[ImageRecord]], max_count: int) -> TrainingData:
    """Move up to `max_count` images, and at most a tenth, from `sets` to validation, and drop their duplicates.

    A dataset's own `val` split is not used, because selecting a checkpoint on it would bias the scores of `eval`.
    """
    records = [record for records in sets for record in records]
    sources = list({parse_roboflow_source(record.name) or record.path: record for record in records}.values())
    chosen = set(random.Random(0).sample(sources, min(max_count, len(sources) // _IMAGES_PER_VALIDATION_IMAGE)))
    validation = [record for record in records if record in chosen]
    held_out = HeldOutImages((record.name, record.path) for record in validation)
    excluded = {record for record, match in zip(records, held_out.find_matches([r.path for r in records])) if match}
    if len(excluded) == len(records):
        # Every image is a duplicate of the validation images, so there is nothing to validate on.
        return TrainingData(sets, [])
    return TrainingData([[record for record in records if record not in excluded] for records in sets], validation)
