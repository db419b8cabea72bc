"""Fixtures and helpers that all test modules share."""

import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import faceveil
from faceveil.attacks.suites import create_kernel_attacker
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.methods import keys
from tests.populations import generate_population

ROOT = Path(__file__).parent.parent
SYNTHETIC_BACKBONE_PATH = ROOT / "models" / "drawn.onnx"
SLOWEST_FILES = ("test_pipeline.py", "test_whole_runs.py", "test_audit.py")


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first. Each worker runs a complete file, so a late start leaves other cores idle."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FACEVEIL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def patch_urandom(seed):
    """Seed the source of keys and permutations, so that statistical assertions are deterministic."""
    return mock.patch.object(keys, "urandom", random.Random(seed).randbytes)


@pytest.fixture(scope="module", autouse=True)
def seeded_module_urandom(request):
    with patch_urandom(request.node.name):
        yield


@pytest.fixture(autouse=True)
def seeded_test_urandom(request):
    with patch_urandom(request.node.name):
        yield


@pytest.fixture(scope="session")
def sample(tmp_path_factory, private_cache):
    """A directory with `images` and `labels.csv`: 16 synthetic subjects with 3 samples each."""
    directory = tmp_path_factory.mktemp("sample") / "drawn"
    write_synthetic_dataset(directory, 16, 3, seed=5)
    return directory


@pytest.fixture(scope="session")
def people():
    """Templates of 800 subjects, whose mean and covariance depend on gender."""
    return generate_population(300, 500, mean=1.5, spread=1.5)


@pytest.fixture(scope="session")
def head(people):
    with patch_urandom("head"):
        return faceveil.fit(people, budget=6, allow_leakage=True)


@pytest.fixture
def kernel_attackers_only(monkeypatch):
    """Drop the slow attackers, for tests of what an audit concludes from its attackers' results."""
    suites = "faceveil.attacks.suites"
    monkeypatch.setattr(f"{suites}.create_fast_attackers", lambda _, cosines, __: [create_kernel_attacker(cosines)])
    monkeypatch.setattr(f"{suites}.create_slow_attackers", lambda *_: [])


@pytest.fixture
def cli(capsys):
    """A function that runs the command line in this process, and returns the exit code, stdout and stderr."""
    from faceveil.cli import main

    def run_cli(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments))) or 0
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run_cli


def run_program(name, *arguments, cwd=None, check=True, **options):
    """Run the environment's executable `name`, and return the completed process. With `check`, assert exit code 0."""
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, timeout=1800, **options)
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process
