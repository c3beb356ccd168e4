"""Attention on (B, T, H, d) batches, dispatched to the fastest kernel for the device, dtype and size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.device import is_exporting
from deixis_core.nn.layers.linear import USES_ONEDNN, compute_onednn_matmul

# The unfused kernel stores its scores for the backward pass, so one of these limits must hold.
_MAX_UNFUSED_SCORES_PER_HEAD, _MAX_UNFUSED_SCORES = 640**2, 2**24
_MIN_PER_HEAD_LENGTH = 160
_QUERY_CHUNK_SIZE = 800
# Fused GPU kernels need a head width that is a multiple of this.
_HEAD_ALIGNMENT = 8


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks_H: Tensor | None) -> Tensor:
    """Attend with (B, T, H, d) inputs. `bias` is an additive mask that broadcasts to (B, H, queries, keys)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    bias = None if bias is None else bias.to(q.dtype)
    if is_exporting():
        kernel = _run_fused_kernel if sinks_H is None else _run_unfused_kernel
    elif not q.is_cpu or torch.compiler.is_compiling():
        kernel = _run_fused_kernel
    elif q.dtype == torch.bfloat16 and _has_few_scores(q, k):
        kernel = _run_unfused_kernel
    elif USES_ONEDNN and bias is None and q.shape[2] >= _MIN_PER_HEAD_LENGTH and not torch.is_grad_enabled():
        kernel = _run_per_head_kernel
    elif sinks_H is not None and not (bias is not None and bias.requires_grad):
        kernel = _CpuSinkAttention.apply
    else:
        kernel = _run_fused_kernel
    return kernel(q, k, v, bias, sinks_H).transpose(1, 2)


def _has_few_scores(q: Tensor, k: Tensor) -> bool:
    per_head = q.shape[2] * k.shape[2]
    return per_head <= _MAX_UNFUSED_SCORES_PER_HEAD or q.shape[0] * q.shape[1] * per_head <= _MAX_UNFUSED_SCORES


def _run_fused_kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks_H: Tensor | None) -> Tensor:
    if sinks_H is None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
    # The sink is one more key with a zero value. Its logit comes from an extra channel, in which every query has 1
    # and only that key is nonzero. A bias column would need a gradient, which rules out flash attention.
    key_count, width = k.shape[2:]
    sink_key = F.pad((sinks_H * width**0.5).to(k.dtype)[:, None, None], (width, _HEAD_ALIGNMENT - 1))
    q = F.pad(q, (0, _HEAD_ALIGNMENT), value=1)
    k = torch.cat([F.pad(k, (0, _HEAD_ALIGNMENT)), sink_key.expand(k.shape[0], -1, -1, -1)], dim=2)
    v = F.pad(v, (0, _HEAD_ALIGNMENT, 0, 1))
    bias = None if bias is None else F.pad(bias.expand(-1, -1, -1, key_count), (0, 1))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=width**-0.5)[..., :width]


def _run_unfused_kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks_H: Tensor | None) -> Tensor:
    """In bfloat16 on a CPU, this is 2 to 10 times as fast as the fused kernel."""
    scores = (q.contiguous() * q.shape[-1] ** -0.5) @ k.contiguous().mT
    if bias is not None:
        scores += bias
    if sinks_H is None:
        return scores.softmax(-1) @ v.contiguous()
    sinks = sinks_H.to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1] @ v.contiguous()


def _run_per_head_kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks_H: Tensor | None) -> Tensor:
    """Up to twice as fast as the fused CPU kernel, which uses MKL. The sink is a zero key with a bias."""
    key_count = k.shape[2]
    padded_count = key_count + 1 + -(key_count + 1) % 16
    k_padded, v_padded = (x.new_empty(*x.shape[:2], padded_count, x.shape[3]) for x in (k, v))
    torch.mul(k, q.shape[-1] ** -0.5, out=k_padded[:, :, :key_count])
    v_padded[:, :, :key_count] = v
    k_padded[:, :, key_count:] = v_padded[:, :, key_count:] = 0
    bias_HN = F.pad(q.new_zeros(q.shape[1], key_count), (0, padded_count - key_count), value=-torch.inf)
    if sinks_H is not None:
        bias_HN[:, key_count] = sinks_H
    output = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
    for q_chunk, output_chunk in zip(q.split(_QUERY_CHUNK_SIZE, 2), output.split(_QUERY_CHUNK_SIZE, 2)):
        for image in zip(q_chunk, k_padded, v_padded, output_chunk):
            for q_Nd, k_Nd, v_Nd, output_Nd, bias_N in zip(*image, bias_HN):
                output_Nd.copy_(compute_onednn_matmul(compute_onednn_matmul(q_Nd, k_Nd, bias_N).softmax(-1), v_Nd.T))
    return output


class _CpuSinkAttention(torch.autograd.Function):
    """A sink only enlarges the softmax denominator, so torch's backward is exact given the enlarged log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks_H: Tensor) -> Tensor:
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
        key_weight = torch.sigmoid(lse - sinks_H[:, None])
        output.mul_(key_weight[..., None])
        lse.copy_(torch.logaddexp(lse, sinks_H[:, None]))
        ctx.save_for_backward(q, k, v, bias, output, lse, key_weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, bias, output, lse, key_weight = ctx.saved_tensors
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        grad_sinks_H = ((grad * output).sum(-1, dtype=key_weight.dtype) * (key_weight - 1)).sum((0, 2))
        return *backward(grad, q, k, v, output, lse, 0.0, False, attn_mask=bias), None, grad_sinks_H
