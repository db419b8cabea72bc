"""The paired significance tests against exact tests, and the comparison at equal EER."""

import numpy as np
import pytest
from scipy.stats import binomtest, kendalltau, permutation_test

from faceveil.evaluation.comparison import Estimator, select_trials_at_equal_eer
from faceveil.evaluation.differences import compare_fnmr, compare_leakage
from faceveil.methods.record import Selection, Trial, UnprotectedBaseline
from faceveil.metrics.significance import (
    SubjectOutcomes,
    apply_holm_correction,
    compute_sign_flip_p_value,
    compute_trend_p_value,
)


@pytest.mark.parametrize(("worse", "better"), [(4, 0), (7, 0), (12, 3), (20, 20), (70, 45)])
def test_sign_flip_test_matches_mcnemar_with_one_trial_per_subject(worse, better):
    differences = np.repeat([1.0, -1, 0], [worse, better, 100])
    assert compute_sign_flip_p_value(differences) == pytest.approx(binomtest(worse, worse + better).pvalue, abs=0.01)


@pytest.mark.parametrize("shift", [0, 0.15, 0.3])
def test_sign_flip_test_matches_scipy_permutation_test(shift):
    rng = np.random.default_rng(1)
    differences = (rng.standard_normal(300) + shift) * rng.integers(0, 4, 300)
    exact = permutation_test([differences], np.sum, permutation_type="samples", n_resamples=4000, rng=0).pvalue
    assert compute_sign_flip_p_value(differences) == pytest.approx(exact, abs=0.005, rel=0.2)


def test_fnmr_test_has_nominal_size_and_high_power_with_correlated_pairs():
    rng, pairs = np.random.default_rng(0), [45] * 50 + [1] * 250

    def simulate_outcomes(failure_rate):
        return SubjectOutcomes(
            false_non_matches=(pairs * (rng.random(300) < failure_rate)).tolist(), genuine_pairs=pairs
        )

    def compute_rejection_rate(first, second):
        return np.mean(
            [compare_fnmr([simulate_outcomes(first)], [simulate_outcomes(second)])[1] < 0.05 for _ in range(400)]
        )

    assert 0.01 < compute_rejection_rate(0.2, 0.2) < 0.07
    assert compute_rejection_rate(0.6, 0.2) > 0.9


def test_leakage_comparison_uses_balanced_accuracy_and_requires_same_subjects():
    classes = [0] * 40 + [1] * 360
    majority = SubjectOutcomes(strongest=[0] * 40 + [1] * 360, classes=classes)
    perfect = SubjectOutcomes(strongest=[1] * 400, classes=classes)
    difference, p_value = compare_leakage([perfect], [majority])
    assert (difference, p_value < 0.001) == (pytest.approx(0.5), True)
    assert compare_leakage([perfect], [perfect]) == (0, 1)
    assert compare_leakage([perfect], [perfect.copy_with(classes=classes[::-1])]) is None
    assert compare_fnmr([perfect], [perfect]) is None


def test_holm_correction_matches_manual_calculation():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.6, 0.7]) == [1, 1]
    assert apply_holm_correction([]) == []


def test_equal_eer_selects_lowest_leakage_per_ratio_and_names_estimator():
    points = [(0.018, 0.9), (0.019, 0.8), (0.03, 0.85), (0.07, 0.6), (0.2, 0.5)]
    trials = [Trial(strength={"at": index}, eer=eer, leakage=leakage) for index, (eer, leakage) in enumerate(points)]
    selection = Selection(by="paper", unprotected=UnprotectedBaseline(eer=0.01, leakage=0.95), tried=trials)
    result = select_trials_at_equal_eer(selection, "gender")
    assert {entry.eer_ratio: entry.trial and entry.trial.leakage for entry in result.best} == {
        1.5: None,
        2: 0.8,
        4: 0.8,
        8: 0.6,
    }
    assert result.estimator == Estimator.PAPER
    assert (
        select_trials_at_equal_eer(selection.copy_with(unprotected=UnprotectedBaseline(eer=0.01)), "gender").estimator
        == Estimator.PROJECTION
    )


@pytest.mark.parametrize("slope", [-1, 0, 0.3])
def test_trend_test_matches_scipy_kendall_test(slope):
    first, noise = np.random.default_rng(0).standard_normal((2, 12))
    second = slope * first + noise / 2
    expected = kendalltau(first, second, method="asymptotic").pvalue
    assert compute_trend_p_value(first, second) == pytest.approx(expected)
