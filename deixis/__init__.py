"""Visual grounding: find what a text describes in an image, as boxes, masks and scores."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deixis.api import curate, evaluate, load, score, track, train
from deixis_core.errors import UserError

if TYPE_CHECKING:
    from deixis_grounding.inference.grounder import Grounder
    from deixis_grounding.inference.prompts import Exemplar, Query
    from deixis_grounding.inference.results import Instance, Prediction

__version__ = "0.4.0"
__all__ = [
    "Exemplar",
    "Grounder",
    "Instance",
    "Prediction",
    "Query",
    "UserError",
    "curate",
    "evaluate",
    "load",
    "score",
    "track",
    "train",
]

# Imported on first access, so that `import deixis` does not import torch or NumPy.
_MODULE_BY_CLASS = {
    "Exemplar": "deixis_grounding.inference.prompts",
    "Grounder": "deixis_grounding.inference.grounder",
    "Instance": "deixis_grounding.inference.results",
    "Prediction": "deixis_grounding.inference.results",
    "Query": "deixis_grounding.inference.prompts",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_CLASS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_CLASS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
