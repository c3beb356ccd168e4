"""Computes or reads an embedding for each image of the pool. An image that must not be selected gets a row of NaN."""

import zipfile
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from deixis_core import device as devices
from deixis_core.data.config import Resolution
from deixis_core.data.images import load_for_resolution
from deixis_core.data.packing import ImagePack
from deixis_core.data.shards import ImageCollection, ImageFiles
from deixis_core.errors import UserError
from deixis_core.nn.block import compile_blocks
from deixis_core.reporting.console import log_skipped_once
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_distill.curation.config import CurationRecipe
from deixis_distill.curation.duplicates import has_neighbor, normalize_vectors
from deixis_distill.curation.store import VECTOR_CHUNK_ROWS, Shards, Store, split_range
from deixis_distill.student import Student
from deixis_distill.teachers import load_teacher

_MIN_IMAGES_TO_COMPILE = 100_000
_MAX_WIDTH = 16384


class _Embedder:
    """Embeds images as the summary vectors of a teacher, or of a student's encoder."""

    def __init__(self, source: str, resolution: Resolution, *, compiled: bool) -> None:
        self._device, self._resolution = devices.get_default_device(), resolution
        self._dtype, self._teacher = devices.get_fast_dtype(self._device), None
        if ModelDirectory.is_deixis_model(source):
            self._model: Any = Student.from_pretrained(source).encoder
            self._patch_size, self._width = self._model.config.patch_size, self._model.config.width
        else:
            self._teacher = teacher = load_teacher(source, self._device, self._dtype)
            self._model, self._patch_size, self._width = teacher.model, teacher.patch_size, teacher.width
        if compiled:
            compile_blocks(self._model)

    @torch.no_grad()
    def embed_range(self, images: ImageCollection, span: slice, held_out: Container[Any]) -> np.ndarray:
        """Return float16 unit vectors for `images[span]`, with NaN for unreadable and held-out images."""
        indices, batch_size = range(span.start, span.stop), 16 if self._device.type == "cpu" else 64
        worker_count = min(devices.get_default_worker_count(self._device), (len(indices) - 1) // batch_size)
        loader = DataLoader(
            indices,  # type: ignore[arg-type, var-annotated]
            batch_size,
            collate_fn=_BatchLoader(images, held_out, self._patch_size, self._resolution),
            num_workers=worker_count,
            multiprocessing_context=devices.get_worker_start_method(worker_count),
        )
        # Results are copied from the GPU only at the end, so that the host never waits between batches.
        results = [(loaded, self._embed_pack(pack.to(self._device))) for loaded, pack in loader if loaded]
        vectors = np.full((len(indices), self._width), np.nan, np.float16)
        for loaded, summaries in results:
            vectors[np.array(loaded) - span.start] = F.normalize(summaries.float()).cpu().numpy()
        return vectors

    def _embed_pack(self, pack: ImagePack) -> Tensor:
        if self._teacher is not None:
            return self._teacher(pack).summary_BC
        with devices.make_autocast(self._device, self._dtype):
            return (layout := self._model.make_layout(pack)).pool_summary(self._model(layout))


@dataclass(frozen=True)
class _BatchLoader:
    images: ImageCollection
    held_out: Container[Any]
    patch_size: int
    resolution: Resolution

    def __call__(self, indices: list[int]) -> tuple[list[int], ImagePack | None]:
        """Return the indices of the usable images, sorted by shape, and those images packed in that order."""
        pixels = {}
        for index in indices:
            try:
                if (image := self.images[index]) not in self.held_out:
                    decoded = load_for_resolution(image, self.patch_size, self.resolution)
                    pixels[index] = decoded.to_pixels(self.patch_size)
            except UserError as error:
                log_skipped_once(str(error))
        loaded = sorted(pixels, key=lambda index: pixels[index].shape)
        return loaded, ImagePack.from_images([pixels[index] for index in loaded], self.patch_size) if loaded else None


def embed_pool(
    images: ImageCollection, recipe: CurationRecipe, held_out: Container[Any], eval_images: Sequence[Path], store: Store
) -> Shards:
    """Return float16 unit vectors, with NaN for copies of `eval_images`. The model loads only if a part is missing."""
    compiled = devices.get_default_device().type == "cuda" and len(images) >= _MIN_IMAGES_TO_COMPILE
    get_embedder = cache(lambda: _Embedder(recipe.model, recipe.resolution, compiled=compiled))

    def embed_collection(collection: ImageCollection, excluded: Container[Any], output_store: Store) -> Shards:
        def embed_part(span: slice) -> np.ndarray:
            vectors = get_embedder().embed_range(collection, span, excluded)
            if eval_units is not None:
                vectors[has_neighbor(normalize_vectors(vectors), eval_units, recipe.eval_cosine).cpu().numpy()] = np.nan
            return vectors

        part_size = min(max(256, len(collection) // 256), VECTOR_CHUNK_ROWS)
        return output_store.map_parts(embed_part, split_range(len(collection), part_size), "Embedding")

    eval_units = None
    if eval_images:
        eval_vectors = embed_collection(ImageFiles(eval_images), (), store / "evaluation")[:]
        eval_units = normalize_vectors(np.nan_to_num(eval_vectors))
    return embed_collection(images, held_out, store)


def read_embeddings(path: Path) -> tuple[Shards, list[str] | None]:
    """Return the rows of an .npy file, or the "student" rows and the image paths of an .npz from `deixis embed`."""
    try:
        array, names = np.load(path, mmap_mode="r"), None
        if not isinstance(array, np.ndarray):
            array, names = array["student"], array["paths"].tolist()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except KeyError:
        raise UserError(f"{path} was not written by `deixis embed`. Save only the vectors, with numpy.save.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} is not a complete numeric NumPy array. Write it with numpy.save.") from None
    if array.ndim != 2 or not array.size or array.shape[1] > _MAX_WIDTH or array.dtype.kind not in "fiu":
        raise UserError(
            f"{path} holds {array.dtype} of shape {array.shape}. Give numbers of shape (images, width), "
            f"with a width of at most {_MAX_WIDTH:,}."
        )
    parts = split_range(len(array))

    def open_part(index: int) -> np.ndarray:
        return (array if names else np.load(path, mmap_mode="r"))[parts[index]]

    dtype = np.promote_types(array.dtype.newbyteorder("="), np.float16)
    return Shards(open_part, [part.stop - part.start for part in parts], dtype), names
