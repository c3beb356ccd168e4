"""Attention patterns: which keys each query attends to, for dense batches and for packed sequences."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from deixis_core.nn.kernels import batched_attention, flash_attention
from deixis_core.nn.ragged import Ragged

# Finite in float16, so that a fully masked query gives no NaN in any kernel.
_MASKED_BIAS = -1e4


class AttentionPattern(ABC):
    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks_H: Tensor | None) -> Tensor:
        """Return the attention output in the shape of `q`.

        `q`, `k` and `v` are (T, H, d) for a packed pattern and (B, T, H, d) for a dense one. `sinks_H` holds one
        extra softmax logit per head, whose value vector is zero.
        """


class DenseAttention(AttentionPattern):
    """Attention within each row of a (B, T, H, d) batch. It is static in shape, graph-capturable and exportable."""

    def __init__(self, mask: Tensor | None = None) -> None:
        """`mask` is boolean (True attends) or additive, and broadcasts to (B, H, queries, keys).

        The output of a query whose keys are all False is finite and meaningless.
        """
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, _MASKED_BIAS)
        self.bias = None if mask is None else mask[(None,) * (4 - mask.dim())]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks_H: Tensor | None) -> Tensor:
        return batched_attention.compute_attention(q, k, v, self.bias, sinks_H)


class SegmentAttention(AttentionPattern):
    """Block-diagonal attention: each segment of a pack attends only to itself."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.segments = Ragged(lengths, device)
        self._batch_shapes = [(len(list(run)), length) for length, run in groupby(lengths)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks_H: Tensor | None) -> Tensor:
        if flash_attention.is_supported(q):
            return flash_attention.compute_attention(q, k, v, sinks_H, self.segments)
        sizes = [count * length for count, length in self._batch_shapes]
        # In an exported graph, even a split into one part is a copy.
        runs = (x.split(sizes) if len(sizes) > 1 else [x] for x in (q, k, v))
        outputs = []
        for shape, *qkv in zip(self._batch_shapes, *runs):
            q, k, v = (x.unflatten(0, shape) for x in qkv)
            outputs.append(batched_attention.compute_attention(q, k, v, None, sinks_H).flatten(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
