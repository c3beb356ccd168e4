import numpy as np
import pytest
import tiny
import torch
from cuda_graph_simulator import simulate_cuda_graphs
from tiny_grounder import TEXTS, assert_same_prediction, build_region_model

import deixis
from deixis_grounding.inference.cuda_backend import CudaGraphBackend

IMAGES = tiny.make_images([(40, 90), (200, 70), (64, 64), (30, 30), (80, 50)], 1)


def predict_cases(grounder, **options):
    """Five single images with a new text each, then three batches of three images with different texts."""
    single = [grounder.predict(image, f"red {word}", **options) for image, word in zip(IMAGES, tiny.WORDS.split()[4:])]
    pairs = [[(IMAGES[start + index], [*TEXTS[index:], "cross"]) for index in range(3)] for start in range(3)]
    return single + [each for batch in pairs for row in grounder.predict_each(batch, **options) for each in row]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_simulated_graphs_predict_as_eager_mode_does(dtype, monkeypatch):
    simulate_cuda_graphs(monkeypatch)
    model = build_region_model([{"classes": ["cross"]}])
    eager, graphed = deixis.Grounder(model, dtype=dtype), deixis.Grounder(model)
    graphed._backend = CudaGraphBackend(model, dtype)
    for actual, expected in zip(*(predict_cases(each, threshold=0, top=3) for each in (graphed, eager)), strict=True):
        if dtype == torch.float32:
            assert_same_prediction(actual, expected)
        else:
            assert actual.scores[0] == pytest.approx(expected.scores[0], abs=0.05)
            assert np.isfinite(actual.instances[0].mask_logits).all()
    assert all(runner.is_enabled for runner in graphed._backend.runners)
    assert [len(runner.graphs) for runner in graphed._backend.runners[:4]] == [2, 3, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_graphs_predict_as_eager_mode_does(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = build_region_model([{"classes": ["cross"]}]).cuda()
    eager, graphed = deixis.Grounder(model, dtype=dtype), deixis.Grounder(model, dtype=dtype).freeze()
    pairs = list(zip(*(predict_cases(each, threshold=0, top=1) for each in (graphed, eager)), strict=True))
    errors = [abs(actual.scores[0] - expected.scores[0]) for actual, expected in pairs]
    mask_errors = [np.abs(a.instances[0].mask_logits - b.instances[0].mask_logits).mean() for a, b in pairs]
    assert np.median(errors) < 0.01 and np.median(mask_errors) < 0.02
    assert max(errors) < (0.002 if dtype == torch.float32 else 0.2)
    assert all(runner.is_enabled and runner.graphs for runner in graphed._backend.runners[:4])


@pytest.mark.gpu
def test_gpu_predicts_as_the_cpu_does(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    prompts = [*TEXTS, deixis.Exemplar(IMAGES[2], (5, 5, 30, 40)), deixis.Exemplar(IMAGES[2], (30, 20, 60, 60))]
    results = [
        deixis.Grounder(build_region_model(exemplars=True).to(device), dtype=torch.float32)
        .freeze()
        .predict(IMAGES[2], prompts, 1, 0, best_of_image=3)
        for device in ("cuda", "cpu")
    ]
    for actual, expected in zip(*results):
        np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)


def test_gpu_resize_is_within_one_level_of_pillow(monkeypatch):
    grounder = deixis.Grounder(build_region_model())
    image = IMAGES[1] // 2 + 60
    expected = grounder.look(image).images[0].pixels["base",][0]
    monkeypatch.setattr(grounder._backend, "is_asynchronous", True)
    assert np.abs(grounder.look(image).images[0].pixels["base",][0].astype(int) - expected).max() <= 1
