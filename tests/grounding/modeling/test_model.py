"""`GroundingModel` as a plain torch module."""

import pytest
import torch

from deixis_grounding.box_ops import compute_iou
from deixis_grounding.losses.targets import Targets
from deixis_grounding.modeling.grounder import GroundingModel

QUERIES = [["the red circle on the left", "square"], ["a blue cross"]]
BOXES = [[[[0.1, 0.1, 0.5, 0.6]], []], [[[0.4, 0.3, 0.9, 0.8], [0.0, 0.5, 0.3, 0.9]]]]


@pytest.fixture(params=["run", "regions_run"])
def model(request):
    return GroundingModel.from_pretrained(request.getfixturevalue(request.param), "cpu")


def make_pixel_values():
    return torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)


@torch.no_grad()
def test_output_does_not_depend_on_the_rest_of_the_batch(model):
    pixel_values = make_pixel_values()
    batch = model(pixel_values, **model.tokenize_queries(QUERIES))
    alone = model(pixel_values[1:], **model.tokenize_queries(QUERIES[1:]))
    assert batch.masks.shape == (2, 2, 16, 16)
    assert batch.losses is None
    for in_batch, expected in zip(batch[:3], alone[:3]):
        torch.testing.assert_close(in_batch[1:, :1], expected, atol=1e-3, rtol=0)


def test_plain_training_loop_fits_a_batch(model):
    inputs = {
        "pixel_values": make_pixel_values(),
        "targets": Targets.from_boxes(BOXES),
        **model.tokenize_queries(QUERIES),
    }
    optimizer = torch.optim.AdamW(model.train().head_sets.parameters(), lr=2e-3)
    for _ in range(40):
        model(**inputs).losses["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    output = model.eval()(**inputs)
    assert compute_iou(output.boxes[0, 0, output.logits[0, 0].argmax()], torch.tensor(BOXES[0][0][0])) > 0.7
    assert output.logits[0, 1].max() < 0


@torch.no_grad()
def test_prior_share_shrinks_only_logits_above_the_prior(regions_run):
    model = GroundingModel.from_pretrained(regions_run, "cpu")
    inputs, encoded, results = model.tokenize_queries(QUERIES[:1] * 2), model.encode_images(make_pixel_values()), []
    model.head_sets["base"].head.selection.weight.normal_()
    for share in (0, 0.25):
        model.config = model.config.model_copy(update={"prior_share": share})
        text = model.vlm.encode_text(inputs["input_ids"])
        results.append(model.decode_queries(encoded, text, torch.ones_like(inputs["is_literal"])))
    logits, prior = results[0].logits_BQK, results[0].auxiliary.prior_logits_BQK
    assert (logits > prior).any()
    assert (logits < prior).any()
    torch.testing.assert_close(results[1].logits_BQK, torch.where(logits > prior, 0.75 * logits + 0.25 * prior, logits))
