"""Dynamic int8 quantization of a graph's large matmuls, with standard ONNX operators.

A few of SigLIP's tokens and channels are hundreds of times as large as the rest, so the usual per-tensor activation
scale destroys its features. Here each token has its own scale. A Hadamard rotation of both factors, which leaves
their product unchanged, first spreads each outlier channel over its neighbors.

On a CPU with AVX2 and no VNNI, the fast kernel adds the products of two adjacent weights in 16 bits, with saturation.
The weights are therefore scaled so that each such pair sums to at most 128, which loses less than using 7 bits.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from deixis_core.quantization import MAX_INT8, MIN_MAGNITUDE, quantize_int8

# Smaller matrices, such as those that regress boxes, take too little time to justify any error.
MIN_MATRIX_ELEMENTS = 2**18
_ROTATION_SIZE = 16
_ROWS_PER_CHUNK = 4096


def quantize_graph(model: ir.Model, skip_count: int = 0) -> None:
    """Quantize the large embedding tables, and all but the first `skip_count` large matmuls, in place."""
    matmuls = [node for node in model.graph if node.op_type in ("MatMul", "Gemm") and _is_large_matrix(node.inputs[1])]
    lookups = [node for node in model.graph if node.op_type == "Gather" and _is_large_matrix(node.inputs[0])]
    for node in matmuls[skip_count:] + [node for node in lookups if node.attributes.get_int("axis", 0) == 0]:
        builder = _GraphBuilder(model.graph, node)
        builder.replace_node((_quantize_lookup if node.op_type == "Gather" else _quantize_matmul)(builder, node))
    RemoveUnusedNodesPass()(model)


def build_saturation_probe(opset: int) -> ir.Model:
    """Build a graph that outputs whether matmuls saturate on this CPU even with the bound on adjacent weights.

    The runtime's option against saturation selects slower kernels, even on a CPU that does not need it.
    """
    side, max_input = 64, 255
    result = ir.val("saturates", ir.DataType.BOOL, [])
    placeholder = ir.node("Identity", [], outputs=[result])
    graph = ir.Graph([], [result], nodes=[placeholder], opset_imports={"": opset}, name="saturates")
    add = _GraphBuilder(graph, placeholder)
    # Each column is one arrangement of two pairs with the largest sum, repeated.
    columns = [(MAX_INT8, 1, MAX_INT8, 1), (MAX_INT8, 1, 1, MAX_INT8), (1, MAX_INT8, MAX_INT8, 1), (64, 64, 64, 64)]
    factors = np.full((side, side), max_input, np.uint8), np.tile(np.array(columns, np.int8).T, (side // 4, side // 4))
    minimum = add("ReduceMin", add("MatMulInteger", *factors), keepdims=0)
    add.replace_node(add("Less", minimum, np.int32(side // 2 * max_input * (MAX_INT8 + 1))))
    return ir.Model(graph, ir_version=10)


def quantize_weights(weight_NK: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values, of which each adjacent pair sums to at most 128 in magnitude, and a scale for each row."""
    width = weight_NK.shape[1]
    pair_sums = np.add.reduceat(weight_NK, range(0, width, 2), axis=1)
    quantized, scales_N1 = quantize_int8(np.hstack([weight_NK, pair_sums]))
    return quantized[:, :width], scales_N1


class _GraphBuilder:
    """Inserts the nodes that replace `node`."""

    def __init__(self, graph: ir.Graph, node: ir.Node) -> None:
        self._graph, self._node, self._name_count = graph, node, 0

    def __call__(self, operator: str, *inputs: ir.Value | np.ndarray | np.generic, **attributes: int) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self._add_constant(np.asarray(each)) for each in inputs]
        return self.add_node(operator, values, 1, **attributes)[0]

    def add_node(self, operator: str, inputs: list[ir.Value], output_count: int, **attributes: int) -> list[ir.Value]:
        node = ir.node(operator, inputs, attributes, num_outputs=output_count, name=self._make_name())
        for output in node.outputs:
            output.name = self._make_name()
        self._graph.insert_before(self._node, node)
        return list(node.outputs)

    def replace_node(self, result: ir.Value) -> None:
        old = self._node.outputs[0]
        result.name, result.shape, result.type = old.name, old.shape, old.type
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self._graph.remove(self._node, safe=True)

    def _add_constant(self, array: np.ndarray) -> ir.Value:
        name = self._make_name()
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self._graph.register_initializer(value)
        return value

    def _make_name(self) -> str:
        self._name_count += 1
        return f"{self._node.outputs[0].name}.int8.{self._name_count}"


def _is_large_matrix(value: ir.Value | None) -> bool:
    if value is None or (tensor := value.const_value) is None:
        return False
    return tensor.dtype.is_floating_point() and len(tensor.shape) == 2 and tensor.size >= MIN_MATRIX_ELEMENTS


def _quantize_matmul(add: _GraphBuilder, node: ir.Node) -> ir.Value:
    x, weight, *bias = (each for each in node.inputs if each is not None)
    settings = node.attributes
    assert (settings.get_int("transA", 0), settings.get_float("alpha", 1), settings.get_float("beta", 1)) == (0, 1, 1)
    weight_NK = _get_array(weight) if settings.get_int("transB", 0) else _get_array(weight).T
    rotation = _make_hadamard_matrix(int(np.gcd(weight_NK.shape[1], _ROTATION_SIZE)))
    quantized_NK, scales_N1 = quantize_weights(
        (weight_NK.reshape(-1, len(rotation)) @ rotation).reshape(weight_NK.shape)
    )

    rotated = add("MatMul", add("Reshape", x, np.array([-1, len(rotation)])), rotation)
    rotated = add("Reshape", rotated, add("Shape", x), allowzero=1)
    maximum, minimum = (add(operator, rotated, np.array([-1])) for operator in ("ReduceMax", "ReduceMin"))
    token_scales = add("Max", maximum, add("Neg", minimum), np.float32(MIN_MAGNITUDE))
    # The runtime fuses these four operators and the multiplication of the scales.
    quantized, scale, zero_point = add.add_node("DynamicQuantizeLinear", [add("Div", rotated, token_scales)], 3)
    sums = add("MatMulInteger", quantized, np.ascontiguousarray(quantized_NK.T), zero_point)
    result = add("Mul", add("Cast", sums, to=ir.DataType.FLOAT), add("Mul", scale, scales_N1[:, 0]))
    result = add("Mul", result, token_scales)
    return add("Add", result, bias[0]) if bias else result


def _quantize_lookup(add: _GraphBuilder, node: ir.Node) -> ir.Value:
    table, indices = (each for each in node.inputs if each is not None)
    assert table.dtype is not None
    rows = _get_array(table)
    chunks = [quantize_int8(rows[start : start + _ROWS_PER_CHUNK]) for start in range(0, len(rows), _ROWS_PER_CHUNK)]
    quantized, scales = (add("Gather", np.concatenate(each), indices) for each in zip(*chunks))
    return add("Cast", add("Mul", add("Cast", quantized, to=ir.DataType.FLOAT), scales), to=table.dtype)


def _get_array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _make_hadamard_matrix(size: int) -> np.ndarray:
    """Return an orthonormal Hadamard matrix. `size` is a power of two."""
    matrix = np.ones((1, 1), dtype=np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / size**0.5
