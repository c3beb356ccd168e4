"""Runs a grounder and the trackers over a video, and writes the results."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from deixis_core.errors import UserError, WriteError
from deixis_core.reporting.console import show_progress
from deixis_core.serialization.files import lock_output
from deixis_grounding.inference.predictor import Predictor
from deixis_grounding.inference.results import Instance, Prediction
from deixis_grounding.inference.visualization import Shape, draw_shapes
from deixis_grounding.video.codec import OUTPUT_SUFFIXES, VideoFrame, VideoReader, VideoWriter
from deixis_grounding.video.tracker import MIN_SCORE_RATIO, TextTracker

_MAX_LABEL_LENGTH = 40
# The predictor would batch by the resized size, and so could hold hundreds of full-size frames.
_BATCH_SIZE = 8


class Track(NamedTuple):
    """One object in one frame. Its `id` is the same in every frame, and unique across texts."""

    id: int
    text: str
    instance: Instance


@dataclass(frozen=True, eq=False)
class TrackedFrame:
    """The tracks of one frame.

    Attributes:
        index: The frame number, from 0.
        time: Seconds since the first frame.
        image: Upright RGB pixels, of shape (height, width, 3).
        tracks: The objects that are visible in this frame.
    """

    index: int
    time: float
    image: np.ndarray = field(repr=False)
    tracks: list[Track]

    def draw(self) -> Image.Image:
        """Return the frame with each track's box, mask and id, in a color that depends on the id."""
        shapes = (
            Shape(
                each.box,
                None if each.mask_logits is None else each.render(),
                f"#{id_} {text[:_MAX_LABEL_LENGTH]}",
                id_ - 1,
            )
            for id_, text, each in self.tracks
        )
        return draw_shapes(Image.fromarray(self.image), shapes)

    def to_json(self) -> dict[str, Any]:
        tracks = [
            {"id": id_, "text": text, "box": list(each.box), "score": each.score, "mask": each.rle()}
            for id_, text, each in self.tracks
        ]
        return {"frame": self.index, "time": round(self.time, 6), "tracks": tracks}


class TrackedVideo:
    """An iterable of `TrackedFrame`, computed on demand in constant memory. `deixis.track` documents the arguments."""

    def __init__(
        self,
        grounder: Predictor,
        video: VideoReader,
        texts: Sequence[str],
        top: int | None = None,
        threshold: float | None = None,
        resolution: int | None = None,
        tiles: int = 1,
    ) -> None:
        self._threshold = grounder.config.threshold if threshold is None else threshold
        if not 0 <= self._threshold <= 1:
            raise UserError(f"threshold must be between 0 and 1, not {threshold}.")
        if top is not None and top < 1:
            raise UserError(f"top must be at least 1, not {top}.")
        if not texts:
            raise UserError("Tracking requires at least one text.")
        self._grounder, self._video, self._texts, self._top = grounder, video, list(dict.fromkeys(texts)), top
        self._predict_options: dict[str, Any] = {"resolution": resolution, "tiles": tiles}

    def __iter__(self) -> Iterator[TrackedFrame]:
        """Yield every valid frame, and then raise UserError if the video is truncated or damaged."""
        new_ids, frame_rate = count(1), float(self._video.frame_rate)
        trackers = [TextTracker(text, self._threshold, self._top, frame_rate, new_ids) for text in self._texts]
        queries = list(dict.fromkeys(query for tracker in trackers for query in tracker.queries))
        for index, ((pixels, time), predictions) in enumerate(self._predict_frames(queries)):
            prediction_by_query = dict(zip(queries, predictions))
            tracks = [
                Track(track_id, tracker.text, instance)
                for tracker in trackers
                for track_id, instance in tracker.update(prediction_by_query, pixels).items()
            ]
            yield TrackedFrame(index, time, pixels, tracks)

    def _predict_frames(self, queries: list[str]) -> Iterator[tuple[VideoFrame, list[Prediction]]]:
        for frames in self._video.iter_batches(_BATCH_SIZE):
            inputs = [(frame.pixels, queries) for frame in frames]
            min_score = self._threshold * MIN_SCORE_RATIO
            yield from zip(frames, self._grounder.predict_each(inputs, threshold=min_score, **self._predict_options))

    def save(self, path: str | Path) -> dict[str, int]:
        """Write the annotated video to `path`, and one JSON line per frame to `path` with the suffix .jsonl.

        Neither file may exist. After an error or an interrupt, both are valid and contain the frames done so far.

        Returns:
            The number of tracks of each text.
        """
        path = Path(path)
        with lock_output(path):
            check_output_paths(path)
            # Invalid texts and options raise on the first frame, before any file is created.
            frames = iter(self)
            first = next(frames)
            try:
                return self._write_frames(chain([first], frames), path, first.image.shape[1::-1])
            except UserError as error:
                raise UserError(f"{error} The frames before that are in {path}.") from None
            except OSError as error:
                raise WriteError(error.errno, error.strerror, str(path)) from None

    def _write_frames(self, frames: Iterator[TrackedFrame], path: Path, size: tuple[int, int]) -> dict[str, int]:
        ids_by_text: dict[str, set[int]] = {text: set() for text in self._texts}
        with (
            path.with_suffix(".jsonl").open("x", encoding="utf-8") as json_file,
            closing(VideoWriter(path, self._video.frame_rate, size)) as writer,
            show_progress("Tracking", self._video.frame_count) as advance,
        ):
            for frame in frames:
                writer.write_frame(frame.draw(), frame.time)
                print(json.dumps(frame.to_json()), file=json_file, flush=True)
                for track in frame.tracks:
                    ids_by_text[track.text].add(track.id)
                advance()
        return {text: len(ids) for text, ids in ids_by_text.items()}


def check_output_paths(path: Path) -> None:
    """Raise UserError unless `TrackedVideo.save` can write `path` without replacing a file."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UserError(f"The output {path} must end in one of {', '.join(OUTPUT_SUFFIXES)}.")
    for output in (path, path.with_suffix(".jsonl")):
        if output.exists():
            raise UserError(f"{output} exists. Remove it, or choose another output with --out.")
