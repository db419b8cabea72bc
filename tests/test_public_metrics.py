"""The public functions of `faceveil.metrics` and `faceveil.attacks`, against independent implementations."""

import subprocess
import sys

import numpy as np
import pytest
from pyeer.eer_stats import get_decidability_value
from sklearn.metrics import roc_curve

from faceveil import FaceveilError, metrics
from faceveil.attacks import measure_leakage
from tests import oracles


@pytest.fixture(params=[1, 2, 8], ids=lambda digits: f"{digits} decimals")
def scores(request):
    """Unsorted mated and non-mated scores. Rounding creates ties."""
    rng = np.random.default_rng(request.param)
    return rng.normal(0.5, 0.2, 300).round(request.param), rng.normal(0, 0.2, 3000).round(request.param)


def test_eer_and_d_prime_match_pyeer(scores):
    mated, non_mated = scores
    assert metrics.compute_eer(mated.tolist(), non_mated) == pytest.approx(oracles.compute_pyeer_eer(*scores))
    expected = get_decidability_value(mated.mean(), mated.std(), non_mated.mean(), non_mated.std())
    assert metrics.compute_d_prime(*scores) == pytest.approx(expected)


def test_error_rates_and_det_curve_match_scikit_learn(scores):
    mated, non_mated = scores
    curve = roc_curve(np.arange(3300) < 300, np.concatenate(scores), drop_intermediate=False)
    fmrs, tmrs, thresholds = (values[:0:-1] for values in curve)
    np.testing.assert_allclose(metrics.compute_det_curve(*scores), (fmrs, 1 - tmrs, thresholds), atol=1e-12)
    for index in range(0, len(thresholds), 1 + len(thresholds) // 20):
        assert metrics.compute_fmr(non_mated, thresholds[index]) == pytest.approx(fmrs[index])
        assert metrics.compute_fnmr(mated, thresholds[index]) == pytest.approx(1 - tmrs[index])


@pytest.mark.parametrize("fmr", [0, 0.001, 0.1])
def test_threshold_is_lowest_that_meets_target_fmr(scores, fmr):
    threshold = metrics.compute_threshold_at_fmr(scores[1], fmr)
    assert (scores[1] >= threshold).mean() <= fmr < (scores[1] >= np.nextafter(threshold, -np.inf)).mean()


def test_eer_of_separable_identical_and_reversed_scores():
    assert metrics.compute_eer([3, 2], [0, 1]) == 0
    assert metrics.compute_eer([1, 1], [1, 1]) == 0.5
    assert metrics.compute_eer([0, 1], [3, 2]) == 1


@pytest.mark.parametrize("invalid", [[], [0.1, np.nan], [np.inf], [[0.1]], ["0.1"], [0.1, None], [[1], [1, 2]], 0.1])
def test_invalid_scores_raise_error_naming_parameter(invalid):
    with pytest.raises(FaceveilError, match=r"^mated_scores"):
        metrics.compute_eer(invalid, [0.1])
    with pytest.raises(FaceveilError, match=r"^non_mated_scores"):
        metrics.compute_eer([0.1], invalid)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("compute_threshold_at_fmr", ([0.1], 1)),
        ("compute_fmr", ([0.1], np.nan)),
        ("compute_differentials", ([0.1, 0.2], [0.1])),
        ("compute_differentials", ([0.1, 0.2], [10, 20])),
        ("compute_rate_interval", ([2], [1])),
        ("compute_rate_interval", ([0], [0])),
    ],
)
def test_out_of_range_arguments_are_rejected(name, arguments):
    with pytest.raises(FaceveilError, match="must"):
        getattr(metrics, name)(*arguments)


def test_importing_packages_does_not_import_scipy():
    code = "import sys, faceveil.metrics, faceveil.attacks; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def generate_samples(class_shift):
    """Return 3 similar samples of each of 200 subjects, so that folds that split a subject would show leakage."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(200), 3)
    embeddings = rng.normal(size=(200, 16))[groups] + rng.normal(0, 0.1, (600, 16))
    embeddings[:, 0] += class_shift * (groups % 2 - 0.5)
    return embeddings, np.where(groups % 2, "yes", "no"), groups * 7 - 50


def test_leakage_approaches_bayes_accuracy_for_shifted_class():
    result = measure_leakage(*generate_samples(class_shift=3))
    assert result.strongest == pytest.approx(0.93, abs=0.05)
    assert 0.75 < result.interval[0] < result.strongest


def test_leakage_is_at_chance_for_independent_labels():
    embeddings, labels, groups = generate_samples(class_shift=0)
    result = measure_leakage(embeddings, labels, groups)
    assert result.strongest < 0.6
    assert result.interval[0] == 0.5
    # Positive control: if each row is its own group, the attackers recognise their training subjects.
    assert measure_leakage(embeddings, labels, np.arange(len(groups))).strongest > 0.85


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * 8, "at least 2 classes"),
        (["a"] * 6 + ["b"] * 2, "'b' has 2"),
        (["a", "b"] * 3, r"shape \(8,\)"),
        (["a", "b"] * 3 + [np.nan, None], "2 missing"),
        (["a", 1] * 4, "all strings or all numbers"),
    ],
)
def test_leakage_rejects_invalid_labels(labels, message):
    with pytest.raises(FaceveilError, match=message):
        measure_leakage(np.eye(8), labels, np.arange(8))
