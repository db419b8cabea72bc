"""A classifier that labels subjects whose attribute is unknown."""

import numpy as np

from faceveil.attacks.features import FeatureExtractor
from faceveil.attacks.gaussians import Gaussian, compute_log_densities, fit_class_gaussians
from faceveil.attacks.moments import compute_moments
from faceveil.core.arrays import iterate_blocks
from faceveil.core.attributes import Attribute
from faceveil.core.sampling import assign_folds, compute_balanced_weights, sample_rows

MAX_ROW_COUNT, STANDARDISATION_ROW_COUNT = 60_000, 8000
# One of this many folds is held out to measure the model's accuracy.
FOLD_COUNT = 5
# Unprotected templates differ strongly by class, so the class covariances need little shrinkage.
SUBJECTS_PER_DIMENSION = 1


class Labeller:
    """One Gaussian per class, fitted on unprotected templates.

    `accuracy` is its balanced accuracy on single samples of held-out subjects.

    Args:
        embeddings: Shape (N, D).
        subject_ids: Shape (N,). Each row's subject.
        attribute: Each row's class. Unlabelled rows are ignored.
    """

    def __init__(self, embeddings: np.ndarray, subject_ids: np.ndarray, attribute: Attribute) -> None:
        rows = np.flatnonzero(attribute.known)
        rows = rows[sample_rows(subject_ids[rows], MAX_ROW_COUNT, attribute.codes[rows])]
        subject_ids, codes, subsample = (
            subject_ids[rows],
            attribute.codes[rows],
            slice(None, None, 1 + len(rows) // STANDARDISATION_ROW_COUNT),
        )
        self.classes, self.extract_features = (
            attribute.classes,
            FeatureExtractor(embeddings[rows[subsample]], subject_ids[subsample]),
        )
        values = self.extract_features(embeddings[rows]).whitened

        def fit_models(train_mask: np.ndarray | bool) -> list[Gaussian]:
            class_moments = [
                compute_moments(values, subject_ids, (codes == code) & train_mask) for code in range(len(self.classes))
            ]
            return fit_class_gaussians(class_moments, SUBJECTS_PER_DIMENSION)

        test_mask = assign_folds(subject_ids, codes, FOLD_COUNT, 0) == 0
        is_correct = compute_log_densities(fit_models(~test_mask), values[test_mask]).argmax(axis=1) == codes[test_mask]
        self.accuracy, self.models = (
            float(is_correct @ compute_balanced_weights(subject_ids[test_mask], codes[test_mask])),
            fit_models(True),
        )

    def compute_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the log density of each row of `embeddings` under each class, in shape (rows, classes)."""
        whitened = (self.extract_features(embeddings[block]).whitened for block in iterate_blocks(embeddings))
        return np.concatenate([compute_log_densities(self.models, values) for values in whitened])

    def predict_subject_labels(self, embeddings: np.ndarray, subject_ids: np.ndarray) -> Attribute:
        """Return each row's predicted class, from the summed scores of all samples of its subject."""
        totals = np.zeros((subject_ids.max() + 1, len(self.classes)))
        np.add.at(totals, subject_ids, self.compute_scores(embeddings))
        return Attribute(self.classes, totals.argmax(axis=1).astype(np.int32)[subject_ids])
