"""The real server in Chromium, at a desktop width and a phone width, on the loopback interface."""

import base64
import io
import json
import re
import shutil
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from itertools import combinations
from urllib.parse import urlsplit

import numpy as np
import pytest
from gradio.state_holder import StateHolder
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tiny_grounder import build_region_model

import deixis
from deixis_core.serialization.model_card import ModelCard
from deixis_demo import downloads
from deixis_demo.examples import BUILT_IN_EXAMPLES
from deixis_demo.server import serve_demo

DESKTOP_WIDTH, PHONE_WIDTH, HEIGHT = 1280, 390, 800
SCENE, WIDE_IMAGE_SIZE = "test/00002.png", (90, 30)


class Demo:
    """One server and one page per width, reused across tests because they are slow to open."""

    def __init__(self, browser):
        self.browser, self.server, self.model, self.url, self.pages = browser, ExitStack(), None, None, {}

    def restart_server(self):
        self.server.close()
        self.url = self.server.enter_context(serve_demo(self.model, port=self.url and urlsplit(self.url).port))

    def create_page(self, width):
        page = self.browser.new_page(viewport={"width": width, "height": HEIGHT}, is_mobile=width == PHONE_WIDTH)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        return page

    def get_page(self, model, width):
        if model is not self.model:
            while self.pages:
                self.pages.popitem()[1].close()
            self.model = model
            self.restart_server()
        if width not in self.pages:
            self.pages[width] = self.create_page(width)
            self.pages[width].goto(self.url)
        return self.pages[width]


@pytest.fixture(scope="module")
def demo():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        demo = Demo(playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"]))
        with demo.server:
            yield demo
            demo.browser.close()


@pytest.fixture(scope="module")
def grounder():
    """A tiny grounder with a real class name in its card, so that the page offers the built-in examples."""
    model = build_region_model([{"classes": ["triangle"]}], exemplars=True)
    model.config = model.config.model_copy(update={"card": ModelCard(classes=("person",))})
    return deixis.Grounder(model)


@pytest.fixture(scope="module")
def student(run):
    return deixis.load(run / "student")


@pytest.fixture(params=[DESKTOP_WIDTH, PHONE_WIDTH])
def width(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_traceback(capfd):
    yield
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture
def page(demo, grounder, width, scenes):
    """A page that shows the predictions for "cross" in SCENE, at threshold 0."""
    page = demo.get_page(grounder, width)
    open_tab(page, "Predictions")
    if not page.locator("#image img[src$='00002.png']").count():
        upload_image(page, scenes / SCENE)
    set_slider(page, "threshold", "0")
    submit_texts(page, "cross")
    wait_until_rendered(page)
    return page


@pytest.fixture
def wide_image(tmp_path):
    Image.effect_noise(WIDE_IMAGE_SIZE, 80).convert("RGB").save(path := tmp_path / "wide.png")
    return path


def remove_image(page):
    if (button := page.locator("#image").get_by_label("Remove Image")).count():
        button.click()


def upload_image(page, path):
    remove_image(page)
    page.locator("#image input[type=file]").set_input_files(path)
    expect(page.locator(f"#image img[src$='{path.name}']")).to_be_attached()


def submit_texts(page, texts):
    page.locator("#texts textarea").fill(texts)
    page.locator("#submit").click()


def set_slider(page, slider, value):
    page.locator(f"#{slider} input[type=number]").fill(value)


def wait_until_rendered(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    page.wait_for_function("document.body.dataset.views === 'current'")


def open_tab(page, name):
    expect(page.get_by_role("tab").first).to_be_visible()
    if not (tab := page.get_by_role("tab", name=name)).is_visible():
        page.locator(".overflow-menu > button").click()
        page.locator(".overflow-dropdown").get_by_text(name).click()
    elif tab.get_attribute("aria-selected") != "true":
        tab.click()


def download_file(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    return download.value.path()


def download_predictions(page):
    return [json.loads(line) for line in download_file(page, "Save JSON").read_text().splitlines()]


def read_masks(path):
    with zipfile.ZipFile(path) as archive:
        return {name: np.asarray(Image.open(archive.open(name))) for name in archive.namelist()}


def get_view_image(page, view):
    source = page.locator(f"#{view} img").first.get_attribute("src")
    return Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))


def assert_error_in_viewport(page, text):
    expect(page.get_by_role("alert").filter(has_text=text)).to_be_attached()
    wait_until_rendered(page)
    expect(page.get_by_role("alert").filter(has_text=text)).to_be_in_viewport(ratio=0.99)
    expect(page.get_by_text("Enter what to find")).to_have_count(0)


def assert_views_show_wide_image(page, view_by_tab):
    for tab, view in view_by_tab.items():
        open_tab(page, tab)
        image = get_view_image(page, view)
        assert image.width / image.height == WIDE_IMAGE_SIZE[0] / WIDE_IMAGE_SIZE[1]


@contextmanager
def block_calls(page, target, name):
    """Block calls to `target.name` until the `with` block ends. Yields a function that waits for the first call."""
    called, released, original = threading.Event(), threading.Event(), getattr(target, name)

    def call_after_release(*arguments, **options):
        called.set()
        released.wait(30)
        return original(*arguments, **options)

    def wait_until_called():
        # Playwright handles the browser's requests only during its own calls, so `called.wait` would deadlock.
        for _ in range(1500):
            if called.is_set():
                return
            page.wait_for_timeout(20)
        pytest.fail(f"The server never called {name}.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, name, call_after_release)
        try:
            yield wait_until_called
        finally:
            released.set()


def test_clicking_an_example_replaces_the_predictions(page):
    for name, texts in list(BUILT_IN_EXAMPLES.items())[:2]:
        page.locator(f"#examples img[src$='{name}']").click()
        expect(page.locator("#legend b")).to_have_text(texts.splitlines())
        expect(page.locator("#predictions img")).to_be_in_viewport(ratio=0.99)
    assert {prediction["image"] for prediction in download_predictions(page)} == {name}
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_invalid_upload_clears_the_views_and_shows_its_error(page, tmp_path):
    def assert_views_are_empty():
        wait_until_rendered(page)
        for tab in ("Heat maps", "Patch features", "Experts", "Predictions"):
            open_tab(page, tab)
        expect(page.locator("#results img, #legend")).to_have_count(0)
        expect(page.locator("#downloads button:enabled")).to_have_count(0)

    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(41 * 2**20)
    page.locator("#image input[type=file]").set_input_files(tmp_path / "large.png")
    expect(page.get_by_text("exceed the maximum allowed size")).to_be_in_viewport(ratio=0.99)
    page.locator(".toast-close").click()
    assert_views_are_empty()
    (tmp_path / "notes.txt").write_text("not an image")
    page.evaluate("scrollTo(0, 0)")
    upload_image(page, tmp_path / "notes.txt")
    assert_error_in_viewport(page, "notes.txt is not an image")
    assert_views_are_empty()


def test_views_and_downloads_follow_a_threshold_changed_during_a_query(page, grounder, scenes):
    set_slider(page, "threshold", "1")
    best_score = grounder.predict(scenes / SCENE, "cross", threshold=0).instances[0].score
    expect(page.locator("#legend")).to_contain_text(f"not found (best score {str(best_score)[:5]})")
    unannotated, texts = get_view_image(page, "predictions"), ["circle", "the circle"]
    with block_calls(page, grounder, "ask") as wait_until_called:
        submit_texts(page, "\n".join(texts))
        wait_until_called()
        for value in ("0.9", "0.01"):
            set_slider(page, "threshold", value)
    expected = grounder.predict(scenes / SCENE, texts, threshold=0.01)
    assert download_predictions(page) == [prediction.to_json("00002.png") for prediction in expected]
    wait_until_rendered(page)
    expect(page.locator("#legend li")).to_contain_text([f": {len(p.instances)} found" for p in expected])
    assert get_view_image(page, "predictions").tobytes() != unannotated.tobytes()

    expected_masks = [instance.mask for prediction in expected for instance in prediction.instances]
    assert np.sum(expected_masks, axis=0).max() > 1, "This test requires overlapping masks."
    masks = read_masks(download_file(page, "Save masks"))
    assert next(iter(masks)) == "1-circle-001.png"
    assert np.array_equal(list(masks.values()), expected_masks)

    set_slider(page, "threshold", "1")
    assert [prediction["instances"] for prediction in download_predictions(page)] == [[], []]
    page.locator("#masks").click()
    expect(page.get_by_text("there are no masks")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#masks")).to_have_attribute("aria-busy", "false")
    page.locator(".toast-close").click()


def test_too_many_expressions_show_an_error_in_the_viewport(page):
    submit_texts(page, "cross\n" * 9)
    assert_error_in_viewport(page, "from 1 to 8 expressions")


def test_unsubmitted_text_is_not_queried(page):
    page.locator("#texts textarea").fill("the half-ty")
    set_slider(page, "threshold", "1")
    expect(page.locator("#legend")).to_contain_text("cross (head set base): not found")


@pytest.mark.parametrize("change", ["threshold", "image"])
def test_second_click_during_a_slow_download_saves_only_the_current_masks(page, grounder, scenes, wide_image, change):
    image, threshold, saved = scenes / SCENE, 0, []
    with page.expect_download() as download, block_calls(page, downloads, "encode_mask_archive") as wait_until_called:
        page.on("download", record_download := lambda event: saved.append(event))
        page.locator("#masks").click()
        wait_until_called()
        assert "preparing" in page.locator("#masks").evaluate("button => getComputedStyle(button, '::after').content")
        if change == "image":
            upload_image(page, image := wide_image)
        else:
            scores = [instance.score for instance in grounder.predict(image, "cross", threshold=0).instances]
            set_slider(page, "threshold", str(threshold := (scores[0] + scores[1]) / 2))
        wait_until_rendered(page)
        page.locator("#masks").click()
    expected = [instance.mask for instance in grounder.predict(image, "cross", threshold=threshold).instances]
    assert np.array_equal(list(read_masks(download.value.path()).values()), expected)
    expect(page.locator("#masks")).to_have_attribute("aria-busy", "false")
    page.remove_listener("download", record_download)
    assert len(saved) == 1


def test_marked_box_is_an_example_prompt_in_this_image_and_the_next(page, grounder, scenes, wide_image):
    submit_texts(page, "triangle")
    expect(page.locator("#legend")).to_contain_text("triangle (head set finetuned-1)")
    page.locator("#texts textarea").fill("not submitted")
    page.locator("#mark").click()
    expect(page.locator("#mark")).to_have_attribute("aria-pressed", "true")
    canvas = page.locator("#predictions .canvas").bounding_box()
    for action, x, y in ((page.mouse.down, 0.75, 0.5), (page.mouse.up, 0.25, 0.125)):
        page.mouse.move(canvas["x"] + x * canvas["width"], canvas["y"] + y * canvas["height"])
        action()
    expect(page.locator("#legend b")).to_have_text(["triangle", "exemplar"])
    expect(page.locator("#predictions .exemplar")).to_be_in_viewport()
    box = page.evaluate("deixis.changes.exemplars[0].box")
    assert box == pytest.approx([0.25, 0.125, 0.75, 0.5], abs=0.01)

    upload_image(page, wide_image)
    wait_until_rendered(page)
    expect(page.locator("#predictions .exemplar")).to_have_count(0)
    exemplar = deixis.Exemplar(scenes / SCENE, np.multiply(box, Image.open(scenes / SCENE).size * 2))
    expected_scores = grounder.predict(wide_image, exemplar, threshold=0).scores
    assert [each["score"] for each in download_predictions(page)[1]["instances"]] == pytest.approx(
        expected_scores, rel=1e-4
    )
    page.locator("#clear-exemplars").click()
    expect(page.locator("#legend b")).to_have_text(["triangle"])


def test_network_outage_keeps_the_image_and_the_text(page):
    page.context.set_offline(True)
    submit_texts(page, "circle")
    expect(page.get_by_text("Connection to the server was lost")).to_be_in_viewport(ratio=0.99)
    with page.expect_event("load"):
        page.context.set_offline(False)
    expect(page.locator("#legend b")).to_have_text(["circle"])
    expect(page.locator("#predictions")).to_contain_text("Threshold 0.")
    expect(page.locator("#texts textarea")).to_have_value("circle")
    page.wait_for_function("document.querySelector('#image img').naturalWidth > 0")
    expect(page.locator(".error-message")).to_have_count(0)


def test_labels_are_escaped_text_and_a_follow_up_reuses_the_encoding(page, grounder, monkeypatch):
    monkeypatch.setattr(grounder, "look", None)
    markup = "<img src=x onerror=window.injected=1> ${7*7} {{x}}"
    submit_texts(page, f"señora\n\n长椅\n{markup}")
    expect(page.locator("#legend b")).to_have_text(["señora", "长椅", markup])
    for text in ("señora", "长椅", "<img src=x"):
        expect(page.locator("#predictions .tag", has_text=text).first).to_be_visible()
    assert page.evaluate("window.injected") is None


def test_labels_do_not_overlap_and_right_to_left_text_is_isolated(page, wide_image):
    upload_image(page, wide_image)
    submit_texts(page, "\n".join(texts := ["כלב", *("W" * 24 + str(index) for index in range(7))]))
    expect(page.locator("#legend b")).to_have_text(texts)
    boxes = [tag.bounding_box() for tag in page.locator("#predictions .tag").all()]
    assert len(boxes) > 2
    for a, b in combinations(boxes, 2):
        overlaps = [min(a[p] + a[s], b[p] + b[s]) - max(a[p], b[p]) for p, s in (("x", "width"), ("y", "height"))]
        assert min(overlaps) < 1
    # Without isolation, the count after the Hebrew text would be displayed to its left.
    row = page.locator("#legend li").first
    swatch, name = (row.locator(selector).bounding_box() for selector in (".swatch", "b"))
    assert name["x"] - swatch["x"] < 2 * swatch["width"]


def test_result_is_in_the_viewport_and_fullscreen_enlarges_it(page):
    expect(image := page.locator("#predictions img")).to_be_in_viewport(ratio=0.99)
    width_before = image.bounding_box()["width"]
    page.locator("#predictions").get_by_label("Fullscreen").click()
    enlarged = image.bounding_box()
    page.keyboard.press("Escape")
    assert enlarged["width"] > 1.15 * width_before
    assert round(enlarged["width"]) == page.viewport_size["width"] or round(enlarged["height"]) == HEIGHT


def test_empty_number_box_keeps_the_previous_value(page):
    for value in ("0.25", ""):
        set_slider(page, "threshold", value)
        wait_until_rendered(page)
    expect(page.locator("#predictions")).to_contain_text("Threshold 0.25.")


def test_page_is_accessible_and_offers_the_webcam(page):
    expect(page.locator("#image").get_by_label("Capture from camera")).to_be_visible()
    for hint in (page.locator("#predictions .hint"), page.get_by_text("One per line")):
        color = hint.evaluate("element => getComputedStyle(element).color")
        linear = ((np.array(re.findall(r"\d+", color), float) / 255 + 0.055) / 1.055) ** 2.4
        assert 1.05 / (linear @ [0.2126, 0.7152, 0.0722] + 0.05) >= 4.5  # WCAG contrast ratio against white
    page.locator("#threshold input[type=number]").focus()
    for _ in range(2):
        page.keyboard.press("Tab")
    expect(page.locator("#threshold input[type=range]:focus")).to_have_css("outline-style", "solid")


def check_latest_upload_is_shown(page, model, method, first_image, wide_image):
    remove_image(page)
    wait_until_rendered(page)
    with block_calls(page, model, method) as wait_until_called:
        upload_image(page, first_image)
        wait_until_called()
        upload_image(page, wide_image)
        expect(page.locator("#results img:visible")).to_have_count(0)
    wait_until_rendered(page)
    assert_views_show_wide_image(page, {"Experts": "experts", "Patch features": "features"})
    expect(page.locator("#features")).to_contain_text("principal components")


def test_latest_of_two_uploads_is_shown(page, grounder, scenes, wide_image):
    check_latest_upload_is_shown(page, grounder, "look", scenes / SCENE, wide_image)
    assert_views_show_wide_image(page, {"Heat maps": "heat", "Predictions": "predictions"})


def test_heic_and_tiff_are_displayed(page, wide_image):
    import pillow_heif

    pillow_heif.from_pillow(Image.open(wide_image)).save(wide_image.with_suffix(".HEIC"))
    Image.open(wide_image).save(wide_image.with_suffix(".tiff"))
    for suffix in (".HEIC", ".tiff"):
        upload_image(page, wide_image.with_suffix(suffix))
        page.wait_for_function("document.querySelector('#image img').naturalWidth > 0")
        wait_until_rendered(page)
        assert_views_show_wide_image(page, {"Predictions": "predictions"})


def test_evicted_session_is_recomputed(page, grounder, monkeypatch):
    get_session = StateHolder.__getitem__

    def evict_and_get_session(holder, session_id):
        holder.session_data.pop(session_id, None)
        return get_session(holder, session_id)

    monkeypatch.setattr(StateHolder, "__getitem__", evict_and_get_session)
    with block_calls(page, grounder, "look") as wait_until_called:
        set_slider(page, "threshold", "1")
        wait_until_called()
    expect(page.locator("#legend")).to_contain_text("cross (head set base): not found")


def test_server_restart_shows_message(demo, grounder, wide_image):
    """One page sends a request while the server is down, and the other only after the restart."""
    early_page, late_page = pages = [demo.get_page(grounder, width) for width in (DESKTOP_WIDTH, PHONE_WIDTH)]
    for page in pages:
        open_tab(page, "Predictions")
        upload_image(page, wide_image)
        submit_texts(page, "square")
        wait_until_rendered(page)
    demo.server.close()
    early_page.locator("#submit").click()
    expect(early_page.get_by_text("Connection to the server was lost")).to_be_in_viewport()
    demo.restart_server()
    late_page.locator("#submit").click()
    for page in pages:
        expect(page.get_by_role("alert").filter(has_text="restart")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#results img")).to_have_count(0)
        expect(page.locator("#texts textarea")).to_have_value("square")
        upload_image(page, wide_image)
        expect(page.locator("#results img:visible").first).to_be_visible()
        expect(page.locator(".error-message")).to_have_count(0)


def test_curation_report_fits_the_viewport(demo, width, scenes, tmp_path):
    np.save(embeddings := tmp_path / f"{'long' * 30}.npy", np.random.default_rng(0).normal(size=(30, 3)))
    deixis.curate(embeddings, 9, out=tmp_path / "out", images=scenes / "train", near_duplicates=0.95)
    with demo.create_page(width) as page:
        page.set_content((tmp_path / "out/report.html").read_text())
        assert page.evaluate("[document.documentElement.scrollWidth, visualViewport.scale]") == [width, 1]


def test_student_page_shows_features_only(demo, student, width, scenes, wide_image):
    page = demo.get_page(student, width)
    page.locator("#examples img").first.click()
    expect(page.locator("#features img")).to_have_count(3)
    expect(page.locator("#features img").first).to_be_in_viewport()
    expect(page.get_by_role("tab", name="Predictions")).to_have_count(0)
    check_latest_upload_is_shown(page, student, "embed", scenes / SCENE, wide_image)
    open_tab(page, "Experts")
    for value in ("", "1"):
        set_slider(page, "layer", value)
    expect(page.locator("#experts")).to_contain_text("top-1 expert in layer 1")
