"""A model's provenance, and the README.md generated from it."""

from pathlib import Path

from pydantic import NonNegativeInt

from deixis_core.config import Config
from deixis_core.pretrained.hub import is_hub_id

_LICENSE_BY_PREFIX = {
    "google/siglip": "Apache 2.0",
    "facebook/dinov2": "Apache 2.0",
    "facebook/sam2": "Apache 2.0",
    "facebook/dinov3": "the DINOv3 License, which also binds models derived from it",
    "sentence-transformers/all-": "Apache 2.0",
}
_USAGE_BY_KIND = {
    "grounder": 'prediction = model.predict("street.jpg", "the man in the red coat")',
    "clip": 'cosines = model.embed_texts(["a cat", "a dog"]) @ model.embed_images("pet.jpg")',
    "student": 'features = model.embed("street.jpg")',
}
_DEFAULT_TERMS = (
    "The weights derive from the pretrained models and the training data listed here, and are subject to their terms.",
    "Training data whose terms are not stated here keeps its owners' terms, which may restrict use of the weights.",
)
_INHERITED_LISTS = ("sources", "data", "classes", "terms")


class ModelCard(Config):
    """The card is published with the model, so it contains file names but no directories and no training sentences."""

    sources: tuple[str, ...] = ()
    """Teachers and other pretrained models that it derives from."""
    base_model: str | None = None
    """The Deixis model that it was fine-tuned from."""
    data: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    terms: tuple[str, ...] = ()
    """Sentences on the licenses of the weights and of the training data. Fine-tuned models inherit them."""
    scores: dict[str, float] = {}  # noqa: RUF012  # pydantic copies it
    """The validation metrics of the saved weights."""
    initial_scores: dict[str, float] = {}  # noqa: RUF012
    """The same metrics before fine-tuning."""
    validation_images: NonNegativeInt | None = None
    """The number of images that `scores` were measured on."""

    def inherit_from(self, parent: "ModelCard") -> "ModelCard":
        """Return this card merged with that of the model that training started from."""
        lists = {name: tuple(dict.fromkeys(getattr(parent, name) + getattr(self, name))) for name in _INHERITED_LISTS}
        return self.model_copy(update=lists | {"base_model": self.base_model or parent.base_model})

    def to_markdown(self, kind: str, threshold: float | None = None) -> str:
        """Return README.md for a model of this `kind`. `threshold` is the default that it uses for prediction."""
        sections = {
            "Base model": [f"Fine-tuned from {_format_code(self.base_model)}."] if self.base_model else [],
            "Classes": [", ".join(map(_format_code, self.classes))] if self.classes else [],
            "Threshold": [] if threshold is None else [f"`predict` keeps scores of at least {threshold:g} by default."],
            "Scores on validation data": self._format_scores(),
            "Teachers and other sources": [f"- {_format_code(name)}: {_get_license(name)}" for name in self.sources],
            "Training data": [f"- {_format_code(name)}" for name in self.data],
            "Terms of use": [f"- {sentence}" for sentence in self.terms + _DEFAULT_TERMS],
        }
        lines = ["---", "library_name: deixis", "---", "", f"# A Deixis {kind}", "", "```python", "import deixis", ""]
        lines += ['model = deixis.load("DIRECTORY or HUB ID")', _USAGE_BY_KIND.get(kind, ""), "```"]
        for title, body in sections.items():
            lines += ["", f"## {title}", "", *body] if body else []
        return "\n".join(lines) + "\n"

    def _format_scores(self) -> list[str]:
        lines, metrics_by_class = [], dict[str, list[str]]()
        for name, value in self.scores.items():
            text = f"{value:.3g}" + (f" (was {self.initial_scores[name]:.3g})" if name in self.initial_scores else "")
            if name.startswith("class/"):
                class_name, _, metric = name.removeprefix("class/").rpartition("/")
                metrics_by_class.setdefault(class_name, []).append(f"{metric} {text}")
            # The threshold that validation found is not necessarily the one that the model applies.
            elif name != "threshold":
                lines.append(f"- {_format_code(name)}: {text}")
        lines += [f"- Class {_format_code(name)}: {', '.join(texts)}" for name, texts in metrics_by_class.items()]
        if lines and self.validation_images is not None:
            return [f"Number of validation images: {self.validation_images:,}.", "", *lines]
        return lines


def get_public_name(source: str) -> str:
    """Return a hub id unchanged, and only the last component of a local path."""
    return source if is_hub_id(source) else Path(source).name


def _get_license(name: str) -> str:
    matches = (terms for prefix, terms in _LICENSE_BY_PREFIX.items() if name.startswith(prefix))
    return next(matches, "see its own license")


def _format_code(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return "`" + " ".join(printable.replace("`", "'").split()) + "`"
