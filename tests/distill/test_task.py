import numpy as np
import pytest
import tiny
import torch

import deixis
from deixis.recipes import load_recipe
from deixis_core.data.discovery import find_images
from deixis_core.data.packing import ImagePack
from deixis_core.data.shards import ImageFiles
from deixis_core.training.task import DeviceContext
from deixis_distill.builder import build_task
from deixis_distill.dataset import ImageSources


@pytest.fixture(params=["scratch", "warm"])
def task(request, recipes, pretrained, scenes):
    warm = {"encoder": None, "warm_start": {"source": str(pretrained / "dinov2-registers")}}
    sizes = {"sizes": [{"min_pixels": 0, "max_pixels": side**2} for side in (48, 96)], "calibration_images": 25}
    recipe = load_recipe(recipes["student"], sizes | (warm if request.param == "warm" else {}))
    task = build_task(
        recipe, ImageSources([ImageFiles(find_images(scenes / "train"))]), DeviceContext.from_config(recipe.train)
    )
    with torch.no_grad():
        task.calibrate()
    return task


def load_batch(task, count):
    return [task.samples.load(index, np.random.default_rng(index)) for index in range(count)]


def test_batch_loss_is_mean_over_images(task):
    tiny.perturb_weights(task.student.encoder)
    batch = load_batch(task, 5)
    assert len({sample.tokens for sample in batch}) > 1
    together, alone = task(batch), [task([sample]) for sample in batch]
    assert {name.split("/")[1] for name in together if "dinov2" in name} == {
        "summary",
        "patch",
        "registers",
        "relational",
    }
    for name in (name for name in together if name != "loss" and "relational" not in name):
        assert together[name].item() == pytest.approx(np.mean([each[name].item() for each in alone]), rel=1e-4)


def test_patch_loss_is_in_phi_s_space_and_export_folds_the_transform(task, tmp_path):
    tiny.perturb_weights(task.student.get_head("siglip2").out)
    (sample,) = load_batch(task, 1)
    loss = task([sample])["siglip2/patch"].item()
    task.finalize_model().save_pretrained(tmp_path / "model")
    pixels = sample.pixels[task.student.config.encoder.patch_size]
    prediction = deixis.load(tmp_path / "model").embed(pixels, min_pixels=0).patches["siglip2"]
    target = task.targets.teachers["siglip2"](ImagePack.from_images([sample.pixels[16]], 16)).patches_PC
    phi_s = task.phi_s["siglip2"].double()
    expected = (phi_s(torch.from_numpy(prediction).flatten(0, 1).double()) - phi_s(target.double())).square().mean()
    assert loss == pytest.approx(expected.item(), rel=1e-3)


def test_teachers_and_pooling_head_stay_frozen(task):
    task.train()
    task(load_batch(task, 3))["loss"].backward()
    assert all(p.grad is None for p in task.student.get_head("siglip2").pooler.parameters())
    assert not any(teacher.encoder.training for teacher in task.targets.teachers.values())
    assert all(name.startswith(("student.", "phi_s.")) for name in task.state_dict())


@pytest.mark.parametrize("task", ["warm"], indirect=True)
def test_warm_start_initially_matches_its_source(task):
    with torch.no_grad():
        assert task.validate()["dinov2/96px/patch_cosine"] > 0.98


@pytest.mark.parametrize(("source", "teacher_name"), [("siglip", "siglip2"), ("dinov2-registers", "dinov2")])
def test_frozen_warm_start_shares_bottom_blocks_with_its_teacher(source, teacher_name, recipes, pretrained, scenes):
    overrides = {"encoder": None, "warm_start": {"source": str(pretrained / source), "dense_layers": 1}}
    overrides |= {"head_widths": {teacher_name: 8}, "train.cache_gb": 0}
    results, call_counts = [], []
    for lr_scale in (0, 0.1):
        recipe = load_recipe(recipes["student"], overrides, {"train.pretrained_lr_scale": lr_scale})
        sources = ImageSources([ImageFiles(find_images(scenes / "test"))])
        task = build_task(recipe, sources, DeviceContext.from_config(recipe.train))
        with torch.no_grad():
            task.calibrate()
        torch.manual_seed(0)
        experts, calls = tiny.perturb_weights(task.student.encoder.blocks[1].pools["experts"]), []
        task.student.encoder.blocks[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        losses = task(load_batch(task, 4))
        results.append((losses, torch.autograd.grad(losses["loss"], list(experts.parameters()))))
        call_counts.append(len(calls))
    assert call_counts == [0, 1]
    assert task.student.get_head(teacher_name).hidden.out_features == 8
    torch.testing.assert_close(*results)


def test_embedding_a_list_matches_single_images(run, scenes):
    student, paths = deixis.load(run / "student"), find_images(scenes / "test")[:4]
    for path, features in zip(paths, student.embed(paths, min_pixels=0, max_pixels=512**2)):
        alone = student.embed(path, min_pixels=0, max_pixels=512**2)
        assert set(features.summary) == {"student", "siglip2", "dinov2"}
        assert features.patches["student"].shape in {(8, 8, 32), (7, 9, 32), (9, 7, 32)}
        np.testing.assert_allclose(features.summary["siglip2"], alone.summary["siglip2"], atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_base_recipe_trains_in_bfloat16_and_preserves_its_source(device, pretrained, scenes, tmp_path):
    source = str(pretrained / "siglip")
    overrides = {
        "teachers": {"siglip2": source, "dinov2": str(pretrained / "dinov2-registers")},
        "warm_start": {"source": source, "dense_layers": 1},
        "sizes": [{"max_pixels": 64**2, "square": True}],
        "train": {"steps": 3, "tokens": 64, "precision": "bf16"},
    }
    run = deixis.train("distill/base", scenes / "train", out=tmp_path, overrides=overrides, device=device)
    student = deixis.load(run)
    assert student.encoder.blocks[1].pools["experts"].down.any()
    assert student.config.card.scores["siglip2/64px/patch_cosine"] > 0.99
