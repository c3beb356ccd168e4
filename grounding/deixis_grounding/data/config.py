"""Settings for reading label files."""

from typing import Literal

from deixis_core.config import Config


class LabelsConfig(Config):
    """These keys resolve what an annotation file leaves ambiguous."""

    orientation: Literal["upright", "stored"] | None = None
    """The labels were drawn on the `upright` image, after EXIF rotation, or on its `stored` pixels. The key is
    required when the annotated size matches only the stored pixels."""
    other_size: Literal["scale", "keep"] | None = None
    """When an image does not have the annotated size, `scale` resizes its labels and `keep` leaves them unchanged."""
    box_format: Literal["xywh", "xyxy"] | None = None
    """This is the format of `bbox` in COCO and Hugging Face data. It is required when the boxes look like corners."""
    crowds: Literal["crowds", "instances"] | None = None
    """This decides what `iscrowd: 1` marks. By default, CVAT's brush masks are instances and all others are crowds."""
    yolo_rows: Literal["box", "polygon", "degrees", "radians"] | None = None
    """This decides what a YOLO row with more than five columns is: a `box` whose further columns are ignored, a
    `polygon`, or a box and its angle in `degrees` or `radians`. It is required when the rows are ambiguous."""
    empty_photos: Literal["absent", "skip"] = "absent"
    """An image without objects is a negative for every class with `absent`, and is left out with `skip`."""
    split_from_name: bool = True
    """If false, names such as `instances_val.json` and `test/` do not set the split, so their images are trained on."""
