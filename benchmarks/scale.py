"""Time and memory on large inputs: `python -m benchmarks.scale LFW`. It needs 12 GB of disk."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import time_command, use_private_cache
from faceveil import Templates
from faceveil.core.arrays import allocate_array, iterate_blocks

SAMPLES_PER_SUBJECT = 4
EMBED_COMMAND = "faceveil embed {0} --backbone drawn -o {0}.h5"
COMMANDS = {
    "fit, 130,000 templates": "faceveil fit 130000.h5 -o head.onnx --allow-leakage",
    "audit, 130,000 templates": "faceveil audit 130000.h5",
    "protect, 1,000,000 templates": "faceveil protect head.onnx 1000000.h5 -o out.h5",
    "embed, LFW": EMBED_COMMAND.format("once"),
    "embed, ten times LFW": EMBED_COMMAND.format("tenfold"),
}


def generate_random_templates(count: int, seed: int = 0) -> Templates:
    """Return `count` random templates of dimension 512 with subject, gender and age labels."""
    rng, subject_indices, embeddings = (
        np.random.default_rng(seed),
        np.arange(count) // SAMPLES_PER_SUBJECT,
        allocate_array(count, 512),
    )
    for block in iterate_blocks(embeddings):
        row_count = block.stop - block.start
        subject_means = np.repeat(
            rng.standard_normal((row_count // SAMPLES_PER_SUBJECT, 512), np.float32), SAMPLES_PER_SUBJECT, axis=0
        )
        embeddings[block] = (subject_means + rng.standard_normal((row_count, 512), np.float32)) * np.geomspace(
            1, 0.02, 512
        )
        embeddings[block, :40] *= np.where(subject_indices[block] % 2, 1.3, 1)[:, None]
    gender, age = np.where(subject_indices % 2, "female", "male"), np.where(subject_indices % 3, "young", "old")
    return Templates(embeddings, identity=subject_indices + seed * count, gender=gender, age=age)


def copy_photos(lfw: Path, directory: Path, copy_count: int) -> None:
    """Write `copy_count` copies of LFW to `directory`, each with its own subjects."""
    for file in lfw.glob("images/*/*.jpg"):
        for copy_index in range(copy_count):
            (subject_directory := directory / f"{file.parent.name}-{copy_index}").mkdir(parents=True, exist_ok=True)
            # A trailing byte changes the file's hash, so that a copy is no cache hit.
            (subject_directory / file.name).write_bytes(file.read_bytes() + bytes([copy_index]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        use_private_cache(directory := Path(temporary_directory))
        for count in (130_000, 1_000_000):
            generate_random_templates(count).save(directory / f"{count}.h5")
        for name, copy_count in (("once", 1), ("tenfold", 10)):
            copy_photos(Path(sys.argv[1]), directory / name, copy_count)
        # A warm-up run converts the detector, which would otherwise inflate only the smaller job's time.
        time_command(EMBED_COMMAND.format("once"), directory)
        for name, command in COMMANDS.items():
            seconds, peak_gib, _ = time_command(command, directory)
            print(f"{name:30}{seconds:7.1f} s{peak_gib:7.2f} GiB", flush=True)
