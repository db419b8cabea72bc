"""Rezgui et al.'s leakage test: three default classifiers over three identity-disjoint folds."""

import warnings
from dataclasses import dataclass, replace

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.svm import SVC

from faceveil.core.arrays import l2_normalize
from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError
from faceveil.core.parallel import map_threads
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.io.genders import FEMALE, GENDERS, MALE

REZGUI_CLASSIFIERS = ("logistic", "linear_svm", "rbf_svm")
MAX_SAMPLE_COUNT = 13_500
# Above this sample count, one fold's kernel takes half a gigabyte, so the folds run sequentially.
MAX_PARALLEL_SAMPLE_COUNT = 9000


@dataclass(frozen=True)
class RezguiResult:
    """Each classifier's balanced accuracy and predictions, with the classes and identities of the tested rows."""

    accuracy: dict[str, float]
    # Each classifier's predicted class for each tested row.
    guesses: dict[str, np.ndarray]
    codes: np.ndarray
    identity: np.ndarray
    sampled: bool
    # For each test fold, the counts `female_samples`, `male_samples`, `female_subjects` and `male_subjects`.
    folds: list[dict[str, int]]

    @property
    def mean(self) -> float:
        """The mean balanced accuracy of the three classifiers."""
        return float(np.mean(list(self.accuracy.values())))


def has_both_genders(templates: Templates) -> bool:
    """Return whether female and male, for which the classifiers are defined, are both classes of `templates`."""
    return set(GENDERS) <= set(templates.attributes[GENDER].classes)


def select_unflipped_view(templates: Templates) -> Templates:
    """Return `templates` with the embeddings of the unflipped view alone, or unchanged if they have one view.

    The authors add the horizontally flipped view for verification only, and classify gender without it.
    """
    return templates if templates.views is None else replace(templates, embeddings=templates.views[:, 0], views=None)


def run_rezgui_classifiers(templates: Templates) -> RezguiResult:
    """Run the three classifiers on the female and male rows of `templates`."""
    if not has_both_genders(templates):
        raise FaceveilError("The classifiers of Rezgui et al. need the gender classes female and male.")
    templates = templates.select(np.isin(templates.column(GENDER), GENDERS))
    row_count, templates = (
        len(templates),
        sample_templates(templates, MAX_SAMPLE_COUNT, templates.attributes[GENDER].codes),
    )
    features, is_female = l2_normalize(templates.embeddings).astype(float), templates.column(GENDER) == FEMALE
    folds = list(StratifiedGroupKFold(3).split(features, is_female, templates.person))
    predicted_female = np.empty((len(REZGUI_CLASSIFIERS), len(templates)), bool)
    accuracies = []
    with warnings.catch_warnings(action="ignore"):
        map_folds = (
            map_threads
            if len(templates) <= MAX_PARALLEL_SAMPLE_COUNT
            else lambda function, items: list(map(function, items))
        )
        predictions = map_folds(
            lambda fold: _predict_gender(features[fold[0]], is_female[fold[0]], features[fold[1]]), folds
        )
    for (_, test_rows), prediction in zip(folds, predictions, strict=True):
        predicted_female[:, test_rows] = prediction
        truth = is_female[test_rows]
        if truth.any() and not truth.all():
            accuracies.append((prediction[:, truth].mean(axis=1) + 1 - prediction[:, ~truth].mean(axis=1)) / 2)
    accuracy = np.mean(accuracies, axis=0).tolist() if accuracies else [0.5] * len(REZGUI_CLASSIFIERS)
    gender = templates.attributes[GENDER]
    codes = np.where(predicted_female, *(gender.classes.index(name) for name in (FEMALE, MALE)))
    return RezguiResult(
        accuracy=dict(zip(REZGUI_CLASSIFIERS, accuracy, strict=True)),
        guesses=dict(zip(REZGUI_CLASSIFIERS, codes, strict=True)),
        codes=gender.codes,
        identity=templates.column("identity"),
        sampled=len(templates) < row_count,
        folds=[_count_fold(templates.person[test_rows], is_female[test_rows]) for _, test_rows in folds],
    )


def _count_fold(subject_indices: np.ndarray, is_female: np.ndarray) -> dict[str, int]:
    by_gender = {FEMALE: subject_indices[is_female], MALE: subject_indices[~is_female]}
    sample_counts = {f"{gender}_samples": len(indices) for gender, indices in by_gender.items()}
    return sample_counts | {f"{gender}_subjects": len(np.unique(indices)) for gender, indices in by_gender.items()}


def _predict_gender(training: np.ndarray, is_female: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Return whether each classifier predicts female for each probe, in shape (classifiers, probes)."""
    if is_female.all() or not is_female.any():
        return np.full((len(REZGUI_CLASSIFIERS), len(probes)), is_female[0])
    predictions = [LogisticRegression().fit(training, is_female).predict(probes)]
    # Both SVMs share one Gram matrix, which is faster than libsvm's evaluation of each kernel value. libsvm rounds
    # kernel values to float32 too. The distances are taken from the mean, which keeps them precise.
    centre, gamma = training.mean(axis=0), float(1 / (training.shape[1] * training.var() or 1))
    training, probes = ((values - centre).astype(np.float32) for values in (training, probes))
    products = training @ training.T
    # The intercept makes a linear SVM independent of the origin.
    linear = SVC(kernel="precomputed").fit(products, is_female)
    predictions.append(probes @ (linear.dual_coef_[0] @ training[linear.support_]) + linear.intercept_ > 0)
    rbf = SVC(kernel="precomputed").fit(_convert_to_rbf_kernel(products, training, training, gamma), is_female)
    support = training[rbf.support_]
    kernel = _convert_to_rbf_kernel(probes @ support.T, probes, support, gamma)
    predictions.append(kernel @ rbf.dual_coef_[0].astype(np.float32) + rbf.intercept_ > 0)
    return np.array(predictions)


def _convert_to_rbf_kernel(products: np.ndarray, first: np.ndarray, second: np.ndarray, gamma: float) -> np.ndarray:
    """Overwrite `products`, the inner products of the rows of `first` and `second`, with exp(−gamma · distance²)."""
    products -= np.square(first).sum(axis=1)[:, None] / 2
    products -= np.square(second).sum(axis=1) / 2
    products *= 2 * gamma
    return cv2.exp(products, products)
