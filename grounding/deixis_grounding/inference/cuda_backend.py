"""Runs a frozen model as CUDA graphs. Otherwise, launching its kernels takes longer than running them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.cuda_graphs import CudaGraphRunner
from deixis_core.nn.layers.linear import cast_linear_layers
from deixis_grounding.inference.torch_backend import TorchBackend
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.modeling.outputs import Candidates, EncodedImages
from deixis_vlm.text_encoders import PAD_ID, SiglipTextEncoder
from deixis_vlm.text_features import TextFeatures

_MAX_GRAPHS = 32
_MIN_TOKENS, _MIN_TOKENS_PER_QUERY = 16, 4
# With more texts or masks than this, the kernels take longer than their launches.
_MAX_CAPTURED_ROWS = 16


class CudaGraphBackend(TorchBackend):
    """Pads images, queries and tokens to powers of two, so that a few graphs serve all calls.

    It runs a copy of `model` whose matrices are already in `dtype`, so later changes to the weights do not reach it.
    If a capture fails, that step runs eagerly.
    """

    def __init__(self, model: GroundingModel, dtype: torch.dtype) -> None:
        super().__init__(cast_linear_layers(model, dtype), dtype)
        self.runners: list[CudaGraphRunner] = []
        self._encode = self._make_runner(super().run_image_encoder)
        self._decode = self._make_runner(super()._run_decoder)
        # The copy is private, so its modules' methods can be replaced.
        text = self.model.vlm.text
        if isinstance(text, SiglipTextEncoder):
            text.forward = partial(_encode_texts, text, self._make_runner(text.forward))  # type: ignore[method-assign]
        for head_set in self.model.head_sets.values():
            forward = head_set.mask_head.forward
            head_set.mask_head.forward = partial(_predict_masks, forward, self._make_runner(forward))

    def _make_runner(self, function: Callable[..., Any]) -> CudaGraphRunner:
        self.runners.append(CudaGraphRunner(function, self.device, max_graphs=_MAX_GRAPHS))
        return self.runners[-1]

    def _upload_pixels(self, pixels: Sequence[np.ndarray]) -> Tensor:
        patch_count = pixels[0].shape[0] * pixels[0].shape[1] // self.model.config.vlm.encoder.patch_size**2
        batch_size = min(_round_up(len(pixels)), self.max_patches // patch_count)
        return super()._upload_pixels([*pixels, *[pixels[0]] * (batch_size - len(pixels))])

    def run_image_encoder(self, pixel_values: Tensor, *head_sets: str) -> dict[str, EncodedImages]:
        return self._encode(pixel_values, *head_sets)

    def _run_decoder(self, encoded: EncodedImages, text: TextFeatures, is_literal_BQ: Tensor, name: str) -> Candidates:
        query_count = _round_up(is_literal_BQ.shape[1])
        token_count = _round_up(max(text.states_BTC.shape[1], _MIN_TOKENS_PER_QUERY * query_count, _MIN_TOKENS))
        states_BTC, lengths_BQ, embeddings_BQE = text
        padded = TextFeatures(
            _pad_rows(states_BTC, token_count),
            _pad_rows(lengths_BQ, query_count),
            None if embeddings_BQE is None else _pad_rows(embeddings_BQE, query_count),
        )
        # Every input is copied to the graph's buffers, so the large ones that the decoder does not read are left out.
        features = encoded.features._replace(patches={}, embeddings_BNE=None)
        return self._decode(encoded._replace(features=features), padded, _pad_rows(is_literal_BQ, query_count), name)


def _encode_texts(encoder: SiglipTextEncoder, runner: CudaGraphRunner, ids_QL: Tensor) -> tuple[Tensor, Tensor]:
    (count, width), length = ids_QL.shape, encoder.tower.config.length
    if count > _MAX_CAPTURED_ROWS:
        return SiglipTextEncoder.forward(encoder, ids_QL)
    states_QLC, embeddings_QE = runner(F.pad(ids_QL, (0, length - width, 0, _round_up(count) - count), value=PAD_ID))
    if runner.graphs:
        # New texts keep coming, so the tokenizer's start-up time now matters less than its speed.
        encoder.load_tokenizer()
    return states_QLC[:count, :width], embeddings_QE[:count]


def _predict_masks(forward: Callable[..., Tensor], runner: CudaGraphRunner, *inputs: Tensor) -> Tensor:
    pixel_values, features_BYXC, states_BSC, boxes_BS4 = inputs
    batch_size, count = states_BSC.shape[:2]
    if batch_size > 1 or count > _MAX_CAPTURED_ROWS:
        return forward(*inputs)
    padded = (_pad_rows(tensor, _round_up(count)) for tensor in (states_BSC, boxes_BS4))
    return runner(pixel_values, features_BYXC, *padded)[:, :count]


def _round_up(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _pad_rows(tensor: Tensor, size: int) -> Tensor:
    """Pad dimension 1 to `size` with zeros."""
    missing = size - tensor.shape[1]
    return F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, missing)) if missing else tensor
