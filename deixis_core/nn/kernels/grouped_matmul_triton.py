"""Triton kernels for the grouped matmuls. They run on an A100, and never copy the experts' row counts to the host.

On an A100, torch's `grouped_mm` is a loop, and both it and liger's fused MoE synchronize in every layer.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# The large tiles need an A100's shared memory per multiprocessor. Consumer GPUs have 100 KB.
_LARGE_TILE_BYTES = 160_000


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@cache
def _select_tiling(stages: int, device: torch.device, dtype: torch.dtype, columns: int) -> Tiling:
    if dtype == torch.float32 or device.type != "cuda":
        return Tiling(64, 64, 32, 4, 2)
    shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    if columns % 256 == 0 and shared_bytes >= _LARGE_TILE_BYTES:
        return Tiling(128, 256, 64, 8, stages)
    return Tiling(128, 128, 64, 4, stages)


def compute_grouped_linear(x: Tensor, weights: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
    """Compute `apply_up_projection` or `apply_down_projection` for a contiguous `x` and (E, N, K) `weights`."""
    experts, width, depth = weights.shape
    output, tiling = x.new_empty(len(slots), width), _select_tiling(3, x.device, x.dtype, width)
    # Each expert may end in a partial tile. Programs beyond the last tile return immediately.
    programs = (len(slots) // tiling.rows + experts) * triton.cdiv(width, tiling.columns)
    with torch.cuda.device_of(x):
        _run_linear_tile[(programs,)](
            *(x, weights, output, slots, ends, *weights.stride()),
            *(experts, triton.next_power_of_2(experts), width, depth, active, is_up, *tiling[:3]),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return output if is_up else output.view(-1, active, width).sum(1, dtype=output.dtype)


def compute_weight_gradient(grad: Tensor, x: Tensor, slots: Tensor, ends: Tensor, active: int, is_up: bool) -> Tensor:
    """Return the float32 (E, N, K) gradient of the weights of `compute_grouped_linear`."""
    height, width = grad.shape[1], x.shape[1]
    output = x.new_empty(len(ends), height, width, dtype=torch.float32)
    # The kernel loads indices and then rows, so each prefetched step takes two pipeline stages.
    tiling = _select_tiling(5, x.device, x.dtype, width)
    tiles = triton.cdiv(height, tiling.rows) * triton.cdiv(width, tiling.columns)
    with torch.cuda.device_of(x):
        _run_weight_grad_tile[(tiles, len(ends))](
            *(grad, x, output, slots, ends, height, width, active, is_up, *tiling[:3]),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return output


@triton.jit
def _run_linear_tile(  # type: ignore[no-untyped-def]
    x, weights, output, slots, ends, expert_stride, column_stride, depth_stride,  # noqa: ANN001
    EXPERTS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, ACTIVE: tl.constexpr,
    IS_UP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles = tl.cdiv(WIDTH, COLUMNS)
    tile, lane = tl.program_id(0) // column_tiles, tl.arange(0, LANES)
    end_E = tl.load(ends + lane, mask=lane < EXPERTS, other=0)
    start_E = tl.load(ends + lane - 1, mask=(lane > 0) & (lane < EXPERTS), other=0)
    tiles_E = tl.cdiv(end_E - start_E, ROWS)
    tile_ends_E = tl.cumsum(tiles_E, 0)
    expert = tl.sum((tile_ends_E <= tile).to(tl.int32))
    if expert < EXPERTS:
        first_row = tl.sum(tl.where(lane == expert, start_E + (tile - tile_ends_E + tiles_E) * ROWS, 0))
        row = first_row + tl.arange(0, ROWS)
        is_valid = row < tl.sum(tl.where(lane == expert, end_E, 0))
        row = tl.where(is_valid, row, first_row)
        slot = tl.load(slots + row)
        source = slot // ACTIVE if IS_UP else row
        target = row if IS_UP else slot
        column, step = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)
        left = x + source[:, None] * DEPTH + step[None, :]
        right = weights + expert.to(tl.int64) * expert_stride + step[:, None] * depth_stride
        right += column[None, :] * column_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, DEPTH, STEP):
            in_bounds = step < DEPTH - offset
            a = tl.load(left, mask=in_bounds[None, :], other=0.0)
            b = tl.load(right, mask=in_bounds[:, None] & (column < WIDTH)[None, :], other=0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            left += STEP
            right += STEP * depth_stride
        pointers = output + target[:, None] * WIDTH + column[None, :]
        tl.store(pointers, total.to(output.dtype.element_ty), mask=is_valid[:, None] & (column < WIDTH)[None, :])


@triton.jit
def _run_weight_grad_tile(  # type: ignore[no-untyped-def]
    grad, x, output, slots, ends,  # noqa: ANN001
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ACTIVE: tl.constexpr, IS_UP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    expert, column_tiles = tl.program_id(1), tl.cdiv(WIDTH, COLUMNS)
    grad_column = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0).to(tl.int32), tl.load(ends + expert).to(tl.int32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(start, end, STEP):
        row = first_row + tl.arange(0, STEP)
        is_valid = row < end
        token = (tl.load(slots + row, mask=is_valid, other=0).to(tl.int32) // ACTIVE).to(tl.int64)
        grad_row = row.to(tl.int64) if IS_UP else token
        x_row = token if IS_UP else row.to(tl.int64)
        left, right = (
            grad + grad_row[:, None] * HEIGHT + grad_column[None, :],
            x + x_row[:, None] * WIDTH + column[None, :],
        )
        a = tl.load(left, mask=is_valid[:, None] & (grad_column < HEIGHT)[None, :], other=0.0)
        b = tl.load(right, mask=is_valid[:, None] & (column < WIDTH)[None, :], other=0.0)
        total = tl.dot(tl.trans(a), b, total, input_precision="ieee")
    pointers = output + expert.to(tl.int64) * (HEIGHT * WIDTH) + grad_column[:, None] * WIDTH + column[None, :]
    tl.store(pointers, total, mask=(grad_column < HEIGHT)[:, None] & (column < WIDTH)[None, :])
