"""`deixis track`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deixis import api
from deixis.commands.options import Device, Model, Resolution, Texts, Threshold, Tiles, parse_texts


def run_track(
    model: Model,
    video: Annotated[Path, Argument(help="A video file or an animated GIF.")],
    texts: Texts,
    out: Annotated[
        Path | None, Option(help="The annotated video, with a .jsonl file next to it. Default: ./VIDEO-tracks.mp4.")
    ] = None,
    top: Annotated[int | None, Option(min=1, help="Maximum number of simultaneous tracks per text.")] = None,
    threshold: Threshold = None,
    resolution: Resolution = None,
    tiles: Tiles = 1,
    device: Device = None,
) -> None:
    """Track what each text refers to through a video."""
    from deixis_core.reporting.console import print_result
    from deixis_grounding.video.tracked_video import check_output_paths

    check_output_paths(out := out or Path(f"{video.stem}-tracks.mp4"))
    tracked = api.track(
        model, video, parse_texts(texts), top, threshold, resolution=resolution, tiles=tiles, device=device
    )
    for text, track_count in tracked.save(out).items():
        print_result(f"{text}: {track_count} track{'' if track_count == 1 else 's'}")
    print_result(f"Wrote {out} and {out.with_suffix('.jsonl')}.")
