import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from deixis_grounding.export import quantization
from deixis_grounding.export.onnx_predictor import OnnxGraph


@pytest.mark.parametrize("row_count", [0, 1, 40])
def test_int8_matmul_is_accurate_despite_outliers(row_count, tmp_path):
    rng = np.random.default_rng(row_count)
    x, weight, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((row_count, 512), (640, 512), (640,)))
    x[:, 7] *= 20
    x[3:4] *= 1000
    x[5:6] = 0
    ends = [[helper.make_tensor_value_info(name, 1, ["rows", width])] for name, width in (("x", 512), ("y", 640))]
    weights = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(bias, "b")]
    graph = helper.make_graph([helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)], "matmul", *ends, weights)
    model = ir.from_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10))
    quantization.quantize_graph(model)
    ir.save(model, tmp_path / "matmul.onnx")
    ir.save(quantization.build_saturation_probe(21), tmp_path / "probe.onnx")
    actual = OnnxGraph(tmp_path / "matmul.onnx", bool(OnnxGraph(tmp_path / "probe.onnx")({})["saturates"]))({"x": x})
    expected = x.astype(np.float64) @ weight.T + bias
    assert (tmp_path / "matmul.onnx").stat().st_size < 0.3 * weight.nbytes
    assert actual["y"].shape == expected.shape
    assert (np.linalg.norm(actual["y"] - expected, axis=1) < 0.02 * np.linalg.norm(expected, axis=1)).all()


@given(st.integers(0, 1000), st.integers(1, 40))
def test_adjacent_weights_cannot_saturate_16_bit_sums(seed, width):
    weight = np.random.default_rng(seed).standard_t(3, (5, width)).astype(np.float32)
    quantized, scales = quantization.quantize_weights(weight)
    pairs = np.pad(quantized.astype(int), ((0, 0), (0, width % 2))).reshape(5, -1, 2)
    assert 255 * max(pairs.clip(min=0).sum(2).max(), -pairs.clip(max=0).sum(2).min()) < 2**15
    assert (np.abs(quantized * scales - weight) <= np.abs(weight).max(1, keepdims=True) / 126).all()
