"""The two-tower model. It represents both a CLIP student and its teacher."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from deixis_core.data.images import ImageSource, is_image_batch
from deixis_core.data.prefetch import prefetch_map
from deixis_core.device import get_inference_dtype, make_autocast
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_text
from deixis_core.serialization.model_card import ModelCard
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.serialization.model_io import SerializableModel
from deixis_distill.clip.config import ClipConfig
from deixis_distill.clip.image_towers import ImageTower, decode_image, resize_and_crop
from deixis_distill.clip.text_towers import TextTower
from deixis_distill.clip.tower import Tower

TOKENIZER_FILE = "tokenizer.json"
_CPU_IMAGE_BATCH_SIZE, _CPU_TEXT_BATCH_SIZE, _GPU_BATCH_FACTOR = 16, 64, 8


class Clip(SerializableModel):
    KIND = "clip"
    config: ClipConfig

    def __init__(self, width: int, image: ImageTower, text: TextTower, log_scale: float, card: ModelCard) -> None:
        super().__init__()
        self.config = ClipConfig(width=width, image=image.spec, text=text.spec, card=card)
        self.image, self.text = image, text
        # FSDP cannot shard a scalar, so the parameter has shape (1,).
        self.logit_scale = nn.Parameter(torch.tensor([log_scale]))

    @classmethod
    def _build_modules(cls, directory: ModelDirectory) -> Self:
        config = directory.parse_config(ClipConfig)
        tokenizer = None if config.text.pad_id is None else read_text(directory.path / TOKENIZER_FILE)
        towers = ImageTower.build(config.image, config.width), TextTower.build(config.text, config.width, tokenizer)
        return cls(config.width, *towers, 0.0, config.card)

    def _get_model_files(self) -> dict[str, bytes]:
        return {} if self.text.tokenizer is None else {TOKENIZER_FILE: self.text.tokenizer.to_str().encode()}

    def embed_images(self, images: Any) -> np.ndarray:
        """Return a float32 unit vector (width,) for one image, or a matrix (images, width) for a list."""
        if not is_image_batch(images):
            return self.embed_images([images])[0]
        return self.stack_embeddings(self.iter_embeddings(self.image, prefetch_map(self.load_pixels, images)))

    def embed_texts(self, texts: str | Sequence[str]) -> np.ndarray:
        """Return a float32 unit vector (width,) for a text, or (texts, width) for a list. Truncates long texts."""
        if isinstance(texts, str):
            return self.embed_texts([texts])[0]
        for text in (text for text in texts if not isinstance(text, str)):
            raise UserError(f"A text must be a string, not {repr(text)[:60]}.")
        order = np.argsort([len(text) for text in texts], kind="stable")
        embeddings = self.iter_embeddings(self.text, (texts[index] for index in order.tolist()))
        return self.stack_embeddings(embeddings)[order.argsort()]

    def load_pixels(self, source: ImageSource) -> np.ndarray:
        return resize_and_crop(decode_image(source, self.config.image.size), self.config.image)

    def stack_embeddings(self, vectors: Iterable[np.ndarray]) -> np.ndarray:
        return np.fromiter(vectors, np.dtype((np.float32, (self.config.width,))))

    @torch.no_grad()
    def iter_embeddings(
        self, tower: Tower, items: Iterable[Any], dtype: torch.dtype | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the unit vector of each item (a string, or an array from `load_pixels`), computed in batches."""
        batch_size = _CPU_IMAGE_BATCH_SIZE if tower is self.image else _CPU_TEXT_BATCH_SIZE
        for batch in batched(items, batch_size * (1 if tower.device.type == "cpu" else _GPU_BATCH_FACTOR)):
            with make_autocast(tower.device, dtype or get_inference_dtype(tower.device)):
                embeddings_BC = tower(tower.collate_items(list(batch)))
            yield from F.normalize(embeddings_BC.float()).cpu().numpy()
