"""Linear layers that use oneDNN on CPUs where it is faster than torch's default matmul."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.device import get_compute_dtype, get_fast_dtype

# Below this many multiply-adds, building a oneDNN kernel for a shape costs more than it saves.
_MIN_ONEDNN_MACS = 20_000_000
_MIN_ONEDNN_MACS_REPEATED_SHAPE = 4_000_000
_MIN_PREPACKED_ELEMENTS = 2**16
_TYPICAL_ROW_COUNT = 256
_MIN_STREAMED_ELEMENTS, _FEW_ROWS = 2**19, range(4, 33)
HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# torch's default, MKL, does not use AVX-512 on AMD CPUs and is then half as fast. With AVX2 only, MKL is faster.
USES_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


class Linear(nn.Linear):
    """`nn.Linear` with a zero bias and normal weights of deviation `std`, by default `inputs ** -0.5`."""

    def __init__(self, inputs: int, outputs: int, *, std: float | None = None, bias: bool = True) -> None:
        self._std = inputs**-0.5 if std is None else std
        super().__init__(inputs, outputs, bias=bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.normal_(std=self._std) if self._std else self.weight.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class FrozenLinear(nn.Module):
    """A bfloat16 CPU layer with weights prepacked for oneDNN: 20% faster, or 50% with a fused GELU."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight.detach().bfloat16()
        self.bias = None if layer.bias is None else layer.bias.detach().bfloat16()
        self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROW_COUNT)

    def forward(self, x: Tensor, gelu: str | None = None) -> Tensor:
        return compute_onednn_matmul(x.bfloat16(), self._packed_weight, self.bias, gelu)


def make_mlp(inputs: int, width: int, *extra_layers: nn.Module) -> nn.Sequential:
    """Build Linear, GELU, Linear with `width` hidden and output channels, followed by `extra_layers`."""
    return nn.Sequential(Linear(inputs, width), nn.GELU(), Linear(width, width), *extra_layers)


def cast_linear_layers[ModuleT: nn.Module](module: ModuleT, dtype: torch.dtype) -> ModuleT:
    """Return a frozen copy whose linear layers hold `dtype`, so that autocast need not cast them in each call.

    It shares all other parameters with `module`. Norms, positions and the residual stream stay in float32.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    to_cast = {weight for layer in layers for weight in layer.parameters()}
    replacements: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach().to(dtype if weight in to_cast else weight.dtype), requires_grad=False)
        for weight in module.parameters()
    }
    if HAS_ONEDNN and dtype == torch.bfloat16 == get_fast_dtype(torch.device("cpu")):
        large = (layer for layer in layers if layer.weight.is_cpu and layer.weight.numel() >= _MIN_PREPACKED_ELEMENTS)
        replacements |= {id(layer): FrozenLinear(layer) for layer in large if isinstance(layer, Linear)}
    return copy.deepcopy(module, replacements).eval()


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, through oneDNN if it is a large float32 CPU matmul."""
    if _has_few_rows(x, weight):
        # With swapped operands, only the few rows are repacked, not the weights. With AVX2, that is a sixth faster.
        output = compute_onednn_matmul(weight, x.flatten(0, -2).contiguous()).T.contiguous()
        return (output if bias is None else output.add_(bias)).unflatten(0, x.shape[:-1])
    if _should_use_onednn(x, weight):
        return _OneDnnLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)


def apply_linear_gelu(layer: nn.Module, x: Tensor, approximation: str) -> Tensor:
    """Compute `F.gelu(layer(x), approximate=approximation)`, as one fused kernel if no gradient is needed."""
    if isinstance(layer, FrozenLinear):
        return layer(x, approximation)
    # LoRA replaces the layer with a wrapper, which is not a `Linear`.
    if isinstance(layer, Linear) and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        if _should_use_onednn(x, layer.weight):
            return compute_onednn_matmul(x, layer.weight, layer.bias, approximation)
        # cuBLASLt's GELU epilogue is the tanh approximation, and autocast does not cover this operator.
        if x.is_cuda and approximation == "tanh" and layer.bias is not None:
            bias, rows, weight = (
                each.to(get_compute_dtype(x)) for each in (layer.bias, x.flatten(0, -2), layer.weight)
            )
            return torch._addmm_activation(bias, rows, weight.T, use_gelu=True).unflatten(0, x.shape[:-1])
    return F.gelu(layer(x), approximate=approximation)


def compute_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with the faster library, for repeated shapes that need no gradient."""
    is_large = _is_large_cpu_matmul(x, weight, _MIN_ONEDNN_MACS_REPEATED_SHAPE)
    return (compute_onednn_matmul if is_large else F.linear)(x, weight, bias)


def compute_onednn_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN, without a gradient. `gelu` is the approximation of a GELU to fuse."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if gelu else "none", [], gelu or "")


def _has_few_rows(x: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not (HAS_ONEDNN and x.is_cpu) or USES_ONEDNN:
        return False
    is_float32 = x.dtype == weight.dtype == get_compute_dtype(x) == torch.float32
    return is_float32 and weight.numel() >= _MIN_STREAMED_ELEMENTS and x.shape[:-1].numel() in _FEW_ROWS


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    is_eligible = not torch.compiler.is_compiling() and _is_large_cpu_matmul(x, weight, _MIN_ONEDNN_MACS)
    return is_eligible and get_compute_dtype(x) == torch.float32


def _is_large_cpu_matmul(x: Tensor, weight: Tensor, min_macs: int) -> bool:
    return USES_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= min_macs


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return compute_onednn_matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad_x = compute_onednn_matmul(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = compute_onednn_matmul(grad.T, x.T) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None
