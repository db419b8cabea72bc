"""Time each user task through each interface, on a small and a large store: `python -m benchmarks.features`."""

import argparse
import tempfile
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet
from ruamel.yaml import YAML

import faceveil
from benchmarks.scale import generate_random_templates
from benchmarks.timing import time_command, use_private_cache

# A tenth of LFW's test half, and ten times it. The auxiliary data has half as many templates.
TEMPLATE_COUNTS = (640, 64_000)
INTERFACES = ("command", "python", "dvc")
# Each job reads the outputs of earlier ones. It has a command, a Python call, and optionally a DVC stage.
# The interfaces write to the same files, so an output that holds a key or protected templates needs --force.
JOBS = {
    "fit": (
        "fit store.h5 --reference others.h5 --hide gender,age -o head.onnx --force --allow-leakage",
        "fit('store.h5', reference='others.h5', hide='gender,age', output='head.onnx', force=True, allow_leakage=True)",
        "train",
    ),
    "audit": (
        "audit new.h5 --head head.onnx --attacker-data others.h5 -o report.html",
        "audit('new.h5', 'head.onnx', attacker_data='others.h5', report='report.html')",
        "evaluate",
    ),
    "protect": (
        "protect head.onnx store.parquet --keep-column id -o protected.csv --force",
        "protect('head.onnx', 'store.parquet', 'protected.csv', keep_columns=['id'], force=True)",
        None,
    ),
    "rekey": ("rekey head.onnx -o new.onnx --force", "rekey('head.onnx', 'new.onnx', force=True)", None),
    "move": (
        "protect new.onnx protected.csv --from head.onnx -o renewed.parquet --force",
        "protect('new.onnx', 'protected.csv', 'renewed.parquet', moved_from='head.onnx', force=True)",
        None,
    ),
    "inspect": ("inspect store.h5", "inspect('store.h5')", None),
}


def prepare_inputs(directory: Path, template_count: int) -> None:
    """Write random templates, and a DVC project that fits only the veil method, to `directory`."""
    for seed, (name, count) in enumerate(
        (("store", template_count), ("new", template_count), ("others", template_count // 2))
    ):
        generate_random_templates(count, seed).save(directory / f"{name}.h5")
    embeddings = faceveil.Templates.load(directory / "store.h5").embeddings
    vectors = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
    parquet.write_table(pa.table({"id": range(template_count), "embedding": vectors}), directory / "store.parquet")
    params_file = faceveil.init(directory / "project", templates=directory / "store.h5") / "params.yaml"
    params, auxiliary_file = YAML(typ="safe").load(params_file), str(directory / "others.h5")
    (entry,) = params["templates"].values()
    params["templates"]["others"] = {
        "file": auxiliary_file,
        "labels": auxiliary_file,
        "backbone": entry["backbone"],
        "own_ids": True,
    }
    YAML().dump(params | {"reference": ["others"], "methods": ["veil"]}, params_file)


def build_commands(command: str, call: str, stage: str | None) -> dict[str, str | None]:
    """Return a job's shell command for each interface, or None where the interface lacks that job."""
    python = f'python -c "import faceveil; faceveil.{call}"'
    return dict(
        zip(INTERFACES, (f"faceveil {command}", python, stage and f"cd project && dvc repro {stage}"), strict=True)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument(
        "--size", type=int, action="append", help=f"templates in the store; by default {TEMPLATE_COUNTS}"
    )
    parser.add_argument("--interface", choices=INTERFACES, action="append", help="all, by default")
    options = parser.parse_args()
    for template_count in options.size or TEMPLATE_COUNTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            use_private_cache(directory := Path(temporary_directory))
            prepare_inputs(directory, template_count)
            for name, job in JOBS.items():
                for interface, command_line in build_commands(*job).items():
                    if command_line and interface in (options.interface or INTERFACES):
                        seconds, peak_gib, _ = time_command(command_line, directory)
                        print(
                            f"{template_count:9,} {name:9}{interface:9}{seconds:7.1f} s{peak_gib:7.2f} GiB", flush=True
                        )
