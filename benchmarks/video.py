"""Frames per second and peak memory of `deixis track`, on a clip and on one ten times as long."""

import argparse
import tempfile
from contextlib import closing
from fractions import Fraction
from pathlib import Path

from PIL import ImageChops

from benchmarks.processes import measure_command
from deixis_core.data.images import load_image
from deixis_core.reporting.console import print_tables
from deixis_grounding.video.codec import VideoWriter

SIZE, FRAME_RATE = (1280, 720), 30


def write_panning_clip(image_path: Path, path: Path, frame_count: int) -> None:
    image = load_image(image_path).resize(SIZE)
    with closing(VideoWriter(path, Fraction(FRAME_RATE), SIZE)) as writer:
        for index in range(frame_count):
            writer.write_frame(ImageChops.offset(image, 2 * index, 0), index / FRAME_RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image", type=Path, help="the clip pans across this image")
    parser.add_argument("text")
    parser.add_argument("--frames", type=int, default=30, help="the length of the short clip")
    arguments = parser.parse_args()
    frame_counts, costs = (arguments.frames, 10 * arguments.frames), []
    for frame_count in frame_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_panning_clip(arguments.image, clip := Path(directory, "clip.mp4"), frame_count)
            output = Path(directory, "tracks.mp4")
            costs.append(measure_command("track", arguments.model, clip, arguments.text, "--out", output))
    rows = [[str(frame_count), *cost.format_cells()] for frame_count, cost in zip(frame_counts, costs)]
    print_tables([[["frames", "seconds", "peak, GB"], *rows]])
    print(f"{9 * arguments.frames / (costs[1].seconds - costs[0].seconds):.1f} frames per second, without start-up")


if __name__ == "__main__":
    main()
