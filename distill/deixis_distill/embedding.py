"""Embeds a directory of images into an .npz file, in constant memory."""

import shutil
import tempfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from deixis_core.data.config import Resolution
from deixis_core.data.prefetch import prefetch_map
from deixis_core.errors import UserError
from deixis_core.reporting.console import show_progress
from deixis_core.reporting.feature_maps import render_pca_map, render_side_by_side
from deixis_core.serialization.files import write_atomically
from deixis_distill.clip.model import Clip
from deixis_distill.student import Student, load_pixels

EmbeddingRow = tuple[str, dict[str, np.ndarray]]
"""An image's relative path, and its vectors by name."""


def iter_student_rows(
    student: Student, paths: Sequence[Path], root: Path, resolution: Resolution, pca_directory: Path | None
) -> Iterator[EmbeddingRow]:
    """Yield the summary vectors of each readable image, and save its PCA maps if `pca_directory` is given."""
    names = deque[str]()
    load = partial(load_pixels, patch_size=student.config.encoder.patch_size, resolution=resolution)
    for pixels, features in student.embed_pixels(_load_readable(load, paths, root, names)):
        name = names.popleft()
        if pca_directory is not None:
            (map_path := pca_directory / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            maps = {head: render_pca_map(patches) for head, patches in features.patches.items()}
            render_side_by_side(pixels, maps).save(map_path)
        yield name, features.summary


def iter_clip_rows(model: Clip, paths: Sequence[Path], root: Path) -> Iterator[EmbeddingRow]:
    names = deque[str]()
    for vector in model.iter_embeddings(model.image, _load_readable(model.load_pixels, paths, root, names)):
        yield names.popleft(), {"student": vector}


def _load_readable(
    load: Callable[[Path], np.ndarray], paths: Sequence[Path], root: Path, names: deque[str]
) -> Iterator[np.ndarray]:
    """Yield the pixels of each readable image, after appending its relative path to `names`."""
    for path, pixels in prefetch_map(lambda path: (path, load(path)), paths, skip_unreadable=True):
        names.append(path.relative_to(root).as_posix())
        yield pixels


def write_rows(rows: Iterable[EmbeddingRow], max_row_count: int, output_path: Path) -> int:
    """Write `paths` and one float32 matrix per vector name to an .npz file, and return the row count."""
    names: list[str] = []
    spools: dict[str, IO[bytes]] = {}
    with write_atomically(output_path) as temporary_path, ExitStack() as stack:
        with show_progress("Embedding", max_row_count) as advance:
            for name, vectors in rows:
                for key, vector in vectors.items():
                    if key not in spools:
                        # The file is unnamed, so that a killed job leaves nothing behind.
                        spools[key] = stack.enter_context(tempfile.TemporaryFile(dir=output_path.parent))
                    spools[key].write(vector.astype("<f4").tobytes())
                names.append(name)
                advance()
        if not names:
            raise UserError("None of the images can be read. Check the files.")
        archive = stack.enter_context(zipfile.ZipFile(temporary_path, "w"))
        with archive.open("paths.npy", "w", force_zip64=True) as member:
            np.save(member, np.array(names))
        for key, spool in spools.items():
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(names), len(vectors[key]))}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member)
    return len(names)
