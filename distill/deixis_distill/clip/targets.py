"""Splits a batch into tower inputs, and computes and caches the teacher's outputs for them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.training.config import TrainConfig
from deixis_core.training.feature_cache import FeatureCache, Features
from deixis_distill.clip.dataset import ClipSample
from deixis_distill.clip.layer_runner import LayerRunner
from deixis_distill.clip.tower import Tower

MODALITIES = ("image", "text")


class TowerInputs(NamedTuple):
    items: list[Any]
    """Pixel arrays or strings."""
    keys: list[Hashable]
    """A cache key for each item."""


def select_inputs(batch: Sequence[ClipSample], modality: str) -> tuple[TowerInputs, TowerInputs]:
    """Return the student's and the teacher's inputs, from the samples that have this modality."""
    if modality == "image":
        samples = [sample for sample in batch if sample.pixels]
        student, teacher = (TowerInputs([s.pixels[i] for s in samples], [s.key for s in samples]) for i in (0, 1))
    else:
        texts_by_model = ([sample.text[i] for sample in batch if sample.text] for i in (0, 1))
        student, teacher = (TowerInputs(texts, list(texts)) for texts in texts_by_model)
    return student, teacher


class TeacherTower:
    """A teacher's tower with a cache. It is not a module, so that checkpoints exclude it."""

    def __init__(self, tower: Tower, width: int, intermediate_count: int, cache_gb: float) -> None:
        self.tower, self._cache = tower, FeatureCache(cache_gb)
        self._runner = LayerRunner(tower, TrainConfig(), intermediate_count, cache_gb=0)
        self.intermediate_widths = self._runner.intermediate_widths
        self._widths = [width, *self.intermediate_widths]

    @torch.no_grad()
    def __call__(self, inputs: TowerInputs) -> tuple[Tensor, ...]:
        """Return the unit embeddings, followed by the mean token at each intermediate depth, each as (items, width)."""

        def compute_rows(indices: list[int]) -> list[Features]:
            embeddings_BC, mean_tokens = self._runner.run_tower(self.tower, [inputs.items[i] for i in indices])
            intermediates = (mean_tokens[depth].float() for depth in self._runner.intermediate_depths)
            return [(row,) for row in torch.cat([F.normalize(embeddings_BC.float()), *intermediates], 1).split(1)]

        if not inputs.items:
            return torch.zeros(0, sum(self._widths), device=self.tower.device).split(self._widths, 1)
        return self._cache.get_or_compute(inputs.keys, compute_rows, self.tower.device)[0].split(self._widths, 1)
