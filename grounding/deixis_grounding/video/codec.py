"""Decodes and encodes videos with PyAV, one frame at a time."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from deixis_core.data.images import MAX_PIXELS
from deixis_core.errors import UserError

# FFmpeg would also open still images, text files, and playlists that refer to other files or to URLs.
_DEMUXERS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,asf,ogg,mxf,h264,hevc,yuv4mpegpipe"
_DEFAULT_FRAME_RATE = Fraction(25)
# A file is truncated if its packets end this much earlier than the duration in its header.
_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRAMES = 0.25, 2
_OUTPUT_TIME_BASE = Fraction(1, 90_000)
OUTPUT_SUFFIXES = (".mp4", ".mov", ".mkv")


class VideoFrame(NamedTuple):
    """Upright RGB `pixels` of shape (height, width, 3), and their `time` in seconds since the first frame."""

    pixels: np.ndarray
    time: float


class VideoReader:
    """A video file. The constructor validates its header, and each iteration decodes it from the start.

    Attributes:
        frame_rate: The average number of frames per second.
        frame_count: From the header, or estimated from the duration. 0 if both are unknown.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_container() as container:
            stream = container.streams.video[0]
            rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
            self.frame_rate = Fraction(rate.numerator, rate.denominator)
            self._duration = (container.duration or 0) / av.time_base
            self.frame_count = stream.frames or round(self._duration * self.frame_rate)
            width, height = stream.cctx.width, stream.cctx.height
            if width * height > MAX_PIXELS:
                raise UserError(f"{path} has {width} x {height} pixels. The limit is {MAX_PIXELS:,}.")

    def __iter__(self) -> Iterator[VideoFrame]:
        """Yield the frames. After the last valid frame of a truncated or damaged file, raise UserError."""
        frame_count, start_time, end_time, is_damaged = 0, 0.0, 0.0, False
        with self._open_container() as container:
            try:
                for packet in container.demux():
                    if packet.size:
                        # Decoders conceal corrupt packets in the middle of a stream, so only the last one counts.
                        is_damaged = packet.is_corrupt
                        end_time = max(end_time, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
                    for frame in packet.decode() if packet.stream is container.streams.video[0] else ():
                        assert isinstance(frame, av.VideoFrame)
                        time = float(frame_count / self.frame_rate) if frame.time is None else frame.time
                        start_time = start_time if frame_count else time
                        pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                        yield VideoFrame(np.ascontiguousarray(pixels), time - start_time)
                        frame_count += 1
            except av.FFmpegError:
                is_damaged = True
        tolerance = max(_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRAMES / float(self.frame_rate))
        if is_damaged or not frame_count or end_time < self._duration - tolerance:
            raise UserError(f"{self.path} is truncated or damaged: decoding stopped after {frame_count} frames.")

    def iter_batches(self, batch_size: int) -> Iterator[list[VideoFrame]]:
        """Yield the frames in lists. Unlike `itertools.batched`, yield the incomplete list before a decoding error."""
        batch: list[VideoFrame] = []
        try:
            for frame in self:
                if len(batch) == batch_size:
                    yield batch
                    batch = []
                batch.append(frame)
        except UserError:
            yield batch
            raise
        yield batch

    def _open_container(self) -> av.container.InputContainer:
        if not self.path.is_file():
            raise UserError(f"{self.path} is not a file. Check the path.")
        options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"}
        try:
            container = av.open(f"file:{self.path}", container_options=options)
        except (av.InvalidDataError, av.ArgumentError, av.EOFError):
            raise UserError(f"{self.path} is not a video, or it is truncated so that its index is missing.") from None
        if not container.streams.video or container.streams.video[0].cctx is None:
            container.close()
            raise UserError(f"{self.path} has no video stream that can be decoded.")
        return container


class VideoWriter:
    """Encodes images as H.264 at their own timestamps. `close` finalizes the file."""

    def __init__(self, path: Path, frame_rate: Fraction, size: tuple[int, int]) -> None:
        self._container, self._last_timestamp = av.open(f"file:{path}", "w"), -1
        self._stream = self._container.add_stream("libx264", frame_rate, {"preset": "veryfast", "crf": "20"})
        # 4:2:0 chroma subsampling, which all players support, requires even dimensions.
        self._stream.cctx.width, self._stream.cctx.height = (side + side % 2 for side in size)
        self._stream.cctx.time_base = _OUTPUT_TIME_BASE
        # PyAV converts RGB with the BT.601 matrix. Without this tag, players assume BT.709 for HD sizes.
        self._stream.cctx.colorspace = av.video.reformatter.Colorspace.ITU601

    def write_frame(self, image: Image.Image, time: float) -> None:
        frame = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
        # The muxer requires strictly increasing timestamps, which some sources lack.
        self._last_timestamp = max(round(time / _OUTPUT_TIME_BASE), self._last_timestamp + 1)
        frame.pts, frame.time_base = self._last_timestamp, _OUTPUT_TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
