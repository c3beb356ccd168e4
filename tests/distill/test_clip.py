import json
import shutil

import numpy as np
import open_clip
import pytest
import tiny
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

import deixis
from deixis.clip_datasets import load_clip_data
from deixis.recipes import load_recipe
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.task import DeviceContext
from deixis_core.training.trainer import Trainer
from deixis_distill.clip import losses
from deixis_distill.clip.builder import build_task
from deixis_distill.clip.task import ClipTask
from deixis_distill.clip.teacher import load_clip_teacher

TEXTS = ["The red circle!", "a photo of the green cross left of a person"]
TRUNCATED = {"image": {"timm": None, "teacher_layers": 2}, "text": {"transformer": None, "teacher_layers": 2}}
BERT = {"text": {"transformer": None, "pretrained": "bert"}}
STUDENTS = {
    "ResNet and open_clip's text": {},
    "timm's ViT and BERT": {"image": {"timm": "vit_tiny_patch16_224"}, **BERT},
    "a warm start": {"image": {"timm": None, "warm_start": "dinov2-registers", "size": 28}, **BERT},
    "a random MoE encoder": {"image": {"timm": None, "encoder": tiny.ENCODER}},
    **{f"a truncated {name}": TRUNCATED | {"teacher": name} for name in ("siglip", "clip", "open-clip", "open-siglip")},
}


@pytest.fixture(autouse=True)
def _change_to_pretrained_directory(pretrained, monkeypatch):
    monkeypatch.chdir(pretrained)


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(tiny.make_images([(17, 26)])[0]).save(path := tmp_path / "image_path.png")
    return path


def build_task_and_batch(recipes, data, *overrides):
    recipe = load_recipe(recipes["clip"], *overrides)
    task = build_task(
        recipe, load_clip_data(recipe, data, None), context := DeviceContext.from_config(recipe.train)
    ).to(context.device)
    return task, [task.samples.load(n, np.random.default_rng(n)) for n in range(8)]


def embed_with_open_clip(directory, image):
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{directory}")
    with torch.no_grad():
        ids = open_clip.get_tokenizer(f"local-dir:{directory}")(TEXTS)
        return model.eval().encode_image(preprocess(Image.open(image))[None], True), model.encode_text(ids, True)


def assert_embeddings_match(model, image, expected):
    actual = model.embed_images([image]), model.embed_texts(TEXTS)
    # A pixel may differ by one level, because Deixis resizes and crops in one step.
    for student_values, reference, tolerance in zip(actual, expected, (2e-3, 1e-5)):
        np.testing.assert_allclose(student_values, F.normalize(reference).detach(), atol=tolerance)


@pytest.mark.parametrize("name", ["open-clip", "open-siglip"])
def test_teacher_matches_open_clip(name, image_path):
    assert_embeddings_match(load_clip_teacher(name), image_path, embed_with_open_clip(name, image_path))


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_teacher_matches_transformers(name, image_path):
    from torchvision import transforms as t

    stock, statistics = (
        transformers.AutoModel.from_pretrained(name),
        tiny.IMAGENET_NORMALIZATION if name == "clip" else tiny.SIGLIP_NORMALIZATION,
    )
    resize = [t.Resize(48, Image.BICUBIC), t.CenterCrop(48)] if name == "clip" else [t.Resize((64, 64), Image.BICUBIC)]
    pixels = t.Compose([*resize, t.ToTensor(), t.Normalize(*statistics.values())])(Image.open(image_path))[None]
    padding = {"padding": True} if name == "clip" else {"padding": "max_length", "max_length": 64}
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(name)([x.lower() for x in TEXTS], **padding).input_ids
    out = stock(pixel_values=pixels, input_ids=torch.tensor(ids))
    assert_embeddings_match(load_clip_teacher(name), image_path, (out.image_embeds, out.text_embeds))


@pytest.mark.parametrize("student", STUDENTS)
def test_only_unfrozen_weights_change(student, recipes, captions, tmp_path, image_path):
    task, batch = build_task_and_batch(recipes, [captions], STUDENTS[student], {"freeze": {"image": 1, "text": 1}})
    before = {name: x.clone() for name, x in tiny.perturb_weights(task, 0.02).student.state_dict().items()}
    engine = TrainingEngine(task, task.recipe.train, task.device_context)
    for step in (1, 2):
        engine.run_step([batch], step, 1)
    after = task.student.state_dict()
    for modality in ("image", "text"):
        tower = getattr(task.student, modality)
        prefix = {module: f"{modality}.{name}." for name, module in tower.named_modules()}
        below = ("embed", "prefix", "position", "patch_proj", "cls_", "pre_l", "ln_pre", "k.conv1", "k.bn1", "pooler.")
        weights = dict(tower.named_parameters(modality))
        for name in (name for name in before if name.startswith(modality)):
            is_frozen = name.startswith(prefix[tower.layers[0]]) or any(part in name for part in below)
            if is_frozen or name in weights:
                assert torch.equal(before[name], after[name]) == is_frozen, name
            assert not (is_frozen and any(key.startswith(f"student.{name}/") for key in engine.get_optimizer_state()))
    task.eval().finalize_model().save_pretrained(tmp_path / "model")
    loaded = deixis.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.embed_images(image_path), task.student.embed_images(image_path), atol=1e-6)
    np.testing.assert_allclose(loaded.embed_texts(TEXTS[0]), task.student.embed_texts(TEXTS)[0], atol=1e-5)


@pytest.mark.parametrize("student", STUDENTS)
def test_caching_and_checkpointing_preserve_gradients(student, recipes, captions):
    gradients = []
    for train in ({"cache_gb": 0}, {"cache_gb": 1, "recompute": True}):
        overrides = {"freeze": {"image": 1, "text": 1}, "train": train}
        task, batch = build_task_and_batch(recipes, [captions], STUDENTS[student], overrides)
        engine = TrainingEngine(tiny.perturb_weights(task, 0.02), task.recipe.train, task.device_context)
        engine.accumulate_gradients([batch[:5], batch])
        gradients.append({name: weight.grad for name, weight in task.named_parameters() if weight.grad is not None})
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def test_calibration_reduces_feature_loss(recipes, captions):
    overrides = {"calibration_items": 99, "train.cache_gb": 0}
    task, batch = build_task_and_batch(recipes, [captions], STUDENTS["a warm start"], overrides)
    with torch.no_grad():
        before = task.eval()(batch)
        task.calibrate()
        after = task(batch)
    assert task.student.image.patch_map.weight.any()
    assert all(after[term] < before[term] / 5 for term in ("image/feature", "text/feature"))


def test_trimmed_vocabulary_keeps_frequent_tokens_and_splits_other_words(recipes, captions, tmp_path):
    tokens = ["[PAD]", *(f"<0x{n:02X}>" for n in range(256)), *(f"<unused{n}>" for n in range(255)), "Re", "re", "red"]
    tokens += [*(f"{n:03}" for n in range(600)), "bl", "ue", "blue", *"Rredblué"]
    merges = [("R", "e"), ("r", "e"), ("re", "d"), ("b", "l"), ("u", "e"), ("bl", "ue")]
    teacher = shutil.copytree("siglip", tmp_path / "teacher")
    model = tiny.make_stock_vit("siglip")
    model.text_model.resize_token_embeddings(len(tokens), mean_resizing=False)
    model.config.text_config.vocab_size = len(tokens)
    model.save_pretrained(teacher)
    bpe = tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True)
    tokenizers.Tokenizer(bpe).save(str(teacher / "tokenizer.json"))
    overrides = {"teacher": teacher, "text": {"transformer": None, "teacher_layers": "all", "vocabulary": 1024}}
    build_task_and_batch(recipes, [captions], overrides)[0].student.save_pretrained(tmp_path / "student")
    student = deixis.load(tmp_path / "student")
    assert student.text.network.get_input_embeddings().num_embeddings == 1024
    np.testing.assert_allclose(
        student.embed_texts("Red"), load_clip_teacher(str(teacher)).embed_texts("red"), atol=1e-5
    )
    assert student.text.tokenizer.encode("blueé").tokens == [*"blue", "<0xC3>", "<0xA9>"]


def test_losses_match_float64_reference():
    student, teacher = torch.randn(2, 3, 5, dtype=torch.float64)
    own = [student[n, n].exp() / row[:2].exp().sum() for n in range(2) for row in (student[n], student[:, n])]
    torch.testing.assert_close(losses.compute_contrastive_loss(student, 2), -torch.stack(own).log().mean())

    def compute_divergence(student_values, reference):
        p, q = ((x / 3).exp() / (x / 3).exp().sum() for x in (reference, student_values))
        return (p * (p / q).log()).sum()

    both = sum(map(compute_divergence, student, teacher)) / 3 + sum(map(compute_divergence, student.T, teacher.T)) / 5
    torch.testing.assert_close(losses.compute_similarity_loss(student, teacher, 3), 9 * both / 2)
    assert (
        losses.compute_similarity_loss(student[:0], teacher[:0], 3) == losses.compute_contrastive_loss(student, 0) == 0
    )


def test_unpaired_data_trains_only_its_tower(recipes, scenes, tmp_path):
    (tmp_path / "texts.csv").write_text("caption\nthe red circle\na cross, green\n")
    for data, modality in [(scenes / "train", "image"), (tmp_path / "texts.csv", "text")]:
        task, batch = build_task_and_batch(recipes, [data])
        task(batch)["loss"].backward()
        trained = {
            name.split(".")[0] for name, p in task.student.named_parameters() if p.grad is not None and p.grad.any()
        }
        assert trained == {modality}


def test_layers_unfreeze_from_the_top(recipes, captions, tmp_path, monkeypatch):
    unfrozen, step = [], Trainer._run_step

    def record_step(self, packs, number):
        step(self, packs, number)
        states = "".join(self.engine.get_optimizer_state())
        unfrozen.append([f"text.network.transformer.resblocks.{n}." in states for n in range(2)])

    monkeypatch.setattr(Trainer, "_run_step", record_step)
    deixis.train(recipes["clip"], captions, out=tmp_path, overrides={"freeze": {"text": 2, "thaw_by": 0.6}})
    assert unfrozen == [[False, False]] * 2 + [[False, True]] * 2 + [[True, True]] * 2


def test_early_stopping_restores_best_weights(recipes, captions, tmp_path, monkeypatch):
    weights, scripted = [], iter([3, 1, 2, 1.5, 1])

    def validate(self):
        weights.append(self.student.text.network.text_projection.detach().clone())
        return {"loss": next(scripted)}

    monkeypatch.setattr(ClipTask, "validate", validate)
    deixis.train(recipes["clip"], captions, out=tmp_path, overrides=["patience=2", "train.validate_every=1"])
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()][-1] == 4
    assert torch.equal(
        load_file(tmp_path / "model/model.safetensors")["text.network.text_projection"], weights[1].cpu()
    )


def test_translation_learns_embedding_of_original(recipes, captions, tmp_path, image_path):
    (tmp_path / "parallel.tsv").write_text("title\ttranslation\nthe red circle\tyellow person\nthe cross\tleft\n")
    overrides = {"image": {"timm": None, "teacher_layers": "all"}, "freeze": {"image": "all"}, **BERT}
    overrides |= {"train": {"steps": 40, "lr": 0.01}, "loss": {"feature": 10, "relational": 0}, "patience": None}
    model = deixis.load(
        deixis.train(recipes["clip"], tmp_path / "parallel.tsv", out=tmp_path / "run", overrides=overrides)
    )
    teacher = load_clip_teacher("siglip").to(model.image.device)
    cosines = model.embed_texts(["yellow person", "left"]) @ teacher.embed_texts(["the red circle", "the cross"]).T
    assert cosines.argmax(1).tolist() == [0, 1]
    assert (model.embed_images(image_path) == teacher.embed_images(image_path)).all()


@pytest.mark.parametrize("student", ["ResNet and open_clip's text", "a truncated open-clip", "a truncated open-siglip"])
def test_export_matches_in_open_clip(student, recipes, captions, command, tmp_path, image_path):
    run = deixis.train(recipes["clip"], captions, out=tmp_path / "run", overrides=STUDENTS[student])
    assert command("export", run, "--out", tmp_path / "exported")[0] == 0
    assert_embeddings_match(
        deixis.load(run, "cpu"), image_path, embed_with_open_clip(tmp_path / "exported", image_path)
    )


def test_eval_and_embed_commands(recipes, captions, scenes, command, tmp_path):
    run = deixis.train(recipes["clip"], captions, out=tmp_path / "run", overrides=STUDENTS["a warm start"])
    code, output = command("eval", run, "--data", captions, "--json")
    assert code == 0
    assert json.loads(output)["all"]["t2i_r10"].keys() == {"student", "teacher"}
    assert command("embed", run, captions.parent, "--out", tmp_path / "all.npz")[0] != 0
    assert command("embed", run, scenes / "test", "--out", tmp_path / "all.NPZ")[0] == 0
    expected = deixis.load(run).embed_images(sorted((scenes / "test").iterdir()))
    np.testing.assert_allclose(np.load(tmp_path / "all.NPZ")["student"], expected, atol=1e-6)
    assert "no class for this model's towers" in command("export", run, "--out", tmp_path / "exported")[0]


def test_evaluation_images_and_captions_are_excluded_from_training(recipes, captions, scenes, tmp_path):
    rows = [json.loads(line) for line in captions.read_text().splitlines()]
    shutil.copy(rows[0]["image"], tmp_path / "copy.png")
    held_out = tiny.write_json_lines(tmp_path / "held.jsonl", [{"image": "copy.png", "text": rows[1]["text"].upper()}])
    task, _ = build_task_and_batch(recipes, [captions, scenes / "train"], {"eval_data": [held_out]})
    trained = [task.samples.load(n, np.random.default_rng(n)) for n in range(len(task.samples))]
    batches = task.samples.iter_batches(task.samples.get_validation_keys(), "Validating")
    validated = {sample.key for batch in batches for sample in batch if sample.text}
    assert rows[0]["image"] not in {str(sample.key) for sample in trained}
    assert rows[1]["text"] not in {sample.text.student_text for sample in trained if sample.text}
    assert validated
    assert validated.isdisjoint(sample.key for sample in trained)


@pytest.mark.gpu
@pytest.mark.parametrize("student", STUDENTS)
def test_gpu_training_matches_cpu_inference(student, recipes, captions, tmp_path, image_path):
    overrides = STUDENTS[student] | {"freeze": {"image": 1, "text": 1, "thaw_by": 0.5}, "train.precision": "bf16"}
    run = deixis.train(recipes["clip"], captions, out=tmp_path / "run", overrides=overrides)
    on_cpu, on_gpu = (deixis.load(run, device) for device in ("cpu", "cuda"))
    assert on_cpu.embed_images(image_path) @ on_gpu.embed_images(image_path) > 0.99
    assert on_cpu.embed_texts(TEXTS[1]) @ on_gpu.embed_texts(TEXTS[1]) > 0.99
