"""Writes small images and label files, and loads them as training does."""

import json
import random

import numpy as np
from PIL import Image

from deixis.datasets import RunData
from deixis_grounding.config import GroundingRecipe
from deixis_grounding.data import masks
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.data.validation import validate_records

SIZE, XYWH, XYXY = (80, 40), [10, 5, 30, 20], (10, 5, 40, 25)
TRIANGLE = [10, 5, 40, 5, 40, 25]
YOLO_BOX = "1 0.3125 0.375 0.375 0.5"
CLASSES = [{"id": 1, "name": "Dog"}, {"id": 2, "name": "cat"}]


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def write_image(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.frombuffer(random.Random(str(path.parts[-4:])).randbytes(40 * 80 * 3), np.uint8)
    Image.fromarray(pixels.reshape(40, 80, 3)).save(path, **options)
    return path


def write_coco(path, names=("a.jpg",), labels=({},), *, image_directory=None, image=(), categories=CLASSES):
    """Each image gets one annotation for each entry of `labels`, which overrides the default keys."""
    for name in names if image_directory is not False else ():
        write_image((image_directory or path.parent) / name)
    images = [{"id": n, "file_name": name, "width": 80, "height": 40} | dict(image) for n, name in enumerate(names)]
    annotations = [{"image_id": n, "category_id": 1, "bbox": XYWH} | each for n in range(len(names)) for each in labels]
    annotations = [{"id": n} | each for n, each in enumerate(annotations, 1)]
    return write_file(path, {"images": images, "annotations": annotations, "categories": categories})


def load_validated(path, **keys):
    config = LabelsConfig(**keys)
    data = load_dataset(path, None, config)
    validate_records(data.records, config)
    return data


def load_objects(path, **keys):
    return [label for record in load_validated(path, **keys).records for label in record.objects]


def build_training_data(*data, **keys):
    return RunData(data, None, [], labels=LabelsConfig(**keys)).build_grounding_data(GroundingRecipe())


def make_rle(box=XYXY):
    mask = np.zeros(SIZE[::-1], bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return masks.encode_mask(mask)
