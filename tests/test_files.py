"""Output permissions, protection of the user's files, exit codes and termination of workers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from faceveil import FaceveilError, audit
from faceveil.core.cache import compute_cache_key, get_or_compute
from faceveil.core.program import run_as_program
from faceveil.io.files import check_output_path, write_atomically


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def is_accessible_to_others(path):
    return bool(path.stat().st_mode & 0o077)


def test_output_is_private_while_it_is_written(tmp_path):
    with write_atomically(tmp_path / "file") as file, write_atomically(tmp_path / "folder") as directory:
        file.write_text("secret")
        (directory / "inner").mkdir(parents=True)
        (directory / "inner" / "file").write_text("secret")
        assert [is_accessible_to_others(entry) for entry in tmp_path.iterdir()] == [False, False]
    assert [is_accessible_to_others(entry) for entry in tmp_path.rglob("*")] == [False] * 4


def test_public_output_keeps_existing_permissions(tmp_path):
    for expected in (0o644, 0o640):
        with write_atomically(tmp_path / "page", private=False) as partial:
            partial.write_text("public")
        assert (tmp_path / "page").stat().st_mode & 0o777 == expected
        (tmp_path / "page").chmod(0o640)


def test_output_is_written_through_a_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to("vault/file")
    for content in ("first", "second"):
        with write_atomically(tmp_path / "link") as partial:
            partial.write_text(content)
        assert (tmp_path / "link").is_symlink()
        assert (tmp_path / "vault" / "file").read_text() == content


def test_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FaceveilError, match="must be a file"), write_atomically(tmp_path / "pipe") as partial:
        partial.touch()


def test_output_in_an_input_directory_is_refused_only_if_it_is_an_input(tmp_path):
    (directory := tmp_path / "d" / "ann").mkdir(parents=True)
    for name in ("d/labels.csv", "d/ann/1.jpg", "d/earlier.h5", "d/suspects.csv", "elsewhere.csv"):
        (tmp_path / name).touch()
    (tmp_path / "d" / "pairs.csv").symlink_to("../elsewhere.csv")
    (tmp_path / "link.h5").symlink_to(directory / "1.jpg")
    for name in ("d/labels.csv", "elsewhere.csv"):
        with pytest.raises(FaceveilError, match="also an input"):
            audit("nowhere.h5", labels=directory.parent, suspects=tmp_path / name)
    with pytest.raises(FaceveilError, match="no templates file"):
        audit("nowhere.h5", labels=directory.parent, suspects=tmp_path / "d/suspects.csv")
    with pytest.raises(FaceveilError, match="may also be an input"):
        check_output_path(tmp_path / "link.h5", (".h5",), directory.parent)
    check_output_path(tmp_path / "d/earlier.h5", (".h5",), directory.parent)


def test_cache_is_private_and_clearing_keeps_user_files(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("FACEVEIL_CACHE", str(tmp_path))
    (user_directory := tmp_path / "work" / "training-notes").mkdir(parents=True)
    (tmp_path / "work" / f"training-{compute_cache_key().hex()[:24]}").mkdir()
    get_or_compute([b"key"], lambda _: [b"template"])
    assert not is_accessible_to_others(tmp_path / "work")
    assert not is_accessible_to_others(tmp_path / "work" / "results.sqlite")
    assert cli("cache", "--clear")[0] == 0
    assert list((tmp_path / "work").iterdir()) == [user_directory]


@pytest.mark.parametrize(("error", "status"), [(MemoryError, 2), (KeyError, 3)])
def test_failures_do_not_use_the_exit_code_of_an_unmet_requirement(error, status):
    with pytest.raises(SystemExit) as system_exit, run_as_program():
        raise error
    assert system_exit.value.code == status


ENDLESS_PROGRAM = """
import os, sys, time
from faceveil.core import parallel
from faceveil.core.program import run_as_program
from faceveil.io.files import write_atomically
parallel.count_cores = lambda: 2
with run_as_program(), write_atomically(sys.argv[1]) as partial:
    for worker_pid in parallel.map_shards(lambda shard: time.sleep(0.05) or os.getpid(), range(10**7), ""):
        partial.touch()
        print(worker_pid, flush=True)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_exit_when_the_parent_is_terminated(signal_number, tmp_path):
    command = [sys.executable, "-c", ENDLESS_PROGRAM, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as parent:
        try:
            worker_pids = set()
            while len(worker_pids) < 2:
                worker_pids.add(int(parent.stdout.readline()))
            parent.send_signal(signal_number)
            # The workers inherit stdout, so it reaches end-of-file only when all of them have exited.
            parent.communicate(timeout=20)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert signal_number == signal.SIGKILL or not list(tmp_path.iterdir())
