"""Runs a `GroundingModel` for the predictor."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deixis_core.data.batching import INFERENCE_TOKENS
from deixis_core.data.images import DecodedImage
from deixis_core.device import make_autocast, move_to_device
from deixis_grounding.config import BASE_HEAD_SET, MASKED_LOGIT
from deixis_grounding.inference.backend import Backend, QueryOutputs
from deixis_grounding.inference.exemplars import score_exemplars
from deixis_grounding.inference.postprocess import SelectedDetections
from deixis_grounding.inference.prompts import Exemplar, RoutedQuery
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.modeling.outputs import Candidates, EncodedImages
from deixis_vlm.image_encoder import ImageFeatures
from deixis_vlm.text_features import TextFeatures
from deixis_vlm.text_table import TextTable

type BackboneFunction = Callable[[Tensor, str], ImageFeatures]

TEXT_TABLE_BYTES = 2**28


class TorchBackend(Backend):
    """Runs the model eagerly in eval mode, for one thread at a time. `Grounder` describes the arguments."""

    max_patches = INFERENCE_TOKENS

    def __init__(
        self,
        model: GroundingModel,
        dtype: torch.dtype,
        text_table: TextTable | None = None,
        encode_backbone: BackboneFunction | None = None,
    ) -> None:
        self.model, self.device, self.dtype, self._lock = model, model.device, dtype, threading.RLock()
        capacity_bytes = TEXT_TABLE_BYTES if model.vlm.text.IS_FROZEN else 0
        self._text_table = text_table or TextTable(model.vlm.text, self.device, dtype, capacity_bytes)
        self._encode_backbone = encode_backbone or model.encode_backbone
        if self.device.type == "cuda":
            self.max_patches, self.max_queries, self.is_asynchronous = 2 * INFERENCE_TOKENS, 128, True

    def resize_image(self, image: DecodedImage, patch_size: int) -> np.ndarray:
        if not self.is_asynchronous:
            return super().resize_image(image, patch_size)
        # On a GPU, Pillow's resize would take a third of a prediction's time. torch's is four times as fast, and
        # differs from it by at most 1 in a few pixels, which is less than the error of half precision.
        pixels_1CYX = torch.from_numpy(np.array(image.image))[None].permute(0, 3, 1, 2)
        size = [side * patch_size for side in image.grid]
        return F.interpolate(pixels_1CYX, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()

    @contextmanager
    def use_model(self) -> Iterator[None]:
        """Lock the model and put it in eval mode, without gradients. Each module gets its own mode back."""
        use_gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with self._lock, use_gpu, torch.no_grad(), make_autocast(self.device, self.dtype):
            training = [module for module in self.model.modules() if module.training] if self.model.training else []
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True

    def encode_images(self, pixels: Sequence[np.ndarray], head_sets: Sequence[str]) -> dict[str, EncodedImages]:
        with self.use_model():
            return self.run_image_encoder(self._upload_pixels(pixels), *head_sets)

    def decode_queries(
        self, encoded: EncodedImages, queries: Sequence[Sequence[RoutedQuery]], head_set: str
    ) -> "TorchOutputs":
        with self.use_model():
            # Padding images have no queries.
            queries = [*queries, *[()] * (len(encoded.pixel_values) - len(queries))]
            text = self._text_table.encode_queries([[query.text for query in row] for row in queries])
            is_literal_BQ = np.zeros(text.lengths_BQ.shape, dtype=bool)
            for is_literal_Q, row in zip(is_literal_BQ, queries):
                is_literal_Q[: len(row)] = [query.is_literal for query in row]
            candidates = self._run_decoder(encoded, text, move_to_device(is_literal_BQ, self.device), head_set)
        return TorchOutputs(self, encoded, candidates, head_set)

    def describe_boxes(self, encoded: EncodedImages, boxes_E4: np.ndarray) -> Tensor:
        with self.use_model():
            boxes_1E4 = move_to_device(boxes_E4.astype(np.float32), self.device)[None]
            return self.model.head_sets[BASE_HEAD_SET].head.describe_boxes(encoded, boxes_1E4)[0]

    def match_exemplars(
        self, encoded: EncodedImages, queries: Sequence[Sequence[RoutedQuery]], descriptors: Mapping[Exemplar, Any]
    ) -> QueryOutputs:
        head, regions = self.model.head_sets[BASE_HEAD_SET].head, encoded.head_state
        with self.use_model():
            shape = len(encoded.pixel_values), max(map(len, queries)), regions.boxes_BK4.shape[1]
            logits_BXK = torch.full(shape, MASKED_LOGIT, device=self.device)
            boxes_BXK4 = logits_BXK.new_zeros(*shape, 4)
            named = [[query for query in row if query.text] for row in queries]
            names = self.decode_queries(encoded, named, BASE_HEAD_SET).candidates if any(named) else None
            descriptors_BKD = head.describe_boxes(encoded, regions.boxes_BK4)
            for index, row in enumerate(queries):
                if names is not None and (columns := [column for column, query in enumerate(row) if query.text]):
                    logits_BXK[index, columns] = names.auxiliary.first_logits_BQK[index, : len(columns)]
                if count := len(row):
                    examples = [
                        torch.stack([x for each in query.exemplars for x in descriptors[each]]) for query in row
                    ]
                    own = tree_map_only(Tensor, itemgetter(slice(index, index + 1)), regions)
                    logits_BXK[index, :count], boxes_BXK4[index, :count] = score_exemplars(
                        head, own, descriptors_BKD[index], examples, logits_BXK[index, :count]
                    )
        return TorchOutputs(self, encoded, Candidates(logits_BXK, boxes_BXK4, None), BASE_HEAD_SET)

    def _upload_pixels(self, pixels: Sequence[np.ndarray]) -> Tensor:
        return move_to_device(np.stack(pixels), self.device).permute(0, 3, 1, 2)

    def run_image_encoder(self, pixel_values: Tensor, *head_sets: str) -> dict[str, EncodedImages]:
        encoded, features = {}, {}
        for name in head_sets:
            # All head sets without their own blocks share one pass through the backbone.
            owner = name if self.model.head_sets[name].blocks else None
            if owner not in features:
                features[owner] = self._encode_backbone(pixel_values, name)
            encoded[name] = self.model.encode_images(pixel_values, name, features[owner])
        return encoded

    def _run_decoder(self, encoded: EncodedImages, text: TextFeatures, is_literal_BQ: Tensor, name: str) -> Candidates:
        return self.model.decode_queries(encoded, text, is_literal_BQ, name)


@dataclass
class TorchOutputs(QueryOutputs):
    backend: TorchBackend
    encoded: EncodedImages
    candidates: Candidates
    head_set: str

    def __post_init__(self) -> None:
        self.xp, self.logits_BQK, self.boxes_BQK4 = torch, *(tensor.float() for tensor in self.candidates[:2])

    def compute_masks(self, detections: SelectedDetections) -> np.ndarray:
        image_M, device = detections.image_M, self.backend.device
        slot_M = np.arange(len(image_M)) - np.searchsorted(image_M, image_M)
        index_2BS = np.zeros((2, len(self.logits_BQK), slot_M.max() + 1), dtype=np.int64)
        index_2BS[:, image_M, slot_M] = detections.query_M, detections.candidate_M
        with self.backend.use_model():
            query_BS, candidate_BS = move_to_device(index_2BS, device)
            masks = self.backend.model.predict_masks(
                self.encoded, self.candidates, query_BS, candidate_BS, self.head_set
            )
            return masks[tuple(move_to_device(np.stack([image_M, slot_M]), device))].cpu().numpy()

    def compute_heat_maps(self) -> np.ndarray:
        with self.backend.use_model():
            heat_BQN = self.backend.model.head_sets[self.head_set].head.compute_heat_maps(self.encoded, self.candidates)
            return heat_BQN.float().unflatten(2, self.encoded.head_state.patches_BYXC.shape[1:3]).cpu().numpy()
