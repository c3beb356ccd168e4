"""Extracts the features to evaluate: the student's own, those of its heads, and those of its teachers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from deixis_core.data.batching import batch_by_tokens
from deixis_core.data.config import Resolution
from deixis_core.data.images import DecodedImage, load_for_resolution
from deixis_core.data.packing import ImagePack
from deixis_core.data.prefetch import prefetch_map
from deixis_core.device import get_fast_dtype, make_autocast
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.pretrained.text import SiglipTextEmbedder, has_text_tower
from deixis_core.pretrained.vision import VitFeatures
from deixis_core.reporting.console import log_info, show_progress
from deixis_core.training import distributed
from deixis_distill.evaluation.dino_txt import DinoTxt
from deixis_distill.student import Student
from deixis_distill.teachers import load_teacher

TEACHER_PREFIX = "teacher "
TextEmbedder = Callable[[Sequence[str]], Tensor]
"""Maps N texts to unit vectors of shape (N, width), on the CPU."""
Vectors = dict[str, Tensor]
"""Float32 tensors of shape (images, width), by feature name."""


class FeatureExtractor(ABC):
    device: torch.device

    @abstractmethod
    def load_text_towers(self) -> dict[str, TextEmbedder]:
        """Return a text embedder for each head whose feature space has one."""

    @abstractmethod
    def iter_vectors(self, paths: Sequence[Path]) -> Iterator[tuple[Vectors, Vectors]]:
        """Yield, for each batch, its summary vectors and its vectors in the text towers' spaces, on `device`."""

    def gather_vectors(self, paths: Sequence[Path]) -> tuple[Vectors, Vectors]:
        """Shard `paths` across ranks, and return all results of `iter_vectors` on every rank's CPU."""
        local_batches = [
            [{name: x.cpu() for name, x in vectors.items()} for vectors in pair]
            for pair in self.iter_vectors(distributed.get_local_shard(paths))
        ]
        summaries, aligned = zip(*(pair for part in distributed.gather_objects(local_batches) for pair in part))
        return concatenate_vectors(summaries), concatenate_vectors(aligned)


def concatenate_vectors(batches: Sequence[Vectors]) -> Vectors:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


class StudentExtractor(FeatureExtractor):
    """Features are named "student", by head, and "teacher NAME". They are computed in bfloat16 where that is fast."""

    def __init__(
        self,
        student: Student,
        resolution: Resolution,
        teacher_sources: Mapping[str, str] | None = None,
        dino_txt: Path | None = None,
        *,
        with_teachers: bool,
    ) -> None:
        """`teacher_sources` overrides, by head name, the teachers' locations that the student's config records."""
        heads, self._sources = student.config.heads, dict(teacher_sources or {})
        if unknown := self._sources.keys() - heads.keys():
            raise UserError(f"The student has no head {unknown.pop()}. Choose from: {', '.join(heads)}.")
        self.student, self.resolution, self.device = student, resolution, student.encoder.prefix.device
        self.patch_size, self._dtype = student.config.encoder.patch_size, get_fast_dtype(self.device)
        for name in heads.keys() - self._sources.keys():
            try:
                hub.resolve_model(heads[name].source)
                self._sources[name] = heads[name].source
            except UserError as error:
                log_info(f"Skipping the teacher {name}; give a local copy with --teacher {name}=DIRECTORY. {error}")
        evaluated = [name for name in heads if with_teachers and name in self._sources]
        self._teachers = {name: load_teacher(self._sources[name], self.device, self._dtype) for name in evaluated}
        self._dino_txt = DinoTxt(dino_txt, self.device) if dino_txt else None
        if self._dino_txt and ("dinov3" not in heads or heads["dinov3"].width != self._dino_txt.image_width):
            raise UserError(f"{dino_txt} needs a student head named dinov3, of width {self._dino_txt.image_width}.")

    def load_text_towers(self) -> dict[str, TextEmbedder]:
        towers: dict[str, TextEmbedder] = {"dinov3": self._dino_txt} if self._dino_txt else {}
        sources = {name: source for name, source in self._sources.items() if has_text_tower(source)}
        return towers | {name: SiglipTextEmbedder(source, self.device, self._dtype) for name, source in sources.items()}

    @torch.no_grad()
    def iter_features(
        self, images: Iterable[DecodedImage], image_count: int
    ) -> Iterator[tuple[ImagePack, dict[str, VitFeatures]]]:
        """Yield each batch of `images` with its features by name."""
        sizes = {self.patch_size, *(teacher.patch_size for teacher in self._teachers.values())}
        with show_progress("Embedding", image_count) as advance:
            for batch in batch_by_tokens(images, lambda image: image.grid[0] * image.grid[1]):
                packs = {n: ImagePack.from_images([x.to_pixels(n) for x in batch], n).to(self.device) for n in sizes}
                with make_autocast(self.device, self._dtype):
                    features = self.student(packs[self.patch_size])
                for name, teacher in self._teachers.items():
                    features[TEACHER_PREFIX + name] = teacher(packs[teacher.patch_size])
                yield packs[self.patch_size], features
                advance(len(batch))

    def iter_vectors(self, paths: Sequence[Path]) -> Iterator[tuple[Vectors, Vectors]]:
        images = prefetch_map(lambda path: load_for_resolution(path, self.patch_size, self.resolution), paths)
        for pack, features in self.iter_features(images, len(paths)):
            summaries = {name: output.summary_BC.float() for name, output in features.items()}
            aligned = dict(summaries)
            for name, output in features.items():
                if self._dino_txt and name.removeprefix(TEACHER_PREFIX) == "dinov3":
                    aligned[name] = self._dino_txt.embed_images(output, pack)
            yield summaries, aligned
