"""Latency of a 12-megapixel image and of a follow-up query, and the demo's memory under eight concurrent clients."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from gradio_client import Client, handle_file
from PIL import Image

import deixis
from deixis_core.data.discovery import find_images
from deixis_core.data.images import load_image

CLIENT_COUNT = 8
TEXTS = ("the person on the left", "the biggest thing")


def write_phone_image(source: Path, target: Path) -> Path:
    """Write a 12-megapixel JPEG with sensor noise and an EXIF rotation, as a phone does."""
    pixels = np.asarray(load_image(source).resize((3000, 4000))) + np.random.default_rng(0).integers(
        -6, 7, (4000, 3000, 3)
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels.clip(0, 255).astype(np.uint8))).save(target, quality=92, exif=exif)
    return target


@contextmanager
def start_demo_process(model: str) -> Iterator[tuple[str, psutil.Process]]:
    """Run the server in its own process, so that its memory is measured without the clients'."""
    with subprocess.Popen([sys.executable, "-m", "deixis", "demo", model], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.findall(r"http://\S+/", server.stdout.readline())[0], psutil.Process(server.pid)
        finally:
            server.terminate()


def measure_median_ms(action: Callable[[], Any], setup: Callable[[], Any] = lambda: None) -> float:
    times = []
    for _ in range(9):
        setup()
        start_time = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("--requests", type=int, default=512)
    arguments = parser.parse_args()
    grounder, images = deixis.load(arguments.model), find_images(arguments.images)[:CLIENT_COUNT]

    with tempfile.TemporaryDirectory() as temp_directory, start_demo_process(arguments.model) as (url, server):
        large = write_phone_image(images[0], Path(temp_directory, "phone.jpg"))
        encoding = grounder.look(large)
        first = measure_median_ms(lambda: grounder.predict(large, TEXTS[0], top=1, threshold=0))
        follow_up = measure_median_ms(lambda: grounder.ask(encoding, [TEXTS[1:]], top=1, threshold=0))
        mask = measure_median_ms(grounder.predict(large, TEXTS[0], top=1, threshold=0).instances[0].render)
        print(f"In Python: first {first:.0f} ms, follow-up {follow_up:.0f} ms, full mask {mask:.0f} ms")

        clients = [Client(url, verbose=False, analytics_enabled=False) for _ in images]

        def send_query(client: Client, path: Path, text: str) -> Any:
            return client.predict(handle_file(path), text, 0.2, api_name="/predict")

        first = measure_median_ms(
            lambda: send_query(clients[0], large, TEXTS[0]), lambda: send_query(clients[0], images[0], TEXTS[0])
        )
        print(f"Through the server, with the upload: first {first:.0f} ms")

        expected = {path: grounder.predict(path, list(TEXTS), threshold=0.2) for path in images}

        def count_mismatches(client: Client, path: Path) -> int:
            mismatches = 0
            for index in range(arguments.requests // CLIENT_COUNT // 4):
                (response,), expected_instances = (
                    send_query(client, path, TEXTS[index % 2]),
                    expected[path][index % 2].instances,
                )
                boxes = [instance["box"] for instance in response["instances"]]
                mismatches += len(boxes) != len(expected_instances) or not np.allclose(
                    boxes, [each.box for each in expected_instances], atol=0.05
                )
            return mismatches

        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            for quarter in range(1, 5):
                mismatches, megabytes = (
                    sum(pool.map(count_mismatches, clients, images)),
                    server.memory_info().rss / 1e6,
                )
                print(
                    f"After {quarter * arguments.requests // 4} requests: {mismatches} mismatches, {megabytes:,.0f} MB"
                )


if __name__ == "__main__":
    main()
