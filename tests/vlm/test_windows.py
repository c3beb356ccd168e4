import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from deixis_vlm.backbone import Backbone
from deixis_vlm.build import build_vlm
from deixis_vlm.config import FusionConfig
from deixis_vlm.windows import WindowLayout


@given(st.integers(7, 23))
def test_merging_the_windows_restores_every_patch(side):
    pixel_values, layout = torch.randint(256, (2, 3, side, side), dtype=torch.uint8), WindowLayout.from_sides(side, 4)
    assert 3 <= layout.window_side <= 5
    merged = layout.merge_features(layout.split_images(pixel_values).flatten(2).mT, 0)
    assert torch.equal(merged, pixel_values.flatten(2).mT)


def test_windows_are_the_quarters_and_the_overview_matches_pillow():
    (image,) = tiny.make_images([(8, 8)], 4)
    expected = [image[top : top + 16, left : left + 16] for top in (0, 16) for left in (0, 16)]
    expected.append(np.asarray(Image.fromarray(image).resize((16, 16), Image.Resampling.BILINEAR)))
    actual = WindowLayout.from_sides(8, 4).split_images(torch.from_numpy(image).permute(2, 0, 1)[None])
    torch.testing.assert_close(actual.permute(0, 2, 3, 1), torch.from_numpy(np.stack(expected)), atol=1, rtol=0)


def test_overview_is_upsampled_bilinearly():
    layout, features = WindowLayout.from_sides(8, 4), torch.randn(5, 16, 3)
    upsampled = F.interpolate(features[4].T.reshape(1, 3, 4, 4).double(), (8, 8), mode="bilinear").flatten(2).mT
    expected = 0.75 * layout.merge_features(features, 0) + 0.25 * upsampled
    torch.testing.assert_close(layout.merge_features(features, 0.25).double(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("side", "window"), [(16, 16), (24, 16), (64, None)])
def test_small_images_have_no_windows(side, window):
    assert WindowLayout.from_sides(side, window) is None


@pytest.mark.parametrize("fuse_overview", [False, True])
@torch.no_grad()
def test_intermediate_features_come_from_one_window(pretrained, fuse_overview):
    fusion = FusionConfig(**tiny.FUSION, text_encoder="teacher", taps=(1,), window=4, fuse_overview=fuse_overview)
    vlm = build_vlm(Backbone.load(pretrained / "siglip"), fusion, list)
    pixel_values = torch.randint(256, (2, 3, 128, 128), dtype=torch.uint8)
    whole, quarter = vlm.encode_images(pixel_values), vlm.encode_images(pixel_values[1:, :, :64, 64:])
    torch.testing.assert_close(whole.patches["layer1"][1:, :4, 4:], quarter.patches["layer1"], atol=1e-5, rtol=0)
    assert not torch.allclose(whole.patches["student"][1:, :4, 4:], quarter.patches["student"], atol=0.01)
    assert whole.keys_values[0][0].shape[:2] == (2, 16 if fuse_overview else 64)
