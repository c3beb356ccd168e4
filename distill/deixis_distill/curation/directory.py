"""Checks that a curation's output directory belongs to the same pool and recipe, and locks it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deixis_core.errors import UserError
from deixis_core.serialization.files import lock_output, read_json, write_atomically
from deixis_core.serialization.job_identity import JobIdentity, compute_source_digest
from deixis_core.training import distributed
from deixis_core.training.run_directory import list_visible_entries
from deixis_distill.curation.config import CurationRecipe

FORMAT_VERSION = 1
_METADATA_FILE = "curation.json"
_POOL, _WEIGHTS = "pool or evaluation set", "weights"
# These keys do not affect the tree. Evaluation sets are identified by their images, in the pool's digest.
_SAMPLING_KEYS = {"size", "seed", "near_duplicates", "eval_data"}
_EMBEDDING_KEYS = {"model", "resolution", "eval_cosine"}


def check_directory(directory: Path, recipe: CurationRecipe, pool_digest: str, *, embeds: bool) -> dict[str, Any]:
    """Return the metadata to store. Raises UserError if the directory holds anything but work on this pool and tree.

    `embeds` says whether curation computes the embeddings, so that the model is part of its identity.
    """
    path, entries = directory / _METADATA_FILE, list_visible_entries(directory)
    if entries and path.name not in entries:
        raise UserError(f"{directory} contains other files. Choose a new or empty directory for --out.")
    metadata = recipe.model_dump(mode="json", exclude=_SAMPLING_KEYS if embeds else _SAMPLING_KEYS | _EMBEDDING_KEYS)
    weights_digest = compute_source_digest(recipe.model) if embeds else None
    metadata |= {"format_version": FORMAT_VERSION, _POOL: pool_digest, _WEIGHTS: weights_digest}
    if len(entries) <= 1:
        # An earlier attempt, if any, failed before it stored a result.
        return metadata
    stored = read_json(path)
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{directory} was written by a later release. Upgrade Deixis.")
    # A model that is identified by its content digest may have moved.
    ignored_keys = {"model"} if metadata[_WEIGHTS] and stored.get(_WEIGHTS) else set()
    if difference := _make_identity(metadata).describe_difference(_make_identity(stored), ignored_keys):
        raise UserError(f"{directory} contains another curation: {difference}. Choose another --out.")
    return metadata | {_WEIGHTS: metadata[_WEIGHTS] or stored.get(_WEIGHTS)}


@contextmanager
def lock_directory(directory: Path, recipe: CurationRecipe, pool_digest: str, *, embeds: bool) -> Iterator[None]:
    with lock_output(directory, is_directory=True):
        metadata = check_directory(directory, recipe, pool_digest, embeds=embeds)
        distributed.barrier()
        if distributed.get_rank() == 0:
            with write_atomically(directory / _METADATA_FILE) as temporary_path:
                temporary_path.write_text(json.dumps(metadata, indent=2) + "\n")
        distributed.barrier()
        yield


def _make_identity(metadata: dict[str, Any]) -> JobIdentity:
    # Validation fills in the default of any key that was added after the metadata was written.
    recipe = CurationRecipe.model_validate(
        {key: metadata[key] for key in metadata.keys() & CurationRecipe.model_fields}
    )
    inputs = {"images or evaluation sets": metadata.get(_POOL), "weights": metadata.get(_WEIGHTS)}
    return JobIdentity(recipe.model_dump(mode="json"), inputs)
