"""Pseudo-labels masks for the boxes that have none."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from torch import Tensor

from deixis_core.serialization.job_identity import compute_model_cache_key
from deixis_grounding.box_ops import compute_iou
from deixis_grounding.data.records import Box, ImageRecord, Target
from deixis_grounding.expressions.config import RegionsConfig
from deixis_grounding.expressions.scene import compute_box_area
from deixis_grounding.pseudo_labels import mask_ops, migrations
from deixis_grounding.pseudo_labels.batches import (
    BatchRunner,
    LabelingStage,
    QueueBatch,
    concatenate_boxes,
    normalize_boxes,
    select_records,
)
from deixis_grounding.pseudo_labels.segmenter import Segmenter
from deixis_grounding.pseudo_labels.shards import ShardCache

_MIN_PREDICTED_IOU = 0.6
# A mask whose own box matches the prompt worse than this covers a part of the object, or something else.
_MIN_BOX_IOU = 0.55
_MAX_REGIONS = 8
# As a fraction of the image.
_MIN_REGION_AREA = 0.003
_BATCH_PIXELS, _BATCH_BOXES = 64 * 448**2, 4096


def label_masks(records: Sequence[ImageRecord], config: RegionsConfig, runner: BatchRunner) -> None:
    """Give masks to the objects, sentence targets and named regions that have none. Existing masks stay."""
    candidates = [record for record in records if any(not target.mask for target in record.iterate_targets())]
    settings = (compute_model_cache_key(config.segmenter), config.segmenter_size)
    pending = []
    for record in select_records(candidates, config.mask_photos, _get_priority):
        boxes = _list_unmasked_boxes(record)
        if (rles := migrations.read_v1_masks(settings, record, boxes)) is not None:
            _attach_masks(record, boxes, rles)
        elif boxes:
            pending.append((record, boxes))
    stage = LabelingStage(
        "Predicting masks",
        ShardCache("masks-v2", settings),
        lambda: _load_model(config, runner),
        config.segmenter_size,
        lambda box_count, _: max(config.segmenter_size**2 / _BATCH_PIXELS, box_count / _BATCH_BOXES),
    )
    prompts = [normalize_boxes(boxes, record) for record, boxes in pending]
    for index, result in runner.run_stage(stage, [record for record, _ in pending], prompts):
        _attach_masks(*pending[index], json.loads(result))


def _get_priority(record: ImageRecord) -> int:
    """Prefer images without any mask, and among them those with sentences, which training shows most often."""
    return 2 * (not any(target.mask for target in record.iterate_targets())) + bool(record.expressions)


def _round_box(box: Box) -> Box:
    """A sentence's box and its object's may differ by rounding, and need only one mask."""
    x1, y1, x2, y2 = (round(float(value), 2) for value in box)
    return x1, y1, x2, y2


def _list_unmasked_boxes(record: ImageRecord) -> list[Box]:
    min_area = _MIN_REGION_AREA * record.image_size[0] * record.image_size[1]
    regions = [each for each in record.regions or () if each.category and not each.target.mask and not each.is_crowd]
    # One region for each noun, so that a building's windows do not take every slot.
    regions = list({each.category: each for each in regions if compute_box_area(each) > min_area}.values())
    targets = [each.target for each in (*(record.objects or ()), *regions[:_MAX_REGIONS]) if not each.is_crowd]
    targets += [target for expression in record.expressions for target in expression.targets]
    return sorted({_round_box(target.box) for target in targets if not target.mask})


def _load_model(config: RegionsConfig, runner: BatchRunner) -> QueueBatch:
    segmenter = Segmenter(config.segmenter, config.segmenter_size, runner.device, runner.dtype)

    def queue_batch(
        pixels_B3SS: Tensor, boxes: list[np.ndarray], records: list[ImageRecord]
    ) -> Callable[[], Iterable[bytes]]:
        boxes_K4, image_indices_K = concatenate_boxes(boxes, runner.device)
        logits_Kss, predicted_ious_K = segmenter(pixels_B3SS, boxes_K4, image_indices_K)
        logits_Kss = mask_ops.clip_to_boxes(logits_Kss, boxes_K4)
        box_ious_K = compute_iou(mask_ops.compute_mask_boxes(logits_Kss > 0), boxes_K4)
        is_kept_K = (box_ious_K > _MIN_BOX_IOU) & (predicted_ious_K > _MIN_PREDICTED_IOU)

        def fetch_results() -> Iterable[bytes]:
            sizes = [record.image_size for record, each in zip(records, boxes) for _ in range(len(each))]
            indices_by_size, rles = defaultdict(list), dict[int, str]()
            for index in is_kept_K.nonzero()[:, 0].tolist():
                indices_by_size[sizes[index]].append(index)
            for size, indices in indices_by_size.items():
                rles.update(zip(indices, mask_ops.encode_masks(logits_Kss[indices], size)))
            in_order = map(rles.get, range(len(sizes)))
            return (json.dumps(list(islice(in_order, len(each)))).encode() for each in boxes)

        return fetch_results

    return queue_batch


def _attach_masks(record: ImageRecord, boxes: Sequence[Box], rles: Sequence[str | None]) -> None:
    width, height = record.image_size
    masks = {box: {"size": [height, width], "counts": rle} for box, rle in zip(boxes, rles, strict=True) if rle}

    def attach_mask(target: Target) -> Target:
        mask = None if target.mask else masks.get(_round_box(target.box))
        return Target(target.box, mask, target.origin) if mask else target

    for annotation in (*(record.objects or ()), *(record.regions or ())):
        if not annotation.is_crowd:
            annotation.target = attach_mask(annotation.target)
    record.expressions = [replace(each, targets=tuple(map(attach_mask, each.targets))) for each in record.expressions]
