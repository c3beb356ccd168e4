"""Writes a grounder as a directory of ONNX graphs, and verifies them against the model."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from tokenizers import Tokenizer

from deixis_core.data.images import compute_patch_grid
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info
from deixis_core.serialization.checksums import write_checksums
from deixis_core.serialization.files import write_atomically
from deixis_core.serialization.model_directory import ModelDirectory, write_config
from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig
from deixis_grounding.data.synthetic import draw_scene
from deixis_grounding.export.onnx_ops import OPSET
from deixis_grounding.export.onnx_predictor import (
    CLASSES_FILE,
    TEXT_INPUTS,
    TOKENIZER_FILE,
    ExportedGrounder,
    get_graph_suffixes,
)
from deixis_grounding.export.quantization import build_saturation_probe, quantize_graph
from deixis_grounding.export.tracing import GraphTracer, name_tensors
from deixis_grounding.expressions.vocabulary import load_list
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.inference.head_routing import get_router, route_text
from deixis_grounding.inference.processor import scale_resolution
from deixis_grounding.inference.prompts import Query
from deixis_grounding.inference.torch_backend import TEXT_TABLE_BYTES
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.config import validate_text
from deixis_vlm.text_table import TextTable

_EXAMPLE_SCRIPT = Path(__file__).with_name("example.py")
# The graphs that are quantized, and how many of their first matmuls are skipped. The other graphs are already fast.
# Quantizing the patch projection would double the error of the features.
_FLOAT_MATMUL_COUNTS = {"image": 1, "text": 0}
_CHECKED_FILES = ("*.onnx*", CLASSES_FILE, TOKENIZER_FILE)
_REFERRING_LISTS = ("prepositions", "clause_words", "conjunctions", "selectors")
_VERIFIED_TEXTS = ("circle", "the red square on the left", "a triangle")
_MAX_FLOAT32_ERROR, _MAX_INT8_ERROR = 0.001, 0.25


class ExportErrors(NamedTuple):
    """How far an export differs from its model on a synthetic image.

    Attributes:
        features: The median relative error of the image tokens' attention values, in the worst fusion block.
        scores: The largest absolute error of a text's best score.
    """

    features: float
    scores: float


def export_grounder(
    model: GroundingModel,
    path: Path,
    side: int | None = None,
    classes: Sequence[str] | None = None,
    *,
    int8: bool = True,
) -> ExportErrors:
    """Export `model`, which is on the CPU, to the new directory `path`.

    Args:
        model: A model with the region head.
        path: The directory to write. Nothing is written if the verification fails.
        side: The input side in pixels. By default, the largest resolution of the exported head sets.
        classes: If given, the export holds the features of these names instead of the text encoder.
        int8: Whether to quantize the image and text graphs.
    """
    if model.config.head.kind != "regions":
        raise UserError(
            "This grounder has the voting head, which cannot be exported. "
            "Export deixis-base, a model fine-tuned from it, or one trained with head.kind=regions."
        )
    suffixes, patch_size = get_graph_suffixes(model.config), model.config.vlm.encoder.patch_size
    if classes is not None:
        classes = list(dict.fromkeys(validate_text(name, "--classes") for name in classes or [""]))
        head_sets = {route_text(name, model.config) for name in classes}
        suffixes = {name: suffix for name, suffix in suffixes.items() if name in head_sets}
    config = _set_resolution(model.config, suffixes, side)
    side = patch_size * compute_patch_grid((1, 1), patch_size, config.resolution)[0]
    tracer = GraphTracer(model, side, suffixes)
    with write_atomically(path) as directory:
        directory.mkdir()
        for name, graph in tracer.trace_graphs():
            _save_graph(graph, directory, name, int8)
        ir.save(build_saturation_probe(OPSET), directory / "saturates.onnx")
        write_config(directory, model.KIND, config, is_export=True)
        for name, content in _build_files(model, with_tokenizer=not classes).items():
            (directory / name).write_bytes(content)
        if classes:
            _save_classes(model, classes, directory / CLASSES_FILE)
        else:
            _save_graph(tracer.trace_text(), directory, "text", int8)
        shutil.copyfile(_EXAMPLE_SCRIPT, directory / _EXAMPLE_SCRIPT.name)
        texts = classes or [*_VERIFIED_TEXTS, *(each.classes[0] for each in config.finetuned_head_sets.values())]
        errors = _measure_errors(Grounder(model), ExportedGrounder(ModelDirectory.open(directory)), side, texts)
        if not errors.features <= (_MAX_INT8_ERROR if int8 else _MAX_FLOAT32_ERROR):
            advice = "Export it with --precision float32." if int8 else "Check that the model itself predicts."
            raise UserError(f"The export's features differ from the model's by {errors.features:.1%}. {advice}")
        write_checksums(directory, [file.name for pattern in _CHECKED_FILES for file in directory.glob(pattern)])
    return errors


def _set_resolution(config: GrounderConfig, exported: Iterable[str], side: int | None) -> GrounderConfig:
    """Give all head sets one resolution, because they share the image graph."""
    largest = max((config.head_sets[name].resolution for name in exported), key=lambda each: each.max_pixels)
    update = {"resolution": scale_resolution(largest, side, config.vlm.encoder.patch_size)}
    head_sets = {name: each.model_copy(update=update) for name, each in config.finetuned_head_sets.items()}
    return config.model_copy(update=update | {"finetuned_head_sets": head_sets})


def _save_graph(graph: ir.Model, directory: Path, name: str, int8: bool) -> None:
    if int8 and name in _FLOAT_MATMUL_COUNTS:
        quantize_graph(graph, _FLOAT_MATMUL_COUNTS[name])
    ir.save(graph, directory / f"{name}.onnx", external_data=f"{name}.onnx.data")
    log_info(f"Wrote {name}.onnx.")


def _build_files(model: GroundingModel, *, with_tokenizer: bool) -> dict[str, bytes]:
    """Return the model's files with a tokenizer that needs no setup, and the word lists that example.py reads."""
    files, config, names = model.get_extra_files(), model.config, get_router(model.config).names
    content, word_lists = files.pop(TOKENIZER_FILE), {}
    for head_set, suffix in list(get_graph_suffixes(config).items())[1:]:
        word_lists[f"specialities{suffix.removeprefix('-specialist')}.txt"] = {n for n in names if names[n] == head_set}
    if with_tokenizer:
        assert config.vlm.text_tower is not None
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(config.vlm.text_tower.length)
        files[TOKENIZER_FILE] = tokenizer.to_str().encode()
        word_lists["referring_words.txt"] = {word for key in _REFERRING_LISTS for word in load_list("grammar", key)}
    return files | {name: "".join(f"{word}\n" for word in sorted(words)).encode() for name, words in word_lists.items()}


def _save_classes(model: GroundingModel, classes: Sequence[str], path: Path) -> None:
    table = TextTable(model.vlm.text, model.device, torch.float32, TEXT_TABLE_BYTES)
    table.lookup_texts(classes)
    arrays: dict[str, Any] = {"names": classes}
    for index, name in enumerate(classes):
        features: Any = table.encode_queries([[name]])
        values = [*(tensor[0].numpy() for tensor in features), [True]]
        arrays |= {f"{index}/{key}": value for key, value in zip(TEXT_INPUTS, values, strict=True)}
    np.savez(path, **arrays)


def _measure_errors(grounder: Grounder, exported: ExportedGrounder, side: int, texts: Sequence[str]) -> ExportErrors:
    image, _ = draw_scene(Random(0))
    expected, actual = grounder.look(image, side), exported.look(image)
    encodings = {name: encoded for batch in expected.batches for name, encoded in batch.encoded.items()}
    arrays = actual.batches[0].encoded[BASE_HEAD_SET]
    errors = [
        np.median(np.linalg.norm(arrays[name] - x.numpy(), axis=(2, 3)) / np.linalg.norm(x.numpy(), axis=(2, 3)))
        for name, x in name_tensors(encodings).items()
        if name in arrays and ".features." in name and name.endswith("values_THd")
    ]
    prompts = [[Query(text, "literal") for text in texts]]
    pairs = zip(grounder.ask(expected, prompts, 1, 0)[0], exported.ask(actual, prompts, 1, 0)[0])
    return ExportErrors(float(np.max(errors)), max(abs(a.scores[0] - b.scores[0]) for a, b in pairs))
