"""Adapts a CLIP student and its teacher to the evaluation suite."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deixis_core.data.prefetch import prefetch_map
from deixis_core.device import get_fast_dtype
from deixis_core.reporting.console import show_progress
from deixis_distill.clip.model import Clip
from deixis_distill.evaluation.features import FeatureExtractor, TextEmbedder, Vectors

_BATCH_SIZE = 128


class ClipExtractor(FeatureExtractor):
    """Evaluates `models`, one of which is named "student", each at its own input size."""

    def __init__(self, models: Mapping[str, Clip]) -> None:
        self._models, self.device = models, models["student"].image.device
        self._dtype = get_fast_dtype(self.device)

    def load_text_towers(self) -> dict[str, TextEmbedder]:
        return {name: partial(self._embed_texts, model) for name, model in self._models.items()}

    def iter_vectors(self, paths: Sequence[Path]) -> Iterator[tuple[Vectors, Vectors]]:
        streams = [
            model.iter_embeddings(model.image, prefetch_map(model.load_pixels, paths), self._dtype)
            for model in self._models.values()
        ]
        with show_progress("Embedding", len(paths)) as advance:
            for batch in batched(zip(*streams), _BATCH_SIZE):
                columns = (torch.from_numpy(np.stack(rows)).to(self.device) for rows in zip(*batch))
                yield (vectors := dict(zip(self._models, columns))), vectors
                advance(len(batch))

    def _embed_texts(self, model: Clip, texts: Sequence[str]) -> Tensor:
        return torch.from_numpy(model.stack_embeddings(model.iter_embeddings(model.text, texts, self._dtype)))
