import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from deixis_core.data import images
from deixis_core.data.config import Resolution
from deixis_core.data.discovery import find_images
from deixis_core.data.images import (
    compute_patch_grid,
    is_image_batch,
    load_for_resolution,
    load_image,
    load_reduced,
    normalize_image_source,
    read_image_size,
)
from deixis_core.errors import UserError

RAMP = np.stack(np.broadcast_arrays(np.arange(96) * 2, np.arange(64)[:, None] * 3, 90), axis=-1).astype(np.uint8)
RAMP_CHW = torch.from_numpy(RAMP).permute(2, 0, 1)


def compute_error(image, expected):
    return np.abs(np.asarray(image).astype(int) - expected).mean()


def save_image(image, path, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (pillow_heif.from_pillow(image) if path.suffix == ".heic" else image).save(path, exif=exif.tobytes())
    return path


def encode_png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[(f"a.{suffix}", "RGB") for suffix in ("JPG", "png", "webp", "avif", "heic", "gif", "bmp", "tiff")],
        *[("a.jpg", "CMYK"), ("a.png", "RGBA"), ("a.png", "P")],
    ],
)
def test_every_format_decodes_to_the_same_pixels(name, mode, tmp_path):
    path = save_image(Image.fromarray(RAMP).convert(mode, palette=Image.Palette.ADAPTIVE), tmp_path / name)
    assert compute_error(load_image(path), RAMP) < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exif_orientation_is_applied(suffix, orientation, tmp_path):
    stored = np.rot90(RAMP, {3: 2, 6: 1, 8: 3}[orientation])
    path = save_image(Image.fromarray(stored), tmp_path / f"a.{suffix}", orientation)
    decoded = load_for_resolution(path, 16, Resolution(min_pixels=0))
    assert read_image_size(path) == decoded.original_size == (96, 64)
    assert compute_error(decoded.to_pixels(16), RAMP) < 4


@pytest.mark.parametrize(
    "source",
    [
        RAMP / 255,
        RAMP.transpose(2, 0, 1),
        RAMP_CHW,
        torch.from_numpy(RAMP),
        (RAMP_CHW / 255).requires_grad_(),
        (RAMP_CHW / 255).bfloat16(),
        encode_png(RAMP),
        bytearray(encode_png(RAMP)),
        io.BytesIO(encode_png(RAMP)),
    ],
    ids=lambda source: type(source).__name__,
)
def test_in_memory_inputs_decode_repeatedly(source):
    assert not is_image_batch(source)
    assert max(compute_error(load_image(source), RAMP) for _ in range(2)) < 0.2


def test_file_object_can_be_closed_after_normalization(tmp_path):
    with save_image(Image.fromarray(RAMP), tmp_path / "a.png").open("rb") as file:
        source = normalize_image_source(file)
    assert compute_error(load_image(source), RAMP) == 0
    with pytest.raises(UserError, match=r"a\.png is closed"):
        load_image(file)


@pytest.mark.parametrize("batch", [RAMP[None], RAMP_CHW[None], [RAMP], iter([RAMP])], ids=lambda x: type(x).__name__)
def test_batches_iterate_over_images(batch):
    assert is_image_batch(batch)
    assert [compute_error(load_image(image), RAMP) for image in batch] == [0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RAMP_CHW / 127.5 - 1, "from -1 to .* normalization"),
        (RAMP_CHW[None], r"not \(1, 3, 64, 96\)"),
        (b"text", "is not an image"),
        (io.StringIO("text"), "text mode"),
        (None, "not NoneType"),
    ],
)
def test_invalid_inputs_name_the_cause(source, message):
    with pytest.raises(UserError, match=message):
        load_image(source)


def test_decoding_imports_neither_torch_nor_the_heic_reader():
    code = "import sys, deixis_core.data.signatures; sys.exit(bool({'torch', 'pi_heif'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_transparency_is_composited_on_white():
    assert compute_error(load_image(np.dstack([RAMP, np.zeros((64, 96), np.uint8)])), 255) == 0


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_file_is_scaled_by_its_used_bit_depth(bit_depth, suffix, tmp_path):
    values = np.rint(RAMP[..., 0] * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    assert compute_error(load_image(save_image(Image.fromarray(values), tmp_path / f"a.{suffix}")), RAMP[..., :1]) == 0


def test_12_bit_color_png_is_scaled():
    def make_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.tobytes() for row in np.rint(RAMP * (4095 / 255)).astype(">u2"))
    header = make_chunk(b"IHDR", struct.pack(">2I5B", 96, 64, 16, 2, 0, 0, 0))
    content = b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT", zlib.compress(rows)) + make_chunk(b"IEND", b"")
    assert compute_error(load_image(content), RAMP) == 0


def test_thermal_range_is_stretched_despite_a_hot_pixel():
    expected = np.tile(np.arange(256, dtype=np.uint16), (200, 1))
    centikelvins = 29_000 + 4 * expected
    centikelvins[0, -1] = 65535
    assert compute_error(load_image(encode_png(centikelvins)), expected[..., None]) == 0


def test_reduced_jpeg_decoding_matches_full_decoding(tmp_path):
    Image.fromarray(RAMP).resize((2400, 1600)).save(path := tmp_path / "a.jpg", quality=95)
    reduced, full = (load_for_resolution(source, 16, Resolution()) for source in (path, load_image(path)))
    assert reduced.image.width < full.image.width
    assert reduced.original_size == (2400, 1600)
    assert compute_error(reduced.to_pixels(16), full.to_pixels(16)) < 0.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_box_covers_the_original(orientation, tmp_path):
    path = save_image(Image.fromarray(RAMP).resize((97, 65)), tmp_path / "a.jpg", orientation)
    reduced = load_reduced(path, 8)
    expected = load_image(path).resize((4, 4), Image.Resampling.BILINEAR)
    assert min(reduced.image.size) == 9
    assert compute_error(reduced.image.resize((4, 4), Image.Resampling.BILINEAR, reduced.box), expected) < 1.5


def test_errors_name_the_file(tmp_path, monkeypatch):
    ImageOps.scale(Image.fromarray(RAMP), 4).save(tmp_path / "valid.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:2000])
    (tmp_path / "text.jpg").write_text("hello")
    messages = {"truncated.jpg": "cannot be decoded", "text.jpg": "is not an image", "missing.jpg": "Check"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            load_image(tmp_path / name)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match=r"valid\.jpg has more than 1,000 pixels"):
        load_image(tmp_path / "valid.jpg")


@settings(max_examples=100)
@given(st.integers(1, 20000), st.integers(1, 20000))
def test_grid_never_exceeds_max_pixels(width, height):
    rows, columns = compute_patch_grid((width, height), 16, Resolution(min_pixels=0))
    assert 1 <= rows * columns <= 256


@pytest.mark.parametrize(("size", "expected"), [((640, 480), (13, 18)), ((200, 136), (8, 12)), ((32, 32), (8, 8))])
def test_grid_matches_the_released_preprocessing(size, expected):
    assert compute_patch_grid(size, 16, Resolution()) == expected


def test_find_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    for name in ("B.JPG", "sub/a.png", "._B.JPG", "notes.txt"):
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / "B.JPG", tmp_path / "sub/a.png"]
