"""Downloads from a loopback server: hash verification, atomic output and safe extraction."""

import hashlib
import io
import socket
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from faceveil import FaceveilError
from faceveil.extraction.backbones.catalogue import BACKBONE_LICENCES, find_backbone
from faceveil.io.downloads import DOWNLOADS, RemoteFile, download_files
from tests.conftest import SYNTHETIC_BACKBONE_PATH


@pytest.fixture
def serve(monkeypatch):
    """A function that serves content on loopback and returns its RemoteFile. It can truncate the first responses."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    files, remaining_truncations = {}, {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(files[self.path]))
            self.end_headers()
            remaining_truncations[self.path] -= 1
            self.wfile.write(files[self.path][: 5 if remaining_truncations[self.path] >= 0 else None])

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def add_file(name, content, truncation_count=0):
        files[f"/{name}"], remaining_truncations[f"/{name}"] = content, truncation_count
        return RemoteFile(name, f"http://127.0.0.1:{server.server_port}/{name}", hashlib.sha256(content).hexdigest())

    yield add_file
    server.shutdown()


def create_tar_archive(name, member_type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.linkname, member.size = (
        member_type,
        0o4777,
        "..",
        5 * (member_type == tarfile.REGTYPE),
    )
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(b"photo"))
    return content.getvalue()


def test_files_are_verified_and_extracted(serve, tmp_path, monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")  # It has no safety filter in Python 3.11.2.
    download_files(
        [serve("lfw.tgz", create_tar_archive("lfw/a/1.jpg")), serve("pairs.txt", b"10 300")], tmp_path / "lfw"
    )
    assert sorted(file.name for file in tmp_path.rglob("*.*")) == ["1.jpg", "pairs.txt"]
    assert (photo := tmp_path / "lfw/lfw/a/1.jpg").read_bytes() == b"photo"
    assert not photo.stat().st_mode & 0o7111


def test_named_backbone_logs_its_licence_and_hash(serve, monkeypatch, caplog):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        zipped.write(SYNTHETIC_BACKBONE_PATH, "../../pack/w.onnx")
    remote = RemoteFile(
        "w.onnx",
        serve("pack.zip", content.getvalue()).url,
        hashlib.sha256(SYNTHETIC_BACKBONE_PATH.read_bytes()).hexdigest(),
    )
    monkeypatch.setitem(DOWNLOADS, "arcface-mbf", [remote])
    with caplog.at_level("INFO"):
        assert find_backbone("arcface-mbf").record.sha256 == remote.sha256
    assert remote.sha256 in caplog.text
    assert BACKBONE_LICENCES["arcface-mbf"] in caplog.text


def test_truncated_or_modified_download_leaves_no_files_and_can_be_retried(serve, tmp_path):
    truncated = serve("a.txt", b"all of the content", truncation_count=1)
    for remote, message in (
        (truncated, "cannot be downloaded"),
        (RemoteFile("a.txt", truncated.url, "0" * 64), "its hash is not"),
    ):
        with pytest.raises(FaceveilError, match=message):
            download_files([remote], tmp_path / "out")
        assert not list(tmp_path.iterdir())
    download_files([truncated], tmp_path / "out")
    assert (tmp_path / "out" / "a.txt").read_bytes() == b"all of the content"


@pytest.mark.parametrize(
    ("name", "member_type"),
    [
        ("../../escaped", tarfile.REGTYPE),
        ("{directory}/escaped", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_unsafe_archive_member_is_rejected(serve, tmp_path, name, member_type):
    with pytest.raises(FaceveilError, match="safely"):
        download_files(
            [serve("x.tgz", create_tar_archive(name.format(directory=tmp_path), member_type))], tmp_path / "out"
        )
    assert not list(tmp_path.iterdir())


def test_connection_error_names_the_options_for_local_files(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(FaceveilError, match=r"no connection.*--photos"):
            download_files(
                [RemoteFile("a", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/a", "")], tmp_path / "out"
            )


@pytest.mark.parametrize(("name", "message"), [("w.onnx", "its hash is not"), ("absent.onnx", "cannot be downloaded")])
def test_modified_or_missing_zip_member_is_rejected(serve, tmp_path, name, message):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("w.onnx", b"modified")
    with pytest.raises(FaceveilError, match=message):
        download_files([RemoteFile(name, serve("pack.zip", content.getvalue()).url, "0" * 64)], tmp_path / "out")
    assert not list(tmp_path.iterdir())
