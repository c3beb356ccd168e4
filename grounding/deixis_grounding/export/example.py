"""Runs the export in this directory without Deixis and without torch, and prints one JSON line per instance.

pip install numpy pillow tokenizers onnxruntime
python example.py street.jpg "the man in the red coat"
"""

import argparse
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

DIRECTORY = Path(__file__).parent
Arrays = dict[str, np.ndarray]


@cache
def load_graph(name: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # int8 matmuls saturate on some CPUs. The exact kernels are slower, so they are selected only there.
    if name != "saturates" and run_graph("saturates", {})["saturates"]:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(DIRECTORY / f"{name}.onnx", options, ["CPUExecutionProvider"])


def run_graph(name: str, arrays: Arrays) -> Arrays:
    """Return `arrays` together with the graph's outputs. Every graph finds its inputs among them by name."""
    graph = load_graph(name)
    inputs = [*graph.get_inputs(), *graph.get_overridable_initializers()]
    outputs = graph.run(None, {each.name: arrays[each.name] for each in inputs})
    return arrays | dict(zip((each.name for each in graph.get_outputs()), outputs))


def encode_text(text: str, style: str | None) -> Arrays:
    """Return the query graph's inputs for one text. For several texts, concatenate each of these arrays."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(DIRECTORY / "tokenizer.json"))
    # From version 1.0 of the library, a tokenizer must be compiled before it can encode.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    ids = np.array(tokenizer.encode(" ".join(text.lower().split())).ids, dtype=np.int64)
    # A bare name is literal. A word of position or relation makes the text a referring expression.
    is_name = set(read_lines("referring_words.txt")).isdisjoint(split_words(text))
    return run_graph("text", {"ids": ids}) | {"is_literal": np.array([style == "literal" if style else is_name])}


def find_graph_suffix(text: str) -> str:
    """Return the suffix of the graphs of the fine-tuned head set that has `text` as a class name, if there is one."""
    name = " ".join(split_words(text))
    for path in DIRECTORY.glob("specialities*.txt"):
        if not {name, re.sub(r"^(an?|the) ", "", name)}.isdisjoint(read_lines(path.name)):
            return path.stem.replace("specialities", "-specialist")
    return ""


def split_words(text: str) -> list[str]:
    return re.sub(r"[-_/.,;:!?()\"']", " ", text.casefold()).split()


def read_lines(name: str) -> list[str]:
    return (DIRECTORY / name).read_text(encoding="utf-8").splitlines()


def print_instances(text: str, inputs: Arrays, suffix: str, size: tuple[int, int], threshold: float) -> None:
    outputs = run_graph(f"query{suffix}", inputs)
    scores = np.exp(-np.logaddexp(0, -outputs["logits"][0]))
    selected = np.array([index for index in np.argsort(-scores) if scores[index] >= threshold and scores[index] > 0])
    if len(selected) and (DIRECTORY / f"masks{suffix}.onnx").exists():
        indices = {"chosen_texts": np.zeros_like(selected), "chosen_candidates": selected}
        outputs = run_graph(f"masks{suffix}", outputs | indices)
    for rank, candidate in enumerate(selected):
        box = outputs["boxes"][0, candidate] * (size * 2)
        instance = {"text": text, "score": float(scores[candidate]), "box": box.round(2).tolist()}
        if "masks" in outputs:
            # The logits cover the whole image, but are meaningful only inside the box.
            logits = Image.fromarray(outputs["masks"][rank]).resize(size, Image.Resampling.BILINEAR)
            x1, y1, x2, y2 = box.round().astype(int)
            instance["mask_area"] = int((np.asarray(logits)[y1:y2, x1:x2] > 0).sum())
        print(json.dumps(instance))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("texts", nargs="*", help="default: all class names of an export that was made with --classes")
    parser.add_argument("--threshold", type=float)
    parser.add_argument("--style", choices=["literal", "referring"], help="default: decided from each text's words")
    parser.add_argument("--graphs", help="specialist, specialist-2, ...: a fine-tuned head set to answer all texts")
    arguments = parser.parse_args()
    config = json.loads((DIRECTORY / "config.json").read_text(encoding="utf-8"))
    threshold = config["threshold"] if arguments.threshold is None else arguments.threshold

    if (DIRECTORY / "classes.npz").exists():
        # The export has no text encoder. Class i has the arrays "i/words", "i/word_counts" and so on.
        stored, keys = np.load(DIRECTORY / "classes.npz"), ("words", "word_counts", "embeddings", "is_literal")
        classes = {name: {key: stored[f"{i}/{key}"] for key in keys} for i, name in enumerate(stored["names"].tolist())}
        if not classes.keys() >= set(arguments.texts):
            parser.error(f"this export has only the classes {', '.join(classes)}")
        texts = {name: classes[name] for name in arguments.texts or classes}
    elif arguments.texts:
        texts = {text: encode_text(text, arguments.style) for text in arguments.texts}
    else:
        parser.error("give at least one text")

    # The image graph runs once for an image, whatever the texts.
    image = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
    side = load_graph("image").get_inputs()[0].shape[0]
    features = run_graph("image", {"pixels": np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))})
    for text, arrays in texts.items():
        suffix = f"-{arguments.graphs}" if arguments.graphs else find_graph_suffix(text)
        print_instances(text, features | arrays, suffix, image.size, threshold)


if __name__ == "__main__":
    main()
