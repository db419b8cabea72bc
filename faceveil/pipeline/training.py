"""The work of the train stage."""

from pathlib import Path

from faceveil.evaluation.head_fitting import fit_head
from faceveil.evaluation.training_data import prepare_training_data
from faceveil.methods import DETERMINISTIC_METHODS, load_method
from faceveil.methods.custom_method import CustomMethod
from faceveil.methods.head import Head
from faceveil.pipeline.cohorts import Cohorts
from faceveil.pipeline.params import Params


def get_seed_directories(params: Params, method: str, model_directory: Path) -> dict[int, Path]:
    """Return the directory of the heads for each seed with which the entry `method` of `methods` is trained.

    The first seed has `model_directory` itself, and each other seed a subdirectory. A deterministic method has only
    the seed 0.
    """
    name, options = params.resolve_method(method)
    implementation = load_method(name, options)
    is_deterministic = (
        implementation.is_deterministic if isinstance(implementation, CustomMethod) else name in DETERMINISTIC_METHODS
    )
    first_seed, *other_seeds = [0] if is_deterministic else params.seeds
    return {first_seed: model_directory} | {seed: model_directory / f"seed-{seed}" for seed in other_seeds}


def train_head(cohorts: Cohorts, training_set: str, method: str, seed: int = 0) -> Head:
    """Fit a head on the training subjects, and select its strength on the validation subjects.

    Args:
        cohorts: One backbone's templates.
        training_set: An entry of `train_on`.
        method: An entry of `methods`.
        seed: An entry of `seeds`.

    Returns:
        A head without a key, so that the pipeline is reproducible.
    """
    implementation, options = cohorts.params.resolve_method(method, seed)
    templates, is_validation = cohorts.get_training_templates(training_set)
    data = prepare_training_data(templates, options, list(cohorts.auxiliary_data.values()), validation=is_validation)
    return fit_head(implementation, options, data)
