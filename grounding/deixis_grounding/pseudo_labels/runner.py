"""Runs the pseudo-labeling stages that a recipe turns on."""

from collections.abc import Sequence

from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.reporting.console import log_info
from deixis_core.training.task import DeviceContext
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.pseudo_labels.attributes import label_attributes
from deixis_grounding.pseudo_labels.batches import BatchRunner
from deixis_grounding.pseudo_labels.captions import ground_captions
from deixis_grounding.pseudo_labels.regions import label_regions
from deixis_grounding.pseudo_labels.sam_masks import label_masks


def add_pseudo_labels(
    records: Sequence[ImageRecord],
    validation: Sequence[ImageRecord],
    config: ExpressionsConfig,
    device_context: DeviceContext,
) -> None:
    """Add pseudo-labels to `records` in place, and attributes to `validation` too. Every rank must call this."""
    runner = BatchRunner(device_context.device, device_context.dtype)
    with pause_garbage_collection():
        if config.regions is not None:
            label_regions(records, config.regions, runner)
            label_masks(records, config.regions, runner)
        scorer = label_attributes([*records, *validation], config.labeller, runner) if config.labeller else None
        if config.caption_phrases and any(record.captions for record in records):
            ground_captions(records, scorer)
            log_info(f"Grounded {sum(len(record.phrases) for record in records):,} caption phrases to objects.")
