"""The contents of the downloadable files."""

import io
import json
import re
import zipfile
from collections.abc import Sequence

from PIL import Image

from deixis_core.errors import UserError
from deixis_grounding.inference.results import Prediction

MAX_SLUG_LENGTH = 40


def encode_json_lines(predictions: Sequence[Prediction], image_name: str) -> bytes:
    return "".join(json.dumps(prediction.to_json(image_name)) + "\n" for prediction in predictions).encode()


def encode_mask_archive(predictions: Sequence[Prediction]) -> bytes:
    """Return a ZIP file with one binary PNG per instance (masks can overlap), at the original image size."""
    if not any(prediction.instances for prediction in predictions):
        raise UserError("No instance reaches this threshold, so there are no masks.")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for text_number, prediction in enumerate(predictions, 1):
            slug = re.sub(r"\W+", "-", prediction.text)[:MAX_SLUG_LENGTH].strip("-")
            for rank, instance in enumerate(prediction.instances, 1):
                Image.fromarray(instance.render()).save(png := io.BytesIO(), "PNG")
                archive.writestr(f"{text_number}-{slug}-{rank:03d}.png", png.getvalue())
    return content.getvalue()
