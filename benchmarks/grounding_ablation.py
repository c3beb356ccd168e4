"""The paper's table and its controls, at one batch size and one number of steps. Finished rows are kept."""

import argparse
import json
from pathlib import Path
from typing import Any

import deixis
from benchmarks.accuracy import score_imagenette
from deixis_core.reporting.console import print_tables
from deixis_core.serialization.model_directory import ModelDirectory

SIGLIP = "google/siglip2-base-patch16-224"


def list_rows(student: str) -> dict[str, dict[str, Any]]:
    """Return each row's changes to `grounding/gram`."""
    encoder = ModelDirectory.open(student, "student").settings["encoder"]
    return {
        "scratch": {"encoder": encoder, "vlm.text_encoder": SIGLIP, "vlm.frozen_layers": 0, "loss.gram": 0},
        "student": {"student": student, "loss.gram": 0},
        "gram": {"student": student},
        "siglip2": {"student": SIGLIP},
        "frozen": {"student": student, "tune_encoder": False},
        "one-fusion-layer": {"student": student, "tune_encoder": False, "vlm.frozen_layers": 11},
        "voting": {
            "student": student,
            "head": {"kind": "voting", "candidates": 24},
            "vlm.window": None,
            "loss.point": 1,
        },
    }


def measure_row(run: Path, changes: dict[str, Any], arguments: argparse.Namespace) -> dict[str, float]:
    keys = changes | {"eval_data": list(map(str, arguments.eval_data))}
    overrides = [*(f"{key}={json.dumps(value)}" for key, value in keys.items()), *arguments.set]
    deixis.train("grounding/gram", arguments.data, out=run, overrides=overrides, resume=True)
    scores = {split: each["acc50"] for split, each in deixis.evaluate(run, arguments.eval_data).items()}
    grounder = deixis.load(run)
    if arguments.imagenette:
        scores["unseen names"] = score_imagenette(grounder, arguments.imagenette)["right name first"]
    return scores | {key: value for key, value in grounder.config.card.scores.items() if key.startswith("drift")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", required=True)
    parser.add_argument("--data", required=True, nargs="+", type=Path, help="training sentences")
    parser.add_argument("--eval-data", required=True, nargs="+", type=Path, help="evaluation sentences")
    parser.add_argument("--imagenette", type=Path, help="as for benchmarks.accuracy")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--only", nargs="+", help="the rows to run")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every row")
    arguments, results = parser.parse_args(), {}
    for name, changes in list_rows(arguments.student).items():
        path = arguments.out / f"{name}.json"
        if not path.exists() and name in (arguments.only or [name]):
            path.write_text(json.dumps(measure_row(arguments.out / name, changes, arguments)))
        if path.exists():
            results[name] = json.loads(path.read_text())
    keys = dict.fromkeys(key for row in results.values() for key in row)
    rows = [[key, *(f"{row[key]:.3g}" if key in row else "" for row in results.values())] for key in keys]
    print_tables([[["", *results], *rows]])


if __name__ == "__main__":
    main()
