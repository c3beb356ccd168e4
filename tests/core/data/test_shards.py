import gzip
import io
import json
import random
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from tiny import write_json_lines

import deixis
from deixis.datasets import RunData
from deixis_core.data import gzip_reader
from deixis_core.data.images import load_image
from deixis_core.data.manifests import list_images, open_shards
from deixis_core.data.shards import ImageFiles
from deixis_distill.dataset import ImageSources


def encode_png(shade):
    Image.new("L", (40, 32), shade).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_shards(directory, shards=3, images_per_shard=12, stats=True):
    """Write shards in img2dataset's format, with an image, a caption and metadata for images_per_shard key."""
    directory.mkdir()
    for shard in range(shards):
        with tarfile.open(directory / f"{shard:05d}.tar", "w") as archive:
            for key in range(shard * images_per_shard, (shard + 1) * images_per_shard):
                for suffix, content in {"png": encode_png(key), "txt": b"a caption", "json": b"{}"}.items():
                    member = tarfile.TarInfo(f"{key:09d}.{suffix}")
                    member.size, member.mtime = len(content), 1.5
                    archive.addfile(member, io.BytesIO(content))
        pyarrow.parquet.write_table(pyarrow.table({"url": ["x"]}), directory / f"{shard:05d}.parquet")
        if stats:
            (directory / f"{shard:05d}_stats.json").write_text(
                json.dumps({"count": images_per_shard + 2, "successes": images_per_shard})
            )
    return directory


def write_parquet(directory, cell=encode_png, column="jpg"):
    directory.mkdir()
    for file in range(2):
        table = pyarrow.table({column: [cell(key) for key in range(18 * file, 18 * file + 18)]})
        pyarrow.parquet.write_table(table, directory / f"{file}.parquet", row_group_size=5)
    return directory


@pytest.mark.parametrize(
    "write",
    [
        write_shards,
        lambda directory: write_shards(directory, stats=False),
        write_parquet,
        lambda directory: write_parquet(
            directory, lambda key: {"bytes": encode_png(key), "path": f"{key}.png"}, "image"
        ),
    ],
    ids=["tar", "tar without stats", "img2dataset parquet", "hub parquet"],
)
def test_every_image_occurs_once_and_trains(write, recipes, tmp_path):
    images = open_shards(directory := write(tmp_path / "data"))
    assert [load_image(images[index]).getpixel((0, 0))[0] for index in range(len(images))] == list(range(36))
    assert deixis.load(deixis.train(recipes["student"], directory, out=tmp_path / "out", overrides=["train.steps=1"]))


def test_shards_with_stats_are_opened_lazily(tmp_path, monkeypatch):
    directory = write_shards(tmp_path / "data")
    monkeypatch.setattr(tarfile, "open", None)
    assert len(open_shards(directory)) == 36


def test_corrupt_shards_and_held_out_images_are_skipped_and_reported(recipes, tmp_path, capsys):
    directory = write_shards(tmp_path / "data", shards=8)
    (directory / "00003.tar").write_bytes((directory / "00003.tar").read_bytes()[:20_000])
    (directory / "00005.tar").write_bytes(b"not a shard")
    (tmp_path / "held.png").write_bytes(encode_png(90))
    held_out = write_json_lines(tmp_path / "eval.jsonl", [{"image": "held.png", "text": "x", "boxes": []}])
    run = deixis.train(
        recipes["student"], directory, out=tmp_path / "out", overrides={"eval_data": [held_out], "train.steps": 8}
    )
    log = capsys.readouterr().err
    assert all(
        message in log
        for message in ("00003.tar is damaged", "00005.tar is damaged", "000000090.png is in an evaluation set")
    )
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-2])["unreadable_images"] > 20


def test_manifest_with_bom_crlf_and_backslashes(recipes, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a b.png").write_bytes(encode_png(1))
    (tmp_path / "LIST.TXT").write_bytes(b"\xef\xbb\xbfsub\\a b.png\r\n\r\n" + bytes(tmp_path / "sub/a b.png"))
    assert list_images(tmp_path / "LIST.TXT") == [tmp_path / "sub/a b.png"] * 2
    assert deixis.load(
        deixis.train(recipes["student"], tmp_path / "LIST.TXT", out=tmp_path / "out", overrides=["train.steps=1"])
    )


@pytest.mark.parametrize("write", [write_shards, write_parquet])
def test_curated_manifest_selects_shard_images_and_trains(write, recipes, pretrained, tmp_path):
    shards = open_shards(directory := write(tmp_path / "shards"))
    manifest = deixis.curate(directory, 15, out=tmp_path / "curated", model=pretrained / "dinov2-registers")
    selection, by_line = open_shards(manifest), {shards.get_manifest_line(n): shards[n] for n in range(len(shards))}
    assert [selection[n] for n in range(len(selection))] == [by_line[line] for line in manifest.read_text().split()]
    assert {selection.get_caption(n) for n in range(15)} == {"a caption" if write is write_shards else ""}
    assert deixis.load(deixis.train(recipes["student"], manifest, out=tmp_path / "run")).KIND == "student"


def read_shades(images):
    return [load_image(images[index]).getpixel((0, 0))[0] for index in range(len(images))]


@pytest.mark.parametrize("with_status", [True, False])
def test_failed_downloads_in_parquet_are_skipped(with_status, tmp_path):
    has_image = [key % 3 == 0 for key in range(18)]
    for file in range(2):
        columns = {"jpg": [encode_png(key) if ok and file else None for key, ok in enumerate(has_image)]}
        columns["caption"] = [str(key) for key in range(18)]
        if with_status:
            columns["status"] = ["success" if ok and file else "failed_to_download" for ok in has_image]
            columns["error_message"] = [""] * 18
        table = pyarrow.table(columns | {"jpg": pyarrow.array(columns["jpg"], pyarrow.binary())})
        pyarrow.parquet.write_table(table, tmp_path / f"{file}.parquet", row_group_size=5)
    images = open_shards(tmp_path)
    assert read_shades(images) == [int(images.get_caption(index)) for index in range(6)] == list(range(0, 18, 3))


def test_img2dataset_files_have_captions(tmp_path):
    (tmp_path / "00000").mkdir()
    for key in range(3):
        for suffix, content in {"png": encode_png(key), "txt": b"shade %d" % key, "json": b"{}"}.items():
            (tmp_path / f"00000/{key:09d}.{suffix}").write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.table({"url": ["x"], "caption": ["y"]}), tmp_path / "00000.parquet")
    (tmp_path / "00000_stats.json").write_text('{"successes": 3}')
    images = RunData([tmp_path], None, []).open_collection(0)
    assert sorted(zip(read_shades(images), map(images.get_caption, range(3)))) == [
        (key, f"shade {key}") for key in range(3)
    ]


def test_gzipped_tar_is_read(tmp_path):
    directory = write_shards(tmp_path / "data", stats=False)
    for shard in directory.glob("*.tar"):
        shard.write_bytes(gzip.compress(shard.read_bytes()))
    images = open_shards(directory)
    assert (read_shades(images), images.get_caption(20)) == (list(range(36)), "a caption")


def test_gzip_reader_reads_any_range(tmp_path, monkeypatch):
    monkeypatch.setattr(gzip_reader, "_SEEK_POINT_INTERVAL", 100_000)
    rng = random.Random(0)
    content = rng.randbytes(400_000) + bytes(300_000) + rng.randbytes(300_000)
    (tmp_path / "a").write_bytes(gzip.compress(content[:250_000]) + gzip.compress(content[250_000:]))
    file = gzip_reader.GzipReader(tmp_path / "a")
    for offset, size in ((rng.randrange(len(content)), rng.randrange(200_000)) for _ in range(60)):
        assert file.read(offset, size) == content[offset : offset + size]


def test_digest_detects_other_pixels_with_the_same_name_and_size(tmp_path):
    digests = []
    for shade in (1, 2):
        Image.new("L", (200, 200), shade).save(tmp_path / "a.bmp")
        digests.append(ImageSources([ImageFiles([tmp_path / "a.bmp"])]).compute_digest())
    assert digests[0] != digests[1]
