"""Runs a model over many images: split over ranks, cached, and decoded in worker processes."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deixis_core.data.batching import batch_by_tokens
from deixis_core.data.images import load_image
from deixis_core.data.scanning import read_file_digests
from deixis_core.device import get_default_worker_count, get_worker_start_method, move_to_device
from deixis_core.errors import UserError
from deixis_core.reporting.console import show_progress
from deixis_core.serialization.checksums import compute_cache_key
from deixis_core.training import distributed
from deixis_grounding.data.records import Box, ImageRecord
from deixis_grounding.pseudo_labels.shards import KEY_BYTES, ShardCache

# An image is decoded to a square whose side is a multiple of this, and is enlarged only on the device.
_SIDE_STEP = 128
_MAX_WORKERS = 8

QueueBatch = Callable[[Tensor, list[np.ndarray], list[ImageRecord]], Callable[[], Iterable[bytes]]]
"""Takes uint8 pixels (B, 3, S, S), and each image's prompts and record. It queues the model's work on the device, and
returns a function that waits for it and gives each image's serialized result."""


@dataclass(frozen=True)
class LabelingStage:
    title: str
    cache: ShardCache
    load_model: Callable[[], QueueBatch]
    """Called only if a result is not cached."""
    max_side: int
    """No image is decoded to a larger square than this, in pixels."""
    compute_cost: Callable[[int, int], float]
    """Takes an image's prompt count and decoded side, and returns the fraction of a GPU batch that it fills."""


@dataclass(frozen=True)
class BatchRunner:
    device: torch.device
    dtype: torch.dtype

    def run_stage(
        self, stage: LabelingStage, records: Sequence[ImageRecord], prompts: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, bytes]]:
        """Yield every record's index and result on every rank, in no fixed order.

        Args:
            prompts: For each record, all that its result depends on besides its pixels.
        """
        digests, indices_by_key = read_file_digests([record.file for record in records]), defaultdict(list)
        for index in distributed.get_local_shard(range(len(records))):
            key = hashlib.sha256(digests[index].tobytes() + prompts[index].tobytes()).digest()[:KEY_BYTES]
            indices_by_key[key].append(index)
        cached = stage.cache.read_entries(indices_by_key)
        missing = {indices[0]: key for key, indices in indices_by_key.items() if key not in cached}
        computed = ((missing[index], result) for index, result in self._run_batches(stage, records, prompts, missing))

        results = []
        for key, result in chain(cached.items(), stage.cache.write_through(computed)):
            for index in indices_by_key[key]:
                results.append((index, result))
                yield index, result
        for rank, rank_results in enumerate(distributed.gather_objects(results)):
            if rank != distributed.get_rank():
                yield from rank_results

    def _run_batches(
        self,
        stage: LabelingStage,
        records: Sequence[ImageRecord],
        prompts: Sequence[np.ndarray],
        indices: Iterable[int],
    ) -> Iterator[tuple[int, bytes]]:
        indices_by_side = defaultdict(list)
        for index in indices:
            side = math.ceil(max(records[index].image_size) / _SIDE_STEP) * _SIDE_STEP
            indices_by_side[min(side, stage.max_side)].append(index)
        if not indices_by_side:
            return
        batches = [
            (side, batch)
            for side, group in indices_by_side.items()
            for batch in self._split_batches(stage, prompts, side, group)
        ]
        workers = _get_worker_count(self.device)
        loader = DataLoader(
            _ImageBatches([(side, [records[index].file for index in batch]) for side, batch in batches]),
            batch_size=None,
            num_workers=workers,
            multiprocessing_context=get_worker_start_method(workers),
            pin_memory=self.device.type == "cuda",
        )
        queue_batch = stage.load_model()
        pending: Iterable[tuple[int, bytes]] = ()
        with show_progress(stage.title, sum(map(len, indices_by_side.values()))) as advance:
            for pixels_BSS3, (_, batch) in zip(loader, batches):
                if isinstance(pixels_BSS3, UserError):
                    yield from pending
                    raise pixels_BSS3
                pixels_B3SS = move_to_device(pixels_BSS3, self.device).permute(0, 3, 1, 2)
                fetch_results = queue_batch(pixels_B3SS, [prompts[i] for i in batch], [records[i] for i in batch])
                # The caller handles the previous batch's results while the device computes this batch.
                yield from pending
                pending = zip(batch, fetch_results(), strict=True)
                advance(len(batch))
        yield from pending

    def _split_batches(
        self, stage: LabelingStage, prompts: Sequence[np.ndarray], side: int, indices: list[int]
    ) -> Iterator[list[int]]:
        """On a CPU each image is its own batch, which keeps its activations in the processor's cache."""
        resolution = 2**16
        budget = 0 if self.device.type == "cpu" else resolution
        return batch_by_tokens(indices, lambda i: round(resolution * stage.compute_cost(len(prompts[i]), side)), budget)


def _get_worker_count(device: torch.device) -> int:
    """On a CPU the model takes far longer than decoding, so the main process does both."""
    return 0 if device.type == "cpu" else min(get_default_worker_count(device), _MAX_WORKERS)


class _ImageBatches(Dataset[Tensor | UserError]):
    def __init__(self, batches: list[tuple[int, list[Path]]]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Tensor | UserError:
        """A `UserError` is returned, since the loader would wrap a raised one in a traceback."""
        side, paths = self._batches[index]
        try:
            images = [load_image(path).resize((side, side), Image.Resampling.BICUBIC) for path in paths]
        except UserError as error:
            return error
        return torch.from_numpy(np.stack([np.asarray(image) for image in images]))


def normalize_boxes(boxes: Sequence[Box], record: ImageRecord) -> np.ndarray:
    """Return pixel boxes as fractions of the record's image, of shape (K, 4)."""
    return (np.array(boxes, np.float32).reshape(-1, 4) / np.array(record.image_size * 2, np.float32)).clip(0, 1)


def concatenate_boxes(boxes: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return all images' boxes (K, 4) and the image index of each (K,), on `device`."""
    image_indices = np.repeat(np.arange(len(boxes)), [len(each) for each in boxes])
    return move_to_device(np.concatenate(boxes), device), move_to_device(image_indices, device)


def select_records(
    records: Sequence[ImageRecord], limit: int | None, get_priority: Callable[[ImageRecord], int]
) -> list[ImageRecord]:
    """Return up to `limit` records, highest priority first. A hash of the name breaks ties, whichever are held out."""
    if limit is None or limit >= len(records):
        return list(records)
    return sorted(records, key=lambda record: (-get_priority(record), compute_cache_key(record.name)))[:limit]
