"""Times each pseudo-labeling stage, with an empty cache, and then expression sampling, on a detection dataset."""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from deixis_core.device import get_default_device, get_inference_dtype
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.reporting.console import print_result
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.data.validation import validate_records
from deixis_grounding.expressions.config import ExpressionsConfig, LabellerConfig, RegionsConfig
from deixis_grounding.expressions.sampler import sample_class_queries, sample_expressions
from deixis_grounding.pseudo_labels.attributes import label_attributes
from deixis_grounding.pseudo_labels.batches import BatchRunner
from deixis_grounding.pseudo_labels.regions import label_regions
from deixis_grounding.pseudo_labels.sam_masks import label_masks

SAMPLED_VIEWS, CLASS_QUERIES = 1000, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=4000, help="images to label; a quarter of them get masks")
    arguments = parser.parse_args()
    records = load_dataset(arguments.data, None).records[: arguments.count]
    validate_records(records)

    device = get_default_device()
    runner = BatchRunner(device, get_inference_dtype(device))
    regions, masked = RegionsConfig(segmenter_size=640), records[: max(1, len(records) // 4)]
    stages = {
        "regions": (label_regions, records, regions),
        "masks": (label_masks, masked, regions),
        "attributes": (label_attributes, records, LabellerConfig(crop_size=176, min_area=0.03)),
    }
    with tempfile.TemporaryDirectory() as directory, pause_garbage_collection():
        os.environ["DEIXIS_CACHE"] = directory
        for name, (run_stage, selected, config) in stages.items():
            start = time.perf_counter()
            run_stage(selected, config, runner)
            print_result(f"{name}: {len(selected):,} images in {time.perf_counter() - start:.1f} s, with model loading")
    names = Counter(region.category for record in records for region in record.regions or ())
    masks = [bool(target.mask) for record in masked for target in record.iterate_targets()]
    print_result(f"{names.total() / len(records):.1f} regions per image, most often {names.most_common(8)}")
    print_result(f"{sum(masks):,} of {len(masks):,} objects have a mask")

    rng, config = random.Random(0), ExpressionsConfig(kinds=dict.fromkeys(ExpressionsConfig().kinds, 1))
    start = time.process_time()
    for record in rng.choices(records, k=SAMPLED_VIEWS):
        sample_expressions(record, config, rng)
        sample_class_queries(record, rng, CLASS_QUERIES)
    print_result(f"sampling: {1000 * (time.process_time() - start) / SAMPLED_VIEWS:.2f} ms per view")


if __name__ == "__main__":
    main()
