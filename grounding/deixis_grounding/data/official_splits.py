"""Recognizes the published RefCOCO splits by their numbers of images and sentences."""

from collections.abc import Sequence
from dataclasses import replace

from deixis_core.data.splits import UNSPLIT
from deixis_core.reporting.console import log_info
from deixis_grounding.data.formats.referring import LMMS_PREFIX
from deixis_grounding.data.records import Dataset, ImageRecord

_SPLITS_BY_COUNTS = {
    (16994, 120624): "RefCOCO (unc) train",
    (1500, 10834): "RefCOCO (unc) val",
    (750, 5657): "RefCOCO (unc) testA",
    (750, 5095): "RefCOCO (unc) testB",
    (16992, 120191): "RefCOCO+ (unc) train",
    (1500, 10758): "RefCOCO+ (unc) val",
    (750, 5726): "RefCOCO+ (unc) testA",
    (750, 4889): "RefCOCO+ (unc) testB",
    (21899, 80512): "RefCOCOg (umd) train",
    (1300, 4896): "RefCOCOg (umd) val",
    (2600, 9602): "RefCOCOg (umd) test",
}


def find_official_split(records: Sequence[ImageRecord]) -> str | None:
    """Return the name of the published split that has as many images and sentences as `records`, if any."""
    return _SPLITS_BY_COUNTS.get((len(records), sum(len(record.expressions) for record in records)))


def mark_official_split(records: Sequence[ImageRecord]) -> None:
    """If `records` are a published split, set their style, and their split so that a renamed file is not trained on."""
    if official := find_official_split(records):
        is_unmarked = all(record.splits <= {UNSPLIT, "train"} for record in records)
        split = official.split()[-1] if is_unmarked else None
        for record in records:
            record.expressions = [
                replace(each, split=split or each.split, style=each.style or "referring") for each in record.expressions
            ]


def rename_lmms_splits(dataset: Dataset) -> None:
    """Prefix lmms-lab's `val` and `test` where they differ from the published splits, as most of them do."""
    for split in ("val", "test"):
        if (records := dataset.select_records([split])) and not find_official_split(records):
            name = LMMS_PREFIX + split
            log_info(f"{dataset.path}: `{split}` is renamed {name}. It is no published split, and may overlap `train`.")
            for record in dataset.records:
                record.expressions = [replace(e, split=name) if e.split == split else e for e in record.expressions]
