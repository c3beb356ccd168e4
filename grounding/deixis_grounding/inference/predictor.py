"""The one inference path of the API, the commands, evaluation and validation. It does not import torch."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, overload
from weakref import WeakKeyDictionary

import numpy as np

from deixis_core.data.batching import batch_by_tokens
from deixis_core.data.images import ImageSource, is_image_batch, normalize_image_source
from deixis_core.data.prefetch import prefetch_map
from deixis_core.errors import UserError
from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig
from deixis_grounding.inference.backend import Backend
from deixis_grounding.inference.collector import DecodedBatch, PredictionCollector, Request
from deixis_grounding.inference.head_routing import get_router
from deixis_grounding.inference.postprocess import (
    PostprocessConfig,
)
from deixis_grounding.inference.processor import ImageProcessor, ProcessedImage
from deixis_grounding.inference.prompts import Exemplar, Prompt, Query, RoutedQuery, route_prompts
from deixis_grounding.inference.results import Prediction

if TYPE_CHECKING:
    from deixis_vlm.image_encoder import ImageFeatures

# A longer text counts as several towards `Backend.max_queries`.
_CHARACTERS_PER_QUERY = 32


class EncodedBatch(NamedTuple):
    """Tiles of one size: the image and tile index of each, and their encoding by head set."""

    tiles: Sequence[tuple[int, int]]
    encoded: dict[str, Any]


@dataclass(frozen=True)
class ImageEncoding:
    """The result of `Predictor.look`. Further queries about its image do not run the image encoder."""

    images: Sequence[ProcessedImage]
    batches: list[EncodedBatch]
    processor: ImageProcessor

    @property
    def features(self) -> "ImageFeatures":
        """The backbone features of the first batch of the base head set. An ONNX export does not expose them."""
        return next(each.encoded[BASE_HEAD_SET] for each in self.batches if BASE_HEAD_SET in each.encoded).features


class Predictor(ABC):
    """Finds objects from prompts. `Grounder` runs it on torch, and `ExportedGrounder` on ONNX Runtime."""

    KIND: ClassVar[str] = "grounder"

    def __init__(self, backend: Backend) -> None:
        self._backend, self._collector = backend, PredictionCollector()
        # By resolution and tile count.
        self._descriptors: dict[tuple[int | None, int], WeakKeyDictionary[Exemplar, Any]] = {}

    @property
    @abstractmethod
    def config(self) -> GrounderConfig:
        """The model's settings."""

    @property
    @abstractmethod
    def training_image_record(self) -> bytes | None:
        """The record of the images that the model was trained on."""

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, image: ImageSource, text: Prompt, top: int | None = ..., threshold: float | None = ..., **options: Any
    ) -> Prediction: ...
    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        image: ImageSource,
        text: Iterable[Prompt],
        top: int | None = ...,
        threshold: float | None = ...,
        **options: Any,
    ) -> list[Prediction]: ...
    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        image: Iterable[ImageSource],
        text: Prompt,
        top: int | None = ...,
        threshold: float | None = ...,
        **options: Any,
    ) -> list[Prediction]: ...
    @overload
    def predict(
        self,
        image: Iterable[ImageSource],
        text: Iterable[Prompt],
        top: int | None = ...,
        threshold: float | None = ...,
        **options: Any,
    ) -> list[list[Prediction]]: ...
    def predict(
        self, image: Any, text: Any, top: int | None = None, threshold: float | None = None, **options: Any
    ) -> Any:
        """Find what `text` describes in `image`.

        Args:
            image: One image or several.
            text: One prompt or several.
            top: The maximum number of instances per prompt.
            threshold: The minimum score, by default `config.threshold`.
            **options: The further arguments of `predict_each`, such as `resolution` and `tiles`.

        Returns:
            A `Prediction`. Several prompts or several images give a list, and both give a list for each image.
        """
        has_images = is_image_batch(image)
        has_prompts = isinstance(text, Iterable) and not isinstance(text, str | bytes | Query)
        prompts = list(text) if has_prompts else [text]
        pairs = ((source, prompts) for source in image) if has_images else [(image, prompts)]
        results = [each if has_prompts else each[0] for each in self.predict_each(pairs, top, threshold, **options)]
        return results if has_images else results[0]

    def predict_each(
        self,
        questions: Iterable[tuple[ImageSource, Iterable[Prompt]]],
        top: int | None = None,
        threshold: float | None = None,
        at_least: int = 0,
        skip_unreadable: bool = False,
        *,
        best_of_image: int = 0,
        resolution: int | None = None,
        tiles: int = 1,
    ) -> Iterator[list[Prediction]]:
        """Yield the predictions for each pair of an image and its prompts, in order and in constant memory.

        `skip_unreadable` logs and omits an image that cannot be decoded. `look` and `ask` describe the other arguments.
        """
        config = self._make_postprocess_config(top, threshold, at_least, best_of_image)
        process, router = self._make_processor(resolution, tiles), get_router(self.config)

        def load_image(item: tuple[ImageSource, list[RoutedQuery]]) -> tuple[ProcessedImage, list[RoutedQuery]]:
            source, queries = item
            return process(source, {query.head_set for query in queries} or [BASE_HEAD_SET]), queries

        def count_patches(item: tuple[ProcessedImage, list[RoutedQuery]]) -> int:
            return max(sum(map(self._count_patches, pixels)) for pixels in item[0].pixels.values())

        items = ((normalize_image_source(source), route_prompts(prompts, router)) for source, prompts in questions)
        # Starting a decoder thread would only add to the latency of a single image.
        is_single = isinstance(questions, list) and len(questions) == 1 and not skip_unreadable
        loaded = (
            map(load_image, items) if is_single else prefetch_map(load_image, items, skip_unreadable=skip_unreadable)
        )
        collector, pending = self._collector, None
        for batch in batch_by_tokens(loaded, count_patches, self._backend.max_patches):
            images, queries = zip(*batch)
            # The host collects a batch before it submits the next, and builds the results while the device is busy.
            finished = pending and (pending, collector.select_detections(pending))
            pending = self._submit_queries(self._encode_images(images, process), queries, config)
            if not self._backend.is_asynchronous:
                finished, pending = (pending, collector.select_detections(pending)), None
            if finished:
                yield from collector.build_predictions(*finished)
        if pending:
            yield from collector.build_predictions(pending, collector.select_detections(pending))
        self._finish_call()

    def look(self, image: ImageSource, resolution: int | None = None, tiles: int = 1) -> ImageEncoding:
        """Encode one image for any number of calls to `ask`.

        Args:
            image: The image.
            resolution: The approximate side of the model's input in pixels. By default, each head set has its own.
            tiles: Also search `tiles` by `tiles` overlapping parts of the image.
        """
        process = self._make_processor(resolution, tiles)
        return self._encode_images([process(normalize_image_source(image), self.config.head_sets)], process)

    def ask(
        self,
        look: ImageEncoding,
        texts: Sequence[Iterable[Prompt]],
        top: int | None = None,
        threshold: float | None = None,
        at_least: int = 0,
        best_of_image: int = 0,
    ) -> list[list[Prediction]]:
        """Return a list of predictions for each image of `look`, given a list of prompts for each in `texts`.

        Args:
            look: The result of `look`.
            texts: A list of prompts for each image.
            top: The maximum number of instances per prompt.
            threshold: The minimum score, by default `config.threshold`.
            at_least: Each prompt keeps this many of its best instances whatever their score.
            best_of_image: Each image keeps at least this many whatever their score, as average precision needs.
        """
        config, router = self._make_postprocess_config(top, threshold, at_least, best_of_image), get_router(self.config)
        queries = [route_prompts(prompts, router) for prompts in texts]
        if len(queries) != len(look.images):
            raise UserError(f"texts must have one list of prompts per image: {len(look.images)}, not {len(queries)}.")
        request = self._submit_queries(look, queries, config)
        predictions = self._collector.build_predictions(request, self._collector.select_detections(request))
        self._finish_call()
        return predictions

    def _make_postprocess_config(self, top: int | None, threshold: float | None, *counts: int) -> PostprocessConfig:
        return PostprocessConfig(self.config.threshold if threshold is None else threshold, top, *counts)

    def _make_processor(self, side: int | None, tiles: int) -> ImageProcessor:
        return ImageProcessor(self.config, side, tiles, self._backend.resize_image)

    def _count_patches(self, pixels: np.ndarray) -> int:
        return pixels.shape[0] * pixels.shape[1] // self.config.vlm.encoder.patch_size**2

    def _encode_images(self, images: Sequence[ProcessedImage], processor: ImageProcessor) -> ImageEncoding:
        groups = defaultdict(list)
        for image_index, image in enumerate(images):
            for head_sets, tiles in image.pixels.items():
                for tile_index, pixels in enumerate(tiles):
                    groups[head_sets, pixels.shape].append(((image_index, tile_index), pixels))
        batches = []
        for (head_sets, _), group in groups.items():
            batch_size = max(1, self._backend.max_patches // self._count_patches(group[0][1]))
            for batch in batched(group, batch_size):
                indices, batch_pixels = zip(*batch)
                batches.append(EncodedBatch(indices, self._backend.encode_images(batch_pixels, head_sets)))
        return ImageEncoding(images, batches, processor)

    def _submit_queries(
        self, encoding: ImageEncoding, queries: Sequence[Sequence[RoutedQuery]], config: PostprocessConfig
    ) -> Request:
        def count_characters(query: RoutedQuery) -> int:
            return max(len(query.text), _CHARACTERS_PER_QUERY)

        batches, budget = [], self._backend.max_queries * _CHARACTERS_PER_QUERY
        for tiles, encoded_by_head_set in encoding.batches:
            for head_set, encoded in encoded_by_head_set.items():
                own = [dict.fromkeys(q for q in queries[index] if q.head_set == head_set) for index, _ in tiles]
                if any(by_example := [[query for query in row if query.exemplars] for row in own]):
                    descriptors = self._describe_exemplars(by_example, encoding.processor)
                    outputs = self._backend.match_exemplars(encoded, by_example, descriptors)
                    batches.append(DecodedBatch(tiles, by_example, head_set, outputs))
                by_text = (batch_by_tokens([q for q in x if not q.exemplars], count_characters, budget) for x in own)
                for chunks in zip_longest(*by_text, fillvalue=()):
                    outputs = self._backend.decode_queries(encoded, chunks, head_set)
                    batches.append(DecodedBatch(tiles, chunks, head_set, outputs))
        return Request(encoding.images, queries, batches, self.config, config)

    def _describe_exemplars(
        self, queries: Sequence[Sequence[RoutedQuery]], processor: ImageProcessor
    ) -> Mapping[Exemplar, Any]:
        """Return each exemplar's descriptors. Each reference image or tile is encoded once, as a searched one is."""
        if not self.config.head.exemplars:
            raise UserError(
                "This model cannot take example prompts. They need a model that was trained with head.exemplars=true, "
                "such as deixis-base, and not its ONNX export."
            )
        descriptors = self._descriptors.setdefault((processor.side, processor.tiles), WeakKeyDictionary())
        requested = (exemplar for row in queries for query in row for exemplar in query.exemplars)
        missing: dict[Exemplar, list[Any]] = {exemplar: [] for exemplar in requested if exemplar not in descriptors}
        by_view = defaultdict(list)
        for exemplar in missing:
            key = exemplar.image if isinstance(exemplar.image, str | Path) else id(exemplar.image)
            for box in exemplar.boxes / (exemplar.image_size * 2):
                by_view[key, processor.select_window(box, exemplar.image_size)].append((exemplar, box))
        for (_, window), pairs in by_view.items():
            exemplars, boxes = zip(*pairs)
            (pixels,) = processor.process_windows(exemplars[0].image, [BASE_HEAD_SET], [window]).pixels.values()
            encoded = self._backend.encode_images(pixels, [BASE_HEAD_SET])[BASE_HEAD_SET]
            start, end = np.array(window[:2] * 2), np.array(window[2:] * 2)
            for exemplar, row in zip(exemplars, self._backend.describe_boxes(encoded, (boxes - start) / (end - start))):
                missing[exemplar].append(row)
        descriptors.update(missing)
        return descriptors

    def _finish_call(self) -> None:
        if not self._backend.is_frozen:
            self._collector.materialize_arrays(keep=0)
            self._descriptors.clear()
