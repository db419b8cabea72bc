"""Train the backbone for synthetic faces: `python -m studies.drawn_backbone models/drawn.onnx`."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from faceveil.balance.training.examples import TrainingExamples
from faceveil.balance.training.recipes import TrainingRecipe
from faceveil.balance.training.trainer import train_model
from faceveil.balance.training.validation import CheckpointValidator
from faceveil.core.program import run_as_program
from faceveil.datasets.index import read_dataset
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.extraction.alignment.crop_files import map_crops, read_detection_mask, write_crops
from faceveil.extraction.backbones.checkpoints import export_backbone

# No other synthetic dataset may use this seed, so that none of their subjects is in the backbone's training set.
SEED = 1000
TRAINING_SUBJECT_COUNT, VALIDATION_SUBJECT_COUNT, SAMPLES_PER_SUBJECT = 3000, 200, 4
RECIPE = TrainingRecipe("small", "combined-margin", 1500, 128, 0.1, validate_every=250, scale=16, warm_up=50, seed=SEED)


def train_synthetic_backbone(output_file: Path) -> None:
    """Generate a synthetic dataset, train the small network on it, and write it to `output_file` as ONNX."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset_directory, crop_file = Path(temporary_directory) / "drawn", Path(temporary_directory) / "crops.h5"
        write_synthetic_dataset(
            dataset_directory, TRAINING_SUBJECT_COUNT + VALIDATION_SUBJECT_COUNT, SAMPLES_PER_SUBJECT, SEED
        )
        index, photo_files = read_dataset(dataset_directory)
        write_crops(photo_files, index.identity, True, crop_file)
        subject = np.unique(index.identity, return_inverse=True)[1]
        partitions = (
            np.flatnonzero(read_detection_mask(crop_file) & mask)
            for mask in (subject < TRAINING_SUBJECT_COUNT, subject >= TRAINING_SUBJECT_COUNT)
        )
        examples, validation = (TrainingExamples(map_crops(crop_file), rows, subject[rows]) for rows in partitions)
        network, _ = train_model(
            RECIPE, examples, CheckpointValidator(validation), Path(temporary_directory) / "progress.pt"
        )
        export_backbone(network, output_file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m studies.drawn_backbone", description=__doc__)
    parser.add_argument("output", type=Path)
    with run_as_program():
        train_synthetic_backbone(parser.parse_args().output)
