"""A key or protected templates are replaced only with `--force`, and an unusable output fails before any work."""

import errno
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Head, Templates
from tests.conftest import SYNTHETIC_BACKBONE_PATH

STORE_SUFFIXES = [".h5", ".npz", ".csv", ".tsv", ".parquet"]
NOBODY_UID = 65534


@pytest.fixture(autouse=True)
def input_files(head, people, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head.save("head.onnx")
    people.select(slice(0, None, 20)).save("store.h5")


@pytest.mark.parametrize("command", ["rekey missing.onnx", "fit missing.h5", "fuse missing.onnx --backbone drawn"])
def test_keyed_head_is_refused_as_output_before_inputs_are_read(cli, head, command):
    original = Path("head.onnx").read_bytes()
    status, _, error = cli(*command.split(), "-o", "head.onnx")
    assert (status, head.record.key in error, "--force" in error) == (2, True, True)
    assert Path("head.onnx").read_bytes() == original


def test_force_replaces_a_key_but_never_an_input(cli, head):
    head.save("other.onnx")
    with pytest.raises(FaceveilError, match="holds the key"):
        head.with_new_key().save("other.onnx")
    assert cli("rekey", "head.onnx", "-o", "other.onnx", "--force")[0] == 0
    assert Head.load("other.onnx").record.key != head.record.key
    assert "also an input" in cli("rekey", "head.onnx", "-o", "head.onnx", "--force")[2]


def test_fit_replaces_a_key_with_force(cli, people, head):
    people.save("training.h5")
    arguments = ("fit", "training.h5", "--method", "random-projection", "-o", "head.onnx")
    assert cli(*arguments)[0] == 2
    status, _, error = cli(*arguments, "--force")
    assert status == 0, error
    assert Head.load("head.onnx").record.key != head.record.key


def test_fused_model_is_replaced_only_with_force(cli):
    Head.affine(np.eye(512), np.zeros(512)).with_record(method="leace").with_new_key().save("wide.onnx")
    arguments = ("fuse", "wide.onnx", "--backbone", SYNTHETIC_BACKBONE_PATH, "-o", "fused.onnx")
    assert cli(*arguments)[0] == 0
    assert cli(*arguments)[0] == 2
    assert cli(*arguments, "--force")[0] == 0


@pytest.mark.parametrize("suffix", STORE_SUFFIXES)
def test_protected_store_is_replaced_only_with_force(cli, suffix):
    output = Path(f"protected{suffix}")
    faceveil.protect("head.onnx", "store.h5", output)
    original = output.read_bytes()
    faceveil.rekey("head.onnx", "new.onnx")
    for source in ("store.h5", "missing.h5"):
        status, _, error = cli("protect", "new.onnx", source, "-o", output)
        assert (status, "--force" in error, output.read_bytes()) == (2, True, original)
    assert cli("protect", "new.onnx", "store.h5", "-o", output, "--force")[0] == 0
    assert output.read_bytes() != original


def test_templates_save_refuses_a_protected_store_behind_a_symbolic_link():
    faceveil.protect("head.onnx", "store.h5", "protected.npz")
    Path("link.h5").symlink_to("protected.npz")
    with pytest.raises(FaceveilError, match="holds protected templates"):
        Templates.load("store.h5").save("link.h5")


def test_store_without_a_record_may_be_protected():
    np.savez("exported.npz", embeddings=faceveil.protect("head.onnx", "store.h5").embeddings)
    with pytest.raises(FaceveilError, match="no faceveil record"):
        faceveil.protect("head.onnx", "store.h5", "exported.npz")


def test_files_without_a_key_or_protected_templates_need_no_force(cli, head):
    head.without_key().save("unkeyed.onnx")
    Templates.load("store.h5").save("unprotected.h5")
    Path("empty.csv").touch()
    assert cli("rekey", "head.onnx", "-o", "unkeyed.onnx")[0] == 0
    assert cli("protect", "head.onnx", "store.h5", "-o", "unprotected.h5")[0] == 0
    assert cli("protect", "head.onnx", "store.h5", "-o", "empty.csv")[0] == 0


@pytest.mark.parametrize("scenario", ["new file", "replaceable file", "no hard links"])
@pytest.mark.parametrize("output", ["new.onnx", "protected.h5", "protected.parquet"])
def test_exactly_one_of_several_concurrent_runs_succeeds(head, output, scenario, monkeypatch):
    if scenario == "replaceable file":
        Path(output).touch()
    if scenario == "no hard links":
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "Operation not permitted")))
    barrier, chmod = threading.Barrier(3, timeout=30), Path.chmod

    def chmod_after_barrier(path, mode):
        """Hold each run until all have written their temporary file, so that all have passed the first check."""
        barrier.wait()
        chmod(path, mode)

    def write_output(new_head):
        if output.endswith(".onnx"):
            return faceveil.rekey(new_head, output).record.key
        faceveil.protect(new_head, store, output)
        return new_head.record.key

    store, heads = Templates.load("store.h5"), [head.with_new_key() for _ in range(3)]
    with mock.patch.object(Path, "chmod", chmod_after_barrier), ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(write_output, new_head) for new_head in heads]
    record = Head.load(output).record if output.endswith(".onnx") else Templates.load(output).record.protection
    assert [future.result() for future in futures if not future.exception()] == [record.key]
    assert sum(isinstance(future.exception(), FaceveilError) for future in futures) == 2
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["head.onnx", "new/directory/head.onnx"])
def test_read_only_output_directory_fails_before_inputs_are_read(output):
    fit, original_uid = faceveil.fit, os.geteuid()
    with tempfile.TemporaryDirectory() as output_directory:
        Path(output_directory).chmod(0o555)
        os.seteuid(original_uid or NOBODY_UID)  # Permission bits do not apply to root.
        try:
            with pytest.raises(FaceveilError, match="is not writable: Permission denied"):
                fit("missing.h5", output=Path(output_directory, output))
        finally:
            os.seteuid(original_uid)


def test_output_inside_a_directory_of_part_files_is_refused(cli):
    Path("parts.parquet").mkdir()
    status, _, error = cli("protect", "head.onnx", "parts.parquet", "-o", "parts.parquet/protected.parquet")
    assert (status, "inside the input directory" in error) == (2, True)
