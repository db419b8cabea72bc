"""Named downloads that are verified against SHA-256 hashes."""

import logging
import shutil
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from faceveil.core.errors import FaceveilError
from faceveil.io.files import hash_file, write_atomically

CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 5, 60
FIGSHARE_URL = "https://ndownloader.figshare.com/files"
INSIGHTFACE_URL = "https://github.com/deepinsight/insightface/releases/download/v0.7"
GENDER_LISTS_URL = (
    "https://raw.githubusercontent.com/keyork/cpd-2020-summer/a9664cd61f616e65b1fae5c027c23097c598ef93/label"
)
LOCAL_COPY_ADVICE = (
    "Use local copies instead: `make study PHOTOS=DIRECTORY LABELS=DIRECTORY BACKBONE=FILE.onnx`, or faceveil's "
    "--photos, --labels and --backbone."
)


@dataclass(frozen=True)
class RemoteFile:
    """A file to download. A `.tgz` is extracted. For a `.zip` URL, `name` and `sha256` refer to one member."""

    name: str
    url: str
    sha256: str


DOWNLOADS = {
    "lfw": [
        RemoteFile(
            "lfw.tgz", f"{FIGSHARE_URL}/5976018", "055f7d9c632d7370e6fb4afc7468d40f970c34a80d4c6f50ffec63f5a8d536c0"
        )
    ],
    "lfw-labels": [
        RemoteFile(
            "pairs.txt", f"{FIGSHARE_URL}/5976006", "ea42330c62c92989f9d7c03237ed5d591365e89b3e649747777b70e692dc1592"
        ),
        RemoteFile(
            "female_names.txt",
            f"{GENDER_LISTS_URL}/female_names.txt",
            "4e70a3d901e2ebe6a93b2e706376020c4d50e4ea972868061fd79fd1076b0465",
        ),
        RemoteFile(
            "male_names.txt",
            f"{GENDER_LISTS_URL}/male_names.txt",
            "2abf7a487ff94869a125cb03c71431139fb64f5aac5cb33f061bb95516f92db3",
        ),
    ],
    "arcface-r50": [
        RemoteFile(
            "w600k_r50.onnx",
            f"{INSIGHTFACE_URL}/buffalo_l.zip",
            "4c06341c33c2ca1f86781dab0e829f88ad5b64be9fba56e56bc9ebdefc619e43",
        )
    ],
    "arcface-mbf": [
        RemoteFile(
            "w600k_mbf.onnx",
            f"{INSIGHTFACE_URL}/buffalo_sc.zip",
            "9cc6e4a75f0e2bf0b1aed94578f144d15175f357bdc05e815e5c4a02b319eb4f",
        )
    ],
    "auraface": [
        RemoteFile(
            "glintr100.onnx",
            "https://huggingface.co/fal/AuraFace-v1/resolve/main/glintr100.onnx",
            "a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60",
        )
    ],
    "facenet": [
        RemoteFile(
            "facenet-vggface2.pt",
            "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/20180402-114759-vggface2.pt",
            "281cebca8662831adb987a874bdcb36e73f5b1c6dc5ee5878f305e985625d99b",
        )
    ],
}


def download_files(remote_files: list[RemoteFile], output_directory: Path, advice: str = LOCAL_COPY_ADVICE) -> None:
    """Download and verify `remote_files` into `output_directory`, which is created only if all of them succeed.

    Raises:
        FaceveilError: If a hash differs, or if a file cannot be downloaded, in which case `advice` ends the message.
    """
    with write_atomically(output_directory) as partial_directory:
        partial_directory.mkdir()
        for remote_file in remote_files:
            with tempfile.TemporaryDirectory(dir=partial_directory) as download_directory:
                path = _retrieve_file(remote_file, download_directory, advice)
                if path.suffix == ".tgz":
                    _extract_tar_archive(path, partial_directory)
                else:
                    shutil.move(path, partial_directory / remote_file.name)


def _retrieve_file(remote_file: RemoteFile, download_directory: str, advice: str) -> Path:
    """Download `remote_file` into `download_directory`, verify its hash, and return its path."""
    import pooch  # Slow to import, and not needed to validate the name of a download.
    import requests

    pooch.get_logger().setLevel(logging.WARNING)  # Its notes name temporary paths.
    is_zip = remote_file.url.endswith(".zip")
    hash_error = FaceveilError(f"{remote_file.url} is corrupt or has changed: its hash is not {remote_file.sha256}.")
    try:
        retrieved = pooch.retrieve(
            remote_file.url,
            known_hash=None if is_zip else remote_file.sha256,
            fname="archive.zip" if is_zip else remote_file.name,
            path=download_directory,
            processor=pooch.Unzip() if is_zip else None,
            downloader=pooch.HTTPDownloader(progressbar=True, timeout=(CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)),
        )
        path = Path({Path(member).name: member for member in retrieved}[remote_file.name] if is_zip else retrieved)
    except (requests.RequestException, zipfile.BadZipFile, KeyError) as error:
        is_offline = isinstance(error, requests.ConnectionError | requests.Timeout)
        cause = f"there is no connection to {urlsplit(remote_file.url).hostname}" if is_offline else str(error)
        raise FaceveilError(f"{remote_file.name} cannot be downloaded: {cause}. {advice}") from None
    except ValueError:  # pooch raises this for a hash mismatch.
        raise hash_error from None
    if is_zip and hash_file(path) != remote_file.sha256:
        raise hash_error
    return path


def _extract_tar_archive(archive_path: Path, output_directory: Path) -> None:
    """Extract regular files without their owners or modes, and reject links and paths outside `output_directory`.

    `pooch.Untar` applies no extraction filter before Python 3.12, and `tarfile` has none before Python 3.11.4.
    """
    output_directory = output_directory.resolve()
    try:
        with tarfile.open(archive_path) as archive:
            for member in archive:
                target = (output_directory / member.name).resolve()
                if not target.is_relative_to(output_directory) or not (member.isfile() or member.isdir()):
                    raise tarfile.TarError(f"{member.name} is a link or a device, or is outside the output directory.")
                if source := archive.extractfile(member):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as destination:
                        shutil.copyfileobj(source, destination)
    except (tarfile.TarError, EOFError) as error:
        raise FaceveilError(f"{archive_path.name} cannot be extracted safely: {error}") from None
