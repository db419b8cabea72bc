"""The cache, and recovery from killed processes, full disks and lost workers."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

import faceveil
from faceveil.core.cache import get_cache_directory
from faceveil.datasets.index import read_dataset
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.extraction.alignment import cropping
from faceveil.extraction.alignment.crop_files import write_crops
from faceveil.extraction.alignment.cropping import warp_to_template
from tests.conftest import SYNTHETIC_BACKBONE_PATH, run_program

PHOTO_COUNT = 640


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory, private_cache):
    """A directory of photos, and the bytes that an uninterrupted `embed` writes for it."""
    directory = tmp_path_factory.mktemp("large_dataset")
    write_synthetic_dataset(directory / "drawn", PHOTO_COUNT // 4, 4, seed=6)
    faceveil.embed(directory / "drawn", SYNTHETIC_BACKBONE_PATH, output=directory / "clean.h5")
    return SimpleNamespace(photos=directory / "drawn", expected_bytes=(directory / "clean.h5").read_bytes())


@pytest.fixture
def empty_cache(large_dataset, tmp_path, monkeypatch):
    """Point faceveil to an empty cache, and provide `count_entries()`."""
    shutil.copytree(get_cache_directory("models"), tmp_path / "cache" / "models")
    monkeypatch.setenv("FACEVEIL_CACHE", str(tmp_path / "cache"))

    def count_entries():
        with suppress(sqlite3.OperationalError):
            return (
                sqlite3.connect(get_cache_directory("work") / "results.sqlite")
                .execute("SELECT count(*) FROM results")
                .fetchone()[0]
            )
        return 0

    return SimpleNamespace(count_entries=count_entries)


def start_module(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stderr=subprocess.DEVNULL, start_new_session=True
    )


def start_embed(photos, output, *options):
    return start_module("faceveil", "embed", photos, "--backbone", SYNTHETIC_BACKBONE_PATH, "-o", output, *options)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_only_added_photos_are_aligned_on_a_second_run(sample, empty_cache, tmp_path, monkeypatch):
    copy, calls, original_warp = shutil.copytree(sample, tmp_path / "copy"), [], warp_to_template
    monkeypatch.setattr(cropping, "warp_to_template", lambda *arguments: calls.append(1) or original_warp(*arguments))

    def count_alignments():
        calls.clear()
        index, photo_files = read_dataset(copy)
        write_crops(photo_files, index.identity, True, tmp_path / "crops.h5")
        faceveil.embed(copy, SYNTHETIC_BACKBONE_PATH)
        return len(calls)

    assert count_alignments() == 2 * 48
    write_synthetic_dataset(tmp_path / "more", 5, 2, seed=4)
    shutil.copytree(tmp_path / "more" / "images", copy / "images", dirs_exist_ok=True)
    assert count_alignments() == 2 * 10


def test_cache_has_owner_only_permissions_and_can_be_cleared(sample, empty_cache, cli):
    faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH)
    assert empty_cache.count_entries() >= 48
    assert get_cache_directory("work").stat().st_mode & 0o077 == 0
    assert cli("cache", "--clear")[0] == 0
    assert not list(get_cache_directory("work").iterdir())


@pytest.mark.slow
def test_killed_run_keeps_its_cache_entries_and_resumes_to_identical_output(large_dataset, empty_cache, tmp_path):
    run = start_embed(large_dataset.photos, tmp_path / "out.h5")
    wait_until(lambda: empty_cache.count_entries() > 64)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    assert not (tmp_path / "out.h5").exists()
    assert 64 < empty_cache.count_entries() < PHOTO_COUNT
    (partial_file := tmp_path / f".out.h5.{run.pid}.partial").touch()
    assert start_embed(large_dataset.photos, tmp_path / "out.h5").wait() == 0
    assert (tmp_path / "out.h5").read_bytes() == large_dataset.expected_bytes
    assert not partial_file.exists()


@pytest.mark.slow
def test_concurrent_runs_share_the_cache(large_dataset, empty_cache, tmp_path):
    runs = [start_embed(large_dataset.photos, tmp_path / "out.h5") for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert (tmp_path / "out.h5").read_bytes() == large_dataset.expected_bytes


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))


@pytest.mark.parametrize(
    ("command", "output"), [("embed", "o.h5"), ("protect", "o.h5"), ("protect", "o.npz"), ("audit", "o.html")]
)
@pytest.mark.slow
def test_full_disk_keeps_the_existing_output_and_the_next_run_succeeds(
    command, output, sample, people, head, empty_cache, tmp_path
):
    people.select(slice(840, 960)).save(tmp_path / "t.h5")
    head.save(tmp_path / "head.onnx")
    (tmp_path / output).write_text("earlier")
    inputs = {
        "embed": (sample, "--backbone", SYNTHETIC_BACKBONE_PATH),
        "protect": ("head.onnx", "t.h5"),
        "audit": ("t.h5",),
    }[command]
    failed = run_program(
        "faceveil", command, *inputs, "-o", output, cwd=tmp_path, check=False, preexec_fn=limit_file_size
    )
    assert (failed.returncode, "Traceback" in failed.stderr) == (2, False), failed.stderr
    assert (tmp_path / output).read_text() == "earlier"
    assert not list(tmp_path.glob(".*partial"))
    run_program("faceveil", command, *inputs, "-o", output, cwd=tmp_path)
    assert (tmp_path / output).stat().st_size > 40_000


@pytest.mark.slow
def test_cluster_gives_identical_output_when_a_worker_is_killed(large_dataset, empty_cache, tmp_path):
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster) as client:
        options = ("--nthreads", 1, "--no-nanny", "--no-dashboard", "--host", "127.0.0.1")
        workers = [start_module("dask", "worker", cluster.scheduler_address, *options) for _ in range(2)]
        try:
            client.wait_for_workers(2, 60)
            run = start_embed(large_dataset.photos, tmp_path / "out.h5", "--scheduler", cluster.scheduler_address)
            wait_until(lambda: empty_cache.count_entries() > 64)
            workers[0].kill()
            assert empty_cache.count_entries() < PHOTO_COUNT
            assert run.wait(120) == 0
        finally:
            for worker in workers:
                worker.kill()
    assert (tmp_path / "out.h5").read_bytes() == large_dataset.expected_bytes


@pytest.mark.slow
def test_embed_and_audit_open_no_socket_and_load_no_telemetry(sample, tmp_path):
    script = f"""
import sys
sys.addaudithook(lambda event, arguments: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
import faceveil
faceveil.audit(faceveil.embed({str(sample)!r}, "drawn"))
print([name for name in sys.modules if "telemetry" in name and "openvino" in name])
"""
    assert run_program("python", "-c", script).stdout == "[]\n"
