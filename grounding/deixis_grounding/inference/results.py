"""Predictions. Coordinates are pixels of the upright original image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from deixis_core.data.images import ImageSource, Size, load_image, load_preview
from deixis_core.extras import require_extra
from deixis_grounding.config import BASE_HEAD_SET
from deixis_grounding.data.masks import Rle, encode_mask
from deixis_grounding.data.records import Box
from deixis_grounding.inference.visualization import Shape, draw_shapes

if TYPE_CHECKING:
    import supervision

FULL_WINDOW: Box = (0, 0, 1, 1)
_MAX_LABEL_LENGTH = 40
_NOTEBOOK_SIDE = 800


class LazyArray:
    """An array that is computed when it is first indexed or pickled. The inputs of `compute` are then released."""

    def __init__(self, compute: Callable[[], np.ndarray]) -> None:
        self._value: Callable[[], np.ndarray] | np.ndarray = compute

    def materialize(self) -> np.ndarray:
        if callable(value := self._value):
            self._value = value = value()
        return value

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.materialize()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.materialize(),)


@dataclass(eq=False)
class Instance:
    """One detected object.

    Attributes:
        box: x1, y1, x2, y2.
        score: From 0 to 1.
        image_size: The width and height of the image.
        mask_batch: Low-resolution mask logits of several instances, or None if the model predicts no masks.
        mask_index: This instance's index in `mask_batch`.
        window: The tile that the mask logits cover, as fractions of the image.
    """

    box: Box
    score: float
    image_size: Size = field(repr=False)
    mask_batch: LazyArray | np.ndarray | None = field(default=None, repr=False)
    mask_index: int = field(default=0, repr=False)
    window: Box = field(default=FULL_WINDOW, repr=False)

    @property
    def mask_logits(self) -> np.ndarray | None:
        return None if self.mask_batch is None else self.mask_batch[self.mask_index]

    @cached_property
    def mask(self) -> np.ndarray:
        """Booleans of shape (height, width). It is the filled box if the model predicts no masks."""
        return self.render()

    def rle(self) -> Rle:
        """Return the mask as COCO's compressed run-length encoding."""
        return encode_mask(self.render(order="F"))

    def render(self, size: Size | None = None, order: Any = "C") -> np.ndarray:
        """Return a new mask of `size` (width, height), by default the image's, in NumPy's memory `order`."""
        width, height = size = size or self.image_size
        x1, y1, x2, y2 = (round(value * new / old) for value, new, old in zip(self.box, size * 2, self.image_size * 2))
        left, top = min(x1, width - 1), min(y1, height - 1)
        right, bottom = max(x2, left + 1), max(y2, top + 1)
        mask = np.zeros((height, width), dtype=bool, order=order)
        if (logits := self.mask_logits) is None:
            mask[top:bottom, left:right] = True
            return mask
        # The logits are upsampled before thresholding, and only inside the box, which bounds the cost on a large image.
        start, end = np.array(self.window[:2] * 2), np.array(self.window[2:] * 2)
        fractions = ((np.array([left, top, right, bottom]) / (size * 2) - start) / (end - start)).clip(0, 1)
        region = tuple((fractions * (logits.shape[::-1] * 2)).tolist())
        upsampled = Image.fromarray(logits).resize((right - left, bottom - top), Image.Resampling.BILINEAR, region)
        mask[top:bottom, left:right] = np.asarray(upsampled) > 0
        return mask

    def __str__(self) -> str:
        return f"score {self.score:.2f}  box [{', '.join(f'{value:.0f}' for value in self.box)}]"


@dataclass(eq=False)
class Prediction:
    """The instances of one query in one image. It has a length, iterates over them, and is false if there is none.

    Attributes:
        text: The query's text, as it was given.
        instances: In order of descending score.
        image: The image, as it was given.
        image_size: Its upright width and height.
        heat_map_batch: The heat maps of several queries.
        heat_map_index: This query's index in `heat_map_batch`.
        at_limit: Whether it has the model's maximum number of instances, so that the image may contain more.
        head_set: The name of the head set that predicted it.
        is_routed: Whether the model has several head sets.
    """

    text: str
    instances: list[Instance]
    image: ImageSource = field(repr=False)
    image_size: Size = field(repr=False)
    heat_map_batch: LazyArray | np.ndarray = field(repr=False)
    heat_map_index: tuple[int, ...] = field(default=(), repr=False)
    at_limit: bool = False
    head_set: str = BASE_HEAD_SET
    is_routed: bool = field(default=False, repr=False)

    def __len__(self) -> int:
        return len(self.instances)

    def __iter__(self) -> Iterator[Instance]:
        return iter(self.instances)

    @property
    def boxes(self) -> np.ndarray:
        """x1, y1, x2, y2, of shape (N, 4)."""
        return np.array([instance.box for instance in self.instances]).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        """Shape (N,)."""
        return np.array([instance.score for instance in self.instances])

    @property
    def masks(self) -> np.ndarray:
        """Booleans of shape (N, height, width), rendered on each access."""
        masks = np.empty((len(self), *self.image_size[::-1]), dtype=bool)
        for mask, instance in zip(masks, self.instances):
            mask[:] = instance.render()
        return masks

    @property
    def heat_map(self) -> np.ndarray:
        """How strongly the query selects each patch, from 0 to 1, of shape (rows, columns)."""
        return self.heat_map_batch[self.heat_map_index]

    def above(self, threshold: float) -> "Prediction":
        """Return a copy with the instances that score at least `threshold`."""
        instances = [instance for instance in self.instances if instance.score >= threshold]
        return replace(self, instances=instances, at_limit=self.at_limit and len(instances) == len(self))

    def draw(self) -> Image.Image:
        """Return the image with the boxes, masks and labels drawn on it."""
        return draw_predictions([self])

    def to_json(self, image_name: str) -> dict[str, Any]:
        """Return a line of `deixis predict --json`, with `image_name` under "image"."""
        instances = [{"box": list(each.box), "score": each.score, "mask": each.rle()} for each in self.instances]
        optional = {"at_limit": self.at_limit, "head_set": self.is_routed and self.head_set}
        required = {"image": image_name, "text": self.text, "instances": instances}
        return required | {key: value for key, value in optional.items() if value}

    def to_supervision(self, class_id: int = 0, *, with_masks: bool = True) -> "supervision.Detections":
        """Return `supervision.Detections` of class `class_id`, with the text as `class_name`."""
        with require_extra("supervision", "to_supervision"):
            import supervision
        has_masks = with_masks and any(instance.mask_batch is not None for instance in self.instances)
        return supervision.Detections(
            xyxy=self.boxes,
            mask=self.masks if has_masks else None,
            confidence=self.scores,
            class_id=np.full(len(self), class_id),
            data={"class_name": np.full(len(self), self.text)},
        )

    def __str__(self) -> str:
        lines = [f"  {instance}" for instance in self.instances] or ["  not found"]
        if self.at_limit:
            lines.append("  This is the model's instance limit, so there may be more. Use tiles to find them.")
        return "\n".join([f"{self.text} (head set {self.head_set}):" if self.is_routed else f"{self.text}:", *lines])

    def _repr_png_(self) -> bytes | None:
        return draw_predictions([self], load_preview(self.image, _NOTEBOOK_SIDE))._repr_png_()


def draw_predictions(
    predictions: Sequence[Prediction], image: Image.Image | None = None, *, with_text: bool = True
) -> Image.Image:
    """Draw one image's predictions, each in its own color, on that image or on `image`, a resized copy of it."""
    image = image or load_image(predictions[0].image)
    shapes = (
        Shape(
            instance.box,
            None if instance.mask_batch is None else instance.render(image.size),
            f"{prediction.text[:_MAX_LABEL_LENGTH] * with_text} {instance.score:.2f}",
            index,
        )
        for index, prediction in enumerate(predictions)
        for instance in prediction.instances
    )
    return draw_shapes(image, shapes, predictions[0].image_size)
