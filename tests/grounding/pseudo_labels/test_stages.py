"""The attribute, region and mask stages, with tiny models."""

import json
import random
import zlib
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from pycocotools import mask as coco
from tokenizers import Tokenizer

from deixis_core.errors import UserError
from deixis_core.serialization.checksums import compute_cache_key, compute_file_digest
from deixis_core.serialization.disk_cache import DiskCache
from deixis_core.serialization.job_identity import compute_model_cache_key
from deixis_grounding.data.masks import encode_mask
from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Target
from deixis_grounding.data.synthetic import SHAPES, draw_scene
from deixis_grounding.expressions.attributes import ATTRIBUTE_TYPES, VALUE_INDICES, parse_attributes
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.expressions.nouns import NOUNS
from deixis_grounding.pseudo_labels import attributes, batches, mask_ops, regions, sam_masks
from deixis_grounding.pseudo_labels.batches import BatchRunner
from deixis_grounding.pseudo_labels.detector import Detections, Detector
from deixis_grounding.pseudo_labels.region_filter import NOUN_INDICES, UNNAMED, RegionFilter
from deixis_grounding.pseudo_labels.runner import add_pseudo_labels
from deixis_grounding.pseudo_labels.segmenter import Segmenter

CPU = SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def config(pretrained):
    models = {"detector": str(pretrained / "owlvit"), "segmenter": str(pretrained / "sam")}
    return ExpressionsConfig(
        regions=models | {"detector_size": 64, "segmenter_size": 64},
        labeller={"model": str(pretrained / "siglip"), "crop_size": 64, "min_area": 0},
    )


def make_records(directory, count=4):
    """Return synthetic images, of which the nth has n objects."""
    records = []
    for index in range(count):
        image, annotations = draw_scene(random.Random(index))
        image.save(path := directory / f"{index}.png")
        objects = [
            Annotation(Target((x, y, x + w, y + h), None, ""), SHAPES[each["category_id"]])
            for each in annotations[:index]
            for x, y, w, h in [each["bbox"]]
        ]
        records.append(ImageRecord(path.name, "", image.size, path, objects=objects, categories=SHAPES))
    return records


def collect_labels(records):
    annotations = [each for record in records for each in record.objects + record.regions]
    numbers = [np.nan_to_num(each.attributes) for each in annotations if each.attributes is not None]
    numbers = np.concatenate([*numbers, *(each.target.box for each in annotations)])
    return [(each.category, each.target.mask) for each in annotations], numbers


def normalize_pixels(pixels):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in tiny.IMAGENET_NORMALIZATION.values())
    return (pixels / 255 - mean) / std


@pytest.mark.parametrize("size", [(97, 61), (16, 16), (7, 300), (9, 5)])
def test_rle_equals_that_of_the_upsampled_mask(size):
    logits = torch.randn(5, 16, 16, generator=torch.Generator().manual_seed(0))
    logits[0], logits[1] = 1, -1
    upsampled = F.interpolate(logits[None].double(), size[::-1], mode="bilinear")[0] > 0
    assert mask_ops.encode_masks(logits, size) == [encode_mask(mask.numpy())["counts"] for mask in upsampled]


def test_crops_equal_pillow():
    image, boxes = np.random.default_rng(0).random((48, 48), dtype=np.float32), [(4, 8, 44, 40), (10.5, 3, 18, 12)]
    crops = mask_ops.crop_and_resize(torch.from_numpy(image).expand(2, 3, -1, -1), torch.tensor(boxes) / 48, 12)
    expected = [Image.fromarray(image).resize((12, 12), Image.Resampling.BILINEAR, box) for box in boxes]
    assert crops[:, 0].numpy() == pytest.approx(np.array(expected), abs=1e-4)


def test_segmenter_equals_the_stock_model(config):
    source, pixels, box = (
        config.regions.segmenter,
        torch.rand(1, 3, 1024, 1024) * 255,
        torch.tensor([[0.1, 0.2, 0.6, 0.9]]),
    )
    logits, ious = Segmenter(source, 1024, CPU.device, CPU.dtype)(pixels, box, torch.tensor([0]))
    with torch.no_grad():
        stock = transformers.Sam2Model.from_pretrained(source)
        expected = stock(normalize_pixels(pixels), input_boxes=box[None] * 1024 - 0.5, multimask_output=False)
    torch.testing.assert_close(logits, expected.pred_masks[0, 0], atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(ious, expected.iou_scores[0, 0])


@pytest.mark.parametrize("size", [64, 96])
def test_detector_equals_the_stock_model(config, size, monkeypatch):
    monkeypatch.setattr("deixis_grounding.pseudo_labels.detector._PROMPTS", ("{}",))
    source, nouns, pixels = config.regions.detector, ["dog", "tea pot"], torch.rand(1, 3, size, size) * 255
    detections = Detector(source, size, nouns, CPU.device, CPU.dtype)(pixels)
    tokens = transformers.CLIPTokenizer.from_pretrained(source)(nouns, padding=True, return_tensors="pt")
    with torch.no_grad():
        stock = transformers.OwlViTForObjectDetection.from_pretrained(source)
        expected = stock(**tokens, pixel_values=normalize_pixels(pixels), interpolate_pos_encoding=True)
    scores, order = expected.logits[0].amax(1).sigmoid().sort(descending=True)
    centers, sizes = expected.pred_boxes[0, order].chunk(2, dim=1)
    boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1).clamp(0, 1)
    torch.testing.assert_close(detections.scores_BK[0], scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(detections.boxes_BK4[0], boxes, atol=1e-4, rtol=0)
    assert torch.equal(detections.nouns_BK[0], expected.logits[0, order].argmax(1))


def test_attributes_equal_the_stock_zero_shot_probabilities(config, tmp_path, pretrained):
    record = make_records(tmp_path)[2]
    annotation, annotated = record.objects
    annotated.attributes = parse_attributes(["red"])
    attributes.label_attributes([record], config.labeller, BatchRunner(CPU.device, CPU.dtype))

    color, columns, model = ATTRIBUTE_TYPES["color"], VALUE_INDICES["color"], tiny.make_stock_vit("siglip")
    tokenizer = Tokenizer.from_file(str(pretrained / "siglip/tokenizer.json"))
    tokenizer.enable_padding(length=64)
    prompts = [
        each.replace("#", label).format(noun=annotation.category) for label in color.labels for each in color.prompts
    ]
    crop = np.array(Image.open(record.path).resize((64, 64), Image.Resampling.BILINEAR, annotation.target.box))
    with torch.no_grad():
        ids = torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(prompts)])
        output = model(input_ids=ids, pixel_values=torch.from_numpy(crop).permute(2, 0, 1)[None] / 127.5 - 1)
        labels = F.normalize(output.text_embeds.unflatten(0, (len(color.labels), -1)).sum(1))
        expected = (model.logit_scale.exp() * labels @ output.image_embeds[0]).softmax(0)
    assert annotation.attributes[columns[: len(expected)]] == pytest.approx(expected.numpy(), abs=1e-3)
    assert annotated.attributes[columns].tolist() == [1] + [0] * 12


def test_filter_applies_thresholds_hosts_and_duplicates():
    labeled = {"sheep": (0.5, 0.5, 1, 1), "shirt": (0, 0.4, 0.2, 0.6)}
    cases = [
        ("window", (0, 0, 0.3, 0.3), 0.9, "window"),
        ("window", (0, 0, 0.1, 0.1), 0.8, None),
        ("couch", (0, 0.7, 0.3, 0.9), 0.7, ""),
        ("goat", (0.5, 0.5, 0.6, 0.6), 0.6, None),
        ("statue", (0.5, 0.5, 1, 0.95), 0.5, None),
        ("t-shirt", (0, 0.4, 0.1, 0.5), 0.45, None),
        ("ear", (0.35, 0, 0.45, 0.1), 0.4, None),
        ("sky", (0.5, 0, 1, 0.2), 0.3, "sky"),
        ("sky", (0.5, 0.25, 1, 0.45), 0.25, None),
        ("lamp", (0.35, 0.2, 0.45, 0.4), 0.22, ""),
        ("ear", (0.7, 0.7, 0.8, 0.8), 0.11, "ear"),
    ]
    names, boxes, scores, expected = zip(*cases)
    max_scores, is_listed = torch.zeros(1, UNNAMED), torch.zeros(1, UNNAMED, dtype=torch.bool)
    max_scores[0, NOUN_INDICES["cap"]], is_listed[0, NOUN_INDICES["couch"]] = 0.05, True
    nouns, labeled_nouns = (torch.tensor([[NOUN_INDICES[name] for name in group]]) for group in (names, labeled))
    detections = Detections(torch.tensor([boxes]), torch.tensor([scores]), nouns, max_scores)
    result = RegionFilter(CPU.device)(detections, torch.tensor([[*labeled.values()]]), labeled_nouns, is_listed)
    kept = [(*NOUNS, "")[noun] if is_kept else None for is_kept, noun in zip(result.is_kept_BK[0], result.nouns_BK[0])]
    assert kept == list(expected)
    absent = {noun for noun, is_absent in zip(NOUNS, result.is_absent_BV[0]) if is_absent}
    assert {"goat", "helmet", "piano"} <= absent
    assert not {"sheep", "couch", "cap", "hat", "window", "windshield", "blouse"} & absent


def test_only_nouns_with_regions_become_negatives(tmp_path):
    records, frequencies = make_records(tmp_path, 1), np.zeros(UNNAMED)
    frequencies[[NOUN_INDICES[noun] for noun in ("lamp", "goat", "sky")]] = 1000, 1, 1000
    is_absent, is_confusable = np.array(NOUNS) != "sky", np.array(NOUNS) == "goat"
    regions._sample_negatives(records, [np.packbits([is_absent, is_confusable], axis=1).tobytes()], frequencies)
    assert records[0].pseudo_negative_categories == ("goat", "lamp")


def test_labels_depend_on_neither_batch_size_nor_cache(config, tmp_path, monkeypatch, cache_directory):
    add_pseudo_labels(single := make_records(tmp_path), [], config, CPU)
    assert all(record.regions and record.regions[0].is_pseudo_label for record in single)
    assert len(list(cache_directory.glob("*-v2/*/*"))) == 3

    with monkeypatch.context() as patch:
        for stage in (attributes, regions, sam_masks):
            patch.setattr(stage, "_load_model", None)
        (copies := tmp_path / "copies").mkdir()
        add_pseudo_labels(cached := make_records(copies)[2:], [], config, CPU)
    np.testing.assert_equal(collect_labels(cached), collect_labels(single[2:]))

    for path in cache_directory.glob("*-v2/*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    # As on a GPU: several images in a batch, decoded by a worker process.
    monkeypatch.setattr(batches, "batch_by_tokens", lambda indices, *_: [indices])
    monkeypatch.setattr(batches, "_get_worker_count", lambda device: 1)
    add_pseudo_labels(batched := make_records(tmp_path), [], config, CPU)
    (names, numbers), (expected_names, expected_numbers) = collect_labels(batched), collect_labels(single)
    assert (names, numbers) == (expected_names, pytest.approx(expected_numbers, abs=2e-3))


def test_interrupted_stage_resumes_after_its_last_image(config, tmp_path, monkeypatch):
    records = make_records(tmp_path)
    for record in records:
        record.size = (64, 64)
    content = records[3].path.read_bytes()
    records[3].path.write_bytes(b"not an image")
    with pytest.raises(UserError, match=r"3\.png"):
        regions.label_regions(records, config.regions, BatchRunner(CPU.device, CPU.dtype))
    records[3].path.write_bytes(content)
    for record in records:
        record.regions = None
    loaded, load_image = [], batches.load_image
    monkeypatch.setattr(batches, "load_image", lambda path: loaded.append(path.name) or load_image(path))
    regions.label_regions(records, config.regions, BatchRunner(CPU.device, CPU.dtype))
    assert loaded == ["3.png"]


def test_only_good_masks_are_added_and_existing_masks_stay(config, tmp_path, monkeypatch):
    def fill_first_box(self, pixels, boxes, image_indices):
        logits = torch.full((len(boxes), 32, 32), -1.0)
        logits[0] = 1
        return logits, torch.ones(len(boxes))

    monkeypatch.setattr(Segmenter, "__call__", fill_first_box)
    records, polygon = make_records(tmp_path), [[70, 70, 100, 70, 100, 100]]
    boxes = {(9, 9, 60, 60): None, (65, 9, 99, 60): None, (70, 70, 100, 100): polygon}
    record = records[1]
    record.objects = [Annotation(Target(box, mask, ""), "square") for box, mask in boxes.items()]
    record.expressions = [Expression("the first", (record.objects[0].target,))]
    runner = BatchRunner(CPU.device, CPU.dtype)
    sam_masks.label_masks(records, config.regions.model_copy(update={"mask_photos": 1}), runner)
    assert [any(target.mask for target in each.iterate_targets()) for each in records].count(True) == 2
    assert record.objects[0].target.mask is None

    sam_masks.label_masks([record], config.regions, runner)
    good, poor, existing = (each.target.mask for each in record.objects)
    assert coco.toBbox(good) == pytest.approx((9, 9, 51, 51), abs=6)
    assert (poor, existing, record.expressions[0].targets[0].mask) == (None, polygon, good)


def test_cache_entries_of_release_0_3_are_reused(config, tmp_path, monkeypatch):
    record, runner = make_records(tmp_path)[1], BatchRunner(CPU.device, CPU.dtype)
    record.objects[0].target = Target(box := (9.0, 9.5, 60.0, 60.0), None, "")
    fields = ["size", "boxes", "classes", "needs_mask", "categories"]
    job = make_dataclass("Job", fields)(record.size, (box,), (record.objects[0].category,), (True,), None)
    settings = compute_cache_key((compute_model_cache_key(config.regions.segmenter), 64))
    found = torch.tensor(list(zlib.compress(json.dumps([["stored"], [], []]).encode())), dtype=torch.uint8)
    key = compute_cache_key((settings, compute_file_digest(record.path), job))
    DiskCache("regions-v1").save_tensors(key, {"found": found})
    images = [(record.name, (record.path.stat().st_size, record.path.stat().st_mtime_ns), [box])]
    key = compute_cache_key((compute_model_cache_key(config.labeller.model), 64, images))
    DiskCache("traits-v1").save_tensors(key, {"embeddings": torch.zeros(1, 32).half()})

    sam_masks.label_masks([record], config.regions, runner)
    attributes.label_attributes([record], config.labeller, runner)
    assert record.objects[0].target.mask["counts"] == "stored"
    assert record.objects[0].attributes[VALUE_INDICES["color"]] == pytest.approx(1 / 11, abs=1e-3)


def test_models_neither_synchronize_nor_mix_devices(config):
    """Meta tensors have no values, so either fault would raise."""
    Detector(config.regions.detector, 64, NOUNS, CPU.device, CPU.dtype)
    runner, record = BatchRunner(torch.device("meta"), torch.bfloat16), ImageRecord("a", "", (9, 9), objects=[])
    pixels = torch.zeros(2, 3, 32, 32, dtype=torch.uint8, device="meta")
    regions._load_model(config.regions, runner)(pixels, [regions._build_prompt(record)] * 2, [record] * 2)
    fetch = sam_masks._load_model(config.regions, runner)(pixels, [np.ones((3, 4), np.float32)] * 2, [record] * 2)
    with pytest.raises(NotImplementedError):
        fetch()


@pytest.mark.gpu
def test_gpu_labels_match_cpu_labels(config, tmp_path, monkeypatch):
    add_pseudo_labels(expected := make_records(tmp_path), [], config, CPU)
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "gpu"))
    gpu = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16)
    add_pseudo_labels(records := make_records(tmp_path), [], config, gpu)
    assert all(record.regions for record in records)
    np.testing.assert_allclose(records[3].objects[0].attributes, expected[3].objects[0].attributes, atol=0.05)


def test_wrong_model_type_is_rejected(config):
    with pytest.raises(UserError, match="not a SAM 2"):
        Segmenter(config.labeller.model, 64, CPU.device, CPU.dtype)
    with pytest.raises(UserError, match="not an OWL-ViT"):
        Detector(config.labeller.model, 64, NOUNS, CPU.device, CPU.dtype)
