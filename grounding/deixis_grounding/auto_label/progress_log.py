"""An append-only log of labeled images, from which an interrupted job resumes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from deixis_core.data.images import Size
from deixis_core.errors import UserError
from deixis_core.serialization.files import attach_path_to_errors, read_numbered_lines
from deixis_core.serialization.job_identity import JobIdentity
from deixis_grounding.data.masks import Rle
from deixis_grounding.data.records import Box


class Label(NamedTuple):
    category: int
    """The class index, from 0."""
    box: Box
    score: float
    mask: Rle | None


class LabeledImage(NamedTuple):
    name: str
    """The path relative to the image directory."""
    size: Size
    labels: list[Label]
    outscored: int
    """The number of instances that cross-class NMS removed."""
    at_limit: bool


class ProgressLog:
    def __init__(self, path: Path, job: JobIdentity, root: Path, images: Sequence[Path]) -> None:
        """Open the log at `path`. `job` identifies all that the labels depend on, except for `images` under `root`."""
        self.path, self.root, self.image_count, self._job = path, root, len(images), job
        self._stamps = {image.relative_to(root).as_posix(): _read_file_stamp(image) for image in images}
        header = next(self._read_entries(), None)
        if header is None or "settings" not in header:
            path.unlink(missing_ok=True)
        elif difference := job.describe_difference(JobIdentity(**header)):
            raise UserError(f"{path} is from another unfinished job: {difference}. Repeat its command, or delete it.")

    def __iter__(self) -> Iterator[LabeledImage]:
        """Yield the logged images whose files are unchanged, one at a time because masks are large."""
        for entry in self._read_entries():
            if "stamp" in entry and self._stamps.get(entry["name"]) == entry["stamp"]:
                labels = [Label(*label) for label in entry["labels"]]
                yield LabeledImage(entry["name"], tuple(entry["size"]), labels, entry["outscored"], entry["at_limit"])

    def list_pending_names(self) -> list[str]:
        finished = {image.name for image in self}
        return [name for name in self._stamps if name not in finished]

    def append_image(self, image: LabeledImage) -> None:
        with attach_path_to_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            header = [] if file.tell() else [vars(self._job)]
            entries = [*header, image._asdict() | {"stamp": self._stamps[image.name]}]
            # The newline comes first, so that a truncated entry does not corrupt the next one.
            file.write("".join(f"\n{json.dumps(entry)}" for entry in entries))

    def _read_entries(self) -> Iterator[dict[str, Any]]:
        for _, line in read_numbered_lines(self.path) if self.path.exists() else ():
            with suppress(json.JSONDecodeError):
                yield json.loads(line)


def _read_file_stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else []
