"""Time faceveil and its peers side by side: `python -m benchmarks LFW BACKBONES [JOB...]`."""

import argparse
import tempfile
from collections import defaultdict
from itertools import groupby
from math import nan
from pathlib import Path

from benchmarks.inputs import prepare_inputs
from benchmarks.jobs import JOBS
from benchmarks.timing import CHECKOUT, time_command, use_private_cache

FRACTION_BY_SIZE = {"small": 0.1, "large": 1}
COLUMNS = ("ours, s", "peer, s", "ratio", "ours, GiB", "peer, GiB", "baseline, s", "ratio")


def run_job(name: str, side: str, directory: Path, checkout: Path = CHECKOUT) -> tuple[float, float]:
    """Run one side of a job, and return its time in seconds and the peak memory of all its processes in GiB."""
    job = JOBS[name]
    if side == "ours" and job.reset:
        time_command(job.reset, directory, checkout)
    if isinstance(command := getattr(job, side), str):
        return time_command(command, directory, checkout)[:2]
    _, peak_gib, output = time_command(f"python -m benchmarks.jobs {name} {side}", directory, checkout)
    return float(output.split()[-1]), peak_gib


def compare_jobs(names: list[str], directory: Path, round_count: int, baseline: Path | None, with_peer: bool) -> None:
    """Print each job's best time and its memory, for this checkout, the peer and the `baseline` checkout.

    Jobs with the same peer share its runs. The sides alternate, so that a period of high load affects all of
    them.
    """
    for peer, group in groupby(names, lambda name: JOBS[name].peer):
        job_names = list(group)
        sides = [(name, "ours", CHECKOUT) for name in job_names]
        sides += [(job_names[0], "peer", CHECKOUT)] if peer and with_peer else []
        sides += [(name, "ours", baseline) for name in job_names if baseline and JOBS[name].has_baseline]
        measurements = [
            [run_job(name, side, directory, checkout) for name, side, checkout in sides] for _ in range(round_count)
        ]
        best = defaultdict(lambda: (nan, nan), zip(sides, map(min, zip(*measurements, strict=True)), strict=True))
        peer_seconds, peer_peak_gib = best[job_names[0], "peer", CHECKOUT]
        for name in job_names:
            our_seconds, our_peak_gib = best[name, "ours", CHECKOUT]
            baseline_seconds = best[name, "ours", baseline][0] if baseline else nan
            values = (
                our_seconds,
                peer_seconds,
                peer_seconds / our_seconds,
                our_peak_gib,
                peer_peak_gib,
                baseline_seconds,
                baseline_seconds / our_seconds,
            )
            print(f"{name:22}" + "".join(f"{value:12.2f}".replace("nan", "  -") for value in values), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("lfw", type=Path, help="a directory with images/, the two gender lists and pairs.txt")
    parser.add_argument("backbones", type=Path, help="a directory with mobilefacenet.onnx and edgeface.onnx")
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--size", choices=FRACTION_BY_SIZE, action="append", help="both, by default")
    parser.add_argument("--rounds", type=int, default=1, help="run each side this often, and take its best time")
    parser.add_argument("--inputs", type=Path, help="keep the prepared inputs here, for the next run")
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier release, to time as well")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="leave the peers out")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for size in options.size or FRACTION_BY_SIZE:
            directory = (options.inputs or Path(temporary_directory)).resolve() / size
            use_private_cache(directory)
            if not directory.exists():
                prepare_inputs(directory, options.lfw.resolve(), options.backbones.resolve(), FRACTION_BY_SIZE[size])
            print(f"{size:22}" + "".join(f"{column:>12}" for column in COLUMNS))
            compare_jobs(
                options.jobs, directory, options.rounds, options.baseline and options.baseline.resolve(), options.peer
            )


if __name__ == "__main__":
    main()
