"""The predictor that runs an export on ONNX Runtime."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from deixis_core.data.training_record import TRAINING_RECORD_FILE
from deixis_core.errors import UserError
from deixis_core.extras import require_extra
from deixis_core.pretrained.tokenizer import LazyTokenizer
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_grounding.config import GrounderConfig
from deixis_grounding.inference.backend import Backend, QueryOutputs
from deixis_grounding.inference.head_routing import route_text
from deixis_grounding.inference.postprocess import SelectedDetections
from deixis_grounding.inference.predictor import Predictor
from deixis_grounding.inference.prompts import RoutedQuery

with require_extra("export", "Running an ONNX export"):
    import onnxruntime

type Arrays = dict[str, np.ndarray]

TOKENIZER_FILE, CLASSES_FILE = "tokenizer.json", "classes.npz"
TEXT_INPUTS = ("words", "word_counts", "embeddings", "is_literal")
_MAX_CACHED_TEXTS = 4096
_LOG_FATAL_ONLY = 4


def get_graph_suffixes(config: GrounderConfig) -> dict[str, str]:
    """Return the suffix of each head set's `query` and `masks` graphs: "", "-specialist", "-specialist-2" and so on."""
    suffixes = ["", "-specialist", *(f"-specialist-{number}" for number in range(2, len(config.head_sets)))]
    return dict(zip(config.head_sets, suffixes))


class ExportedGrounder(Predictor):
    """Predicts with the ONNX export in `directory`, on the CPU."""

    def __init__(self, directory: ModelDirectory, device: str = "cpu") -> None:
        if device not in ("cpu", "auto"):
            raise UserError(f"Deixis runs an export only on the CPU. For {device}, load the model that it came from.")
        config = directory.parse_config(GrounderConfig)
        # The graphs do not include the exemplar matcher.
        self._config = config.model_copy(update={"head": config.head.model_copy(update={"exemplars": False})})
        self._path = directory.path
        super().__init__(OnnxBackend(directory.path, self._config))

    @property
    def config(self) -> GrounderConfig:
        return self._config

    @property
    def training_image_record(self) -> bytes | None:
        path = self._path / TRAINING_RECORD_FILE
        return path.read_bytes() if path.is_file() else None


class OnnxBackend(Backend):
    # The graphs take one image at a time.
    max_patches = 1

    def __init__(self, directory: Path, config: GrounderConfig) -> None:
        saturates = bool(OnnxGraph(directory / "saturates.onnx")({})["saturates"])
        self._suffixes, self._patch_size = get_graph_suffixes(config), config.vlm.encoder.patch_size
        length = config.vlm.text_tower.length if config.vlm.text_tower else None
        self._encode_text: Callable[[str], Arrays]
        if (directory / CLASSES_FILE).exists():
            self._encode_text = classes = _FixedClasses(directory / CLASSES_FILE)
            suffixes = {self._suffixes[route_text(name, config)] for name in classes.names}
        else:
            tokenizer, graph = (
                LazyTokenizer(directory / TOKENIZER_FILE, length),
                OnnxGraph(directory / "text.onnx", saturates),
            )
            self._encode_text = lru_cache(_MAX_CACHED_TEXTS)(
                lambda text: graph({"ids": np.array(tokenizer.encode_texts([text.lower()])[0], dtype=np.int64)})
            )
            suffixes = set(self._suffixes.values())
        per_head_set = ["query", "masks"] if config.has_masks else ["query"]
        names = ["image", *(name + suffix for name in per_head_set for suffix in suffixes)]
        self._graphs = {name: OnnxGraph(directory / f"{name}.onnx", saturates) for name in names}

    def encode_images(self, pixels: Sequence[np.ndarray], head_sets: Sequence[str]) -> dict[str, Arrays]:
        inputs, side = {"pixels": pixels[0]}, self._graphs["image"].input_shapes["pixels"][0]
        if len(pixels[0]) != side:
            raise UserError(
                f"The resolution of this export is {side}. Use tiles, or export with --resolution {len(pixels[0])}."
            )
        return dict.fromkeys(head_sets, inputs | self._graphs["image"](inputs))

    def decode_queries(self, encoded: Arrays, queries: Sequence[Sequence[RoutedQuery]], head_set: str) -> QueryOutputs:
        texts, suffix = [self._encode_text(query.text) for query in queries[0]], self._suffixes[head_set]
        inputs = encoded | {"is_literal": np.array([query.is_literal for query in queries[0]])}
        inputs |= {name: np.concatenate([text[name] for text in texts]) for name in texts[0]}
        arrays = encoded | self._graphs[f"query{suffix}"](inputs)
        return _OnnxOutputs(arrays, self._graphs.get(f"masks{suffix}"), len(encoded["pixels"]) // self._patch_size)


class OnnxGraph:
    """A session that takes its inputs by name from a dict, which may hold other arrays too."""

    def __init__(self, path: Path, saturates: bool = False) -> None:
        """`saturates` selects the slower int8 kernels that cannot saturate."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        # By default the runtime uses every core of the host, even inside a container.
        thread_count = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = int(thread_count) if thread_count.isdecimal() else 0
        # Each session has its own threads, which would keep spinning while the next graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.x64quantprecision", str(int(saturates)))
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # The runtime's errors have no common base class.
            raise UserError(f"Cannot load {path} ({error}). Copy the whole directory again.") from None
        inputs = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        self.input_shapes = {each.name: each.shape for each in inputs}
        self._output_names = [each.name for each in self._session.get_outputs()]

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        return dict(
            zip(self._output_names, self._session.run(None, {name: arrays[name] for name in self.input_shapes}))
        )


@dataclass
class _OnnxOutputs(QueryOutputs):
    arrays: Arrays
    mask_graph: OnnxGraph | None
    grid_side: int

    def __post_init__(self) -> None:
        self.xp, self.logits_BQK, self.boxes_BQK4 = np, self.arrays["logits"][None], self.arrays["boxes"][None]

    def compute_masks(self, detections: SelectedDetections) -> np.ndarray:
        assert self.mask_graph is not None
        indices = {"chosen_texts": detections.query_M, "chosen_candidates": detections.candidate_M}
        return self.mask_graph(self.arrays | indices)["masks"]

    def compute_heat_maps(self) -> np.ndarray:
        return self.arrays["heat"].reshape(1, -1, self.grid_side, self.grid_side)


class _FixedClasses:
    """The stored text features of an export without a text encoder."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as stored:
            self.names = stored["names"].tolist()
            self._arrays = {
                name.lower(): {key: stored[f"{index}/{key}"] for key in TEXT_INPUTS}
                for index, name in enumerate(self.names)
            }

    def __call__(self, text: str) -> Arrays:
        if text.lower() not in self._arrays:
            raise UserError(f"This export has no text encoder. Its classes are {self.names}, and not {text!r}.")
        return self._arrays[text.lower()]
