"""Runs all phases of curation in an output directory, from which each phase can resume."""

import filecmp
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from deixis_core.data.held_out import HeldOutImages
from deixis_core.data.shards import ImageCollection, ImageFiles
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import write_atomically
from deixis_core.training import distributed
from deixis_distill.curation.config import CurationRecipe
from deixis_distill.curation.directory import check_directory, lock_directory
from deixis_distill.curation.duplicates import find_duplicates
from deixis_distill.curation.embeddings import embed_pool
from deixis_distill.curation.lattice import Lattice
from deixis_distill.curation.report import SelectionReport
from deixis_distill.curation.sampling import sample_balanced
from deixis_distill.curation.store import Rows, Store, split_range, take_rows
from deixis_distill.curation.tree import build_tree, get_default_levels

SELECTED = "selected.txt"
_DIGEST_ROW_COUNT = 20000
_MATCH_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Pool:
    """Images, their embeddings, or both in the same order."""

    images: ImageCollection | None
    vectors: Rows | None = None
    held_out: HeldOutImages | None = None
    eval_images: Sequence[Path] = ()
    source: str = ""
    """The path that the user gave, for the report."""

    def __len__(self) -> int:
        return len(self.vectors or self.images or ())

    def compute_digest(self) -> str:
        digest = hashlib.sha256(ImageFiles(self.eval_images).compute_name_digest().encode())
        if self.vectors is not None:
            # Hashing every row would take as long as clustering.
            digest.update(self.vectors[:: max(1, len(self) // _DIGEST_ROW_COUNT)].tobytes())
        elif self.images is not None:
            digest.update(self.images.compute_name_digest().encode())
        return f"{len(self)}-{digest.hexdigest()[:16]}"


def curate(pool: Pool, recipe: CurationRecipe, output_directory: Path, *, allow_fewer: bool = False) -> Path:
    """Select `recipe.size` images, and return the path of the file that lists them.

    If fewer images are eligible, this raises UserError, or with `allow_fewer` selects all of them.
    """
    distributed.init_distributed()
    _check_size(pool, recipe)
    with lock_directory(output_directory, recipe, pool.compute_digest(), embeds=pool.vectors is None):
        _select_images(pool, recipe, output_directory, allow_fewer)
    log_info(f"The selection is {output_directory / SELECTED}; see {output_directory / 'report.html'}.")
    return output_directory / SELECTED


def print_plan(pool: Pool, recipe: CurationRecipe, output_directory: Path) -> None:
    """Run the initial checks of `curate`, and log the cluster counts. Writes nothing."""
    _check_size(pool, recipe)
    check_directory(output_directory, recipe, pool.compute_digest(), embeds=pool.vectors is None)
    if pool.vectors is None:
        hub.resolve_model(recipe.model)
    levels = " → ".join(f"{count:,}" for count in recipe.tree.levels or get_default_levels(len(pool)))
    log_info(f"{recipe.size:,} of {len(pool):,} images would be selected, through {levels} clusters.")


def _select_images(pool: Pool, recipe: CurationRecipe, output_directory: Path, allow_fewer: bool) -> None:
    store, vectors, cosine = Store(output_directory), pool.vectors, recipe.near_duplicates
    if vectors is None:
        assert pool.images is not None
        vectors = embed_pool(pool.images, recipe, pool.held_out or (), pool.eval_images, store / "embeddings")
    usable_indices = _find_usable_rows(vectors, pool, store / "usable")
    if not len(usable_indices):
        raise UserError("No image of the pool is usable: all are unreadable, not finite or in an evaluation set.")
    vectors = take_rows(vectors, usable_indices)
    tree, _ = build_tree(Lattice(vectors), recipe.tree, store / "tree")
    duplicates = None if cosine is None else find_duplicates(vectors, tree, cosine, store / "duplicates")

    excluded = {
        "unreadable, not finite or held out": len(pool) - len(vectors),
        "near-duplicates": len(duplicates or ()),
    }
    size = min(recipe.size or 0, len(pool) - sum(excluded.values()))
    if size != recipe.size and not allow_fewer:
        reasons = " and ".join(f"{count:,} {name}" for name, count in excluded.items() if count)
        raise UserError(f"Only {size:,} of {len(pool):,} remain without {reasons}. Lower --size; the tree is reused.")
    counts = {"in the pool": len(pool), **excluded, "selected": size}
    if distributed.get_rank() == 0:
        selected = sample_balanced(tree, duplicates, size, recipe.seed)
        _write_selection(pool.images, take_rows(usable_indices, selected), output_directory / SELECTED)
        settings = {
            "Source": pool.source,
            "Model": recipe.model if pool.vectors is None else "none; the embeddings were given",
            "Seed": f"{recipe.seed} for sampling, {recipe.tree.seed} for clustering",
            "Near-duplicates": "not searched for" if cosine is None else f"at a cosine of {cosine} or more",
        }
        report = SelectionReport(tree, vectors, usable_indices, duplicates, selected, pool.images)
        with write_atomically(output_directory / "report.html") as temporary_path:
            temporary_path.write_text(report.render_page(settings, counts), "utf-8", "replace")
    distributed.barrier()
    log_info(", ".join(f"{count:,} {name}" for name, count in counts.items() if count) + ".")


def _check_size(pool: Pool, recipe: CurationRecipe) -> None:
    if (recipe.size or 0) > len(pool):
        raise UserError(f"The pool has {len(pool):,} images, so {recipe.size:,} cannot be selected. Lower --size.")
    if max(recipe.tree.levels, default=0) > len(pool):
        raise UserError(f"{len(pool):,} images cannot form {recipe.tree.levels[0]:,} clusters. Lower tree.levels.")


def _find_usable_rows(vectors: Rows, pool: Pool, store: Store) -> Rows:
    def check_chunk(chunk: slice) -> np.ndarray:
        indices = chunk.start + np.flatnonzero(np.isfinite(vectors[chunk]).all(1))
        if not (pool.vectors and pool.images and pool.held_out and pool.eval_images):
            return indices
        matches = []
        for batch in batched(indices.tolist(), _MATCH_BATCH_SIZE):
            matches += pool.held_out.find_matches([pool.images[index] for index in batch])
        return indices[[match is None for match in matches]]

    return store.map_parts(check_chunk, split_range(len(vectors)), "Checking")


def _write_selection(images: ImageCollection | None, indices: Rows, path: Path) -> None:
    """A different earlier selection is renamed rather than overwritten, as a training run may need it to resume."""
    with write_atomically(path) as temporary_path:
        with temporary_path.open("w", encoding="utf-8") as file:
            for index in (index for chunk in split_range(len(indices)) for index in indices[chunk].tolist()):
                line = str(index) if images is None else images.get_manifest_line(index)
                if "\n" in line or "\r" in line or line.encode(errors="replace").decode() != line:
                    raise UserError(f"The name {line!a} cannot be written as one line of UTF-8. Rename the file.")
                file.write(line + "\n")
        if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False):
            with path.open("rb") as previous:
                backup_path = path.with_name(f"selected-{hashlib.file_digest(previous, 'sha256').hexdigest()[:8]}.txt")
            log_info(f"The previous selection was renamed to {path.replace(backup_path)}.")
