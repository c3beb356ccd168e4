"""Configs of curation."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from deixis_core.config import Config
from deixis_core.data.config import Resolution


class TreeConfig(Config):
    levels: tuple[PositiveInt, ...] = ()
    """Each level has this many clusters, largest count first. The default is derived from the pool's size."""
    resample: tuple[PositiveInt, ...] = ()
    """Each level is refitted on this many points nearest each centroid; 1 disables resampling. The default is 1 at the
    first level, and half the mean cluster size above it."""
    rounds: Annotated[int, Field(gt=0, le=1000)] = 10
    """A level is resampled this many times."""
    fit_per_cluster: PositiveInt = 100
    """Centroids are fitted on a uniform subset with this many points per cluster, and all points are then assigned."""
    refine_up_to: PositiveInt = 1_000_000
    """Two-stage k-means is followed by Lloyd iterations over all centroids if there are at most this many clusters."""
    spherical: bool = True
    """If true, levels above the first use spherical k-means when the points lie near a sphere, as embeddings do."""
    seed: NonNegativeInt = 0
    """This seeds the clustering."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if any(upper >= lower for lower, upper in pairwise(self.levels)):
            raise ValueError("each of the levels must have fewer clusters than the one before")
        if self.resample and len(self.resample) != len(self.levels):
            raise ValueError("resample requires levels, and one value for each level")
        return self


class CurationRecipe(Config):
    task: Literal["curation"] = "curation"
    size: PositiveInt | None = None
    """This many images are selected."""
    seed: NonNegativeInt = 0
    """This seeds the sampling from the finished tree."""
    model: str = "facebook/dinov2-with-registers-small"
    """Images are embedded by the teacher or student at this Hub id or directory."""
    resolution: Resolution = Resolution(min_pixels=196**2, max_pixels=224**2)
    tree: TreeConfig = TreeConfig()
    near_duplicates: float | None = Field(default=None, gt=0, le=1)
    """Of images whose embeddings have at least this cosine, only the first can be selected; null keeps all."""
    eval_data: tuple[Path, ...] = ()
    """The images of these evaluation sets are never selected."""
    eval_cosine: float = Field(default=0.95, gt=0, le=1)
    """An image whose embedding has at least this cosine with an evaluation image's is excluded as a copy."""
