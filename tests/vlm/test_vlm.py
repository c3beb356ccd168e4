import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import deixis
from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder
from deixis_vlm.backbone import Backbone
from deixis_vlm.build import build_vlm
from deixis_vlm.config import FusionConfig
from deixis_vlm.lora import add_lora_adapters
from deixis_vlm.text_encoders import pad_token_ids

TEXTS = ["the red circle", "a square", "left blue triangle of the cross"]


def make_vlm(backbone=None, **changes):
    backbone = backbone or Backbone(Encoder(tiny.make_encoder_config()))
    return build_vlm(backbone, FusionConfig(**tiny.FUSION, **changes), lambda: TEXTS).eval()


def make_pixel_values(count, seed=0):
    return torch.randint(256, (count, 3, 8, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def fuse_texts(vlm, pixel_values, texts):
    """Return the fused token states of each image's texts. An empty text is a padding query."""
    input_ids = pad_token_ids([vlm.text.tokenize_text(text) if text else [] for each in texts for text in each])
    text = vlm.encode_text(input_ids.unflatten(0, (len(texts), -1)))
    fused = vlm.fuse_text(vlm.encode_images(pixel_values), text)
    return [[tokens[mask] for mask in masks] for tokens, masks in zip(fused, text.get_token_mask())]


@pytest.mark.parametrize("frozen_layers", [0, 1])
@torch.no_grad()
def test_new_vlm_reproduces_student_patch_features(run, frozen_layers):
    (image,) = tiny.make_images([(3, 5)], 16)
    expected = deixis.load(run / "student").embed(image, min_pixels=0).patches
    vlm = make_vlm(Backbone.load(run), frozen_layers=frozen_layers)
    features = vlm.encode_images(torch.from_numpy(image).permute(2, 0, 1)[None])
    actual = vlm.add_teacher_features(features, embed_patches=False).patches
    assert set(actual) == {"student", "siglip2", "dinov2"}
    for name, patches in actual.items():
        torch.testing.assert_close(patches[0], torch.from_numpy(expected[name]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.update({"encoder.extra": torch.ones(1)}), "encoder.extra"),
        (lambda weights: weights.update({"heads.unknown.weight": torch.ones(1)}), "heads.unknown.weight"),
        (lambda weights: weights.pop("encoder.norm.weight"), "norm.weight is missing"),
        (lambda weights: weights.update({"encoder.prefix": torch.ones(1, 32)}), "prefix has shape"),
    ],
)
def test_student_with_mismatched_tensors_is_rejected(run, tmp_path, change, message):
    directory = shutil.copytree(run / "student/model", tmp_path / "model")
    weights = load_file(run / "student/model/model.safetensors")
    change(weights)
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(UserError, match=message):
        Backbone.load(directory)


@pytest.mark.parametrize("text_encoder", [None, "bert", "siglip"])
def test_query_attends_only_to_its_image_and_itself(pretrained, text_encoder):
    vlm = tiny.perturb_weights(make_vlm(text_encoder=text_encoder and str(pretrained / text_encoder)))
    pixel_values = make_pixel_values(2)
    ((alone,),) = fuse_texts(vlm, pixel_values[1:], [TEXTS[1:2]])
    first, second = fuse_texts(vlm, pixel_values, [TEXTS, [TEXTS[2], TEXTS[1], ""]])
    torch.testing.assert_close(second[1], alone, atol=1e-5, rtol=0)
    assert not torch.allclose(first[1], alone, atol=1e-2)


def test_each_modality_uses_its_own_experts_and_the_shared_ones():
    vlm = tiny.perturb_weights(make_vlm()).train()
    token_count = sum(map(len, fuse_texts(vlm, make_pixel_values(1), [TEXTS])[0]))
    loads = {name: int(pool.load_E.sum()) // pool.active for name, pool in vlm.encoder.blocks[0].pools.items()}
    assert loads == {"experts": 11, "text_experts": token_count, "shared_experts": 11 + token_count}


def test_lora_adapts_the_experts_and_merges_exactly():
    vlm, pixel_values = tiny.perturb_weights(make_vlm()).requires_grad_(False), make_pixel_values(1)
    names, before = set(vlm.state_dict()), fuse_texts(vlm, pixel_values, [TEXTS])
    experts_before = vlm.encoder.blocks[0].pools["experts"].up.clone()
    merge_adapters = add_lora_adapters(vlm.fusion_blocks, rank=2, alpha=4)
    torch.testing.assert_close(fuse_texts(vlm, pixel_values, [TEXTS]), before)
    for parameter in (each for each in vlm.parameters() if each.requires_grad):
        parameter.data.normal_(std=0.1)
    adapted = fuse_texts(vlm, pixel_values, [TEXTS])
    merge_adapters()
    torch.testing.assert_close(fuse_texts(vlm, pixel_values, [TEXTS]), adapted, atol=1e-4, rtol=0)
    assert not torch.allclose(vlm.encoder.blocks[0].pools["experts"].up, experts_before, atol=1e-3)
    assert set(vlm.state_dict()) == names
