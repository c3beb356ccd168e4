"""Time and peak memory of each command and API call, on a small input and on one ten times as large.

The models are tiny and random, so that the measurements show how the surrounding code scales.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.processes import ProcessCost, measure_command, measure_python
from benchmarks.scoring import write_mask_files
from benchmarks.synthetic import generate_image
from deixis.recipes import load_recipe
from deixis_core.reporting.console import print_tables
from deixis_grounding.data.synthetic import write_scenes

TWO_STEPS = "train={steps: 2, max_epochs: null}"


def write_teacher(directory: Path) -> Path:
    tower = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    text_config = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}
    transformers.SiglipModel(
        transformers.SiglipConfig(vision_config=tower, text_config=tower | text_config)
    ).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1}, unk_token="[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"}))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return directory


def build_jobs(directory: Path, teacher: Path, scale: int) -> dict[str, list[Any] | str]:
    """Return command-line arguments or Python code by job name. Later jobs use the models that earlier ones train."""
    write_scenes(
        scenes := directory / "scenes", 1000 * scale, 100 * scale, load_recipe("grounding/quickstart").expressions.kinds
    )
    train, test, large = scenes / "train", scenes / "test", directory / "large.jpg"
    generate_image((round(1280 * scale**0.5), round(960 * scale**0.5)), 0).save(large)
    np.save(directory / "vectors.npy", np.random.default_rng(0).normal(size=(20_000 * scale, 64)).astype(np.float32))
    for images in (train, test):
        rows = (f"{path},an image numbered {path.stem} of {images.name}\n" for path in sorted(images.iterdir()))
        (directory / f"{images.name}.csv").write_text("filepath,title\n" + "".join(rows))
    predictions, labels = write_mask_files(directory, 2000 * scale)
    student, grounder, clip = (directory / name for name in ("student", "grounder", "clip"))
    distill = [
        "train",
        "distill/quickstart",
        TWO_STEPS,
        f"teachers={{siglip2: {teacher}, dinov2: null}}",
        "--data",
        train,
    ]
    ground = ["train", "grounding/quickstart", TWO_STEPS, f"student={student}", "validation_images=20"]
    towers = ["image={timm: test_resnet, size: 64}", "text.transformer={width: 64, layers: 1, length: 16}"]
    distill_clip = [
        "train",
        "clip/one-gpu",
        TWO_STEPS,
        "train.tokens=256",
        "validation_items=20",
        f"teacher={teacher}",
        *towers,
    ]
    top_one = ["--top", 1, "--threshold", 0]
    paths = f"sorted(pathlib.Path({str(test)!r}).iterdir())"
    return {
        "train distill, 1,000 images": [*distill, "--out", student],
        "the same with eval_data, 100": [*distill, f"eval_data=[{test}]", "--out", directory / "held-out"],
        "train grounding, 1,000 images": [*ground, "--data", scenes / "train.json", "--out", grounder],
        "train clip, 1,000 captions": [*distill_clip, "--data", directory / "train.csv", "--out", clip],
        "predict --save, 1.2 megapixels": [
            "predict",
            grounder,
            large,
            "a",
            *top_one,
            "--json",
            "--save",
            directory / "a.jpg",
        ],
        "predict, 50 texts": ["predict", grounder, test / "00000.png", *map(str, range(50 * scale)), *top_one],
        "label, 100 images": ["label", grounder, test, "a", "b", *top_one, "--out", directory / "labels.json"],
        "eval a grounder, 100 images": ["eval", grounder, "--data", scenes / "test.jsonl"],
        "eval a student, 100 captions": ["eval", student, "--data", directory / "test.csv"],
        "score, 2,000 masks": ["score", predictions, "--data", labels],
        "embed, 100 images": ["embed", student, test, "--out", directory / "features.npz"],
        "curate, 100 images": ["curate", test, "--model", student, "--size", 20, "--out", directory / "of-images"],
        "curate, 20,000 vectors": [
            "curate",
            directory / "vectors.npy",
            "--size",
            99,
            "--out",
            directory / "of-vectors",
        ],
        "Grounder.predict, 100 images": f"deixis.load({str(grounder)!r}).predict({paths}, 'a', 1, 0)",
        "Student.embed, 100 images": f"deixis.load({str(student)!r}).embed({paths})",
        "Clip.embed_images, 100 images": f"deixis.load({str(clip)!r}).embed_images({paths})",
        "Clip.embed_texts, 2,000": f"deixis.load({str(clip)!r}).embed_texts(list(map(str, range({2000 * scale}))))",
    }


def measure_job(job: list[Any] | str) -> ProcessCost:
    return measure_python("-c", f"import pathlib, deixis; {job}") if isinstance(job, str) else measure_command(*job)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["DEIXIS_CACHE"] = str(Path(temp_directory, "cache"))
        teacher = write_teacher(Path(temp_directory, "teacher"))
        small, large = (build_jobs(Path(temp_directory, str(scale)), teacher, scale) for scale in (1, 10))
        rows = [
            [name, *measure_job(small[name]).format_cells(), *measure_job(large[name]).format_cells()] for name in small
        ]
    print_tables([[["", "seconds", "peak, GB", "ten times: seconds", "peak, GB"], *rows]])


if __name__ == "__main__":
    main()
