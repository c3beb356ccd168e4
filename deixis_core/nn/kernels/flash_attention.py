"""Variable-length flash attention with attention sinks."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from deixis_core.device import is_ampere_or_newer
from deixis_core.nn.ragged import Ragged

_MAX_HEAD_WIDTH = 256


def is_supported(q: Tensor) -> bool:
    """Whether the flash kernel accepts the device, dtype and head width of the queries."""
    return q.dtype in (torch.bfloat16, torch.float16) and q.shape[-1] <= _MAX_HEAD_WIDTH and _has_kernel(q.device)


@cache
def _has_kernel(device: torch.device) -> bool:
    return is_ampere_or_newer(device) and torch.backends.cuda.is_flash_attention_available()


def compute_attention(q: Tensor, k: Tensor, v: Tensor, sinks_H: Tensor | None, segments: Ragged) -> Tensor:
    """Attend within each of the `segments` of packed (T, H, d) inputs."""
    if torch.is_grad_enabled():
        return _FlashAttention.apply(q, k, v, sinks_H, segments)
    # Inference is bound by kernel launches, and this path has fewer.
    output, lse_HT, _ = run_forward_kernel(q, k, v, segments)
    return output if sinks_H is None else output.mul_((lse_HT.T - sinks_H).sigmoid_().unsqueeze_(2))


class _FlashAttention(torch.autograd.Function):
    """A sink only enlarges the softmax denominator, so torch's backward is exact given the enlarged log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks_H: Tensor | None, segments: Ragged) -> Tensor:
        output, lse_HT, ctx.state = run_forward_kernel(q, k, v, segments)
        if sinks_H is not None:
            output.mul_((lse_HT - sinks_H[:, None]).sigmoid().T.contiguous()[..., None])
            lse_HT = torch.logaddexp(lse_HT, sinks_H.float()[:, None])
        ctx.save_for_backward(q, k, v, sinks_H, output, lse_HT)
        ctx.segments = segments
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, sinks_H, output, lse_HT = ctx.saved_tensors
        grad_sinks = None
        if sinks_H is not None:
            grad_sinks = -((grad * output).sum(-1, dtype=torch.float32).T * (sinks_H[:, None] - lse_HT).exp()).sum(1)
        return *run_backward_kernel(grad, q, k, v, output, lse_HT, ctx.segments, ctx.state), grad_sinks, None


# torch's `varlen_attn` calls the same two operators, but its backward does not accept a modified log-sum-exp.
def run_forward_kernel(q: Tensor, k: Tensor, v: Tensor, segments: Ragged) -> tuple[Tensor, Tensor, Any]:
    """Return the output, the (H, T) log-sum-exp, and the state that the backward kernel needs."""
    output, lse_HT, *state, _ = torch.ops.aten._flash_attention_forward(q, k, v, *_get_options(segments), False)
    return output, lse_HT, state


def run_backward_kernel(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse_HT: Tensor, segments: Ragged, state: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`."""
    return torch.ops.aten._flash_attention_backward(grad, q, k, v, output, lse_HT, *_get_options(segments), *state)


def _get_options(segments: Ragged) -> tuple[Any, ...]:
    """Return the offsets and maximum lengths of the queries and keys, the dropout rate, and `is_causal`."""
    return segments.offsets, segments.offsets, segments.max_length, segments.max_length, 0.0, False
