"""Pseudo-labels the regions outside a dataset's classes, and the nouns that an image does not show."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from deixis_core.device import move_to_device
from deixis_core.serialization.job_identity import compute_model_cache_key
from deixis_grounding.data.records import Annotation, ImageRecord, Target
from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.config import RegionsConfig
from deixis_grounding.expressions.vocabulary import load_vocabulary
from deixis_grounding.pseudo_labels.batches import BatchRunner, LabelingStage, QueueBatch, select_records
from deixis_grounding.pseudo_labels.detector import Detector
from deixis_grounding.pseudo_labels.region_filter import NOUN_INDICES, UNNAMED, RegionFilter
from deixis_grounding.pseudo_labels.shards import ShardCache

# A result is two bit sets over the nouns (absent, confusable), then float32 rows of x1, y1, x2, y2, score and noun.
_BITSET_BYTES = (len(nouns.NOUNS) + 7) // 8
_NAMES = (*nouns.NOUNS, "")
_BATCH_PIXELS = 128 * 768**2
_NEGATIVES_PER_IMAGE = 24
_FREQUENCY_EXPONENT, _CONFUSABLE_WEIGHT = 0.75, 8
_NEGATIVE_SAMPLING_CHUNK = 4096


def label_regions(records: Sequence[ImageRecord], config: RegionsConfig, runner: BatchRunner) -> None:
    """Append detections to `regions`, and set `pseudo_negative_categories`, of the records with detection labels."""
    labeled = [record for record in records if record.objects is not None]
    if not (selected := select_records(labeled, config.region_photos, lambda record: bool(record.expressions))):
        return
    settings = (compute_model_cache_key(config.detector), config.detector_size, load_vocabulary("nouns"))
    stage = LabelingStage(
        "Detecting regions",
        ShardCache("regions-v2", settings),
        lambda: _load_model(config, runner),
        config.detector_size,
        lambda *_: config.detector_size**2 / _BATCH_PIXELS,
    )
    bitsets = [b""] * len(selected)
    for index, result in runner.run_stage(stage, selected, [_build_prompt(record) for record in selected]):
        bitsets[index] = result[: 2 * _BITSET_BYTES]
        _append_regions(selected[index], np.frombuffer(result, np.float32, offset=2 * _BITSET_BYTES).reshape(-1, 6))
    frequencies = Counter(region.category for record in labeled for region in record.regions or ())
    _sample_negatives(selected, bitsets, np.array([frequencies[noun] for noun in nouns.NOUNS]))


def _build_prompt(record: ImageRecord) -> np.ndarray:
    """Return the bit set of the dataset's classes, then float32 rows of each labeled box and its noun, as bytes."""
    annotations = (*(record.objects or ()), *(record.regions or ()))
    rows = np.array([(*each.target.box, _find_noun_index(each.category)) for each in annotations], np.float32)
    rows = rows.reshape(-1, 5) / np.array((*record.image_size * 2, 1), np.float32)
    return np.frombuffer(_encode_classes(record.categories) + rows.tobytes(), np.uint8)


@lru_cache(maxsize=8192)
def _find_noun_index(name: str) -> int:
    return NOUN_INDICES.get(nouns.find_noun(name) or "", UNNAMED)


@lru_cache(maxsize=64)
def _encode_classes(categories: tuple[str, ...]) -> bytes:
    return np.packbits(np.isin(np.arange(UNNAMED), [_find_noun_index(name) for name in categories])).tobytes()


def _load_model(config: RegionsConfig, runner: BatchRunner) -> QueueBatch:
    # In bfloat16 the detector's logits are off by 0.17 on average, and in float16 by 0.006.
    dtype = torch.float16 if runner.device.type == "cuda" and runner.dtype == torch.bfloat16 else runner.dtype
    detector = Detector(config.detector, config.detector_size, nouns.NOUNS, runner.device, dtype)
    region_filter = RegionFilter(runner.device)

    def queue_batch(pixels_B3SS: Tensor, prompts: list[np.ndarray], _: object) -> Callable[[], Iterable[bytes]]:
        detections = detector(pixels_B3SS)
        rows = [np.frombuffer(prompt[_BITSET_BYTES:].tobytes(), np.float32).reshape(-1, 5) for prompt in prompts]
        padded_BM5 = np.tile(np.array([0, 0, 0, 0, UNNAMED], np.float32), (len(rows), max(map(len, rows)) + 1, 1))
        for padded_M5, image_rows in zip(padded_BM5, rows):
            padded_M5[: len(image_rows)] = image_rows
        labeled_BM5 = move_to_device(padded_BM5, runner.device)
        is_listed_BV = _unpack_bits(np.stack([prompt[:_BITSET_BYTES] for prompt in prompts]))
        filtered = region_filter(
            detections, labeled_BM5[..., :4], labeled_BM5[..., 4].long(), move_to_device(is_listed_BV, runner.device)
        )
        outputs = (detections.boxes_BK4, detections.scores_BK, *filtered)
        return lambda: _serialize_results(*(each.cpu().numpy() for each in outputs))

    return queue_batch


def _serialize_results(
    boxes: np.ndarray, scores: np.ndarray, is_kept: np.ndarray, noun_indices: np.ndarray, *noun_sets: np.ndarray
) -> Iterable[bytes]:
    rows_BK6 = np.dstack([boxes, scores, noun_indices]).astype(np.float32)
    bitsets = np.hstack([np.packbits(each, axis=1) for each in noun_sets])
    return (bits.tobytes() + rows[kept].tobytes() for bits, rows, kept in zip(bitsets, rows_BK6, is_kept))


def _unpack_bits(bitsets: np.ndarray) -> np.ndarray:
    return np.unpackbits(bitsets, axis=-1, count=UNNAMED).astype(bool)


def _append_regions(record: ImageRecord, rows: np.ndarray) -> None:
    (width, height), origin = record.image_size, f"{record.origin}, a pseudo-labeled region"
    regions = list(record.regions or ())
    for x1, y1, x2, y2, score, noun in rows.tolist():
        target = Target((x1 * width, y1 * height, x2 * width, y2 * height), None, origin)
        regions.append(Annotation(target, _NAMES[int(noun)], score=score, is_pseudo_label=True))
    record.regions = regions


def _sample_negatives(records: Sequence[ImageRecord], bitsets: Sequence[bytes], frequencies_V: np.ndarray) -> None:
    """Choose each image's absent nouns, more often those that are frequent as regions.

    A noun that was only ever a negative would be learned as never present, which would close the open vocabulary.
    """
    rng, weights_V = np.random.default_rng(0), (frequencies_V**_FREQUENCY_EXPONENT).astype(np.float32)
    for chunk in batched(range(len(records)), _NEGATIVE_SAMPLING_CHUNK):
        packed = np.frombuffer(b"".join(bitsets[index] for index in chunk), np.uint8).reshape(len(chunk), 2, -1)
        is_absent_BV, is_confusable_BV = _unpack_bits(packed).transpose(1, 0, 2)
        weights_BV = np.where(is_confusable_BV, _CONFUSABLE_WEIGHT * weights_V, weights_V) * is_absent_BV
        # The largest ratios of weight to an exponential variate are a weighted sample without replacement.
        ratios_BV = weights_BV / (rng.standard_exponential(weights_BV.shape, np.float32) + 1e-12)
        chosen_BK = np.argpartition(-ratios_BV, _NEGATIVES_PER_IMAGE, axis=1)[:, :_NEGATIVES_PER_IMAGE]
        confusable_first_BK = np.argsort(~np.take_along_axis(is_confusable_BV, chosen_BK, 1), axis=1, kind="stable")
        chosen_BK = np.take_along_axis(chosen_BK, confusable_first_BK, 1)
        chosen_BK[np.take_along_axis(weights_BV, chosen_BK, 1) == 0] = UNNAMED
        for index, row in zip(chunk, chosen_BK.tolist()):
            records[index].pseudo_negative_categories = tuple(_NAMES[noun] for noun in row if noun != UNNAMED)
