"""Prediction latency and throughput. A GPU compares CUDA graphs with eager mode, and a CPU torch with the ONNX export.

With --random-weights, it builds the architecture of deixis-base and downloads nothing.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from random import Random

import torch

import deixis
from benchmarks.synthetic import generate_image, write_images
from benchmarks.timing import DEVICE, ON_GPU, compare_timings
from deixis.api import DEFAULT_MODEL
from deixis.exports import export_model
from deixis_core.pretrained import hub
from deixis_core.process import configure_process
from deixis_core.reporting.console import print_tables
from deixis_core.serialization.migrations import migrate_model_config
from deixis_grounding.config import GrounderConfig
from deixis_grounding.expressions.nouns import COCO_CLASSES, NOUNS
from deixis_grounding.inference.predictor import Predictor
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.build import rebuild_vlm

type Jobs = Mapping[str, Callable[[], object]]

IMAGE = generate_image((640, 480), 0)
FIRST, FOLLOW_UP, NAMES = "new image and text", "follow-up text", "80 class names"
# CUDA graphs are captured in the third call.
WARMUP_ROUNDS = 4 if ON_GPU else 1
_DISTINCT_FILES = 64


def build_jobs(predictor: Predictor) -> Jobs:
    """Return the timed tasks. A text is new in each call, and its prediction includes the best instance's mask."""
    # Random nouns keep the texts out of the disk cache of earlier runs.
    rng, nouns = Random(), [noun for noun in NOUNS if " " not in noun]
    texts = ("the {} near the red {}".format(*rng.sample(nouns, 2)) for _ in count())
    encoding = predictor.look(IMAGE)
    predictor.ask(encoding, [COCO_CLASSES])
    return {
        FIRST: lambda: predictor.predict(IMAGE, next(texts), top=1, threshold=0).instances[0].mask,
        FOLLOW_UP: lambda: predictor.ask(encoding, [[next(texts)]], top=1, threshold=0)[0][0].instances[0].mask,
        NAMES: lambda: predictor.predict(IMAGE, COCO_CLASSES, threshold=1, best_of_image=100),
    }


def print_latencies(contenders: Mapping[str, Jobs], rounds: int) -> None:
    """Print each contender's median times, and their ratios to the first contender's."""
    # A job that serves two tasks is timed once.
    jobs = {str(id(job)): job for tasks in contenders.values() for job in tasks.values()}
    compare_timings(jobs, WARMUP_ROUNDS)
    times = compare_timings(jobs, rounds)
    seconds = {name: [times[str(id(job))] for job in tasks.values()] for name, tasks in contenders.items()}
    baseline = next(iter(seconds.values()))
    rows = [
        [name, *(f"{1000 * own:,.1f} ({own / reference:.1f}x)" for own, reference in zip(row, baseline))]
        for name, row in seconds.items()
    ]
    print_tables([[["milliseconds", FIRST, FOLLOW_UP, NAMES], *rows]])


def measure_throughput(predictor: Predictor, paths: list[Path], image_count: int, *, with_masks: bool) -> float:
    """Return images per second from JPEG files to the best 100 boxes of 80 names, or to the best 8 with RLE masks."""
    pairs = [(paths[index % len(paths)], COCO_CLASSES) for index in range(image_count)]
    start_time = time.perf_counter()
    for predictions in predictor.predict_each(pairs, threshold=1, best_of_image=8 if with_masks else 100):
        _ = [each.rle() if with_masks else each.box for prediction in predictions for each in prediction]
    return image_count / (time.perf_counter() - start_time)


@torch.no_grad()
def build_random_model(directory: Path) -> GroundingModel:
    """Return the architecture of deixis-base with random weights and a word-level tokenizer."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = sorted({word for noun in (*NOUNS, *COCO_CLASSES) for word in noun.split()})
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = json.loads((hub.resolve_model(DEFAULT_MODEL) / "config.json").read_text(encoding="utf-8"))
    version, kind = settings.pop("format_version"), settings.pop("kind")
    settings["vlm"]["text_tower"]["vocabulary"] = len(vocabulary)
    config = GrounderConfig.model_validate(migrate_model_config(settings, version, kind))
    with DEVICE:
        model = GroundingModel(config, rebuild_vlm(config.vlm, directory))
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        # The tables are uninitialized, and zeros would run faster than real weights.
        if name.endswith(("_table", ".vocabulary")) or (tensor.requires_grad and not tensor.any()):
            tensor.normal_(std=0.02)
    return model.eval().to(DEVICE)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--export", type=Path, help="on a CPU, the model's ONNX export, which is otherwise made first")
    parser.add_argument("--rounds", type=int, default=30 if ON_GPU else 5)
    return parser


def load_predictors(arguments: argparse.Namespace, directory: Path) -> dict[str, Predictor]:
    configure_process()
    random = arguments.random_weights
    model = build_random_model(directory) if random else GroundingModel.from_pretrained(arguments.model)
    predictors: dict[str, Predictor] = {"Deixis": deixis.Grounder(model).freeze()}
    if ON_GPU:
        return predictors | {"Deixis, eager": deixis.Grounder(model)}
    if arguments.export is None and not random:
        export_model(arguments.model, directory / "export")
        arguments.export = directory / "export"
    return predictors | (
        {"Deixis, int8 export": deixis.load(arguments.export, kind="grounder")} if arguments.export else {}
    )


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        predictors = load_predictors(arguments, Path(name))
        print_latencies({name: build_jobs(each) for name, each in predictors.items()}, arguments.rounds)
        paths = sorted(write_images(Path(name, "images"), _DISTINCT_FILES if ON_GPU else 8, 560).iterdir())
        rows = [["images/s with 80 class names", "boxes", "masks"]]
        for label, predictor in predictors.items():
            if ON_GPU:
                measure_throughput(predictor, paths, 128, with_masks=True)
            rates = [measure_throughput(predictor, paths, 1024 if ON_GPU else 8, with_masks=x) for x in (False, True)]
            rows.append([label, *(f"{rate:,.1f}" for rate in rates)])
        print_tables([rows])
    runners = getattr(predictors["Deixis"]._backend, "runners", [])
    graphs = f" CUDA graphs for images, queries, texts and masks: {[len(each.graphs) for each in runners]}."
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, {torch.get_num_threads()} threads.{graphs * ON_GPU}")


if __name__ == "__main__":
    main()
