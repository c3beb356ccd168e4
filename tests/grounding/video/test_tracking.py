"""Video decoding, tracking and output, on generated clips."""

import json
import tracemalloc
import wave
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import deixis
from deixis_grounding.data.masks import decode_mask
from deixis_grounding.inference.results import Instance, Prediction

av = pytest.importorskip("av")
pytest.importorskip("trackers")

from deixis_grounding.video.codec import VideoReader  # noqa: E402
from deixis_grounding.video.tracker import extract_noun_phrase, is_positional  # noqa: E402

SIZE, SIDE = (160, 96), 24


def write_video(path, frames, *, codec="libx264", rotation=0, timestamps=None, **options):
    frames = list(frames)
    if path.suffix == ".gif":
        first, *rest = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest, duration=100)
        return path
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 10, width=frames[0].shape[1], height=frames[0].shape[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = timestamps[index] if timestamps else index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_noise(frame_count, size=(48, 32)):
    return np.random.default_rng(0).integers(0, 256, (frame_count, *size[::-1], 3), dtype=np.uint8)


def make_crossing(frame_count, y_offset=0, speed_ratio=1.0):
    """Return the boxes of two squares that cross, of shape (frames, 2, 4). The first starts on the left."""
    offsets = np.linspace(-60, 60, frame_count)
    corners = [[(68 + offset, 30 + y_offset), (68 - speed_ratio * offset, 30)] for offset in offsets]
    return np.concatenate([corners, np.add(corners, SIDE)], axis=-1).round()


def draw_frames(boxes_per_frame, backgrounds=None):
    for index, boxes in enumerate(boxes_per_frame):
        pixels = np.full((*SIZE[::-1], 3), 90, np.uint8) if backgrounds is None else backgrounds[index].copy()
        for x1, y1, x2, y2 in np.array(boxes, int):
            pixels[y1:y2, x1:x2] = 250
        yield pixels


class ScriptedGrounder:
    """Detects given boxes as a model would: an occluded box is missed, and "left" matches only the leftmost."""

    config = SimpleNamespace(threshold=0.4)

    def __init__(self, boxes_per_frame):
        self.boxes_per_frame = iter(boxes_per_frame)

    def predict_each(self, inputs, threshold, **_):
        for (pixels, texts), boxes in zip(inputs, self.boxes_per_frame):
            boxes = [tuple(map(float, box)) for box in boxes]
            if len(boxes) == 2 and np.abs(np.subtract(*boxes)).max() < SIDE / 3:
                boxes = boxes[1:]
            yield [self._predict(pixels, text, sorted(boxes)[:1] if "left" in text else boxes) for text in texts]

    def _predict(self, pixels, text, boxes):
        instances = [Instance(box, 0.15 if text == "object" else 0.9, SIZE, None) for box in boxes]
        return Prediction(text, instances, pixels, SIZE, np.zeros((1, 1)))


def track_boxes(boxes_per_frame, text, directory, backgrounds=None, **options):
    """Return a dict of boxes by track id for each frame."""
    video = write_video(directory / "clip.mp4", draw_frames(boxes_per_frame, backgrounds))
    frames = deixis.track(ScriptedGrounder(boxes_per_frame), video, text, **options)
    return [{track.id: track.instance.box for track in frame.tracks} for frame in frames]


@settings(max_examples=10)
@given(st.integers(24, 48), st.integers(-12, 12), st.floats(0.4, 1))
def test_ids_do_not_swap_when_identical_objects_cross(tmp_path_factory, frame_count, y_offset, speed_ratio):
    boxes = make_crossing(frame_count, y_offset, speed_ratio)
    tracks = track_boxes(boxes, "square", tmp_path_factory.mktemp("crossing"))
    assert {track_id for frame in tracks for track_id in frame} == {1, 2}
    for index in (0, -1):
        assert tracks[index] == {1: tuple(boxes[index, 0]), 2: tuple(boxes[index, 1])}


@pytest.mark.parametrize("text", ["the left one", "left square", "the square on the left"])
@pytest.mark.parametrize("y_offset", [0, 30])
def test_positional_expression_stays_on_its_object(text, y_offset, tmp_path):
    boxes = make_crossing(30, y_offset)
    for tracks, (target, distractor) in zip(track_boxes(boxes, text, tmp_path), boxes, strict=True):
        assert set(tracks) <= {1}
        if np.abs(target - distractor).max() > SIDE / 2:
            assert tracks == {1: tuple(target)}


def test_class_name_adds_objects_that_enter_and_top_limits_them(tmp_path):
    boxes = [[(10, 10, 34, 34), (100, 50, 124, 74)][: 1 + (index >= 3)] for index in range(8)]
    assert [set(frame) for frame in track_boxes(boxes, "square", tmp_path)] == [{1}] * 4 + [{1, 2}] * 4
    assert [set(frame) for frame in track_boxes(boxes, "square", tmp_path, top=1)] == [{1}] * 8


def test_positional_expression_selects_a_new_object_after_its_track_ends(tmp_path):
    boxes = [[(100, 50, 124, 74), (10, 10, 34, 34)][: 1 + (index < 3)] for index in range(30)]
    tracks = track_boxes(boxes, "the left one", tmp_path)
    assert (tracks[0], tracks[10], tracks[-1]) == ({1: (10, 10, 34, 34)}, {}, {2: (100, 50, 124, 74)})


def test_camera_shake_keeps_the_id(tmp_path):
    scene = make_noise(1, (50, 24))[0].repeat(4, 0).repeat(4, 1)
    offsets = [0, 20] * 5
    boxes = [[(70 - offset, 30, 94 - offset, 54)] for offset in offsets]
    backgrounds = [scene[:, offset : offset + SIZE[0]] for offset in offsets]
    assert [set(frame) for frame in track_boxes(boxes, "square", tmp_path, backgrounds)] == [{1}] * 10


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The left one", "object"),
        ("the red car closest to the camera", "red car"),
        ("second man from the right", "man"),
        ("dog behind the fence", "dog"),
        ("the box on top", "box"),
        ("the man in red", None),
        ("the woman in a red top", None),
        ("no-helmet", None),
    ],
)
def test_noun_phrase_is_extracted_from_positional_texts(text, expected):
    assert (extract_noun_phrase(text) if is_positional(text) else None) == expected


def test_memory_does_not_grow_with_the_clip_length(tmp_path):
    peaks = []
    for frame_count in (20, 20, 200):  # The first run fills the caches.
        boxes = [[(10, 10, 34, 34)]] * frame_count
        video = deixis.track(ScriptedGrounder(boxes), write_video(tmp_path / "a.mp4", draw_frames(boxes)), "square")
        tracemalloc.start()
        video.save(tmp_path / f"{len(peaks)}.mp4")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * SIZE[0] * SIZE[1] * 3


def test_reader_applies_rotation_and_output_keeps_timestamps_and_colors(tmp_path):
    frames = np.zeros((4, 32, 48, 3), np.uint8)
    frames[:, :16, :16] = (200, 40, 40)
    video = write_video(tmp_path / "phone:1.mp4", frames, rotation=-90, timestamps=[0, 1, 5, 6])
    deixis.track(ScriptedGrounder([[]] * 4), video, "square").save(tmp_path / "out.mp4")
    decoded = list(VideoReader(tmp_path / "out.mp4"))
    assert [frame.time for frame in decoded] == pytest.approx([0, 0.1, 0.5, 0.6])
    assert decoded[0].pixels.shape == (48, 32, 3)
    assert decoded[0].pixels[4, -4] == pytest.approx(np.array([200, 40, 40]), abs=8)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.gif"])
def test_truncated_video_raises_and_keeps_the_written_frames(name, tmp_path):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    video = write_video(tmp_path / name, make_noise(30), codec="mpeg4", **options)
    assert len(list(VideoReader(video))) == 30
    content = video.read_bytes()
    video.write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(deixis.UserError, match=rf"{name} is truncated.* after (\d+) frames.*out\.mp4") as error:
        deixis.track(ScriptedGrounder([[]] * 30), video, "square").save(tmp_path / "out.mp4")
    frame_count = len((tmp_path / "out.jsonl").read_text().splitlines())
    assert 10 <= frame_count == len(list(VideoReader(tmp_path / "out.mp4")))
    assert f"after {frame_count} frames" in str(error.value)


def test_invalid_input_gives_one_line_and_writes_nothing(run, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video = write_video(tmp_path / "clip.mp4", make_noise(3))
    (tmp_path / "notes.txt").write_text("not a video\n" * 500)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    (tmp_path / "no-index.mp4").write_bytes(video.read_bytes()[:2000])
    Image.new("RGB", (9, 9)).save("still.jpg")
    with wave.open("sound.wav", "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
    files_before = sorted(tmp_path.iterdir())
    for name in ("notes.txt", "empty.mp4", "playlist.mp4", "no-index.mp4", "still.jpg", "sound.wav"):
        assert command("track", run, name, "cross")[0].startswith(f"Error: {name} is not a video")
    assert "missing.mp4 is not a file" in command("track", run, "missing.mp4", "cross")[0]
    assert "clip.mp4 exists" in command("track", run, video, "cross", "--out", video)[0]
    assert "must end in" in command("track", run, video, "cross", "--out", "out.txt")[0]
    assert "500" in command("track", run, video, "x" * 501)[0]
    assert sorted(tmp_path.iterdir()) == files_before


def test_command_tracks_a_gif_with_the_predictors_boxes_and_masks(run, scenes, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = np.asarray(Image.open(scenes / "test/00002.png").convert("RGB").resize((75, 61)))
    video = write_video(tmp_path / "clip.gif", [np.roll(scene, shift, axis=1) for shift in range(3)])
    code, output = command("track", run, video, "cross", "circle", "--top", 1, "--threshold", 0)
    assert (code, output.splitlines()[0]) == (0, "cross: 1 track")
    lines = [json.loads(line) for line in (tmp_path / "clip-tracks.jsonl").read_text().splitlines()]
    assert [(line["frame"], line["time"]) for line in lines] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert [(track["id"], track["text"]) for track in lines[0]["tracks"]] == [(1, "cross"), (2, "circle")]
    expected = deixis.load(run).predict(video, "cross", top=1, threshold=0).instances[0]
    assert lines[0]["tracks"][0]["box"] == pytest.approx(expected.box, abs=0.01)
    assert np.array_equal(decode_mask(lines[0]["tracks"][0]["mask"]), expected.mask)
    assert [frame.pixels.shape for frame in VideoReader(tmp_path / "clip-tracks.mp4")] == [(62, 76, 3)] * 3
