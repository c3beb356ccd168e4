"""Time to the end of the first step, and peak memory, for 100 thousand and for a million sharded images."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from PIL import Image

IMAGES_PER_SHARD = 10_000
ONE_STEP = ["teachers.siglip2=null", "max_images=null", "train.steps=1", "calibration_images=16", "validation_images=0"]


def write_shard(path: Path) -> None:
    Image.effect_noise((64, 48), 5).save(content := io.BytesIO(), "JPEG")
    with tarfile.open(path, "w") as archive:
        for key in range(IMAGES_PER_SHARD):
            member = tarfile.TarInfo(f"{key:09d}.jpg")
            member.size = content.getbuffer().nbytes
            archive.addfile(member, io.BytesIO(content.getvalue()))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_shard(shard := Path(scratch, "shard"))
        for shard_count in (10, 100):
            (directory := Path(scratch, str(shard_count))).mkdir()
            for index in range(shard_count):
                (directory / f"{index:05d}.tar").hardlink_to(shard)
                (directory / f"{index:05d}_stats.json").write_text(json.dumps({"successes": IMAGES_PER_SHARD}))
            arguments = [
                "train",
                "distill/quickstart",
                *ONE_STEP,
                "--data",
                str(directory),
                "--out",
                f"{directory}-run",
            ]
            started, environment = time.perf_counter(), os.environ | {"DEIXIS_CACHE": f"{directory}-cache"}
            process = subprocess.Popen([sys.executable, "-m", "deixis", *arguments], env=environment)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("The run failed.")
            seconds = time.perf_counter() - started
            print(f"{shard_count * IMAGES_PER_SHARD:,} images: {seconds:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB")


if __name__ == "__main__":
    main()
