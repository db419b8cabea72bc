"""Fitting veil at a given dimension, on the whole store or on some of its rows."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from faceveil.core.arrays import compute_sample_ranks, take_rows
from faceveil.core.sampling import sample_rows
from faceveil.core.templates import Templates
from faceveil.methods.veil.adaptation import fit_store_model
from faceveil.methods.veil.auxiliary import MAX_SAMPLES_PER_SUBJECT, fit_auxiliary_model
from faceveil.methods.veil.coordinates import fit_coordinates
from faceveil.methods.veil.correction import Correction, fit_correction
from faceveil.methods.veil.network import GatedLayer, Network
from faceveil.methods.veil.projection import build_projection_space

# Output components are weighted by this power of their within-subject scatter. That raises mated scores, and since
# it is invertible it changes no leakage.
OUTPUT_EXPONENT = -0.3
# A larger store is sampled, which bounds time and memory.
MAX_STORE_ROW_COUNT = 100_000


def sample_store_rows(subjects: np.ndarray, mask: np.ndarray, max_row_count: int) -> np.ndarray:
    """Return at most `max_row_count` indices of the rows in `mask`, (N,), from each subject's first samples."""
    rows = np.flatnonzero(mask & (compute_sample_ranks(subjects) < MAX_SAMPLES_PER_SUBJECT))
    return rows[sample_rows(subjects[rows], max_row_count)]


class Population:
    """The store and the auxiliary data in common coordinates: all that depends on neither fold nor dimension.

    Args:
        store: It has labels for the first of `hidden`, which may be model-labelled.
        auxiliary: Other subjects' templates from the same backbone, with all the attributes that they have.
        hidden: The attributes to hide, the most important first.
    """

    def __init__(self, store: Templates, auxiliary: Templates | None, hidden: Sequence[str]) -> None:
        self.store, self.hidden = store, tuple(hidden)
        self.labels = {name: store.attributes[name].codes for name in hidden if name in store.attributes}
        # The classes by which folds are stratified.
        self.classes = self.labels[hidden[0]]
        # The rows of the store that the fit uses. `values` has one row for each.
        self.rows = sample_store_rows(store.person, np.ones(len(store), bool), MAX_STORE_ROW_COUNT)
        self.coordinates = fit_coordinates([each.embeddings for each in (store, auxiliary) if each])
        self.values = self.coordinates.whiten(take_rows(store.embeddings, self.rows))
        self.auxiliary = fit_auxiliary_model(auxiliary, self.coordinates, hidden) if auxiliary else None


class NetworkFitter:
    """Fits a network of any dimension on the rows of the store that the boolean `mask`, (N,), selects.

    `cutoff` is the `fixed_cutoff` of `fit_store_model`.
    """

    def __init__(self, population: Population, mask: np.ndarray | bool = True, cutoff: float | None = None) -> None:
        is_selected = np.broadcast_to(mask, len(population.store))[population.rows]
        rows, std = population.rows[is_selected], population.coordinates.std
        labels = {name: classes[rows] for name, classes in population.labels.items()}
        self.population, subjects = population, population.store.person[rows]
        self.store_model = fit_store_model(
            population.values[is_selected], subjects, labels, std, population.auxiliary, cutoff
        )
        self.space = build_projection_space(self.store_model, population.auxiliary, std)
        self.find_projection = cache(self.space.find_projection)

    def fit_network(self, dimension: int, gated: bool = True) -> Network:
        """Return a network of at most `dimension` outputs. Without `gated` it is linear, and far quicker to fit."""
        coordinates, auxiliary, store = self.population.coordinates, self.population.auxiliary, self.store_model
        whitening, projection = coordinates.axes / coordinates.std, self.find_projection(dimension)
        scatter, axes = np.linalg.eigh(projection.T @ store.within_scatter @ projection)
        scales = (scatter / scatter.mean()) ** OUTPUT_EXPONENT
        weighting = axes * scales
        matrix = whitening @ projection @ weighting
        offset = -coordinates.origin @ matrix - store.mean @ projection @ weighting
        if not (gated and auxiliary and auxiliary.gates):
            return Network(matrix, offset)
        gates, correction = auxiliary.gates, fit_correction(projection, store, auxiliary)
        weighted = Correction((axes / scales).T @ correction.matrices @ weighting, correction.shifts @ weighting)
        gate_matrix = whitening @ gates.axes
        gate_offset = -coordinates.origin @ gate_matrix
        return Network(
            matrix, offset, GatedLayer(gate_matrix, gate_offset, gates.forms, gates.offset, store.gate_mean, weighted)
        )
