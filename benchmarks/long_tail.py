"""Curates a long-tailed pool, and distills on the selection and on a random subset. Finished runs are reused."""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import deixis
from benchmarks.distill_ablation import OVERRIDES, RECIPE, ClassificationScorer, load_or_measure, print_results
from deixis_core.data.discovery import find_image_directory

COMMON_CLASS_COUNT, IMAGES_PER_RARE_CLASS = 10, 6
CURATION_RESOLUTION = {"max_pixels": 154**2, "square": True}


def select_common_classes(coco_path: Path, max_class_size: int) -> list[list[str]]:
    """Group images by the class of their largest object, if it covers a tenth of them. Sizes follow Zipf's law."""
    coco, paths_by_class = json.loads(coco_path.read_text()), defaultdict(list)
    root = find_image_directory([image["file_name"] for image in coco["images"]], coco_path, None)
    assert root is not None
    by_area = sorted(coco["annotations"], key=lambda annotation: annotation["bbox"][2] * annotation["bbox"][3])
    largest = {annotation["image_id"]: annotation for annotation in by_area}
    for image in (image for image in coco["images"] if image["id"] in largest):
        *_, width, height = largest[image["id"]]["bbox"]
        if width * height > image["width"] * image["height"] / 10:
            paths_by_class[largest[image["id"]]["category_id"]].append(str(root.resolve() / image["file_name"]))
    ranked = sorted(paths_by_class.values(), key=len, reverse=True)[:COMMON_CLASS_COUNT]
    return [paths[: max_class_size // rank] for rank, paths in enumerate(ranked, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", required=True, type=Path, help="COCO instances, which provide the common classes")
    parser.add_argument("--classes", required=True, type=Path, help="train and val directories of the rare classes")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--size", type=int, default=200, help="the subsets' size, a third of the largest class's")
    parser.add_argument("--eval-images", type=int, default=300)
    arguments, paths_by_label = parser.parse_args(), defaultdict(list)
    scorer, root, size = ClassificationScorer(arguments.classes, arguments.eval_images), arguments.out, arguments.size
    for path, label in scorer.data.train:
        paths_by_label[label].append(str(path.resolve()))
    rare = {path for paths in paths_by_label.values() for path in paths[:IMAGES_PER_RARE_CLASS]}
    common = select_common_classes(arguments.coco, 3 * size)
    pool = sorted(rare) + [path for paths in common for path in paths]
    root.mkdir(parents=True, exist_ok=True)
    (root / "pool.txt").write_text("\n".join(pool))
    overrides = OVERRIDES | {"teachers.dinov2": None, "calibration_images": size, "train.steps": arguments.steps}

    def measure_run(method: str, seed: int) -> dict[str, float]:
        subset, run = random.Random(seed).sample(pool, size), root / f"{method}-{seed}"
        if method == "curated":
            options = {"out": root / "curation", "seed": seed, "resolution": CURATION_RESOLUTION}
            subset = deixis.curate(root / "pool.txt", size, **options).read_text().splitlines()
        (manifest := root / f"{run.name}.txt").write_text("\n".join(subset))
        deixis.train(RECIPE, manifest, out=run, overrides=overrides | {"teacher_cache": root / "teachers"}, resume=True)
        scores = load_or_measure(root / f"{run.name}.json", lambda: scorer.score_run(run, compare_with_teacher=False))
        return {"rare images, %": 100 * len(rare.intersection(subset)) / size, **scores}

    results = {name: [measure_run(name, seed) for seed in range(arguments.seeds)] for name in ("random", "curated")}
    print(f"Common class sizes: {list(map(len, common))}. Rare images: {len(rare) / len(pool):.1%} of {len(pool):,}.")
    print_results("subset", results)


if __name__ == "__main__":
    main()
