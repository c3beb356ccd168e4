"""The real server, driven by gradio_client, on the loopback interface."""

import http.server
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image

import deixis
from deixis_demo.server import serve_demo
from deixis_grounding.data import masks


@pytest.fixture(scope="module")
def grounder(run):
    return deixis.load(run)


@pytest.fixture(scope="module")
def url(grounder):
    with serve_demo(grounder) as server_url:
        yield server_url


def test_concurrent_clients_get_the_predictions_for_their_own_images(url, grounder, tmp_path):
    def query_server(index):
        Image.effect_noise((60 + 9 * index, 50), 80).save(path := tmp_path / f"{index}.png")
        client = Client(url, verbose=False, analytics_enabled=False)
        return path, [client.predict(handle_file(path), text, 0, api_name="/predict") for text in ("cross", "square")]

    with ThreadPoolExecutor(8) as pool:
        for path, responses in list(pool.map(query_server, range(8))):
            assert responses == [
                [grounder.predict(path, text, threshold=0).to_json(path.name)] for text in ("cross", "square")
            ]
            assert masks.decode_mask(responses[0][0]["instances"][0]["mask"]).shape == Image.open(path).size[::-1]


def test_oversized_requests_paths_and_urls_are_rejected(url, scenes, tmp_path):
    client, image = Client(url, verbose=False, analytics_enabled=False), scenes / "test/00002.png"
    assert url.startswith("http://127.0.0.1:")
    for text, message in {
        "x" * 501: "500",
        "a\n" * 9: "from 1 to 8 expressions",
        " ": "from 1 to 8",
    }.items():
        with pytest.raises(AppError, match=message):
            client.predict(handle_file(image), text, 0.5, api_name="/predict")
    (tmp_path / "large.png").write_bytes(bytes(41 * 2**20))
    with (tmp_path / "large.png").open("rb") as file:
        assert httpx.post(f"{url}gradio_api/upload", files={"files": file}).status_code == 413

    fetched = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(AppError, match="does not accept URLs"):
            client.predict(
                handle_file(f"http://127.0.0.1:{server.server_port}/a.png"), "cross", 0.5, api_name="/predict"
            )
        server.shutdown()
    assert fetched == []
    for meta in ({"meta": {"_type": "gradio.FileData"}}, {}):
        request = {"data": [None, {"path": str(image), **meta}, "cross", 0]}
        event = httpx.post(f"{url}gradio_api/call/predict", json=request).json()["event_id"]
        assert httpx.get(f"{url}gradio_api/call/predict/{event}").text.startswith("event: error")
    assert httpx.get(f"{url}gradio_api/file={image}").status_code == 403


def test_server_starts_behind_a_proxy(grounder, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        with serve_demo(grounder) as server_url:
            assert httpx.get(server_url, trust_env=False).status_code == 200
            assert os.environ["no_proxy"] == ""
