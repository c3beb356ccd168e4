"""Image resolution settings."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from deixis_core.config import Config


class Resolution(Config):
    """Bounds on the area of an image. An image within them keeps its size, and every image keeps its aspect ratio."""

    min_pixels: NonNegativeInt = 128**2
    """Images with fewer pixels are upscaled to this area."""
    max_pixels: PositiveInt = 256**2
    """Images with more pixels are downscaled to this area."""
    square: bool = False
    """If true, every image is stretched to a square of `max_pixels`, as in SigLIP's training."""

    def scale_sides(self, factor: float) -> "Resolution":
        """Return the bounds for images whose sides are `factor` times as long."""
        min_pixels, max_pixels = (max(1, round(area * factor**2)) for area in (self.min_pixels, self.max_pixels))
        return Resolution(min_pixels=min_pixels, max_pixels=max_pixels, square=self.square)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_pixels > self.max_pixels and not self.square:
            raise ValueError(f"min_pixels ({self.min_pixels}) cannot exceed max_pixels ({self.max_pixels})")
        return self
