"""Batches, augmentation and the caches of frozen features."""

import contextlib
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils._pytree import tree_leaves

from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Target
from deixis_grounding.training.backbone_cache import FrozenBackbone
from deixis_grounding.training.transforms import make_mosaic, make_view, sample_crop

FULL_SCALE = ["variants=null", "scales=[1, 1.5]", "mosaic=0.7", "head.text_styles=true", "head.exemplars=true"]
FULL_SCALE += ["train.pretrained_lr_scale=0.1", "loss.feature=1"]
BOX = (30, 20, 70, 50)


def load_batch(task, position):
    return task.samples.load(position, np.random.default_rng(position))


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """A black image with one white rectangle, which is labelled with a box and a mask."""
    pixels, path = np.zeros((80, 120, 3), np.uint8), tmp_path_factory.mktemp("image") / "rectangle.png"
    x1, y1, x2, y2 = BOX
    pixels[y1:y2, x1:x2] = 255
    Image.fromarray(pixels).save(path)
    target = Target(BOX, [[x1, y1, x2, y1, x2, y2, x1, y2]], "")
    return ImageRecord("rectangle.png", "", (120, 80), path, objects=[Annotation(target, "box")], categories=("box",))


def fill_boxes(view):
    filled = np.zeros(view.size[::-1], bool)
    for box in view.normalize_boxes([each.target for each in view.record.objects]):
        x1, y1, x2, y2 = (box * (view.size * 2)).round().astype(int)
        filled[y1:y2, x1:x2] = True
    return filled


@given(st.integers(0, 1000), st.booleans())
def test_boxes_and_masks_follow_the_pixels_through_crops_flips_and_mosaics(record, seed, is_flipped):
    rng = random.Random(seed)
    crop = make_view(record, (96, 64), is_flipped=is_flipped, window=sample_crop(record, 0.5, rng))
    for view in (crop, make_mosaic([record] * 4, (160, 160), rng, is_flipped=is_flipped)):
        assert ((view.load_pixels()[..., 0] > 127) != fill_boxes(view)).mean() < 0.03
    mask = crop.render_mask(record.objects[0].target, crop.size) > 127
    assert ((crop.load_pixels()[..., 0] > 127) != mask).mean() < 0.03


@given(st.integers(0, 1000))
def test_crop_keeps_the_target_of_every_sentence(record, seed):
    with_sentence = replace(record, expressions=[Expression("the box", (record.objects[0].target,))])
    view = make_view(with_sentence, (64, 64), window=sample_crop(with_sentence, 0.9, random.Random(seed)))
    x1, y1, x2, y2 = view.record.expressions[0].targets[0].box
    assert (x2 - x1, y2 - y1) == (40, 30)


def test_mosaic_has_a_negative_class_only_if_all_four_images_checked_it(record):
    records = [replace(record, categories=("box", "cat", "dog"))] * 3 + [replace(record, categories=("box", "dog"))]
    assert make_mosaic(records, (64, 64), random.Random(0), is_flipped=False).record.negative_categories == ("dog",)


def test_batches_cycle_through_the_scales_within_the_token_budget(make_task):
    task = make_task(*FULL_SCALE)
    shapes = [tuple(load_batch(task, position).tensors.pixels_BYX3.shape[:3]) for position in range(3)]
    assert shapes == [(7, 64, 64), (3, 96, 96), (7, 64, 64)]


def test_every_image_has_a_query_however_it_is_cropped(make_task):
    task = make_task("variants=null", "crop=0.95")
    assert all(load_batch(task, position).tensors.targets.queries.is_valid_BQ[:, 0].all() for position in range(8))


def test_unreadable_image_is_replaced_and_reported(make_task, tmp_path):
    task = make_task()
    _, broken = task.samples._select_items(0)[0]
    broken.path = tmp_path / "missing.png"
    batch = load_batch(task, 0)
    assert len(batch.tensors.pixels_BYX3) == 7
    assert "missing.png" in batch.load_errors[0]


@pytest.mark.parametrize(
    "overrides", [["train.cache_gb=0"], FULL_SCALE, ["head.kind=voting", "vlm.text_encoder=null", *FULL_SCALE[:1]]]
)
def test_step_has_static_shapes_and_never_reads_the_device(make_task, monkeypatch, overrides):
    """The meta device stands in for a GPU: a tensor left on the host, or a value read, is an error."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    task = make_task(*overrides, "train.cache_gb=0", device="meta")
    first, third = (task.prepare_inputs([load_batch(task, position)]) for position in (0, 2))
    assert [getattr(x, "shape", x) for x in tree_leaves(first)] == [getattr(x, "shape", x) for x in tree_leaves(third)]
    task([load_batch(task, 1)])["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in task.parameters() if parameter.requires_grad)


def test_static_padding_does_not_change_the_loss(make_task):
    task, losses = make_task(*FULL_SCALE, "mosaic=0"), []
    for shape in (None, task.samples._measure_shape(task.samples._sets)._replace(tokens=256)):
        task.samples._shape = shape
        losses.append(task([load_batch(task, 0)]))
    assert {"exemplar", "gram", "feature", "mask", "naming"} <= losses[0].keys()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("lr_scale", "tolerance"), [(0, 1 / 250), (0.1, 1e-5)], ids=["int8", "frozen layers"])
def test_cached_features_equal_fresh_ones_and_are_computed_once(make_task, monkeypatch, lr_scale, tolerance):
    overrides = (
        f"train.pretrained_lr_scale={lr_scale}",
        "vlm.window=4",
        "resolution.max_pixels=16384",
        "train.tokens=128",
    )
    cached, uncached = make_task(*overrides), make_task(*overrides, "train.cache_gb=0")
    batch = load_batch(cached, 0)
    expected = uncached.prepare_inputs([batch]).frozen
    cached.prepare_inputs([batch])
    monkeypatch.delattr(FrozenBackbone, "_compute_outputs")
    for actual, fresh in zip(tree_leaves(cached.prepare_inputs([batch]).frozen), tree_leaves(expected), strict=True):
        assert actual is fresh is None or (actual - fresh).abs().max() <= tolerance * fresh.abs().max()


def test_distinct_view_count_is_close_to_the_number_of_cache_keys(make_task):
    task = make_task("variants=4", "crop=0.5", "train.steps=12")
    keys = {key for position in range(12) for key in load_batch(task, position).cache_keys}
    assert task.samples.count_distinct_views() == pytest.approx(len(keys), rel=0.25)
