"""Traces the steps of a `GroundingModel` as ONNX graphs: text, image, and query and masks for each head set.

The steps exchange nested tuples, and graphs exchange named tensors. So each tensor is named by its path in an example
of those tuples. Graphs are traced from the last to the first, so that each outputs only what a later one reads.
"""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_flatten_with_path, tree_map_only

from deixis_grounding.export.onnx_ops import OPSET, TRANSLATIONS, ExportableCalls
from deixis_grounding.inference.torch_backend import TorchBackend
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.modeling.outputs import Candidates, EncodedImages
from deixis_vlm.text_features import TextFeatures

type Tensors = dict[str, Tensor]

# The tracer would take sizes of 0 and 1, and sizes that happen to be equal, for constants.
_EXAMPLE_TOKEN_COUNTS = (2, 5, 4)
_EXAMPLE_INSTANCE_COUNT = 7
_MAX_FOLDED_ELEMENTS = 2**26


class GraphTracer:
    """Traces `model` for one image of `side` by `side` pixels. `suffixes` names the head sets and their graphs."""

    @torch.no_grad()
    def __init__(self, model: GroundingModel, side: int, suffixes: Mapping[str, str]) -> None:
        self._model, self._suffixes, self._backend = model, suffixes, TorchBackend(model, torch.float32)
        pixels = torch.zeros(side, side, 3, dtype=torch.uint8)
        self._encoded = self._encode_image(pixels)
        # Head sets that share a tensor use the first of its names.
        self._names = {id(tensor): name for name, tensor in reversed(name_tensors(self._encoded).items())}
        self._image_inputs = {self._names[id(x)]: x for x in name_tensors(self._encoded).values()} | {"pixels": pixels}

    def trace_graphs(self) -> Iterator[tuple[str, ir.Model]]:
        """Yield the graphs on the image by name, one at a time, because each holds a copy of its weights."""
        required: set[str | None] = set()
        for head_set, suffix in self._suffixes.items():
            tracers = {"masks": self._trace_masks} if self._model.config.has_masks else {}
            for name, trace in (tracers | {"query": self._trace_query}).items():
                graph = trace(head_set)
                required |= {value.name for value in graph.graph.inputs}
                yield name + suffix, graph
        yield "image", self._trace_image(required)

    def trace_text(self) -> ir.Model:
        def encode_text(inputs: Tensors) -> Tensors:
            states_1LC, embeddings_1E = self._model.vlm.text(inputs["ids"][None])
            count_1 = torch.ones_like(inputs["ids"]).sum(0, keepdim=True)
            return {"words": states_1LC[0], "word_counts": count_1, "embeddings": embeddings_1E}

        assert self._model.config.vlm.text_tower is not None
        sizes = {"ids": Dim("tokens", max=self._model.config.vlm.text_tower.length)}
        return _trace_function(self._model.vlm.text, encode_text, {"ids": torch.zeros(3, dtype=torch.int64)}, sizes)

    def _trace_image(self, required: Collection[str | None]) -> ir.Model:
        def encode_image(inputs: Tensors) -> Tensors:
            return {
                name: x for name, x in name_tensors(self._encode_image(inputs["pixels"])).items() if name in required
            }

        return _trace_function(self._model, encode_image, {"pixels": self._image_inputs["pixels"]}, {})

    def _trace_query(self, head_set: str) -> ir.Model:
        def decode_queries(inputs: Tensors) -> Tensors:
            encoded, lengths_1Q = self._rebuild_encoding(inputs, head_set), inputs["word_counts"][None]
            text = TextFeatures(inputs["words"][None], lengths_1Q, inputs["embeddings"][None])
            candidates = self._model.decode_queries(encoded, text, inputs["is_literal"][None], head_set)
            heat_1QN = self._model.head_sets[head_set].head.compute_heat_maps(encoded, candidates)
            return {"logits": candidates.logits_BQK[0], "boxes": candidates.boxes_BQK4[0], "heat": heat_1QN[0]}

        tower, counts_Q = self._model.config.vlm.text_tower, torch.tensor(_EXAMPLE_TOKEN_COUNTS)
        assert tower is not None
        examples = {
            "words": torch.zeros(sum(_EXAMPLE_TOKEN_COUNTS), tower.width),
            "word_counts": counts_Q,
            "embeddings": torch.zeros(len(counts_Q), tower.embedding_width),
            "is_literal": torch.zeros(len(counts_Q), dtype=torch.bool),
        }
        # Only the tracer needs the minimum, for slices of all texts but one. The graph takes any number.
        sizes = dict.fromkeys(examples, Dim("texts", min=3)) | {"words": Dim("all_words")}
        model = _trace_function(self._model, decode_queries, self._image_inputs | examples, sizes)
        _make_style_optional(model.graph)
        return model

    def _trace_masks(self, head_set: str) -> ir.Model:
        def predict_masks(inputs: Tensors) -> Tensors:
            encoded, boxes_1QK4 = self._rebuild_encoding(inputs, head_set), inputs["boxes"][None]
            indices = inputs["chosen_texts"][None], inputs["chosen_candidates"][None]
            candidates = Candidates(boxes_1QK4[..., 0], boxes_1QK4, None)
            return {"masks": self._model.predict_masks(encoded, candidates, *indices, head_set)[0]}

        index_M = torch.zeros(_EXAMPLE_INSTANCE_COUNT, dtype=torch.int64)
        boxes_QK4 = self._encoded[head_set].head_state.boxes_BK4.expand(len(_EXAMPLE_TOKEN_COUNTS), -1, -1)
        examples = {"boxes": boxes_QK4, "chosen_texts": index_M, "chosen_candidates": index_M}
        sizes = dict.fromkeys(examples, Dim("instances")) | {"boxes": Dim("texts")}
        return _trace_function(self._model, predict_masks, self._image_inputs | examples, sizes)

    def _encode_image(self, pixels_YX3: Tensor) -> dict[str, EncodedImages]:
        return self._backend.run_image_encoder(pixels_YX3[None].permute(0, 3, 1, 2), *self._suffixes)

    def _rebuild_encoding(self, inputs: Tensors, head_set: str) -> EncodedImages:
        encoded = tree_map_only(Tensor, lambda tensor: inputs[self._names[id(tensor)]], self._encoded[head_set])
        return encoded._replace(pixel_values=inputs["pixels"][None].permute(0, 3, 1, 2))


def _make_style_optional(graph: ir.Graph) -> None:
    """Give the `is_literal` input an initializer as its default, and broadcast it to all texts."""
    inputs = {value.name: value for value in graph.inputs}
    if (style := inputs.get("is_literal")) is None:
        return
    shape, expanded = ir.val("text_count"), ir.val("is_literal.expanded", style.dtype, style.shape)
    style.replace_all_uses_with(expanded)
    nodes = [
        ir.node("Shape", [inputs["word_counts"]], outputs=[shape]),
        ir.node("Expand", [style, shape], outputs=[expanded]),
    ]
    graph.insert_before(graph[0], nodes)
    style.const_value, style.shape = ir.tensor(np.array([False]), name=style.name), ir.Shape(["styles"])
    graph.register_initializer(style)


def name_tensors(nested: Any) -> Tensors:
    """Return the tensors of a pytree under names such as "image.base.head_state.boxes_BK4"."""
    return {
        ".".join(["image", *(str(key).strip(".[]'") for key in path)]): leaf
        for path, leaf in tree_flatten_with_path(nested)[0]
        if isinstance(leaf, Tensor)
    }


class _FunctionModule(nn.Module):
    def __init__(self, weights: nn.Module, function: Callable[[Tensors], Tensors], input_names: list[str]) -> None:
        super().__init__()
        self.weights, self._function, self._input_names = weights, function, input_names

    def forward(self, inputs: list[Tensor]) -> Tensors:
        with ExportableCalls():
            return self._function(dict(zip(self._input_names, inputs)))


@torch.no_grad()
def _trace_function(
    weights: nn.Module, function: Callable[[Tensors], Tensors], examples: Tensors, sizes: Mapping[str, Any]
) -> ir.Model:
    """Return `function` as a graph without unused inputs. `sizes` names the inputs' dynamic first dimensions."""
    # Inputs that share memory would become one input.
    inputs = [example.clone(memory_format=torch.contiguous_format) for example in examples.values()]
    shapes = [{0: sizes[name]} if name in sizes else {} for name in examples]
    with _suppress_exporter_output():
        module = _FunctionModule(weights, function, list(examples)).eval()
        program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=False)
        exported: Any = torch.onnx.export(
            program,
            input_names=list(examples),
            output_names=list(program.call_spec.out_spec.context),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
        model, limit = exported.model, _MAX_FOLDED_ELEMENTS
        # Folding turns the weights into plain matrices. Operator fusion is left to the runtime.
        fold_constants(model, onnx_shape_inference=True, input_size_limit=limit, output_size_limit=limit)
    RemoveUnusedNodesPass()(model)
    for unused in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(unused)
    # The exporter records each node's source file, which would disclose local paths.
    for part in (model, model.graph, *model.graph.all_nodes(), *model.graph.inputs, *model.graph.outputs):
        part.metadata_props.clear()
    return model


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """The exporter's warnings do not concern the user, because the export is verified numerically afterwards."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
