"""Pseudo-labels attributes by zero-shot classification of each object's crop with SigLIP2.

Shapes: K crops, L labels, E embedding width, S image side.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.data.packing import ImagePack
from deixis_core.pretrained.text import SiglipTextEmbedder
from deixis_core.pretrained.vision import load_vit
from deixis_core.serialization.job_identity import compute_model_cache_key
from deixis_grounding.data.records import Annotation, ImageRecord
from deixis_grounding.expressions.attributes import (
    ATTRIBUTES,
    UNKNOWN_ATTRIBUTES,
    VALUE_INDICES,
    AttributeType,
    merge_attributes,
)
from deixis_grounding.expressions.classes import list_attribute_types, map_coco_classes
from deixis_grounding.expressions.config import LabellerConfig
from deixis_grounding.expressions.scene import compute_box_area, group_by_category, select_salient
from deixis_grounding.pseudo_labels import migrations
from deixis_grounding.pseudo_labels.batches import (
    BatchRunner,
    LabelingStage,
    QueueBatch,
    concatenate_boxes,
    normalize_boxes,
    select_records,
)
from deixis_grounding.pseudo_labels.captions import PhraseScorer
from deixis_grounding.pseudo_labels.mask_ops import crop_and_resize
from deixis_grounding.pseudo_labels.shards import ShardCache, load_text_embeddings

_MAX_IMAGE_SIDE = 1024
# Each crop holds a copy of its image, and then its own pixels.
_BATCH_PIXELS = 512 * 256**2
# An object that is alone in its class needs no attribute to be found, so it must be this much larger to be labeled.
_SINGLE_OBJECT_AREA_FACTOR = 3

_Selection = Sequence[tuple[ImageRecord, list[Annotation]]]


def label_attributes(
    records: Sequence[ImageRecord], config: LabellerConfig, runner: BatchRunner
) -> PhraseScorer | None:
    """Set the attributes of the objects that are large enough to describe. Annotated attributes stay.

    Returns:
        A scorer of caption phrases against the same crops, or None if no object qualifies.
    """
    objects = {record: found for record in records if (found := _select_objects(record, config.min_area))}
    limited = select_records(list(objects), config.max_images, lambda each: _has_repeated_class(objects[each]))
    selected = [(record, objects[record]) for record in sorted(limited, key=lambda record: record.name)]
    annotations, rows_by_class = list[Annotation](), defaultdict(list)
    for record, found in selected:
        coco_classes = map_coco_classes(record.categories)
        for annotation in found:
            rows_by_class[annotation.category, coco_classes.get(annotation.category, "")].append(len(annotations))
            annotations.append(annotation)
    prompts = {
        prompt for key in rows_by_class for each in list_attribute_types(*key) for prompt in _list_prompts(each, key[0])
    }
    if not prompts:
        return None

    model_key, embedder = (
        compute_model_cache_key(config.model),
        SiglipTextEmbedder(config.model, runner.device, runner.dtype),
    )
    crops_KE = _embed_crops(selected, (model_key, config.crop_size), config, runner)
    prompt_embeddings = dict(zip(sorted(prompts), load_text_embeddings(model_key, sorted(prompts), embedder)))
    vectors = np.tile(UNKNOWN_ATTRIBUTES, (len(annotations), 1))
    for (category, coco_class), rows in rows_by_class.items():
        scaled_KE = embedder.logit_scale * torch.from_numpy(crops_KE[rows]).float()
        for attribute_type in list_attribute_types(category, coco_class):
            labels, columns = attribute_type.labels, VALUE_INDICES[attribute_type.name]
            embeddings = torch.stack([prompt_embeddings[each] for each in _list_prompts(attribute_type, category)])
            labels_LE = F.normalize(embeddings.unflatten(0, (len(labels), -1)).sum(1))
            membership = torch.tensor([[label in ATTRIBUTES[column].labels for column in columns] for label in labels])
            vectors[np.ix_(rows, columns)] = ((scaled_KE @ labels_LE.T).softmax(1) @ membership.float()).numpy()
    for annotation, vector in zip(annotations, vectors):
        annotation.attributes = merge_attributes(annotation.attributes, vector)
    return PhraseScorer(
        dict(zip(annotations, crops_KE)),
        lambda texts: embedder.logit_scale * load_text_embeddings(model_key, texts, embedder).numpy(),
    )


def _select_objects(record: ImageRecord, min_area: float) -> list[Annotation]:
    """Select all salient objects of a class or none, since an attribute helps only if the distractors' is known."""
    selected, min_pixels = [], min_area * record.image_size[0] * record.image_size[1]
    for group in group_by_category(record.objects or ()).values():
        salient = select_salient(group)
        if max(map(compute_box_area, salient)) >= min_pixels * (1 if len(salient) > 1 else _SINGLE_OBJECT_AREA_FACTOR):
            selected += [annotation for annotation in salient if not annotation.is_crowd]
    return selected


def _has_repeated_class(annotations: Sequence[Annotation]) -> bool:
    return len({annotation.category for annotation in annotations}) < len(annotations)


def _list_prompts(attribute_type: AttributeType, noun: str) -> list[str]:
    return [
        each.replace("#", label).format(noun=noun) for label in attribute_type.labels for each in attribute_type.prompts
    ]


def _embed_crops(
    selected: _Selection, settings: tuple[object, ...], config: LabellerConfig, runner: BatchRunner
) -> np.ndarray:
    """Return a float16 unit vector for each annotation of `selected`."""
    if (stored := migrations.read_v1_crop_embeddings(settings, selected)) is not None:
        return stored
    stage = LabelingStage(
        "Classifying attributes",
        ShardCache("crops-v2", settings),
        lambda: _load_model(config, runner),
        _MAX_IMAGE_SIDE,
        lambda box_count, side: box_count * max(side, config.crop_size) ** 2 / _BATCH_PIXELS,
    )
    boxes = [normalize_boxes([each.target.box for each in found], record) for record, found in selected]
    results = dict(runner.run_stage(stage, [record for record, _ in selected], boxes))
    data = bytearray().join(results[index] for index in range(len(selected)))
    return np.frombuffer(data, np.float16).reshape(sum(map(len, boxes)), -1)


def _load_model(config: LabellerConfig, runner: BatchRunner) -> QueueBatch:
    vit = load_vit(config.model).to_frozen(runner.device, runner.dtype)
    patch_size, grid_side = vit.patch_size, max(1, round(config.crop_size / vit.patch_size))

    def embed_crops(images_K3SS: Tensor, boxes_K4: Tensor) -> Tensor:
        crops = crop_and_resize(images_K3SS.float(), boxes_K4, grid_side * patch_size).round().byte()
        patches = crops.reshape(-1, 3, grid_side, patch_size, grid_side, patch_size).permute(0, 2, 4, 3, 5, 1)
        pack = ImagePack(patches.reshape(-1, patch_size, patch_size, 3), ((grid_side, grid_side),) * len(crops))
        return F.normalize(vit(pack).summary_BC.float()).half()

    def queue_batch(pixels_B3SS: Tensor, boxes: list[np.ndarray], _: object) -> Callable[[], Iterable[bytes]]:
        boxes_K4, image_indices_K = concatenate_boxes(boxes, runner.device)
        # One image with very many objects can exceed a batch by itself.
        chunk_size = max(1, _BATCH_PIXELS // max(pixels_B3SS.shape[-1], config.crop_size) ** 2)
        chunks = zip(image_indices_K.split(chunk_size), boxes_K4.split(chunk_size))
        embeddings_KE = torch.cat([embed_crops(pixels_B3SS[indices], chunk) for indices, chunk in chunks])
        return lambda: (each.numpy().tobytes() for each in embeddings_KE.cpu().split([len(each) for each in boxes]))

    return queue_batch
