import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from deixis_grounding.data.queries import build_queries
from deixis_grounding.data.records import Expression, ImageRecord, Target
from deixis_grounding.evaluation.evaluator import Evaluator
from deixis_grounding.evaluation.report import render_report
from deixis_grounding.evaluation.results import EvaluationResult
from deixis_grounding.evaluation.samples import Detection, ImagePredictions, QueryPrediction

A, PART_OF_A, B, C = (0, 0, 20, 20), (0, 0, 20, 5), (30, 0, 50, 20), (0, 25, 20, 40)


@pytest.fixture
def report(tmp_path):
    Image.new("RGB", (60, 40)).save(tmp_path / "a.png")
    cases = [([A], [PART_OF_A, A], 0.9), ([A, B], [A, C], 0.8), ([], [A], 0.7), ([A], [A], 1), *[([A], [B], 0.1)] * 27]
    evaluator, records = Evaluator(), []
    for number, (truth, predicted, score) in enumerate(cases):
        expression = Expression(f"<i>thing{number}" + "g" * 80, tuple(Target(box, None, "") for box in truth))
        records.append(record := ImageRecord(f"{number}.png", "", (60, 40), tmp_path / "a.png", [expression]))
        evaluator.add_image(
            ImagePredictions(
                record,
                build_queries(record),
                [QueryPrediction([Detection(box, score, None) for box in predicted], 0.35, "")],
            )
        )
    result = EvaluationResult.from_evaluators({"test": evaluator}, {"test": records}, {"test": records})
    return render_report("model on data", result, 0.35)


def test_report_explains_failures_and_columns_at_desktop_and_phone_widths(report):
    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        for width in (1280, 390):
            page = browser.new_page(viewport={"width": width, "height": 800}, is_mobile=width < 500)
            page.set_content(report)
            assert page.evaluate("[document.documentElement.scrollWidth, visualViewport.scale]") == [width, 1]
        text, captions = page.inner_text("body"), page.locator("figcaption").all_inner_texts()
        columns = set(page.locator("th:not(:first-child)").all_text_contents())
        assert columns == set(page.locator("dt").all_text_contents())
    assert all(phrase in text for phrase in ("in percent", "threshold of 0.35", "Failed: 30", "Not shown: 6."))
    assert len(captions) == 24
    assert captions[0].startswith("<i>thing0")
    reasons = ("IoU 0.25", "Found 1 of 2 at IoU 0.5, with 1 extra", "no target, but the model found 1", "below the")
    assert all(reason in caption for reason, caption in zip(reasons, captions))
