"""Verification, fairness and identification results, against independent implementations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

from faceveil.attacks.rezgui_protocol import run_rezgui_classifiers
from faceveil.core.arrays import l2_normalize
from faceveil.core.templates import concatenate_templates
from faceveil.datasets.pairs import Pairs, sample_pairs
from faceveil.evaluation.fairness import evaluate_fairness, evaluate_group_rates
from faceveil.evaluation.identification import evaluate_identification
from faceveil.evaluation.structure import evaluate_clustering
from faceveil.evaluation.verification import compare_subjects, evaluate_pair_protocol
from faceveil.metrics import compute_differentials
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.intervals import compute_rate_interval
from faceveil.metrics.scores import ScoreSet, compare_all_pairs
from faceveil.metrics.tradeoff import compute_floored_pic, compute_tradeoff
from faceveil.metrics.verification import (
    compute_d_prime,
    compute_eer_and_threshold,
    compute_fmr,
    compute_fold_accuracy,
    compute_score_histogram,
    compute_threshold_at_fmr,
    compute_tmr_at_fmr,
)
from tests import oracles
from tests.populations import generate_population, is_female


def generate_scores(seed, digits):
    rng = np.random.default_rng(seed)
    return ScoreSet.from_unsorted(
        *(rng.normal(mean, 0.2, count).round(digits).astype(np.float32) for mean, count in ((0.5, 700), (0, 20_000)))
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("digits", [2, 6])
def test_eer_and_tmr_match_pyeer_and_scikit_learn_with_ties(seed, digits):
    scores = generate_scores(seed, digits)
    assert compute_eer_and_threshold(scores)[0] == pytest.approx(
        oracles.compute_pyeer_eer(scores.genuine, scores.impostor), abs=1e-9
    )
    is_mated = np.r_[np.ones(700), np.zeros(20_000)]
    fmrs, tmrs, _ = roc_curve(is_mated, np.r_[scores.genuine, scores.impostor], drop_intermediate=False)
    for fmr in (0.01, 0.001):
        assert compute_tmr_at_fmr(scores, fmr) == pytest.approx(tmrs[fmrs <= fmr].max())
        assert (scores.impostor >= compute_threshold_at_fmr(scores, fmr)).mean() <= fmr


def test_tmr_is_none_with_too_few_non_mated_pairs():
    assert compute_tmr_at_fmr(generate_scores(0, 6), 1e-4) is None


def test_d_prime_matches_manual_calculation():
    assert compute_d_prime(ScoreSet.from_unsorted(np.array([4.0, 6.0]), np.array([-1.0, 1.0]))) == pytest.approx(5)


def test_all_pair_scores_and_extreme_pairs_match_full_matrix():
    templates = generate_population(20, 30).select(np.random.default_rng(0).permutation(150))
    result = compare_all_pairs(templates.embeddings, templates.person, CosineComparator())
    mated, non_mated = oracles.compute_all_pair_scores(templates.embeddings, templates.identity)
    np.testing.assert_allclose(result.scores.genuine, np.sort(mated), atol=1e-6)
    np.testing.assert_allclose(result.scores.impostor, np.sort(non_mated), atol=1e-6)
    first, second = result.highest_impostor[0, :2].astype(int)
    assert templates.identity[first] != templates.identity[second]
    assert CosineComparator().paired(templates.embeddings[[first]], templates.embeddings[[second]]) == pytest.approx(
        non_mated.max()
    )


def test_fold_accuracy_uses_threshold_of_other_folds():
    # Each fold is perfectly separable, but at a threshold that is useless for the other.
    score, mated = np.array([0.1, 0.2, 0.7, 0.8]), np.array([False, True, False, True])
    assert compute_fold_accuracy(score, mated, np.array([0, 0, 1, 1]))[0] == 0.5


def test_pair_with_undetected_face_is_counted_and_rejected():
    templates = generate_population(30, 30, noise=0.1)
    pairs = sample_pairs(np.arange(180), templates.identity, 0)
    complete = evaluate_pair_protocol(templates, templates.path, pairs)
    incomplete = evaluate_pair_protocol(templates.select(slice(1, None)), templates.path, pairs)
    involved = (pairs.first == 0) | (pairs.second == 0)
    assert (complete.accuracy, incomplete.pairs, incomplete.undetected_pairs) == (1, complete.pairs, involved.sum())
    assert incomplete.accuracy == pytest.approx(1 - (involved & pairs.genuine).sum() / len(involved))


def test_sampled_pairs_are_distinct_balanced_and_within_given_rows():
    identity = np.repeat(np.arange(3000), 4).astype(str)
    pairs = sample_pairs(np.arange(4000, 12_000), identity, 1)
    assert isinstance(pairs, Pairs)
    assert len({frozenset(pair) for pair in zip(pairs.first, pairs.second, strict=True)}) == 6000
    assert min(pairs.first.min(), pairs.second.min()) >= 4000
    assert ((identity[pairs.first] == identity[pairs.second]) == pairs.genuine).all()
    assert np.bincount(pairs.fold, pairs.genuine).tolist() == [300] * 10


def test_rezgui_classifiers_match_scikit_learn():
    templates = generate_population(60, 140, mean=0.6)
    assert run_rezgui_classifiers(templates).accuracy == pytest.approx(
        oracles.run_rezgui_classifiers(templates.embeddings, is_female(templates), templates.identity), abs=1e-9
    )


def test_differentials_match_manual_calculation():
    assert dict(compute_differentials([0.01, 0.04], [0.2, 0.2])) == pytest.approx({"fdr": 0.985, "ir": 2, "garbe": 0.3})
    assert compute_differentials([0, 0.04], [0.1, 0.2]).ir is None
    # All the errors in one group of three is a Gini coefficient of 1.
    assert compute_differentials([0, 0, 0.1], [0.2, 0.2, 0.2]).garbe == pytest.approx(0.5)


def evaluate_genders(templates):
    return evaluate_fairness([templates], compare_subjects(templates)[1])


def test_subject_with_many_samples_does_not_dominate_group_rates():
    templates = generate_population(100, 100, 2, noise=1.3)
    before, after = (
        evaluate_genders(store).classes["male"]
        for store in (templates, concatenate_templates([templates, generate_population(0, 1, 300, noise=0.3, seed=1)]))
    )
    assert before.eer > 0.03
    assert after.eer == pytest.approx(before.eer, rel=0.1)
    assert after.eer_interval[0] < after.eer < after.eer_interval[1]


def test_interval_equals_clopper_pearson_with_one_trial_per_subject():
    for errors in (0, 7):
        result = compute_rate_interval(np.arange(200) < errors, np.ones(200))
        assert result == pytest.approx(tuple(binomtest(errors, 200).proportion_ci()), abs=1e-6)


def test_group_intervals_cover_true_rates_with_heterogeneous_subjects():
    def generate_subjects(count, seed):
        population = generate_population(count, 0, 4, width=32, noise=0, seed=seed)
        rng = np.random.default_rng(seed)
        noise = np.repeat(rng.uniform(0.3, 1.4, count), 4)[:, None] * rng.standard_normal(population.embeddings.shape)
        return replace(population, embeddings=population.embeddings + noise)

    expected, covered = evaluate_group_rates([generate_subjects(1500, 99)], 0.4), np.zeros(3)
    for seed in range(40):
        result = evaluate_group_rates([generate_subjects(120, seed)], 0.4)
        intervals = {"eer": result.eer_interval, "fmr": result.fmr_interval, "fnmr": result.fnmr_interval}
        covered += [low <= getattr(expected, name) <= high for name, (low, high) in intervals.items()]
        assert result.fnmr_interval[1] - result.fnmr_interval[0] < 0.2
    assert covered.min() >= 35


def test_identification_matches_brute_force_search():
    templates = generate_population(500, 700, 3, noise=1.0)
    result, values = evaluate_identification([templates], ["gender"], None, None), l2_normalize(templates.embeddings)
    gallery = dict(zip(templates.identity[::3].tolist(), range(1200), strict=True))
    first, false_negatives, false_positives = [], [], []
    for row, name in enumerate(templates.identity.tolist()):
        scores = values[::3] @ values[row]
        false_positives.append(np.delete(scores, gallery[name]).max() >= result.threshold)
        if row % 3:
            first.append(scores.argmax() == gallery[name])
            false_negatives.append(not first[-1] or scores.max() < result.threshold)
    assert 0.3 < result.rank_1 < 0.95
    assert (result.rank_1, result.miss_rate) == pytest.approx((np.mean(first), np.mean(false_negatives)), abs=1e-3)
    assert result.false_alarm_rate == pytest.approx(np.mean(false_positives), abs=5e-4) == pytest.approx(0.01, abs=1e-3)
    assert result.by_attribute["gender"]["female"].rank_1 == pytest.approx(np.mean(first[:1000]), abs=1e-3)


@pytest.mark.parametrize("size", [500, 8000])
def test_threshold_for_other_gallery_size_meets_target_fpir(size):
    threshold = evaluate_identification([generate_population(2500, 2500, 2)], [], None, size).for_gallery.threshold
    gallery, non_mated_probes = (
        l2_normalize(generate_population(count, 0, 1, seed=seed).embeddings) for count, seed in ((size, 1), (8000, 2))
    )
    assert 0.01 / 1.5 < ((non_mated_probes @ gallery.T).max(axis=1) >= threshold).mean() < 0.01 * 1.5


def test_gender_rates_use_within_group_pairs_at_shared_threshold():
    templates = generate_population(80, 120, noise=1.2, mean=1)
    result = evaluate_fairness([templates], compare_subjects(templates)[1])
    for gender in ("female", "male"):
        rows = templates.gender == gender
        mated, non_mated = oracles.compute_all_pair_scores(templates.embeddings[rows], templates.identity[rows])
        assert result.classes[gender].fmr == pytest.approx((non_mated >= result.shared_threshold).mean(), abs=1e-4)
        assert result.classes[gender].fnmr == pytest.approx((mated < result.shared_threshold).mean())


def test_clusters_agree_with_gender_only_if_it_is_encoded():
    assert evaluate_clustering(generate_population(100, 100, mean=6)).agreement > 0.98
    assert evaluate_clustering(generate_population(100, 100)).agreement < 0.62


def test_pic_matches_manual_calculation_and_is_undefined_at_zero_error():
    assert dict(compute_tradeoff(0.6, 0.03, 0.8, 0.02)) == pytest.approx({"pg": 1, "il": 0.5, "pic": 0.5})
    assert compute_tradeoff(0.6, 0.03, 1, 0.02).pic is None
    assert compute_tradeoff(0.6, 0.03, 0.8, 0).pic is None
    assert compute_floored_pic(0.6, 0.002, 1, 0) == pytest.approx(40 - 2)


def test_score_histogram_gives_same_rates_as_stored_scores(monkeypatch):
    templates = generate_population(200, 200, noise=1.3)
    stored = compare_all_pairs(templates.embeddings, templates.person, CosineComparator()).scores
    monkeypatch.setattr("faceveil.metrics.scores.MAX_STORED_SCORE_COUNT", 0)
    monkeypatch.setattr("faceveil.metrics.scores.BLOCK_SCORE_COUNT", 200_000)
    binned = compare_all_pairs(templates.embeddings, templates.person, CosineComparator()).scores
    assert (type(binned.impostor).__name__, len(binned.impostor)) == ("ScoreHistogram", len(stored.impostor))
    threshold = compute_threshold_at_fmr(binned, 1e-3)
    assert compute_fmr(binned, threshold) == compute_fmr(stored, threshold) <= 1e-3
    for measure in (
        compute_eer_and_threshold,
        compute_d_prime,
        lambda scores: compute_score_histogram(scores.impostor),
    ):
        assert measure(binned) == pytest.approx(measure(stored), abs=2e-5)
