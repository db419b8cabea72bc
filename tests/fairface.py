"""A loopback server, and Parquet files in FairFace's format that it serves instead of the published ones."""

import hashlib
import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest
from pyarrow import parquet

from faceveil.datasets import fairface
from faceveil.io.downloads import RemoteFile


def create_row(photo_bytes, age_bin, gender_code, race_code):
    """Return one row of FairFace's Parquet files."""
    image = {"bytes": photo_bytes, "path": "../1.jpg"}
    return {"image": image, "age": age_bin, "gender": gender_code, "race": race_code, "service_test": True}


def create_synthetic_rows(dataset_directory):
    """Return an adult's row for each photo of a synthetic dataset, with the gender of its subject."""
    gender_by_subject = dict(line.split(",")[:2] for line in (dataset_directory / "labels.csv").read_text().split())
    return [
        create_row(path.read_bytes(), 3 + index % 6, int(gender_by_subject[path.parent.name] == "female"), index % 7)
        for index, path in enumerate(sorted(dataset_directory.glob("images/*/*")))
    ]


class FairFaceServer(HTTPServer):
    """Serves `content_by_path` on loopback, and appends the path of each request to `requested_paths`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.content_by_path, self.requested_paths = {}, []

    def add_parquet_file(self, name, rows):
        parquet.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        self.content_by_path[f"/{name}"] = content = buffer.getvalue()
        return RemoteFile(name, f"http://127.0.0.1:{self.server_port}/{name}", hashlib.sha256(content).hexdigest())


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if (content := self.server.content_by_path.get(self.path)) is None:
            self.send_error(503)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        """Keep requests out of the captured stderr."""


@contextmanager
def serve_fairface(rows):
    """Replace FairFace's remote files by three that hold a third of `rows` each, and yield their server."""
    names, bounds = [file.name for file in fairface.REMOTE_FILES], [len(rows) * part // 3 for part in range(4)]
    with FairFaceServer() as server, pytest.MonkeyPatch.context() as monkeypatch:
        files = [server.add_parquet_file(name, rows[bounds[i] : bounds[i + 1]]) for i, name in enumerate(names)]
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(fairface, "REMOTE_FILES", files)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
