"""The teachers' features for a batch: from the memory cache, from the disk cache, or computed."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deixis_core.data.packing import ImagePack
from deixis_core.device import make_autocast
from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder, TokenLayout
from deixis_core.pretrained import hub
from deixis_core.pretrained.vision import PretrainedVit, VitFeatures
from deixis_core.reporting.console import log_info
from deixis_core.serialization.checksums import compute_cache_key, compute_file_digest
from deixis_core.serialization.disk_cache import DiskCache
from deixis_core.training.feature_cache import FeatureCache, Features
from deixis_core.training.task import DeviceContext
from deixis_distill.config import DistillRecipe
from deixis_distill.dataset import DistillationDataset, ImageSample
from deixis_distill.teachers import Teacher


class DistillationBatch(NamedTuple):
    layout: TokenLayout
    """The student's input."""
    targets: dict[str, VitFeatures]
    """Each teacher's features."""
    shared_TD: Tensor | None = None
    """The output of the frozen blocks that the student has in common with a teacher, if that teacher has run them."""

    def run_encoder(self, encoder: Encoder) -> Tensor:
        """Return the student encoder's output, of shape (tokens, width)."""
        if self.shared_TD is None:
            return encoder(self.layout)
        return encoder.encode_tokens(self.shared_TD, self.layout, encoder.config.dense_layers)


class TeacherTargets:
    def __init__(
        self,
        recipe: DistillRecipe,
        teachers: Mapping[str, Teacher],
        dataset: DistillationDataset,
        context: DeviceContext,
    ) -> None:
        self.teachers, self._encoder, self._context = dict(teachers), dataset.encoder, context
        # The blocks below a frozen warm start's experts always equal those of its source.
        is_frozen = recipe.train.pretrained_lr_scale == 0
        self._shared_source = recipe.warm_start.source if recipe.warm_start and is_frozen else None
        self._memory_cache = FeatureCache(recipe.train.cache_gb)
        self._disk_caches: dict[str, DiskCache] = {}
        if recipe.teacher_cache is not None:
            for name, teacher in teachers.items():
                key = _compute_teacher_key(teacher.source, context.dtype)
                self._disk_caches[name] = DiskCache(key, recipe.teacher_cache)
            self._check_disk_space(recipe, dataset, recipe.teacher_cache)

    def prepare_batch(self, samples: Sequence[ImageSample]) -> DistillationBatch:
        # Adjacent images with the same length and grid share kernel calls.
        samples = sorted(samples, key=lambda sample: (sample.tokens, sample.grid))
        get_pack = cache(partial(self._pack_images, samples))
        layout = TokenLayout(get_pack(self._encoder.patch_size), self._encoder.prefix_tokens)
        if self._disk_caches or self._memory_cache.is_enabled:
            return DistillationBatch(layout, {name: self._get_cached(name, samples) for name in self.teachers})
        targets, shared_TD = {}, None
        for name, teacher in self.teachers.items():
            if teacher.source == self._shared_source and isinstance(teacher, PretrainedVit):
                targets[name], shared_TD = self._run_shared_teacher(teacher, layout)
            else:
                targets[name] = teacher(get_pack(teacher.patch_size))
        return DistillationBatch(layout, targets, shared_TD)

    @torch.no_grad()
    def _run_shared_teacher(self, teacher: PretrainedVit, layout: TokenLayout) -> tuple[VitFeatures, Tensor]:
        """Return the teacher's features, and its tokens at the input of the student's first block with experts."""
        encoder, layer_count = teacher.encoder, self._encoder.dense_layers
        with make_autocast(self._context.device, teacher.dtype):
            shared_TD = encoder.run_blocks(encoder.embed_pack(layout), layout, slice(layer_count))
            x_TD = encoder.encode_tokens(shared_TD, layout, layer_count)
            prefix_BRD = layout.select_prefix(x_TD)
            summary_BD = prefix_BRD[:, 0] if teacher.pooler is None else teacher.pooler(x_TD, layout.tokens)
        features = (summary_BD, layout.select_patches(x_TD), prefix_BRD[:, 1:])
        return VitFeatures(*(x.to(teacher.dtype) for x in features)), shared_TD

    def _pack_images(self, samples: Sequence[ImageSample], patch_size: int) -> ImagePack:
        pack = ImagePack.from_images([sample.pixels[patch_size] for sample in samples], patch_size)
        return pack.to(self._context.device)

    def _get_cached(self, name: str, samples: Sequence[ImageSample]) -> VitFeatures:
        def load_missing(indices: list[int]) -> list[Features]:
            return self._load_or_compute(name, [samples[index] for index in indices])

        keys = [(name, sample.key, sample.grid) for sample in samples]
        return VitFeatures(*self._memory_cache.get_or_compute(keys, load_missing, self._context.device))

    def _load_or_compute(self, name: str, samples: Sequence[ImageSample]) -> list[Features]:
        teacher, disk_cache = self.teachers[name], self._disk_caches.get(name)
        if disk_cache is None:
            return self._compute_per_image(teacher, samples)
        keys = [_compute_image_key(sample.pixels[teacher.patch_size]) for sample in samples]
        entries = {index: entry for index, key in enumerate(keys) if (entry := disk_cache.load_tensors(key))}
        if missing := [index for index in range(len(samples)) if index not in entries]:
            for index, features in zip(missing, self._compute_per_image(teacher, [samples[i] for i in missing])):
                entries[index] = dict(zip(VitFeatures._fields, features))
                disk_cache.save_tensors(keys[index], entries[index])
        return [VitFeatures(**entries[index]) for index in range(len(samples))]

    def _compute_per_image(self, teacher: Teacher, samples: Sequence[ImageSample]) -> list[Features]:
        pack = self._pack_images(samples, teacher.patch_size)
        summary_BC, patches_PC, registers_BRC = teacher(pack)
        return list(zip(summary_BC.split(1), patches_PC.split(pack.patches.lengths), registers_BRC.split(1)))

    def _check_disk_space(self, recipe: DistillRecipe, dataset: DistillationDataset, root: Path) -> None:
        token_count = sum(
            image_count * (size.max_pixels // self._encoder.patch_size**2 + self._encoder.prefix_tokens)
            for source, image_count in enumerate(dataset.training_counts)
            for size in recipe.get_sizes(source)
        )
        token_bytes = sum(teacher.width for teacher in self.teachers.values()) * self._context.dtype.itemsize
        files = (file for disk_cache in self._disk_caches.values() for file in disk_cache.directory.glob("*/[!.]*"))
        total_gb, stored_gb = token_count * token_bytes / 1e9, sum(file.stat().st_size for file in files) / 1e9
        log_info(f"The teacher cache in {root} will hold up to {total_gb:,.2f} GB, and holds {stored_gb:,.2f} GB now.")
        root.mkdir(parents=True, exist_ok=True)
        if total_gb - stored_gb > (free_gb := shutil.disk_usage(root).free / 1e9):
            raise UserError(f"{root} has only {free_gb:,.1f} GB free. Set teacher_cache to a larger disk, or to null.")


def _compute_teacher_key(source: str, dtype: torch.dtype) -> str:
    directory, digest = hub.resolve_model(source), hashlib.sha256(str(dtype).encode())
    for path in sorted([*directory.glob("*config.json"), *directory.glob("*.safetensors")]):
        digest.update(bytes.fromhex(compute_file_digest(path)))
    return f"v1/{digest.hexdigest()[:16]}"


def _compute_image_key(pixels: np.ndarray) -> str:
    key = compute_cache_key(str(pixels.shape).encode() + pixels.tobytes())
    return f"{key[:3]}/{key[3:]}"
