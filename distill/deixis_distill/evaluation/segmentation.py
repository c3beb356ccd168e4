"""The linear segmentation probe: one linear layer on frozen patch features. B images, N patches, C channels."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from deixis_core.data.images import DecodedImage, load_image
from deixis_core.errors import UserError
from deixis_distill.evaluation.data import SegmentationData
from deixis_distill.evaluation.features import StudentExtractor

_VOID = 255
_EPOCHS, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 10, 16, 1e-3, 1e-3
# Ten epochs of a small set are too few steps for the probe to converge.
_MIN_STEPS = 500
Pairs = Sequence[tuple[Path, Path]]


class SegmentationProbe:
    """Fits a probe for each kind of feature on `data.train`. Images are resized to squares of the maximum area."""

    def __init__(self, extractor: StudentExtractor, data: SegmentationData) -> None:
        self._extractor, self._data, self._side = extractor, data, round(extractor.resolution.max_pixels**0.5)
        self._grid_side = max(1, self._side // extractor.patch_size)
        labels_BN = torch.stack([self._load_labels(path, self._grid_side) for _, path in data.train])
        if (labels_BN == _VOID).all():
            raise UserError(f"Label maps such as {data.train[0][1]} contain only void ({_VOID}). Store class indices.")
        # Features are spooled to disk, as they may not fit in memory and recomputing them would take ten times as long.
        # The files are not memory-mapped, because Windows cannot delete a mapped file.
        with ExitStack() as stack:
            spools: dict[str, Any] = {}
            for features in self._iter_patches(data.train):
                for name, patches_NC in features.items():
                    if name not in spools:
                        spools[name] = stack.enter_context(tempfile.TemporaryFile())
                    spools[name].write(patches_NC.half().cpu().numpy().tobytes())
            self._layers = {
                name: _fit_layer(spool, features[name].shape[1], labels_BN, extractor.device)
                for name, spool in spools.items()
            }

    def score_split(self, split: str) -> dict[str, float]:
        """Return the mIoU in percent for each kind of feature."""
        pairs, size = self._data.splits[split], _VOID + 1
        confusions = {name: torch.zeros(size, size, dtype=torch.int64) for name in self._layers}
        for (_, path), features in zip(pairs, self._iter_patches(pairs)):
            labels = self._load_labels(path, self._side).long()
            for name, patches_NC in features.items():
                logits = self._layers[name](patches_NC).T.unflatten(1, (self._grid_side, -1))
                predictions = F.interpolate(logits[None], self._side, mode="bilinear")[0].max(0).indices.flatten().cpu()
                confusions[name] += (labels * size + predictions).bincount(minlength=size**2).view(size, size)
        return {name: compute_mean_iou(confusion[:_VOID, :_VOID]) for name, confusion in confusions.items()}

    def _iter_patches(self, pairs: Pairs) -> Iterator[dict[str, Tensor]]:
        grid = (self._grid_side, self._grid_side)
        images = (DecodedImage(image := load_image(path), grid, image.size) for path, _ in pairs)
        for pack, features in self._extractor.iter_features(images, len(pairs)):
            per_image = (output.patches_PC.float().chunk(len(pack.grids)) for output in features.values())
            yield from (dict(zip(features, patches)) for patches in zip(*per_image))

    def _load_labels(self, path: Path, side: int) -> Tensor:
        with Image.open(path) as image:
            array = np.array(ImageOps.exif_transpose(image).resize((side, side), Image.Resampling.NEAREST))
        if array.ndim != 2 or array.max() > _VOID:
            raise UserError(f"{path} is not a label map. Save class indices up to 254 in a grayscale or palette PNG.")
        labels = torch.from_numpy(array.astype(np.uint8)).flatten()
        return labels.masked_fill(labels == 0, _VOID) if self._data.zero_is_void else labels


def _fit_layer(spool: Any, width: int, labels_BN: Tensor, device: torch.device) -> nn.Linear:
    """Train a linear classifier on `spool`, a binary file of float16 features with shape (B, N, width)."""
    layer = nn.Linear(width, int(labels_BN[labels_BN != _VOID].max()) + 1, device=device)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    optimizer = torch.optim.AdamW(layer.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    rng, steps_per_epoch = np.random.default_rng(0), math.ceil(len(labels_BN) / _BATCH_SIZE)
    for _ in range(max(_EPOCHS, math.ceil(_MIN_STEPS / steps_per_epoch))):
        for indices in np.array_split(rng.permutation(len(labels_BN)), steps_per_epoch):
            patches_BNC = np.empty((len(indices), labels_BN.shape[1], width), np.float16)
            for index, patches_NC in zip(indices, patches_BNC):
                spool.seek(index * patches_NC.nbytes)
                spool.readinto(patches_NC)
            labels = labels_BN[torch.from_numpy(indices)].flatten().long().to(device)
            logits = layer(torch.from_numpy(patches_BNC).to(device).float().flatten(0, 1))
            total_loss = F.cross_entropy(logits, labels, ignore_index=_VOID, reduction="sum")
            (total_loss / (labels != _VOID).sum().clamp(min=1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return layer.requires_grad_(False)


def compute_mean_iou(confusion: Tensor) -> float:
    """Return the mIoU in percent, over the classes that occur in the labels or in the predictions."""
    union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    return 100 * float((confusion.diagonal()[union > 0] / union[union > 0]).mean())
