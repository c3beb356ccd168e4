"""Distills CLIP ViT-B/32 into DINOv2-small and MiniLM-L12 with 0, 4, 8 and 12 frozen layers. Reuses finished runs."""

import argparse
import json
import statistics
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

from safetensors.torch import load_file

import deixis
from benchmarks.distill_ablation import load_or_measure
from benchmarks.timing import DEVICE, compare_timings
from deixis_core.reporting.console import print_tables
from deixis_distill.captions import locate_images, read_captions
from deixis_distill.clip import targets
from deixis_distill.clip.evaluation import ClipExtractor
from deixis_distill.clip.model import Clip
from deixis_distill.clip.teacher import load_clip_teacher
from deixis_distill.evaluation.data import RetrievalData
from deixis_distill.evaluation.suite import evaluate_features

TEACHER = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
BATCH_SIZE, TOKENS_PER_IMAGE = 32, 49
# Without validation there is no early stopping, so every run takes the same steps.
OVERRIDES: dict[str, Any] = {
    "teacher": TEACHER,
    "image.size": 112,
    "text": {"teacher_layers": None, "vocabulary": None, "pretrained": "sentence-transformers/all-MiniLM-L12-v2"},
    "vocabulary_texts": 0,
    "max_items": None,
    "validation_items": 0,
    "patience": None,
    "loss.contrastive": 0.3,
    "train": {"max_epochs": None, "tokens": BATCH_SIZE * TOKENS_PER_IMAGE, "log_every": 1, "lr": 3e-4},
}


def score_model(model: Clip, pairs: list[tuple[Path, str]]) -> dict[str, float]:
    data = RetrievalData({"test": {path: [text] for path, text in pairs}})
    recalls = evaluate_features(ClipExtractor({"student": model}), data, ["test"])["test"]
    paths = [path for path, _ in pairs[:16]]
    return {
        "parameters, M": sum(weight.numel() for weight in model.parameters()) / 1e6,
        "ms per image": 1000 * compare_timings({"": partial(model.embed_images, paths)}, 3)[""] / len(paths),
        **{name: recalls[name]["student"] for name in ("t2i_r1", "i2t_r1", "t2i_r5")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a caption file, split here by image")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--pairs", type=int, default=768, help="training images, with one caption each")
    parser.add_argument("--eval-pairs", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=2)
    arguments, rows = parser.parse_args(), {}
    captions, root = read_captions(arguments.data), arguments.out
    files = locate_images(captions, arguments.data, None)
    pairs = list({files[row.image].resolve(): row.text for row in captions}.items())
    eval_pairs, training_pairs = pairs[: arguments.eval_pairs], pairs[arguments.eval_pairs :][: arguments.pairs]
    root.mkdir(parents=True, exist_ok=True)
    training_lines = (json.dumps({"image": str(path), "text": text}) + "\n" for path, text in training_pairs)
    (training_path := root / "pairs.jsonl").write_text("".join(training_lines))
    budget = {"calibration_items": arguments.pairs, "train.steps": arguments.epochs * arguments.pairs // BATCH_SIZE}

    def measure_run(frozen_count: int) -> dict[str, float]:
        overrides = OVERRIDES | budget | {"freeze": {"image": frozen_count, "text": frozen_count}}
        run = deixis.train("clip/laptop", training_path, out=root / str(frozen_count), overrides=overrides, resume=True)
        optimizer_state = load_file(next(run.glob("checkpoints/*/optimizer.safetensors")))
        step_seconds = [json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]
        return score_model(deixis.load(run, kind="clip"), eval_pairs) | {
            "trainable, M": sum(x.numel() for key, x in optimizer_state.items() if key.endswith("/exp_avg")) / 1e6,
            "ms per step": 1000 * statistics.median(step_seconds),
        }

    # All runs share one cache of teacher embeddings. Calibration fills it, so the timed steps exclude the teacher.
    with mock.patch.object(targets, "FeatureCache", cache(targets.FeatureCache)):
        for count in (0, 4, 8, 12):
            rows[f"{count} frozen"] = load_or_measure(root / f"{count}.json", partial(measure_run, count))
    rows["teacher"] = load_or_measure(
        root / "teacher.json", lambda: score_model(load_clip_teacher(TEACHER).to(DEVICE), eval_pairs)
    )
    columns = list(rows["0 frozen"])
    cells = [[name, *(f"{row[key]:.1f}" if key in row else "-" for key in columns)] for name, row in rows.items()]
    print_tables([[["model", *columns], *cells]])


if __name__ == "__main__":
    main()
