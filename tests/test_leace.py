"""The LEACE eraser, compared with its published formula and its guarantees."""

import numpy as np
import pytest
from scipy.linalg import sqrtm

from faceveil.core.arrays import l2_normalize
from faceveil.methods.baselines.linear import fit_leace_eraser


def generate_labelled_vectors(row_count, dimension, class_count, seed=0):
    """Return unit vectors with unequal variances, in classes of unequal size whose codes have gaps."""
    rng = np.random.default_rng(seed)
    classes = np.r_[np.arange(class_count), rng.binomial(class_count - 1, 0.4, row_count - class_count)]
    values = rng.normal(size=(row_count, dimension)) @ rng.normal(size=(dimension, dimension))
    return l2_normalize(values + 3 * rng.normal(size=(class_count, dimension))[classes] + 1).astype(
        float
    ), 3 * classes + 2


def apply_eraser(values, classes, parts=1):
    matrix, offset = fit_leace_eraser(np.array_split(values, parts), classes)
    return values @ matrix + offset


def compute_mean_range(values, classes):
    return np.ptp([values[classes == code].mean(axis=0) for code in np.unique(classes)], axis=0).max()


@pytest.mark.parametrize("class_count", [2, 3, 5])
def test_eraser_matches_the_published_formula(class_count):
    values, classes = generate_labelled_vectors(100_000, 6, class_count)
    centred, one_hot = values - values.mean(axis=0), np.equal.outer(classes, np.unique(classes))
    whiten = np.linalg.pinv(sqrtm(np.cov(values.T)))
    cross = whiten @ centred.T @ one_hot
    projection = np.linalg.pinv(whiten) @ cross @ np.linalg.pinv(cross, rcond=1e-9) @ whiten
    # From so many rows, shrinkage hardly moves the covariance.
    np.testing.assert_allclose(apply_eraser(values, classes, parts=7), values - centred @ projection.T, atol=5e-3)


@pytest.mark.parametrize(("row_count", "dimension", "class_count"), [(500, 16, 2), (500, 16, 4), (12, 64, 3)])
def test_eraser_equalizes_class_means_and_removes_only_their_span(row_count, dimension, class_count):
    values, classes = generate_labelled_vectors(row_count, dimension, class_count)
    assert compute_mean_range(values, classes) > 0.1
    assert compute_mean_range(apply_eraser(values, classes), classes) < 1e-9
    assert np.linalg.matrix_rank(fit_leace_eraser([values], classes)[0], tol=1e-6) == dimension - (class_count - 1)


def test_eraser_has_lower_squared_error_than_orthogonal_projection():
    values, classes = generate_labelled_vectors(2000, 16, 2)
    mean_difference = l2_normalize((values[classes == 2].mean(axis=0) - values[classes == 5].mean(axis=0))[None])[0]
    orthogonal = np.square((values - values.mean(axis=0)) @ mean_difference).sum()
    assert np.square(apply_eraser(values, classes) - values).sum() < orthogonal


def test_eraser_is_the_identity_for_equal_class_means():
    values = generate_labelled_vectors(50, 8, 2)[0]
    for half in (values, values[:1].repeat(50, axis=0)):
        duplicated = np.vstack([half, half])
        np.testing.assert_allclose(apply_eraser(duplicated, np.arange(100) // 50), duplicated)
