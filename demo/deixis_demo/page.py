"""The page's layout, and the events that connect it to page.js and to the handlers."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from deixis_core.data.images import MAX_PIXELS
from deixis_core.reporting.feature_maps import find_image_experts
from deixis_demo import examples, uploads, views
from deixis_demo.handlers import Handlers
from deixis_demo.session import MAX_EXPRESSIONS, SessionState, get_encoder
from deixis_demo.state import PageState
from deixis_grounding.inference.grounder import Grounder
from deixis_vlm.config import MAX_TEXT_LENGTH

MAX_UPLOAD_MB = 40
RETENTION_SECONDS = 3600

# Several requests run concurrently, so that a slider does not wait while the model serves another session.
_QUEUED: dict[str, Any] = {"concurrency_id": "sessions", "concurrency_limit": 4}
_PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
# Keeps one request in flight and then sends only the newest input, so responses arrive in order.
_LATEST_ONLY: dict[str, Any] = {"trigger_mode": "always_last", **_QUEUED, **_PRIVATE}
_NO_RESPONSE = views.render_error("The server did not respond. Try again, or reload the page.")


class Page:
    """Builds `blocks`, the Gradio app for a Grounder or a Student."""

    def __init__(self, model: Any, temp_directory: Path, example_directory: Path | None) -> None:
        self._is_grounder, self._handlers = isinstance(model, Grounder), Handlers(model, temp_directory)
        # The keys are fields of PageState, names of views, and file names.
        self._controls: dict[str, Any] = {}
        self._views: dict[str, Any] = {}
        self._download_buttons: dict[str, Any] = {}
        self._change_events: list[Any] = []
        self._accepts_exemplars = self._is_grounder and model.config.head.exemplars
        moe_layers = list(find_image_experts(get_encoder(model)))
        state = PageState(threshold=model.config.threshold if self._is_grounder else 0, layer=max([1, *moe_layers]))
        cleanup_schedule = (RETENTION_SECONDS // 6, RETENTION_SECONDS)
        with gr.Blocks(title="Deixis", analytics_enabled=False, delete_cache=cleanup_schedule) as self.blocks:
            gr.Markdown("# Deixis\n" + ("Find objects by text." if self._is_grounder else "View a student's features."))
            with gr.Row():
                with gr.Column(scale=2, min_width=300):
                    self._add_inputs(examples.list_examples(model, example_directory, temp_directory))
                with gr.Column(scale=3, min_width=300, elem_id="results"):
                    self._add_results(state, moe_layers)
            self._session = gr.State(None, time_to_live=RETENTION_SECONDS)
            self._state, self._rendered = (gr.Textbox(state.model_dump_json(), visible="hidden") for _ in range(2))
            self._register_view_events()
            if self._is_grounder:
                gr.HTML(views.render_hint(examples.describe_vocabulary(model)))
                self._register_download_events()
                self._register_api()

    def _add_inputs(self, example_rows: list[tuple[Path, str]]) -> None:
        placeholder = f"Drop an image here, of up to {MAX_UPLOAD_MB} MB and {MAX_PIXELS // 10**6} megapixels"
        image = uploads.create_image_input(label="Image", placeholder=placeholder, height=280, elem_id="image")
        self._controls["image"] = image
        if self._is_grounder:
            limits = f"One per line: up to {MAX_EXPRESSIONS}, of {MAX_TEXT_LENGTH} characters each."
            self._controls["texts"] = gr.Textbox(label="Expressions", info=limits, lines=3, elem_id="texts")
        button = gr.Button("Find" if self._is_grounder else "Encode", variant="primary", elem_id="submit")
        self._submit_events = [button.click, self._controls["texts"].submit if self._is_grounder else image.upload]
        if example_rows:
            inputs = list(self._controls.values())
            rows = [[str(path), texts][: len(inputs)] for path, texts in example_rows]
            table = gr.Examples(rows, inputs, cache_examples=False, elem_id="examples", api_visibility="private")
            self._submit_events.append(table.load_input_event.then)

    def _add_view(self, name: str, html: str = "") -> None:
        self._views[name] = gr.HTML(html, elem_id=name, elem_classes="view")

    def _add_results(self, state: PageState, moe_layers: list[int]) -> None:
        self._notice = gr.HTML(elem_id="notice")
        gr.HTML(views.render_hint("Encoding the image…"), elem_id="waiting")
        self._add_view("message", views.render_hint("Choose an image."))
        with gr.Tabs():
            if self._is_grounder:
                with gr.Tab("Predictions"):
                    slider = gr.Slider(0, 1, state.threshold, step=0.001, label="Threshold", elem_id="threshold")
                    self._controls["threshold"] = slider
                    self._add_view("predictions")
                    if self._accepts_exemplars:
                        self._add_exemplar_buttons()
                    with gr.Row(elem_id="downloads"):
                        for name, label in {"answers.json": "Save JSON", "masks.zip": "Save masks"}.items():
                            self._download_buttons[name] = gr.Button(
                                label, interactive=False, min_width=120, size="md", elem_id=Path(name).stem
                            )
                with gr.Tab("Heat maps"):
                    self._add_view("heat")
            with gr.Tab("Patch features"):
                self._add_view("features")
            if moe_layers:
                with gr.Tab("Experts"):
                    self._add_view("experts")
                    # Gradio requires minimum < maximum, even for a hidden slider.
                    bounds = min(moe_layers[0], moe_layers[-1] - 1), moe_layers[-1]
                    self._controls["layer"] = gr.Slider(
                        *bounds, state.layer, step=1, label="Layer", elem_id="layer", visible=len(moe_layers) > 1
                    )

    def _add_exemplar_buttons(self) -> None:
        with gr.Row(elem_id="exemplar-buttons"):
            mark = gr.Button("Mark example", min_width=120, size="md", elem_id="mark")
            clear = gr.Button("Clear examples", min_width=120, size="md", elem_id="clear-exemplars")
        mark.click(None, js="() => deixis.toggleMarking()", **_PRIVATE)
        clear.click(None, js="() => deixis.setExemplars([])", **_PRIVATE)
        # page.js clicks this button when the boxes change.
        self._change_events.append(gr.Button(visible="hidden", elem_id="exemplars-changed").click)

    def _register_view_events(self) -> None:
        state, rendered = self._state, self._rendered
        names, controls = ", ".join(self._controls), list(self._controls.values())
        change_events = [control.change for name, control in self._controls.items() if name != "texts"]
        for register_listener in change_events + self._change_events + self._submit_events:
            is_submit = register_listener in self._submit_events
            script = f"(state, {names}) => deixis.updateState(state, {{ {names} }}, {json.dumps(is_submit)})"
            register_listener(None, [state, *controls], state, js=script, **_PRIVATE)
        self.blocks.load(None, controls, controls, js=f"({names}) => deixis.restoreInputs({{ {names} }})", **_PRIVATE)
        script = "(state, rendered) => deixis.markStaleViews(state, rendered)"
        gr.on([state.change, rendered.change], None, [state, rendered], js=script, **_PRIVATE)

        outputs = [self._session, rendered, self._notice, *self._views.values(), *self._download_buttons.values()]
        request = state.change(self._update_views, [self._session, state, rendered], outputs, **_LATEST_ONLY)
        request.failure(None, None, self._notice, js=f"() => {json.dumps(_NO_RESPONSE)}", **_PRIVATE)

    def _update_views(self, cached: SessionState | None, state_json: str, rendered_json: str) -> dict[Any, Any]:
        session, html = self._handlers.render_views(cached, state_json, rendered_json)
        has_predictions = bool(session and session.predictions)
        return (
            {self._session: session, self._rendered: state_json, self._notice: ""}
            | {view: html[name] for name, view in self._views.items() if name in html}
            | {button: gr.Button(interactive=has_predictions) for button in self._download_buttons.values()}
        )

    def _register_download_events(self) -> None:
        for file_name, button in self._download_buttons.items():
            request, finished, file = (
                gr.Textbox(visible="hidden"),
                gr.Textbox(visible="hidden"),
                gr.File(visible="hidden"),
            )
            script = f"state => deixis.requestDownload('{button.elem_id}', state)"
            button.click(None, self._state, request, js=script, **_PRIVATE)
            handler = partial(self._handlers.prepare_download, file_name=file_name)
            response = request.change(handler, [self._session, request], [finished, file], **_LATEST_ONLY)
            script = f"(request, file) => deixis.finishDownload('{button.elem_id}', request, file)"
            finished.change(None, [finished, file], js=script, **_PRIVATE)
            response.failure(None, request, js=script, **_PRIVATE)

    def _register_api(self) -> None:
        inputs = [self._session, *(self._controls[name] for name in ("image", "texts", "threshold"))]
        outputs = [self._session, gr.JSON(visible=False)]
        gr.Button(visible=False).click(self._handlers.predict, inputs, outputs, api_name="predict", **_QUEUED)
