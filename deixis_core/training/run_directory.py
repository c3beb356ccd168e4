"""A run's directory: its recipe, metrics, checkpoints and model. It never overwrites a different run."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from deixis_core.config import Config
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import attach_path_to_errors, read_numbered_lines, write_atomically
from deixis_core.serialization.job_identity import JobIdentity, compute_source_digest
from deixis_core.serialization.migrations import FORMAT_VERSION, read_run_metadata, read_stored_recipe

SAMPLES_SHEET = "training-samples.jpg"
"""Written before the first step. A directory that holds only this file counts as empty."""
# A resumed run may change these. Apart from `max_minutes`, they affect the weights only through rounding.
_RESUME_KEYS = {
    *("train.workers", "train.cache_gb", "train.disk_cache_gb", "train.trackers", "train.log_every"),
    *("train.validate_every", "train.save_every", "train.save_minutes", "train.max_minutes"),
    *("train.shard", "train.recompute", "train.compile", "train.cuda_graphs"),
}


def list_visible_entries(directory: Path) -> set[str]:
    """Return the names in an output directory, without hidden files. Raises UserError if the path is a file."""
    if directory.is_file():
        raise UserError(f"{directory} is a file. Give a directory for --out.")
    return {entry.name for entry in directory.glob("*") if not entry.name.startswith(".")}


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    recipe: Config
    data_digest: str
    data_names: tuple[str, ...] = ()
    start_digest: str | None = None
    """The digest of the model that the run starts from, once that model exists."""
    models: Mapping[str, str] = field(default_factory=dict)
    """The teachers and other pretrained models that the recipe names, by their dotted keys."""

    @cached_property
    def _digests(self) -> dict[str, Any]:
        """The digests in run.json. Unavailable models are omitted, because a finished run needs no teachers."""
        digests = {source: compute_source_digest(source) for source in set(self.models.values())}
        model_digests = {key: digests[source] for key, source in self.models.items() if digests[source]}
        return {"data_digest": self.data_digest, "start_digest": self.start_digest, "model_digests": model_digests}

    @property
    def name(self) -> str:
        """Includes the parent directory, because all pipelines name their stages alike."""
        path = self.path.resolve()
        return f"{path.parent.name}/{path.name}"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def is_finished(self) -> bool:
        return self.model.is_dir()

    @property
    def has_started(self) -> bool:
        return (self.path / "run.json").exists()

    def find_last_checkpoint(self) -> Path | None:
        return max(self.checkpoints.glob("step-*"), default=None)

    def check_compatible(self, resume: bool) -> None:
        """Raise UserError if the directory holds anything but this run, or an unfinished run without `resume`."""
        if not list_visible_entries(self.path) - {SAMPLES_SHEET}:
            return
        if not self.has_started:
            raise UserError(f"{self.path} holds other files. Choose a new or empty directory for --out.")
        metadata, advice = read_run_metadata(self.path), "choose another directory for --out."
        if difference := self._describe_difference(metadata):
            migration = "To resume it, give its recipe.yaml as the recipe. " if "migrated" in metadata else ""
            raise UserError(f"{self.path} holds another run: {difference}. {migration}To start a new run, {advice}")
        if not resume and metadata.get("data_digest") is None:
            raise UserError(
                f"{self.path} was written by an earlier release, so its data cannot be compared. "
                f"Add --resume if the data is unchanged, or {advice}"
            )
        if not resume and not self.is_finished and self.find_last_checkpoint():
            raise UserError(f"{self.path} holds an unfinished run. Add --resume, or {advice}")

    def write_metadata(self) -> str:
        """Write run.json and recipe.yaml. Returns the run's id for trackers, which a resumed run keeps."""
        metadata = {"format_version": FORMAT_VERSION, "run_id": uuid.uuid4().hex}
        if self.has_started:
            metadata |= read_run_metadata(self.path)
            if metadata.get("data_digest") is None:
                log_info(f"{self.path} was written by an earlier release. Its data is assumed to be unchanged.")
        else:
            # run.json marks the directory as a run's, so a new run writes it before any other file.
            self._write_file("run.json", json.dumps(metadata | self._digests) + "\n")
        # An earlier format's recipe must be replaced before run.json stops marking it for migration.
        self._write_file("recipe.yaml", to_yaml(self.recipe))
        self._write_file("run.json", json.dumps(metadata | self._digests) + "\n")
        return str(metadata["run_id"])

    def read_metrics(self) -> list[Mapping[str, float]]:
        """Return the lines of metrics.jsonl, without one that a kill left incomplete."""
        path = self.path / "metrics.jsonl"
        return (
            [json.loads(line) for _, line in read_numbered_lines(path) if line.endswith("}")] if path.exists() else []
        )

    def truncate_metrics(self, last_step: int) -> None:
        """Remove the metrics of steps after `last_step`."""
        lines = (json.dumps(metrics) + "\n" for metrics in self.read_metrics() if metrics["step"] <= last_step)
        self._write_file("metrics.jsonl", "".join(lines))

    def append_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        with attach_path_to_errors(path := self.path / "metrics.jsonl"), path.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def _write_file(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as path:
            path.write_text(text, encoding="utf-8")

    def _describe_difference(self, metadata: Mapping[str, Any]) -> str | None:
        recipe = self.recipe
        try:
            if (self.path / "recipe.yaml").exists():
                # Validating fills in the defaults of keys that were added after the run started.
                recipe = type(recipe).model_validate(read_stored_recipe(self.path))
        except ValidationError:
            return "its recipe is of another kind"
        # If a model's content can be compared, its name is ignored.
        ignored_keys = _RESUME_KEYS | (metadata.get("model_digests", {}).keys() & self._digests["model_digests"].keys())
        if metadata.get("start_digest"):
            ignored_keys |= {"init", "student"}
        # A migration sets a key to null if only the data can decide it, whereas `self.recipe` has the decided value.
        if metadata.get("migrated"):
            ignored_keys |= {key for key in getattr(recipe, "AUTOMATIC_KEYS", ()) if getattr(recipe, key) is None}
        stored = _make_identity(recipe, metadata)
        return _make_identity(self.recipe, self._digests).describe_difference(stored, ignored_keys)


def _make_identity(recipe: Config, digests: Mapping[str, Any]) -> JobIdentity:
    inputs = {"data": digests.get("data_digest"), "starting weights": digests.get("start_digest")}
    inputs |= {f"weights in {key}": digest for key, digest in digests.get("model_digests", {}).items()}
    return JobIdentity(recipe.model_dump(mode="json"), inputs)


def to_yaml(recipe: Config) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
