import json
import sys

import numpy as np
import open_clip
import pytest
import timm
import tiny
import torch
from safetensors.torch import save_file

from deixis.recipes import load_recipe
from deixis_core.data.discovery import find_images
from deixis_core.data.packing import ImagePack
from deixis_core.data.shards import ImageFiles
from deixis_core.errors import UserError
from deixis_core.pretrained.vision import PretrainedVit
from deixis_core.training.task import DeviceContext
from deixis_distill.builder import build_task
from deixis_distill.dataset import ImageSources
from deixis_distill.teachers import load_teacher

CPU = torch.device("cpu")
STATISTICS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
GRIDS = [(2, 5), (2, 5), (4, 3)]


def normalize_image(image):
    pixels = (torch.from_numpy(image) / 255 - torch.tensor(STATISTICS["mean"])) / torch.tensor(STATISTICS["std"])
    return pixels.permute(2, 0, 1)[None]


def extract_features(directory):
    teacher = load_teacher(str(directory), CPU)
    parent = torch.nn.Module()
    parent.teacher = teacher
    parent.train()
    images = tiny.make_images(GRIDS, teacher.patch_size)
    pack = ImagePack.from_images(images, teacher.patch_size)
    summary, patches, registers = teacher(pack)
    return zip(images, summary, patches.split(pack.patches.lengths), registers)


@pytest.mark.parametrize(
    "name", ["vit_small_patch16_dinov3", "vit_small_patch14_reg4_dinov2", "vit_base_patch16_siglip_224"]
)
def test_timm_teacher_matches_stock_model(name, tmp_path):
    arguments = {"embed_dim": 32, "depth": 2, "num_heads": 2}
    model = tiny.perturb_weights(timm.create_model(name, dynamic_img_size=True, num_classes=0, **arguments)).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": name, "model_args": arguments, "pretrained_cfg": STATISTICS})
    )
    for image, summary, patches, registers in extract_features(tmp_path):
        tokens = model.forward_features(normalize_image(image))[0]
        torch.testing.assert_close(torch.cat([registers, patches]), tokens["dino" in name :], atol=1e-4, rtol=0)
        torch.testing.assert_close(
            summary, tokens[0] if "dino" in name else model(normalize_image(image))[0], atol=1e-4, rtol=0
        )


def test_open_clip_teacher_matches_resized_stock_model(tmp_path):
    vision = {"width": 32, "layers": 2, "head_width": 16, "patch_size": 8, "image_size": 32}
    settings = {
        "embed_dim": 16,
        "vision_cfg": vision,
        "text_cfg": {"width": 8, "heads": 1, "layers": 1, "vocab_size": 9},
    }
    weights = tiny.perturb_weights(open_clip.CLIP(**settings)).state_dict()
    save_file(weights, tmp_path / "open_clip_model.safetensors")
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": settings, "preprocess_cfg": STATISTICS}))
    for image, summary, patches, _ in extract_features(tmp_path):
        stock = open_clip.CLIP(
            **settings | {"vision_cfg": vision | {"image_size": image.shape[:2], "output_tokens": True}}
        )
        open_clip.model.resize_pos_embed(resized := dict(weights), stock)
        stock.eval().load_state_dict(resized)
        embedding, tokens = stock.visual(normalize_image(image))
        torch.testing.assert_close(patches, tokens[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(summary @ stock.visual.proj, embedding[0], atol=1e-4, rtol=0)


def test_dinov3_avoids_float16(pretrained):
    teachers = [load_teacher(str(pretrained / name), CPU, torch.float16) for name in ("dinov3", "siglip")]
    assert [teacher.dtype for teacher in teachers] == [torch.float32, torch.float16]


def test_missing_open_clip_names_the_extra_and_spares_transformers_teachers(pretrained, monkeypatch):
    for name in ("open_clip", "timm"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("open-siglip", "vit_tiny_patch16_224"):
        with pytest.raises(UserError, match=r'^An open_clip or timm model requires the "clip" extra'):
            load_teacher(str(pretrained / name), CPU)
    assert load_teacher(str(pretrained / "dinov3"), CPU).width == 32


def test_disk_cache_is_reused_unless_stale_or_corrupt(recipes, scenes, tmp_path, monkeypatch, capsys):
    tiny.save_vit("dinov3", tmp_path / "teacher")
    computed_grids, call = [], PretrainedVit.__call__
    monkeypatch.setattr(
        PretrainedVit, "__call__", lambda self, pack: (computed_grids.extend(pack.grids), call(self, pack))[1]
    )

    def load_targets(side=80):
        overrides = {
            "teachers": {"siglip2": None, "dinov2": str(tmp_path / "teacher")},
            "teacher_cache": tmp_path / "cache",
        }
        recipe = load_recipe(recipes["student"], overrides | {"sizes": [{"min_pixels": 0, "max_pixels": side**2}]})
        task = build_task(
            recipe, ImageSources([ImageFiles(find_images(scenes / "test"))]), DeviceContext.from_config(recipe.train)
        )
        computed_grids.clear()
        batch = task.targets.prepare_batch([task.samples.load(i, np.random.default_rng(0)) for i in range(4)])
        return len(computed_grids), batch.targets["dinov2"]

    (first_count, first), (second_count, second) = load_targets(), load_targets()
    assert (first_count, second_count) == (4, 0)
    assert "will hold up to" in capsys.readouterr().err
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    next((tmp_path / "cache").rglob("*.safetensors")).write_bytes(b"cut short")
    assert [load_targets()[0], load_targets()[0], load_targets(side=48)[0]] == [1, 0, 4]
    (tmp_path / "teacher/preprocessor_config.json").write_text(json.dumps(tiny.SIGLIP_NORMALIZATION))
    assert load_targets()[0] == 4


def test_timm_tower_in_open_clip_matches_and_resnet_is_rejected(pretrained):
    stock = open_clip.create_model(f"local-dir:{pretrained / 'open-siglip'}").eval()
    (image,) = tiny.make_images([(3, 3)], 16)
    summary = load_teacher(str(pretrained / "open-siglip"), CPU)(ImagePack.from_images([image], 16)).summary_BC
    expected = stock.encode_image((torch.from_numpy(image) / 127.5 - 1).permute(2, 0, 1)[None])
    torch.testing.assert_close(summary, expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="must be a plain ViT"):
        load_teacher(str(pretrained / "test_resnet"), CPU)
