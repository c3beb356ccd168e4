"""The Triton kernels and torch.compile, as far as a CPU can check them."""

import os
import shutil
import subprocess
import sys

import pytest
import tiny
import torch

from deixis_core.nn import compilation
from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import compile_blocks
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.kernels import grouped_matmul
from deixis_core.nn.moe import Experts


def compare_triton_with_loop():
    torch.manual_seed(0)
    for token_count, expert_count, active, width, hidden in [(1, 2, 1, 8, 8), (90, 5, 3, 72, 40)]:
        scores = torch.rand(token_count, expert_count) - (torch.arange(expert_count) == 1).float()
        routes = grouped_matmul.Routes.from_topk(scores.topk(active).indices, expert_count)
        shapes = [(token_count, width), (expert_count, hidden, width), (expert_count, width, hidden)]
        inputs, output_grad = [torch.randn(shape, requires_grad=True) for shape in shapes], torch.randn(shapes[0])
        results = []
        for uses_triton in (False, True):
            grouped_matmul.has_triton_kernels = lambda _, result=uses_triton: result
            rows = grouped_matmul.apply_up_projection(*inputs[:2], routes)
            output = grouped_matmul.apply_down_projection(rows, inputs[2], routes)
            results.append([output, *torch.autograd.grad(output, inputs, output_grad)])
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_interpreted_triton_kernels_match_loop():
    pytest.importorskip("triton", "3.7", "earlier interpreters fail on loops with current NumPy")
    # The interpreter is selected when the kernels are defined, so it needs its own process.
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


@pytest.mark.parametrize("compiler", [None, "/usr/bin/gcc"])
def test_triton_is_disabled_without_c_compiler(compiler, monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        patch.setattr("importlib.util.find_spec", lambda _: object())
        patch.setattr("sysconfig.get_path", lambda *_: tmp_path)
        patch.setattr(shutil, "which", lambda _: compiler)
        uses_triton = grouped_matmul.has_triton_kernels.__wrapped__(torch.device("cuda"))
    assert uses_triton == (compiler is not None)


def encode_packs(encoder):
    packs = [tiny.make_image_pack(grids) for grids in ([(2, 3)], [(4, 4), (1, 2)], [(3, 3)] * 5)]
    return [encoder(encoder.make_layout(pack)) for pack in packs]


def encode_batches(encoder):
    outputs = []
    for batch_size, grid in ((3, (2, 3)), (3, (4, 4)), (5, (3, 3))):
        pixels = torch.arange(batch_size * 48 * grid[0] * grid[1]).view(batch_size, 3, 4 * grid[0], -1) % 251
        x = encoder.embed_batch(pixels.byte())
        for block in encoder.blocks:
            x, _ = block(x, DenseAttention(), encoder.get_rope(grid))
        outputs.append(encoder.norm(x).flatten(0, 1))
    return outputs


@pytest.mark.parametrize("encode", [encode_packs, encode_batches])
def test_block_compiles_into_two_graphs_for_all_layers_and_sizes(encode, monkeypatch):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compute_results():
        outputs = encode(encoder)
        return outputs, torch.autograd.grad(torch.cat(outputs).sin().sum(), list(encoder.parameters()))

    torch.compiler.reset()
    compilation.compile_function.cache_clear()
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **keys: original(f, backend=record_graph, fullgraph=True, **keys))
    overrides = {}
    if encode is encode_batches:
        overrides = {"norm": "layer", "dense_width": 24, "activation": "gelu"}
        monkeypatch.setattr(Experts, "_run_grouped", Experts._run_dense)
    encoder = tiny.perturb_weights(Encoder(tiny.make_encoder_config(**overrides)))
    expected = compute_results()
    compile_blocks(encoder)
    torch.testing.assert_close(compute_results(), expected, atol=1e-4, rtol=1e-4)
    compilation.compile_function.cache_clear()
    assert len(graphs) == 2


if __name__ == "__main__":
    compare_triton_with_loop()
