"""Writing a synthetic dataset as a directory of photos with a label file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from faceveil.core.parallel import map_shards
from faceveil.datasets.index import SYNTHETIC_NOTICE_FILE
from faceveil.datasets.synthetic.faces import SyntheticSubject, generate_subject, render_face
from faceveil.io.files import write_atomically
from faceveil.io.genders import FEMALE, MALE


def write_synthetic_dataset(output_directory: Path, subject_count: int, samples_per_subject: int, seed: int) -> None:
    """Write `images/` and `labels.csv` to `output_directory`. Datasets with different seeds share no subject."""
    with write_atomically(output_directory) as partial_directory:
        samples = [
            (subject_index, sample_index)
            for subject_index in range(subject_count)
            for sample_index in range(samples_per_subject)
        ]
        for _ in map_shards(partial(_write_photos, partial_directory.resolve() / "images", seed), samples, "Rendering"):
            pass
        subjects = {
            _format_identity(seed, subject_index): _generate_indexed_subject(seed, subject_index)
            for subject_index in range(subject_count)
        }
        rows = [
            f"{name},{FEMALE if subject.female else MALE},{subject.complexion}\n" for name, subject in subjects.items()
        ]
        (partial_directory / "labels.csv").write_text("identity,gender,complexion\n" + "".join(rows))
        (partial_directory / "images" / SYNTHETIC_NOTICE_FILE).write_text(
            "These faces are synthetic. They show no real person.\n"
        )


def _format_identity(seed: int, subject_index: int) -> str:
    return f"drawn{seed}_{subject_index:04}"


def _generate_indexed_subject(seed: int, subject_index: int) -> SyntheticSubject:
    return generate_subject(np.random.default_rng([seed, subject_index]))


def _write_photos(image_directory: Path, seed: int, samples: Sequence[tuple[int, int]]) -> None:
    cv2.setNumThreads(1)
    for subject_index, sample_index in samples:
        subject_directory = image_directory / _format_identity(seed, subject_index)
        subject_directory.mkdir(parents=True, exist_ok=True)
        portrait = render_face(
            _generate_indexed_subject(seed, subject_index),
            np.random.default_rng([seed, subject_index, sample_index + 1]),
        )
        Image.fromarray(portrait).save(subject_directory / f"{sample_index + 1}.jpg", quality=90)
