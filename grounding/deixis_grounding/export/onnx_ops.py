"""ONNX translations of the operators that torch's exporter lacks or mistranslates."""

from typing import Any

import torch
from onnxscript import opset21
from torch import Tensor
from torch.overrides import TorchFunctionMode

import deixis_core.nn.kernels.grouped_matmul  # noqa: F401  # Registers deixis::grouped_linear.

OPSET = 21
# The annotations of onnxscript reject Python numbers, which the exporter turns into constants.
op: Any = opset21
_MIN_PER_HEAD_LENGTH = 160


class ExportableCalls(TorchFunctionMode):
    """Replaces calls that the exporter mistranslates."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.take_along_dim, torch.take_along_dim):
            # torch's decomposition would make the number of texts a constant.
            func = _take_along_dim
        elif func in (Tensor.clamp, torch.clamp) and args[0].is_floating_point():
            # The exporter fails if one bound is an integer and the other a float.
            args = tuple(float(each) if isinstance(each, int) else each for each in args)
        return func(*args, **kwargs or {})


def _take_along_dim(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    shape = list(torch.broadcast_shapes(x.narrow(dim, 0, 1).shape, indices.shape))
    indices, shape[dim] = indices.expand(shape), -1
    return x.expand(shape).gather(dim, indices)


def _translate_grouped_linear(x: Any, weights_ENK: Any, slots_R: Any, ends_E: Any, active: int, is_up: bool) -> Any:
    """One matmul per expert, on that expert's rows."""
    expert_count, output_width, _ = weights_ENK.shape
    rows_RK = op.Gather(x, op.Div(slots_R, active), axis=0) if is_up else x
    bounds = op.Concat([0], ends_E, axis=0)
    outputs = []
    for expert in range(expert_count):
        start, end = (op.Gather(bounds, [index], axis=0) for index in (expert, expert + 1))
        weight_KN = op.Transpose(op.Gather(weights_ENK, expert, axis=0))
        outputs.append(op.MatMul(op.Slice(rows_RK, start, end, [0]), weight_KN))
    outputs_RN = op.Concat(*outputs, axis=0)
    if is_up:
        return outputs_RN
    _, row_of_slot_R = op.TopK(slots_R, op.Shape(slots_R), largest=0)
    by_slot_RN = op.Gather(outputs_RN, row_of_slot_R, axis=0)
    if active == 1:
        return by_slot_RN
    return op.ReduceSum(op.Reshape(by_slot_RN, [-1, active, output_width]), [1], keepdims=0)


def _translate_attention(q_BHTd: Any, k_BHTd: Any, v_BHTd: Any, attn_mask: Any = None) -> Any:
    """A long sequence is processed one head at a time, so that its scores stay in the CPU cache."""
    _, head_count, length, width = q_BHTd.shape

    def attend(q: Any, k_dT: Any, v: Any) -> Any:
        scores = op.Mul(op.MatMul(q, k_dT), width**-0.5)
        return op.MatMul(op.Softmax(scores if attn_mask is None else op.Add(scores, attn_mask), axis=-1), v)

    if attn_mask is not None or length < _MIN_PER_HEAD_LENGTH:
        return attend(q_BHTd, op.Transpose(k_BHTd, perm=[0, 1, 3, 2]), v_BHTd)
    # The heads are sliced from the token-major layout, and the runtime cancels these transposes.
    qkv_BTHd = [op.Transpose(x, perm=[0, 2, 1, 3]) for x in (q_BHTd, k_BHTd, v_BHTd)]
    outputs = []
    for head in range(head_count):
        q, k, v = (op.Gather(x, head, axis=2) for x in qkv_BTHd)
        outputs.append(op.Unsqueeze(attend(q, op.Transpose(k, perm=[0, 2, 1]), v), [2]))
    return op.Transpose(op.Concat(*outputs, axis=2), perm=[0, 2, 1, 3])


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.deixis.grouped_linear.default: _translate_grouped_linear,
    torch.ops.aten.scaled_dot_product_attention.default: _translate_attention,
}
