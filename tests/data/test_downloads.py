"""tfds downloads, from a server on loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tensorflow_datasets as tfds

from gacli.compat import tfds_downloads
from gacli.errors import GacliError


class LoopbackDigits(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    urls = ()

    def _info(self):
        features = {"x": np.float32, "y": tfds.features.ClassLabel(num_classes=2)}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("x", "y")
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(dl_manager.download(list(self.urls))[0])}

    def _generate_examples(self, path):
        for i, digit in enumerate(path.read_text()):
            yield i, {"x": float(digit), "y": int(digit) % 2}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/silent":
            self.server.closing.wait()
            return
        self.send_response(int(self.path[1:]) if self.path[1:].isdigit() else 200)
        self.send_header("Content-Length", 5 if self.path == "/digits" else 10**12)
        self.end_headers()
        self.wfile.write(b"31415")
        if self.path == "/stalled":
            self.server.closing.wait()
        while self.path == "/endless" and not self.server.closing.wait(0.01):
            self.wfile.write(b"0" * 10_000)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def download(load, server, tmp_path, monkeypatch):
    def download(*paths, port=server.server_port):
        urls = [f"http://127.0.0.1:{port}/{path}" for path in paths]
        monkeypatch.setattr(LoopbackDigits, "urls", urls)
        return load("tfds", name="loopback_digits", data_dir=tmp_path, validation_fraction=0)

    return download


def leftovers(folder):
    return [
        path.name
        for path in folder.rglob("*")
        if path.name not in ("downloads", "extracted") and path.suffix != ".lock"
    ]


def test_jobs_that_start_together_download_once_and_then_work_offline(download, server, fetch):
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(download, ["digits"] * 3))
    for data in [*loaded, download("404")]:
        assert sorted(fetch(data.train)[0].flat) == [1, 1, 3, 4, 5]
    assert server.requests == ["/digits"]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["404"], "HTTP code: 404"),
        (["503"], "too many 503"),
        (["cut"], "IncompleteRead"),
        (["endless", "404"], "HTTP code: 404"),
    ],
)
def test_a_failure_gives_its_cause_and_leaves_nothing(download, server, tmp_path, paths, cause):
    with pytest.raises(GacliError, match=f"127.0.0.1.*{paths[-1]} failed: .*{cause}"):
        download(*paths)
    assert len(server.requests) <= 1 + tfds_downloads.RETRIES
    assert leftovers(tmp_path) == []
    assert download("digits").train.size == 5


@pytest.mark.parametrize("path", ["silent", "stalled"])
def test_a_silent_server_is_given_up_on(download, tmp_path, monkeypatch, path):
    assert tfds_downloads.PATIENCE_SECONDS <= 20  # half a minute, with the start-up
    monkeypatch.setattr(tfds_downloads, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(GacliError, match=r"no answer for 0\.5 seconds"):
        download(path)
    assert leftovers(tmp_path) == []


def test_a_refused_connection_is_named(download):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(GacliError, match="Connection refused"):
            download("digits", port=reserved.getsockname()[1])
