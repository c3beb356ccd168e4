import contextlib

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deixis_core.data.packing import ImagePack
from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import Block
from deixis_core.nn.config import EncoderConfig
from deixis_core.nn.encoder import Encoder, get_resize_matrix
from deixis_core.nn.rope import RotaryEmbedding

GRID = st.tuples(st.integers(1, 4), st.integers(1, 4))
VARIANTS = [
    {"pixel_mean": (0.1, 0.5, 0.7), "pixel_std": (0.2, 0.3, 0.9)},
    {"positions": "axial", "norm": "rms_weightless", "dense_width": 24, "experts": None},
    {"positions": "learned", "norm": "layer", "bias": True, "sinks": False, "dense_width": 24, "activation": "gelu"},
]


class DenseEncoder(Encoder):
    def forward(self, pixel_values):
        x, rope = self.embed_batch(pixel_values), self.get_rope(tuple(side // 4 for side in pixel_values.shape[2:]))
        for block in self.blocks:
            x, _ = block(x, DenseAttention(), rope)
        return self.norm(x)


def assert_same_outputs_and_gradients(actual, expected, module):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    output_grad = torch.randn_like(actual)
    gradients = (torch.autograd.grad(x, list(module.parameters()), output_grad) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("overrides", VARIANTS)
@settings(max_examples=6)
@given(st.lists(GRID, min_size=1, max_size=4))
def test_pack_matches_separate_images(overrides, grids):
    encoder, images = tiny.perturb_weights(Encoder(tiny.make_encoder_config(**overrides))), tiny.make_images(grids)
    packed = encoder(encoder.make_layout(ImagePack.from_images(images, 4)))
    separate = torch.cat([encoder(encoder.make_layout(ImagePack.from_images([image], 4))) for image in images])
    assert_same_outputs_and_gradients(packed, separate, encoder)


@pytest.mark.parametrize("overrides", VARIANTS)
@settings(max_examples=4)
@given(GRID)
def test_dense_batch_matches_pack(overrides, grid):
    encoder = tiny.perturb_weights(DenseEncoder(tiny.make_encoder_config(**overrides)))
    images = tiny.make_images([grid] * 3)
    dense = encoder(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2))
    packed = Encoder.forward(encoder, encoder.make_layout(ImagePack.from_images(images, 4)))
    assert_same_outputs_and_gradients(dense.flatten(0, 1), packed, encoder)


def test_context_equals_attending_to_earlier_tokens():
    block, x = tiny.perturb_weights(Block(tiny.make_encoder_config())), torch.randn(2, 9, 32)
    _, context = block(x[:, :6], DenseAttention())
    actual, expected = block(x[:, 6:], DenseAttention(), context=context)[0], block(x, DenseAttention())[0][:, 6:]
    assert_same_outputs_and_gradients(actual, expected, block)


@pytest.mark.parametrize("overrides", VARIANTS)
def test_dense_path_uses_no_host_tensor_after_first_call(overrides, monkeypatch):
    class RejectHostTensors(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            outputs = operator(*args, **kwargs or {})
            tensors = [x for x in tree_leaves((args, outputs)) if isinstance(x, torch.Tensor)]
            assert all(x.is_meta and x.dtype != torch.float64 for x in tensors), operator
            return outputs

    # The meta device has no autocast, and raises an error when a value is read.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    encoder = DenseEncoder(tiny.make_encoder_config(**overrides)).to("meta")
    pixel_values = torch.empty(2, 3, 8, 12, dtype=torch.uint8, device="meta")
    encoder(pixel_values)
    with RejectHostTensors():
        encoder(pixel_values).sum().backward()


@pytest.mark.parametrize("overrides", [VARIANTS[0], VARIANTS[2]])
@torch.no_grad()
def test_dense_path_exports_with_cold_cache(overrides):
    get_resize_matrix.cache_clear()
    encoder = tiny.perturb_weights(DenseEncoder(tiny.make_encoder_config(layers=1, **overrides))).eval()
    example, pixel_values = torch.randint(256, (2, 2, 3, 8, 12), dtype=torch.uint8)
    torch.testing.assert_close(torch.export.export(encoder, (example,)).module()(pixel_values), encoder(pixel_values))


def test_golden_frequencies_match_released_model():
    frequencies = RotaryEmbedding(EncoderConfig()).frequencies
    published = torch.tensor([[0.9690, 0.2471], [0.0249, -1.1012], [-10.0316, 17.3022]])
    torch.testing.assert_close(frequencies[[0, 0, 7], [0, 1, 31]], published, atol=2e-3, rtol=0)


def test_default_config_has_parameter_count_of_released_top6_model():
    with torch.device("meta"):
        encoder = Encoder(EncoderConfig())
    assert round(sum(p.numel() for p in encoder.parameters()) / 1e5) == 5035
