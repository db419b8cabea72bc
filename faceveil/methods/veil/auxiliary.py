"""All that veil learns from auxiliary data. It uses no label of the store, and is fitted once for all folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faceveil.attacks.features import project_to_sphere
from faceveil.attacks.moments import compute_sample_weights
from faceveil.attacks.subpopulations import compute_subpopulation_scores
from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.attributes import UNKNOWN_CODE
from faceveil.core.templates import Templates
from faceveil.methods.validation import SOURCE
from faceveil.methods.veil.cells import CellModes, Cells, assign_cells, denoise_cell_moments
from faceveil.methods.veil.coordinates import Coordinates
from faceveil.methods.veil.gates import Gates, fit_gates
from faceveil.methods.veil.moments import (
    compute_mean_and_covariance,
    compute_signed_scatter,
    compute_within_scatter,
    decompose_descending,
    remove_trace,
)
from faceveil.methods.veil.subjects import count_subjects

# With fewer subjects, the unsupervised subpopulations are mostly noise.
MIN_SUBPOPULATION_SUBJECT_COUNT = 1000
# With fewer subjects or modes, the projection balances all that can be estimated, and gates only cost accuracy.
MIN_GATED_SUBJECT_COUNT, MIN_GATED_MODE_COUNT = 5000, 4
# The projection is penalised for this many covariance modes. Each costs as much time as a contrast.
PENALIZED_MODE_COUNT = 8
# Each class of the first attribute has its own subpopulation moments, if it is among this many largest classes.
MAX_TILTED_CLASS_COUNT = 2
# Further samples of a subject add little, and mated pairs grow with the square of their number.
MAX_SAMPLES_PER_SUBJECT = 10


@dataclass(frozen=True)
class AuxiliaryModel:
    """Moments of N auxiliary rows in C cells, on the sphere in R whitened coordinates.

    Attributes:
        values: (N, R), not scaled to the sphere.
        covariance: (R, R), of all rows.
        within_scatter: The result of `compute_within_scatter`.
        class_contrasts: By hidden attribute, the result of `Cells.compute_class_contrasts`.
        mean_basis: (P, R) the ways in which the mean varies between subpopulations.
        covariance_basis: (P', R, R) the same for the covariance.
        penalized_modes: (at most PENALIZED_MODE_COUNT, R, R).
        gates: None if the data is too small for conditional whitening.
        gate_values: (N, K), leave-one-subject-out.
    """

    values: np.ndarray
    cells: Cells
    means: CellModes
    covariances: CellModes
    subject_count: int
    covariance: np.ndarray
    within_scatter: tuple[np.ndarray, int]
    class_contrasts: dict[str, np.ndarray]
    mean_basis: np.ndarray
    covariance_basis: np.ndarray
    penalized_modes: np.ndarray
    gates: Gates | None
    gate_values: np.ndarray


def fit_auxiliary_model(templates: Templates, coordinates: Coordinates, hidden: Sequence[str]) -> AuxiliaryModel | None:
    """Fit the model, or return None if `templates` has too few subjects for one cell.

    Every attribute of `templates` splits the cells, whether `hidden` names it or not: classes with equal moments are
    still distinguishable if they are different mixtures of the other attributes' classes.
    """
    rows = np.flatnonzero(compute_sample_ranks(templates.person) < MAX_SAMPLES_PER_SUBJECT)
    subjects = templates.person[rows]
    attributes = templates.attributes
    labels = {name: attributes[name].codes[rows] for name in (*hidden, *attributes) if name in attributes}
    sources = labels.pop(SOURCE, np.zeros(len(rows), int))
    cells = assign_cells(subjects, sources, list(labels.values()))
    if not cells.rows:
        return None
    values = coordinates.whiten(templates.embeddings)[rows]
    sphered, subject_count = project_to_sphere(values), count_subjects(subjects)
    means, covariances = (denoise_cell_moments(each, cells.shares) for each in cells.compute_half_moments(sphered))
    mean_basis, covariance_basis, penalized_modes = means.modes, covariances.modes, covariances.modes
    if subject_count >= MIN_SUBPOPULATION_SUBJECT_COUNT:
        classes = next(iter(labels.values()), np.zeros(len(rows), int))
        tilted_means, tilted_scatters = compute_subpopulation_moments(sphered, subjects, classes)
        mean_basis = np.concatenate([mean_basis, *tilted_means / np.float32(len(tilted_means))])
        covariance_basis = np.concatenate([covariance_basis, *tilted_scatters])
        if len(penalized_modes) < PENALIZED_MODE_COUNT:
            penalized_modes = compute_principal_matrices(remove_trace(tilted_scatters.mean(axis=0)))
    else:
        penalized_modes = penalized_modes[:0]
    gates, gate_values = None, values[:, :0]
    if subject_count >= MIN_GATED_SUBJECT_COUNT and len(covariances.modes) >= MIN_GATED_MODE_COUNT:
        gates, gate_values = fit_gates(values, subjects, cells, covariances)
    return AuxiliaryModel(
        values=values,
        cells=cells,
        means=means,
        covariances=covariances,
        subject_count=subject_count,
        covariance=compute_mean_and_covariance(sphered, subjects)[1],
        within_scatter=compute_within_scatter(sphered, subjects),
        class_contrasts={name: cells.compute_class_contrasts(labels[name]) for name in hidden if name in labels},
        mean_basis=mean_basis,
        covariance_basis=covariance_basis,
        penalized_modes=penalized_modes[:PENALIZED_MODE_COUNT],
        gates=gates,
        gate_values=gate_values,
    )


def compute_subpopulation_moments(
    sphered: np.ndarray, subjects: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how each large class's moments change for one standard deviation along each unsupervised mode.

    The results have shapes (classes, modes, R) and (classes, modes, R, R).
    """
    scores = compute_subpopulation_scores(sphered, subjects)
    known, counts = np.unique(classes[classes != UNKNOWN_CODE], return_counts=True)
    means, scatters = [], []
    for code in known[np.argsort(-counts)[:MAX_TILTED_CLASS_COUNT]].tolist() or [UNKNOWN_CODE]:
        rows = classes == code
        values, weights = sphered[rows], compute_sample_weights(subjects[rows])
        centred = scores[rows] - weights @ scores[rows]
        tilts = (centred / (centred.std(axis=0) + 1e-20) * weights[:, None]).astype(np.float32).T
        means.append(tilts @ values)
        scatters.append([compute_signed_scatter(values, tilt) for tilt in tilts])
    return np.array(means), np.array(scatters)


def compute_principal_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return the principal components of `matrices`, (P, R, R), the largest first, in the same shape."""
    components = decompose_descending(np.tensordot(matrices, matrices, ((1, 2), (1, 2))))[1]
    return np.tensordot(components.T, matrices, 1)
