import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from deixis_core.data.packing import ImagePack
from deixis_core.errors import UserError
from deixis_core.nn.config import ExpertsConfig
from deixis_core.pretrained.vision import load_vit

FAMILIES = ["dinov2", "dinov2-swiglu", "dinov2-registers", "dinov3", "dinov3-gated", "siglip", "siglip2-naflex"]


def run_stock_model(family, model, image):
    statistics = tiny.SIGLIP_NORMALIZATION if "siglip" in family else tiny.IMAGENET_NORMALIZATION
    pixels = (torch.from_numpy(image) / 255 - torch.tensor(statistics["image_mean"])) / torch.tensor(
        statistics["image_std"]
    )
    if family == "siglip2-naflex":
        rows, columns = image.shape[0] // 16, image.shape[1] // 16
        patches = pixels.view(rows, 16, columns, 16, 3).transpose(1, 2).reshape(1, rows * columns, -1)
        return model.vision_model(
            patches, torch.ones(1, rows * columns, dtype=torch.int32), torch.tensor([[rows, columns]])
        )
    if family == "siglip":
        return model.vision_model(pixels.permute(2, 0, 1)[None], interpolate_pos_encoding=True)
    return model(pixels.permute(2, 0, 1)[None])


@pytest.mark.parametrize("experts", [None, ExpertsConfig(count=4, active=2, width=8)], ids=["teacher", "warm start"])
@pytest.mark.parametrize("family", FAMILIES)
def test_converted_vit_equals_the_stock_model_on_packed_non_square_images(family, experts, tmp_path):
    model = tiny.save_vit(family, tmp_path)
    vit = load_vit(str(tmp_path), experts)
    vit.encoder.train()
    images = tiny.make_images([(2, 7), (5, 5), (6, 3), (4, 4)], vit.patch_size)
    pack = ImagePack.from_images(images, vit.patch_size)
    features = vit(pack)
    for image, summary, patches, registers in zip(
        images, features.summary_BC, features.patches_PC.split(pack.patches.lengths), features.registers_BRC
    ):
        expected = run_stock_model(family, model, image)
        tokens = torch.cat([registers, patches])
        torch.testing.assert_close(summary, expected.pooler_output[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(tokens, expected.last_hidden_state[0, "dino" in family :], atol=1e-4, rtol=0)


def test_missing_weight_is_an_error(tmp_path):
    tiny.save_vit("dinov2", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["layernorm.bias"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks 1 weights, such as layernorm\.bias"):
        load_vit(str(tmp_path))


def test_code_in_a_model_directory_is_not_executed(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoModel": "custom.Model"}})
    )
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="is a custom model"):
        load_vit(str(tmp_path))
    assert not (tmp_path / "ran").exists()
