"""The cached image encoding and predictions of one browser session. This module does not depend on Gradio."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from deixis_core.data.images import load_preview
from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder
from deixis_core.reporting.feature_maps import record_expert_routes
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.inference.predictor import ImageEncoding
from deixis_grounding.inference.prompts import Prompt, split_prompts
from deixis_grounding.inference.results import Prediction
from deixis_vlm.image_encoder import FINAL_LAYER
from deixis_vlm.windows import WindowLayout

MAX_EXPRESSIONS = 8
PREVIEW_SIDE = 1200


@dataclass(frozen=True)
class SessionState:
    """Everything that the views render for one image.

    Attributes:
        patch_features: Arrays of shape (rows, columns, width), by network or head name.
        routes: Each patch's top-1 expert, of shape (rows, columns), by MoE layer.
        encoding: The grounder's image encoding, which follow-up queries reuse. None for a student.
        predictions: Computed at threshold 0, so that changing the threshold does not run the model.
    """

    path: Path
    preview: Image.Image
    patch_features: dict[str, np.ndarray]
    routes: dict[int, np.ndarray]
    encoding: ImageEncoding | None
    encode_seconds: float
    query_seconds: float = 0
    prompts: tuple[Prompt, ...] = ()
    predictions: tuple[Prediction, ...] = ()

    def filter_predictions(self, threshold: float) -> list[Prediction]:
        return [prediction.above(threshold) for prediction in self.predictions]


def get_encoder(model: Any) -> Encoder:
    return model.model.vlm.encoder if isinstance(model, Grounder) else model.encoder


def parse_expressions(text: str | None) -> tuple[str, ...]:
    """Split the text box's content into one expression per non-blank line or period-separated name."""
    return tuple(split_prompts(line.strip() for line in (text or "").splitlines() if line.strip()))


def encode_image(model: Any, path: Path) -> SessionState:
    """Run the image through a Grounder or a Student, and record its patch features and expert routes."""
    start_time, encoding, encoder = time.perf_counter(), None, get_encoder(model)
    try:
        with record_expert_routes(encoder) as routes:
            if isinstance(model, Grounder):
                encoding = model.look(path)
                features = {"grounder": encoding.features.patches[FINAL_LAYER][0].float().cpu().numpy()}
            else:
                features = model.embed(path).patches
        seconds = time.perf_counter() - start_time
        preview = load_preview(path, PREVIEW_SIDE)
    except UserError as error:
        # Show the file name only, not the server's upload directory.
        raise UserError(str(error).replace(str(path), path.name)) from None
    grid = next(iter(features.values())).shape[:2]
    window = None if encoding is None or encoder.config.prefix_tokens else model.config.vlm.fusion.window
    if windows := WindowLayout.from_sides(grid[0], window):
        by_window = {layer: torch.from_numpy(x).view(-1, windows.window_side**2, 1) for layer, x in routes.items()}
        routes = {layer: windows.merge_features(route, 0).flatten().numpy() for layer, route in by_window.items()}
    patch_routes = {layer: route[encoder.config.prefix_tokens :].reshape(grid) for layer, route in routes.items()}
    return SessionState(path, preview, features, patch_routes, encoding, seconds)


def run_queries(grounder: Grounder, session: SessionState, prompts: Sequence[Prompt]) -> SessionState:
    """Return `session` with the predictions for `prompts`, reusing its image encoding."""
    text_count = sum(isinstance(prompt, str) for prompt in prompts)
    if not prompts or text_count > MAX_EXPRESSIONS:
        raise UserError(f"Enter from 1 to {MAX_EXPRESSIONS} expressions, one per line, not {text_count}.")
    assert session.encoding is not None
    start_time = time.perf_counter()
    (predictions,) = grounder.ask(session.encoding, [prompts], threshold=0)
    seconds = time.perf_counter() - start_time
    return replace(session, prompts=tuple(prompts), predictions=tuple(predictions), query_seconds=seconds)
