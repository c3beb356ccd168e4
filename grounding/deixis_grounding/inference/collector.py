"""Collects the model's candidates into predictions, in pixels of the original images."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from deixis_grounding.config import GrounderConfig
from deixis_grounding.inference.backend import QueryOutputs
from deixis_grounding.inference.postprocess import (
    PADDING_QUERY,
    UNRANKED,
    PostprocessConfig,
    SelectedDetections,
    postprocess_detections,
)
from deixis_grounding.inference.processor import ProcessedImage
from deixis_grounding.inference.prompts import RoutedQuery
from deixis_grounding.inference.results import Instance, LazyArray, Prediction
from deixis_grounding.inference.tiling import merge_tile_predictions

# Reading one mask computes at most this many.
_MASKS_PER_BATCH = 1024
# Unread masks keep their batch's features on the device. After this many later batches they are computed, if a
# prediction still refers to them, so that keeping all predictions of a long job does not fill the device.
_MAX_LAZY_BATCHES = 3


class DecodedBatch(NamedTuple):
    """One call of the decoder: the image and tile index of each row, its queries, and the candidates."""

    tiles: Sequence[tuple[int, int]]
    queries: Sequence[Sequence[RoutedQuery]]
    head_set: str
    outputs: QueryOutputs


class Request(NamedTuple):
    """Images and their queries, whose candidates the device may still be computing."""

    images: Sequence[ProcessedImage]
    queries: Sequence[Sequence[RoutedQuery]]
    batches: list[DecodedBatch]
    config: GrounderConfig
    postprocessing: PostprocessConfig

    def get_instance_limit(self, head_set: str) -> int:
        return self.config.finetuned_head_sets.get(head_set, self.config).head.instance_limit


class PredictionCollector:
    """Converts requests to predictions, and limits how many batches have masks and heat maps still to compute."""

    def __init__(self) -> None:
        self._lazy_batches: deque[WeakSet[LazyArray]] = deque()

    def select_detections(self, request: Request) -> list[SelectedDetections]:
        """Wait for the device, and return the detections of each batch on the host."""
        selected = []
        for _, queries, head_set, outputs in request.batches:
            groups_BQ = np.full(outputs.logits_BQK.shape[:2], PADDING_QUERY)
            indices: dict[Hashable, int] = {None: UNRANKED}
            for groups_Q, row in zip(groups_BQ, queries):
                groups_Q[: len(row)] = [indices.setdefault(query.group, len(indices) - 1) for query in row]
            candidates, limit = (outputs.logits_BQK, outputs.boxes_BQK4), request.get_instance_limit(head_set)
            selected.append(postprocess_detections(outputs.xp, *candidates, groups_BQ, request.postprocessing, limit))
        return selected

    def build_predictions(self, request: Request, selected: list[SelectedDetections]) -> list[list[Prediction]]:
        """Return each image's predictions in the order of its queries, given the result of `select_detections`."""
        config = request.postprocessing
        lazy_arrays, is_routed = WeakSet[LazyArray](), bool(request.config.finetuned_head_sets)
        by_tile: list[list[dict[RoutedQuery, Prediction]]] = [[{} for _ in image.windows] for image in request.images]
        for batch, detections in zip(request.batches, selected):
            instances = self._build_instances(request, batch, detections, lazy_arrays)
            limit, heat_maps = request.get_instance_limit(batch.head_set), LazyArray(batch.outputs.compute_heat_maps)
            lazy_arrays.add(heat_maps)
            for row, ((image_index, tile_index), queries) in enumerate(zip(batch.tiles, batch.queries)):
                source, size, *_ = request.images[image_index]
                for column, query in enumerate(queries):
                    own = instances[row, column]
                    at_limit = len(own) == limit and own[-1].score >= config.threshold
                    by_tile[image_index][tile_index][query] = Prediction(
                        query.label, own, source, size, heat_maps, (row, column), at_limit, batch.head_set, is_routed
                    )
        self._lazy_batches.append(lazy_arrays)
        self.materialize_arrays(keep=_MAX_LAZY_BATCHES)
        return [
            [tiles[0][q] if len(tiles) == 1 else merge_tile_predictions([t[q] for t in tiles], config) for q in queries]
            for tiles, queries in zip(by_tile, request.queries)
        ]

    def _build_instances(
        self,
        request: Request,
        batch: DecodedBatch,
        detections: SelectedDetections,
        lazy_arrays: WeakSet[LazyArray],
    ) -> defaultdict[tuple[int, int], list[Instance]]:
        """Return the instances by row and query index."""
        sizes = [request.images[image].size for image, _ in batch.tiles]
        windows = [request.images[image].windows[tile] for image, tile in batch.tiles]
        windows_M22 = np.array(windows).reshape(-1, 2, 2)[detections.image_M]
        corners_M22 = windows_M22[:, :1] + detections.boxes_M4.reshape(-1, 2, 2) * np.diff(windows_M22, axis=1)
        boxes = (corners_M22 * np.array(sizes)[detections.image_M, None]).round(2).reshape(-1, 4).tolist()
        rows = zip(
            detections.image_M.tolist(), detections.query_M.tolist(), boxes, detections.compute_scores().tolist()
        )
        instances, masks = defaultdict(list), None
        for index, (row, column, box, score) in enumerate(rows):
            if index % _MASKS_PER_BATCH == 0 and request.config.has_masks:
                part = SelectedDetections(*(field[index : index + _MASKS_PER_BATCH] for field in detections))
                lazy_arrays.add(masks := LazyArray(partial(batch.outputs.compute_masks, part)))
            instance = Instance(tuple(box), score, sizes[row], masks, index % _MASKS_PER_BATCH, windows[row])
            instances[row, column].append(instance)
        return instances

    def materialize_arrays(self, keep: int) -> None:
        """Compute the unread masks and heat maps of all but the last `keep` batches."""
        while len(self._lazy_batches) > keep:
            for array in self._lazy_batches.popleft():
                array.materialize()
