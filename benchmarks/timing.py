"""Measurement of one command's time and peak memory, with an empty cache. It needs Linux's /proc."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


def use_private_cache(directory: Path) -> None:
    """Point FACEVEIL_CACHE into `directory`, so that `time_command` never clears the user's cache."""
    os.environ["FACEVEIL_CACHE"] = str(directory / "cache")


def read_resident_bytes(process_id: int) -> int:
    """Return the resident memory of a process and all of its descendants in bytes. An exited process counts as 0."""
    total_bytes, process_directory = 0, Path("/proc", str(process_id))
    with suppress(FileNotFoundError, ProcessLookupError):
        total_bytes += int((process_directory / "statm").read_text().split()[1]) * PAGE_SIZE
        for thread_directory in (process_directory / "task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                child_ids = (thread_directory / "children").read_text().split()
                total_bytes += sum(read_resident_bytes(int(child_id)) for child_id in child_ids)
    return total_bytes


def time_command(command: str, directory: Path, checkout: Path = CHECKOUT) -> tuple[float, float, str]:
    """Run a shell command with an empty cache, and exit if it fails.

    Args:
        command: The command. Its variable $SIDE is "ours" for this checkout, and "baseline" for any other.
        directory: The working directory.
        checkout: The checkout from which the command imports faceveil.

    Returns:
        The wall-clock time in seconds, the peak memory of all its processes together in GiB, and its output.
    """
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(checkout),
        "SIDE": "ours" if checkout == CHECKOUT else "baseline",
    }
    shutil.rmtree(directory / "cache", ignore_errors=True)
    with tempfile.TemporaryFile("w+") as output:
        start_time, peak_bytes = time.perf_counter(), 0
        process = subprocess.Popen(command, shell=True, cwd=directory, env=environment, stdout=output, stderr=output)
        while process.returncode is None:
            peak_bytes = max(peak_bytes, read_resident_bytes(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.01 if time.perf_counter() - start_time < 3 else 0.1)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        if process.returncode:
            sys.exit(f"{output.read()}\n`{command}` failed with exit status {process.returncode}.")
        return seconds, peak_bytes / 2**30, output.read()
