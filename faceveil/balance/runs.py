"""Training a model with one loss on every subset of one training set."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from torch import nn

from faceveil.balance.splits import BalanceSplits
from faceveil.balance.training import trainer
from faceveil.balance.training.distributed import ProcessGroup
from faceveil.balance.training.examples import TrainingExamples
from faceveil.balance.training.recipes import Loss, TrainingRecipe
from faceveil.balance.training.trainer import DivergenceError, create_untrained_model, train_model
from faceveil.balance.training.validation import CheckpointValidator
from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.cache import compute_cache_key, get_cache_directory
from faceveil.core.errors import log
from faceveil.core.records import Json
from faceveil.datasets.splits import VALIDATION
from faceveil.extraction.alignment.crop_files import map_crops
from faceveil.extraction.backbones.checkpoints import export_backbone
from faceveil.io.files import hash_file, read_json, write_atomically, write_json
from faceveil.methods.head import Head

MAX_VALIDATION_SAMPLE_COUNT, MAX_SAMPLES_PER_SUBJECT = 1000, 4


def train_subsets(
    splits: BalanceSplits, train_set: str, loss: str, subsets: dict[str, np.ndarray], output_directory: Path
) -> None:
    """Train one model per subset and seed, and write `SUBSET-SEED.onnx`, `SUBSET-SEED.json` and `untrained.onnx`.

    Finished runs stay in the cache until all are done, so an interrupted stage resumes.

    Args:
        splits: The study's datasets.
        train_set: The name of the training set.
        loss: The name of the loss.
        subsets: The index rows by `SUBSET/SEED`, as `load_subsets` returns them.
        output_directory: The directory of the models, which is written atomically.
    """
    params, process_group = splits.params, ProcessGroup.join()
    values, validator = _load_inputs(splits, train_set), _create_validator(splits)
    source_code = [file.read_bytes() for file in sorted(Path(trainer.__file__).parent.glob("*.py"))]
    input_hashes = [hash_file(splits.get_crop_file(name)) for name in (train_set, params.validation_set)]
    input_hashes += [str(params.backbone), hash_file(params.backbone.model)] if params.network == "head" else []
    run_directories = {}
    for name, rows in subsets.items():
        subset, seed = name.split("/")
        recipe = params.create_recipe(train_set, cast(Loss, loss), subset, int(seed))
        examples = TrainingExamples(
            values, rows, np.unique(splits.indexes[train_set].identity[rows], return_inverse=True)[1]
        )
        key_parts = (
            rows.tobytes(),
            examples.subject.tobytes(),
            validator.examples.rows.tobytes(),
            recipe,
            *input_hashes,
            *source_code,
        )
        directory = get_cache_directory("work") / f"training-{compute_cache_key(*key_parts).hex()[:24]}"
        run_directories[f"{subset}-{seed}"] = directory
        if not process_group.broadcast((directory / "model.json").exists()):
            _train_subset(recipe, examples, validator, directory, is_leader=not process_group.rank)
        if not process_group.rank:
            log.info(f"{train_set}, {loss}, {subset}, seed {seed}: {read_json(directory / 'model.json')['status']}")
    if process_group.rank:
        return
    with write_atomically(output_directory) as temporary_path:
        _export_model(
            create_untrained_model(replace(recipe, seed=params.seeds[0]), examples), temporary_path / "untrained.onnx"
        )
        for name, directory in run_directories.items():
            for file in directory.glob("model.*"):
                shutil.copyfile(file, temporary_path / f"{name}{file.suffix}")
    for directory in set(run_directories.values()):
        shutil.rmtree(directory)


def _train_subset(
    recipe: TrainingRecipe, examples: TrainingExamples, validator: CheckpointValidator, directory: Path, is_leader: bool
) -> None:
    history: Json
    try:
        network, history = train_model(recipe, examples, validator, directory / "progress.pt")
        history["status"] = "trained"
        if is_leader:
            _export_model(network, directory / "model.onnx")
    except DivergenceError as error:
        history = {"status": str(error)}
    if is_leader:
        write_json(directory / "model.json", history)
        (directory / "progress.pt").unlink(missing_ok=True)


def _export_model(network: nn.Module, file: Path) -> None:
    if isinstance(network, nn.Linear):
        matrix = network.weight.detach().numpy().T
        Head.affine(matrix, np.zeros(len(matrix))).with_record(method="recognition").save(file)
    else:
        export_backbone(network, file)


def _load_inputs(splits: BalanceSplits, dataset: str) -> np.ndarray:
    """Return one crop, or in quick mode one embedding, for each row of the dataset's index."""
    if splits.params.network != "head":
        return map_crops(splits.get_crop_file(dataset))
    index = splits.indexes[dataset]
    templates = splits.extract_templates(dataset, np.arange(len(index.path)))
    # A photo without a face is never selected, so its row may hold any template.
    rows = np.searchsorted(templates.column("path"), index.path).clip(max=len(templates) - 1)
    return templates.select(rows).embeddings


def _create_validator(splits: BalanceSplits) -> CheckpointValidator:
    name = splits.params.validation_set
    index, rows = splits.indexes[name], splits.select_rows(name, VALIDATION)
    pairs = None if splits.is_split(name) else index.official_pairs
    subject = np.unique(index.identity[rows], return_inverse=True)[1]
    if pairs is None:
        # Subjects with several samples come first, because they provide the mated pairs.
        order = np.lexsort((subject, np.bincount(subject)[subject] < 2))
        selection = order[compute_sample_ranks(subject[order]) < MAX_SAMPLES_PER_SUBJECT][:MAX_VALIDATION_SAMPLE_COUNT]
    else:
        selection = np.flatnonzero(np.isin(rows, [pairs.first, pairs.second]))
    return CheckpointValidator(
        TrainingExamples(_load_inputs(splits, name), rows[selection], subject[selection]),
        pairs and pairs.reindex_to_subset(rows[selection], len(index.path)),
    )
