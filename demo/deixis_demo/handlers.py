"""The server's side of the page's events and of the API. Each handler takes the session cache first."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np

from deixis_core.data.images import read_image_size
from deixis_core.errors import UserError
from deixis_demo import downloads, uploads, views
from deixis_demo.session import SessionState, encode_image, parse_expressions, run_queries
from deixis_demo.state import ExemplarBox, PageState, parse_page_state
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.inference.prompts import Exemplar, Prompt, Query

MAX_EXEMPLARS = 8


@contextmanager
def _show_errors_as_toasts() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise gr.Error(views.escape_text(str(error)), print_exception=False) from None


class Handlers:
    def __init__(self, model: Any, temp_directory: Path) -> None:
        self._model, self._temp_directory = model, temp_directory
        # Expert routes are recorded by hooks on the shared model, so only one request may run it at a time.
        self._model_lock = threading.Lock()

    @_show_errors_as_toasts()
    def predict(
        self, session: SessionState | None, image: str | None, texts: str, threshold: float
    ) -> tuple[SessionState, list[Any]]:
        """Find each line of `texts` in the image. Returns the objects that `deixis predict --json` prints."""
        session = self._ensure_predictions(self._ensure_encoding(session, image), parse_expressions(texts))
        return session, [prediction.to_json(session.path.name) for prediction in session.filter_predictions(threshold)]

    @_show_errors_as_toasts()
    def render_views(
        self, cached: SessionState | None, state_json: str, rendered_json: str
    ) -> tuple[SessionState | None, dict[str, str]]:
        """Return the session for `state_json`, and the HTML of each view that differs from `rendered_json`'s."""
        state, rendered = parse_page_state(state_json), parse_page_state(rendered_json)
        session, message = None, "" if state.image else views.render_hint("Choose an image.")
        try:
            if state.image:
                encoded = self._ensure_encoding(cached, state.image)
                session = replace(encoded, prompts=(), predictions=()) if encoded.predictions else encoded
                if isinstance(self._model, Grounder) and (prompts := self._build_prompts(state)):
                    session = self._ensure_predictions(encoded, prompts)
                elif isinstance(self._model, Grounder):
                    message = views.render_hint("Enter what to find, and press Find.")
        except UserError as error:
            message = views.render_error(str(error))

        html = {"message": message}
        if session is None:
            return None, html | dict.fromkeys(("predictions", "heat", "features", "experts"), "")
        is_new_query = session is not cached or state.query != rendered.query
        if is_new_query:
            html |= {"heat": views.render_heat_maps(session), "features": views.render_feature_maps(session)}
        if is_new_query or state.threshold != rendered.threshold:
            html["predictions"] = views.render_predictions(session, state.threshold, state.exemplars)
        if is_new_query or state.layer != rendered.layer:
            html["experts"] = views.render_expert_map(session, state.layer)
        return session, html

    def prepare_download(self, cached: SessionState | None, state_json: str, file_name: str) -> tuple[str, str | None]:
        """Write `answers.json` or `masks.zip` for a page state. Returns that state and the path, None on error."""
        try:
            return state_json, self._write_download(cached, state_json, file_name)
        except UserError as error:
            gr.Warning(views.escape_text(str(error)))
            return state_json, None

    def _write_download(self, cached: SessionState | None, state_json: str, file_name: str) -> str:
        state = parse_page_state(state_json)
        session = self._ensure_predictions(self._ensure_encoding(cached, state.image), self._build_prompts(state))
        predictions = session.filter_predictions(state.threshold)
        if file_name.endswith(".json"):
            content = downloads.encode_json_lines(predictions, session.path.name)
        else:
            content = downloads.encode_mask_archive(predictions)
        # The URL contains the content's hash, so other sessions cannot guess it.
        path = self._temp_directory / uploads.DOWNLOAD_DIRECTORY / hashlib.sha256(content).hexdigest() / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return str(path)

    def _ensure_encoding(self, cached: SessionState | None, image: str | None) -> SessionState:
        if cached is not None and str(cached.path) == image:
            return cached
        path = uploads.resolve_upload(image, self._temp_directory)
        with self._model_lock:
            return encode_image(self._model, path)

    def _ensure_predictions(self, session: SessionState, prompts: tuple[Prompt, ...]) -> SessionState:
        if session.predictions and session.prompts == prompts:
            return session
        with self._model_lock:
            return run_queries(self._model, session, prompts)

    def _build_prompts(self, state: PageState) -> tuple[Prompt, ...]:
        texts = parse_expressions(state.texts)
        return (*texts, _build_exemplar_query(state.exemplars, self._temp_directory)) if state.exemplars else texts


# The grounder caches an Exemplar's descriptors for as long as the object exists.
@lru_cache(maxsize=64)
def _build_exemplar_query(marked: tuple[ExemplarBox, ...], temp_directory: Path) -> Query:
    if len(marked) > MAX_EXEMPLARS:
        raise UserError(f"Mark at most {MAX_EXEMPLARS} examples, not {len(marked)}. Press Clear examples.")
    exemplars = []
    for image in dict.fromkeys(each.image for each in marked):
        try:
            path = uploads.resolve_upload(image, temp_directory)
        except UserError:
            raise UserError("The image of an example has expired. Press Clear examples.") from None
        boxes = np.array([each.box for each in marked if each.image == image]) * (read_image_size(path) * 2)
        exemplars.append(Exemplar(path, boxes))
    return Query(exemplars=tuple(exemplars))
