import json

import numpy as np
import open_clip
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import deixis
from deixis_core.pretrained.text import SiglipTextEmbedder
from deixis_core.pretrained.vision import VitFeatures
from deixis_distill.evaluation import metrics
from deixis_distill.evaluation.data import read_evaluation_data
from deixis_distill.evaluation.dino_txt import DinoTxt
from deixis_distill.evaluation.knn import KnnClassifier
from deixis_distill.evaluation.segmentation import compute_mean_iou

CPU = torch.device("cpu")


def test_knn_and_ensemble_match_reference_loops():
    labels, all_votes = torch.randint(4, (50,)), []
    for _ in range(2):
        queries, bank = torch.randn(6, 8), torch.randn(50, 8)
        expected = np.zeros((6, 4))
        for row, query in enumerate(queries.double()):
            cosines = torch.cosine_similarity(query, bank.double()).numpy()
            for neighbor in np.argsort(-cosines)[:20]:
                expected[row, labels[neighbor]] += np.exp(cosines[neighbor] / 0.07)
        classifier = KnnClassifier(queries)
        for chunk in zip(bank.split([7, 30, 13]), labels.split([7, 30, 13])):
            classifier.add_references(*chunk)
        np.testing.assert_allclose(classifier.compute_votes(4), expected, rtol=1e-4)
        all_votes.append(expected)
    probabilities = [votes / votes.sum(1, keepdims=True) for votes in all_votes]
    weights = np.exp([5 * (p * np.log(p.clip(1e-8))).sum(1, keepdims=True) for p in probabilities])
    fused = (weights / weights.sum(0) * all_votes).sum(0)
    np.testing.assert_allclose(metrics.ensemble_scores(list(torch.tensor(np.array(all_votes))), votes=True), fused)


@given(st.integers(2, 15))
def test_recalls_match_sorting(images):
    image_indices, scores = torch.arange(images).repeat(3), torch.randn(images, 3 * images)
    actual = metrics.compute_recalls(scores, image_indices)
    for k in (1, 5, 10):
        by_text = [image_indices[q] in scores[:, q].argsort(descending=True)[:k] for q in range(3 * images)]
        by_image = [b in image_indices[scores[b].argsort(descending=True)[:k]] for b in range(images)]
        assert (actual[f"t2i_r{k}"], actual[f"i2t_r{k}"]) == pytest.approx(
            (100 * np.mean(by_text), 100 * np.mean(by_image))
        )


def test_mean_iou_matches_known_value():
    assert compute_mean_iou(torch.tensor([[3, 1, 0], [0, 2, 0], [0, 0, 0]])) == pytest.approx(50 * (3 / 4 + 2 / 3))


def test_text_embedding_ignores_case_and_batch(pretrained):
    tower = SiglipTextEmbedder(str(pretrained / "siglip"), CPU, torch.float32)
    torch.testing.assert_close(tower(["A RED Circle"])[0], tower(["a photo of the blue square", "a red circle"])[1])


def write_classes(root):
    rng = np.random.default_rng(0)
    for split, count in (("train", 22), ("val", 3)):
        for name, color in {"red_circle": (200, 20, 20), "blue": (20, 20, 200)}.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = (rng.integers(0, 40, (32, 48, 3)) + color).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{number}.PNG")
    return root


def test_classification_reports_knn_and_zero_shot(run, command, tmp_path):
    code, output = command("eval", run / "student", "--data", write_classes(tmp_path), "--json")
    scores = json.loads(output)["val"]
    assert (code, scores["n"], set(scores["zero_shot"])) == (0, 6, {"siglip2", "teacher siglip2"})
    heads = ["siglip2", "dinov2", "ensemble"]
    assert scores["knn"] == dict.fromkeys(["student", *heads, *(f"teacher {name}" for name in heads)], 100)
    assert read_evaluation_data(tmp_path, None).get_class_names() == ["blue", "red circle"]
    assert "teacher" not in command("eval", run / "student", "--data", tmp_path, "--no-teachers")[1]


def test_imagenet_ids_map_to_class_names(tmp_path):
    for name in ("n01440764", "n03888257"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.JPEG").touch()
    assert read_evaluation_data(tmp_path, None).get_class_names() == ["tench", "parachute"]


CAPTIONS = [("00000.png", "a red, circle"), ("00000.png", "the cross"), ("00001.png", 'a "blue" square')]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(
            {
                "images": [{"id": name, "file_name": name} for name, _ in CAPTIONS[1:]],
                "annotations": [{"image_id": name, "caption": caption} for name, caption in CAPTIONS],
            }
        ),
        json.dumps({"images": [{"filename": n, "split": "all", "sentences": [{"raw": c}]} for n, c in CAPTIONS]}),
        "".join(f"{name}#0\t{caption}\r\n" for name, caption in CAPTIONS),
        "image_name| comment_number| comment\n" + "".join(f"{name}| 0| {caption}\n\n" for name, caption in CAPTIONS),
        '\ufeffimage,caption\n00000.png,a red, circle\n00000.png,the cross\n00001.png,"a ""blue"" square"',
    ],
    ids=["COCO", "Karpathy", "token", "bars", "CSV"],
)
def test_retrieval_reads_every_caption_format(text, run, scenes, tmp_path):
    (tmp_path / "captions").write_text(text)
    captions = read_evaluation_data(tmp_path / "captions", scenes / "test").splits["all"]
    assert [(path.name, each) for path, texts in captions.items() for each in texts] == CAPTIONS
    scores = deixis.evaluate(run / "student", tmp_path / "captions", images=scenes / "test")["all"]
    assert (scores["n"], scores["t2i_r5"]["siglip2"]) == (2, 100)


def test_probe_learns_simple_segmentation(run, tmp_path, monkeypatch):
    # Windows cannot delete a temporary file that is memory-mapped.
    monkeypatch.setattr(np, "memmap", lambda *_, **__: pytest.fail("A file was memory-mapped."))
    for split, count in (("train", 8), ("val", 2)):
        for number in range(count):
            labels = np.zeros((64, 64), np.uint8)
            labels[:, : 16 * (1 + number % 3)] = 1
            image = np.array([[20, 20, 200], [200, 20, 20]], np.uint8)[labels]
            labels[:4] = 255
            for kind, array in (("images", image), ("labels", labels)):
                (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(tmp_path / kind / split / f"{number}.png")
    scores = deixis.evaluate(run / "student", tmp_path, max_pixels=64**2, with_teachers=False)["val"]
    assert scores["miou"]["student"] > 90


def test_dino_txt_text_tower_matches_open_clip(tmp_path):
    stock = tiny.perturb_weights(
        open_clip.transformer.TextTransformer(width=64, heads=1, layers=2, output_dim=128), 0.05
    ).eval()
    names = {
        "transformer.resblocks": "blocks",
        "ln_1": "attention_norm",
        "ln_2": "ffn_norm",
        "attn.in_proj_": "attention.qkv.",
    }
    names |= {"attn.out_proj": "attention.proj", "mlp.c_fc": "feed_forward.fc1", "mlp.c_proj": "feed_forward.fc2"}
    weights = {"text_model.head.linear_projection.weight": stock.text_projection.data.T}
    for name, tensor in stock.state_dict().items():
        for old, new in names.items():
            name = name.replace(old, new)
        weights[f"text_model.backbone.{name}"] = tensor
    shapes = {"norm1": (64,), "norm2": (64,), "attn.qkv": (192, 64), "attn.proj": (64, 64)}
    shapes |= {"mlp.w1": (32, 64), "mlp.w2": (32, 64), "mlp.w3": (64, 32)}
    weights |= {f"visual_model.head.blocks.0.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    for name in ("ls1.gamma", "ls2.gamma", "norm1.bias", "norm2.bias"):
        weights[f"visual_model.head.blocks.0.{name}"] = torch.zeros(64)
    weights |= {"visual_model.head.ln_final.weight": torch.ones(64), "visual_model.head.ln_final.bias": torch.zeros(64)}
    torch.save(weights, tmp_path / "dinotxt.pth")

    model, texts = DinoTxt(tmp_path / "dinotxt.pth", CPU), ["a dog", "a photo of a very small cat"]
    torch.testing.assert_close(model(texts), F.normalize(stock(open_clip.tokenize(texts))), atol=1e-5, rtol=0)
    features = VitFeatures(torch.randn(2, 64), torch.randn(10, 64), torch.randn(2, 4, 64))
    means = torch.stack([part.mean(0) for part in F.layer_norm(features.patches_PC, (64,)).split([6, 4])])
    expected = torch.cat([F.layer_norm(features.summary_BC, (64,)), means], dim=1)
    torch.testing.assert_close(model.embed_images(features, tiny.make_image_pack([(2, 3), (2, 2)])), expected)


def test_embed_command_matches_api_and_skips_unreadable_files(run, command, tmp_path):
    images = write_classes(tmp_path / "images") / "val"
    (images / "blue/0.PNG").write_text("broken")
    arguments = ("embed", run, images, "--out", tmp_path / "features.npz", "--pca", tmp_path / "maps")
    assert command(*arguments)[0] == 0
    stored = np.load(tmp_path / "features.npz")
    assert stored["paths"][:3].tolist() == ["blue/1.PNG", "blue/2.PNG", "red_circle/0.PNG"]
    expected = deixis.load(run / "student").embed([images / name for name in stored["paths"]])
    np.testing.assert_allclose(stored["siglip2"], [features.summary["siglip2"] for features in expected], atol=1e-5)
    assert len(list((tmp_path / "maps").rglob("*.png"))) == 5
    assert "already holds results" in command(*arguments)[0]
