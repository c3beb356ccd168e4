"""Grouped matmuls, which multiply each token by the weights of its own experts.

A slot is one (token, choice) pair, numbered `token * active + choice`. Rows are the slots sorted by expert.
"""

import importlib.util
import math
import os
import shutil
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deixis_core.device import is_ampere_or_newer, is_exporting
from deixis_core.nn.layers.linear import USES_ONEDNN, compute_matmul


class Routes(NamedTuple):
    slots_R: Tensor
    """The slot of each row."""
    ends_E: Tensor
    """The exclusive end of each expert's rows."""
    active: int

    @classmethod
    def from_topk(cls, indices_Tk: Tensor, expert_count: int) -> "Routes":
        """Sort the slots by expert, given each token's expert indices."""
        indices_R, active = indices_Tk.flatten(), indices_Tk.shape[1]
        experts_E = torch.arange(expert_count, device=indices_R.device)
        if is_exporting():
            # ONNX has no searchsorted and no stable sort.
            return cls(indices_R.float().argsort(), (indices_R <= experts_E[:, None]).sum(1), active)
        # A radix sort makes one pass per key byte, so int16 keys are faster.
        sorted_R, slots_R = indices_R.short().sort(stable=True)
        return cls(slots_R, torch.searchsorted(sorted_R, experts_E.short(), right=True), active)


def apply_up_projection(x_TK: Tensor, weights_ENK: Tensor, routes: Routes) -> Tensor:
    """Return (R, N): each slot's token multiplied by its expert's weights."""
    return _GroupedLinear.apply(x_TK, weights_ENK, *routes, True)


def apply_down_projection(rows_RK: Tensor, weights_ENK: Tensor, routes: Routes) -> Tensor:
    """Return (T, N): each row multiplied by its expert's weights, summed per token."""
    return _GroupedLinear.apply(rows_RK, weights_ENK, *routes, False)


class _GroupedLinear(torch.autograd.Function):
    """The up and down projections are each other's input gradient, so no pass needs nondeterministic atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
        weights = weights.to(x.dtype)
        ctx.save_for_backward(x, weights, slots, ends)
        ctx.active, ctx.is_up = active, is_up
        linear = _linear_op if torch.compiler.is_compiling() else _compute_linear
        return linear(x, weights, slots, ends, active, is_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weights, slots, ends = ctx.saved_tensors
        linear = _linear_op if torch.compiler.is_compiling() else _compute_linear
        weight_grad = _weight_grad_op if torch.compiler.is_compiling() else _compute_weight_grad
        grad_x = linear(grad, weights.mT, slots, ends, ctx.active, not ctx.is_up) if ctx.needs_input_grad[0] else None
        grad_weights = weight_grad(grad, x, slots, ends, ctx.active, ctx.is_up) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weights, None, None, None, None


def _compute_linear(x: Tensor, weights: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
    if has_triton_kernels(x.device):
        from deixis_core.nn.kernels.grouped_matmul_triton import compute_grouped_linear

        return compute_grouped_linear(x.contiguous(), weights, slots, ends, active, is_up)
    tokens_R, width = slots // active, weights.shape[1]
    output = x.new_empty(len(slots), width) if is_up else x.new_zeros(len(slots) // active, width)
    for expert, window, valid in _iter_row_windows(ends, x.dtype):
        if is_up:
            output[window][valid] = compute_matmul(x.index_select(0, tokens_R[window]), weights[expert])[valid]
        else:
            output.index_add_(0, tokens_R[window][valid], compute_matmul(x[window], weights[expert])[valid])
    return output


def _compute_weight_grad(grad: Tensor, x: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
    if has_triton_kernels(x.device):
        from deixis_core.nn.kernels.grouped_matmul_triton import compute_weight_gradient

        return compute_weight_gradient(grad.contiguous(), x.contiguous(), slots, ends, active, is_up)
    output = x.new_zeros(len(ends), grad.shape[1], x.shape[1], dtype=torch.float32)
    tokens_R = slots // active
    for expert, window, valid in _iter_row_windows(ends, x.dtype):
        gathered = (x if is_up else grad).index_select(0, tokens_R[window])
        gathered[: valid.start] = gathered[valid.stop :] = 0
        left, right = (grad[window], gathered) if is_up else (gathered, x[window])
        output[expert] = compute_matmul(left.T, right.T)
    return output


def _iter_row_windows(ends_E: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, slice, slice]]:
    """Yield each non-empty expert, a window of rows that contains its rows, and their slice within that window.

    oneDNN builds a kernel for each new shape, which takes longer than running it, so window lengths are rounded up
    to at most eight values per doubling.
    """
    ends, uses_onednn = ends_E.tolist(), USES_ONEDNN or dtype == torch.bfloat16
    for expert, (start, end) in enumerate(zip([0, *ends], ends)):
        if row_count := end - start:
            granularity = max(16, 2 ** row_count.bit_length() // 16) if uses_onednn else 1
            length = math.ceil(row_count / granularity) * granularity
            offset = max(0, min(start, ends[-1] - length))
            yield expert, slice(offset, offset + length), slice(start - offset, end - offset)


@cache
def has_triton_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels can run. Their launchers need a C compiler and Python.h, which slim images lack."""
    if not is_ampere_or_newer(device) or importlib.util.find_spec("triton") is None:
        return False
    headers = (Path(sysconfig.get_path("include", scheme), "Python.h") for scheme in sysconfig.get_scheme_names())
    return any(map(Path.is_file, headers)) and any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang")))


# torch.compile treats these as opaque operators. Eager code bypasses them, because their first call takes a second.
_linear_op = torch.library.custom_op("deixis::grouped_linear", _compute_linear, mutates_args=())
_weight_grad_op = torch.library.custom_op("deixis::grouped_weight_grad", _compute_weight_grad, mutates_args=())


@_linear_op.register_fake
def _make_fake_output(x: Tensor, weights: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
    return x.new_empty(slots.shape[0] // (1 if is_up else active), weights.shape[1])


@_weight_grad_op.register_fake
def _make_fake_weight_grad(grad: Tensor, x: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1], dtype=torch.float32)
