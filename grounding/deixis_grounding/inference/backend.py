"""The interface between the predictor and whatever runs the network."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from deixis_core.data.images import DecodedImage
from deixis_grounding.inference.postprocess import SelectedDetections
from deixis_grounding.inference.prompts import Exemplar, RoutedQuery


class QueryOutputs(ABC):
    """One head set's candidates for Q queries in each of B images, on the device. B and Q may include padding."""

    xp: ModuleType
    """The array library of the candidates: `numpy` or `torch`."""
    logits_BQK: Any
    boxes_BQK4: Any

    @abstractmethod
    def compute_masks(self, detections: SelectedDetections) -> np.ndarray:
        """Return the mask logits of M detections, of shape (M, 4Y, 4X) for a grid of Y by X patches."""

    @abstractmethod
    def compute_heat_maps(self) -> np.ndarray:
        """Return the heat maps, of shape (B, Q, Y, X)."""


class Backend(ABC):
    """Runs the network in two steps: once per image, and then once per batch of queries.

    Attributes:
        max_patches: A batch has at most this many patches, or one image.
        max_queries: One call decodes at most this many queries per image. Attention between them is masked, not
            skipped, so its cost is quadratic.
        is_asynchronous: Whether calls return before the device has finished them.
        is_frozen: Whether the weights cannot change between calls.
    """

    max_patches: int
    max_queries = 32
    is_asynchronous = False
    is_frozen = True

    def resize_image(self, image: DecodedImage, patch_size: int) -> np.ndarray:
        """Return the uint8 (height, width, 3) pixels of `image` at its patch grid. Several threads call this."""
        return image.to_pixels(patch_size)

    @abstractmethod
    def encode_images(self, pixels: Sequence[np.ndarray], head_sets: Sequence[str]) -> dict[str, Any]:
        """Return each head set's encoding of uint8 (height, width, 3) images of one size."""

    @abstractmethod
    def decode_queries(self, encoded: Any, queries: Sequence[Sequence[RoutedQuery]], head_set: str) -> QueryOutputs:
        """Return the candidates of each image's queries. At least one image has a query."""

    def describe_boxes(self, encoded: Any, boxes_E4: np.ndarray) -> Any:
        """Return the exemplar descriptors of boxes, given as fractions, in the first image of `encoded`."""
        raise NotImplementedError(f"{type(self).__name__} does not support example prompts.")

    def match_exemplars(
        self, encoded: Any, queries: Sequence[Sequence[RoutedQuery]], descriptors: Mapping[Exemplar, Any]
    ) -> QueryOutputs:
        """Like `decode_queries` on the base head set, for queries with exemplars."""
        raise NotImplementedError(f"{type(self).__name__} does not support example prompts.")
