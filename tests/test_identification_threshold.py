"""Identification thresholds for any FPIR and gallery size, against distributions whose tail is known exactly."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from faceveil import FaceveilError, Head, Templates
from faceveil.core.aggregation import aggregate_by_subject
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.identification import estimate_non_mated_tail
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.tail import BIN_EDGES, GROUP_COUNT, count_non_mated_scores
from faceveil.metrics.thresholds import SearchCurve, convert_to_tail

DIMENSION = 128
RELEASED_HEADS = sorted((Path(__file__).parent / "released").rglob("veil.onnx"))
# The cosine similarity of two isotropic vectors.
ISOTROPIC_SCORES = scipy.stats.beta((DIMENSION - 1) / 2, (DIMENSION - 1) / 2, -1, 2)


def generate_isotropic(subject_count, seed):
    return Templates(np.random.default_rng(seed).standard_normal((subject_count, DIMENSION)))


def generate_heavy_tailed(subject_count, seed):
    """Return templates whose components have unequal variances, which makes the tail as heavy as that of real faces."""
    scales = np.arange(1, DIMENSION + 1) ** -0.35
    return Templates(l2_normalize(generate_isotropic(subject_count, seed).embeddings * scales))


def compute_isotropic_fpir(threshold, gallery_size):
    return -np.expm1(gallery_size * ISOTROPIC_SCORES.logcdf(threshold))


def test_histograms_count_each_non_mated_pair_once():
    embeddings, subject_ids = l2_normalize(generate_isotropic(90, 0).embeddings), np.arange(90) % 31
    counts = count_non_mated_scores(embeddings, subject_ids, CosineComparator())
    scores, is_non_mated = embeddings @ embeddings.T, subject_ids[:, None] < subject_ids
    is_retained = subject_ids % GROUP_COUNT != 4
    for row, mask in ((0, is_non_mated), (5, is_non_mated & np.outer(is_retained, is_retained))):
        expected = np.histogram(scores[mask], BIN_EDGES)[0]
        assert counts[row].sum() == mask.sum() and np.abs(counts[row].cumsum() - expected.cumsum()).max() <= 1


def test_interval_contains_exact_fpir():
    auxiliary = generate_isotropic(800, 100)
    tails = [estimate_non_mated_tail([generate_isotropic(800, seed)], auxiliary) for seed in range(20)]
    for fpir, gallery_size in [(0.2, 1), (0.01, 10), (0.01, 800), (0.001, 800), (0.01, 100_000)]:
        results = [tail.compute_gallery_threshold(fpir, gallery_size) for tail in tails]
        exact_fpirs = compute_isotropic_fpir(np.array([result.threshold for result in results]), gallery_size)
        lows, highs = np.array([result.false_alarm_interval for result in results]).T
        assert ((lows < exact_fpirs) & (exact_fpirs < highs)).sum() >= 17, (fpir, gallery_size)
        assert np.median(highs) < 10 * fpir


def test_threshold_meets_fpir_for_heavy_tail_without_mated_pairs():
    gallery, probes = generate_heavy_tailed(800, 1), generate_heavy_tailed(20_000, 2)
    best_scores = (probes.embeddings @ gallery.embeddings.T).max(axis=1)
    tail = estimate_non_mated_tail([gallery], generate_heavy_tailed(1500, 3))
    assert 0.01 / 1.5 < (best_scores >= tail.compute_gallery_threshold(0.01, 800).threshold).mean() < 0.01 * 1.5
    # Positive control: the threshold of a single comparison is far too low for a search.
    assert (best_scores >= tail.compute_gallery_threshold(0.01, 1).threshold).mean() > 0.5


def test_auxiliary_data_narrows_interval_of_small_store():
    store = generate_heavy_tailed(150, 1)
    alone, with_auxiliary = (
        estimate_non_mated_tail([store], auxiliary).compute_gallery_threshold(0.01, 150).false_alarm_interval
        for auxiliary in (None, generate_heavy_tailed(1500, 3))
    )
    assert alone[0] < with_auxiliary[0] and with_auxiliary[1] < alone[1]


def test_threshold_and_interval_grow_with_gallery_size():
    tail = estimate_non_mated_tail([generate_heavy_tailed(300, 1)])
    results = [tail.compute_gallery_threshold(0.01, 10**exponent) for exponent in range(10)]
    assert (np.diff([result.threshold for result in results] + [1]) > 0).all()
    assert (np.diff([result.false_alarm_interval[1] for result in results[2:7]]) > 0).all()


def test_too_few_pairs_give_no_tail():
    assert [estimate_non_mated_tail([generate_isotropic(count, 0)]) for count in (1, 2, 20)] == [None] * 3


@pytest.mark.parametrize(("fpir", "gallery_size"), [(0, 10), (1, 10), (float("nan"), 10), ("0.01", 10), (0.01, 0)])
def test_invalid_target_is_rejected(fpir, gallery_size):
    with pytest.raises(FaceveilError, match=r"FPIR must be a fraction|gallery_size must be at least 1"):
        estimate_non_mated_tail([generate_isotropic(50, 0)]).compute_gallery_threshold(fpir, gallery_size)


@pytest.mark.parametrize("has_curve", [True, False])
def test_older_record_gives_interval_that_contains_exact_fpir(has_curve):
    fpirs = np.geomspace(10 / 800, 0.9, 24)
    thresholds = ISOTROPIC_SCORES.isf(1 - (1 - fpirs) ** (1 / 200))
    curve = SearchCurve(gallery_size=200, false_alarm_rates=fpirs, thresholds=thresholds) if has_curve else None
    tail = convert_to_tail(curve, {str(fmr): ISOTROPIC_SCORES.isf(fmr) for fmr in (0.01, 0.001, 0.0001)})
    for gallery_size in (1, 100, 800):
        result = tail.compute_gallery_threshold(0.01, gallery_size)
        assert result.false_alarm_interval[0] < compute_isotropic_fpir(result.threshold, gallery_size) < 0.012


@pytest.mark.parametrize("path", RELEASED_HEADS)
def test_released_head_has_threshold_for_any_gallery(path):
    head = Head.load(path)
    assert head.search_threshold(0.01, 1) == pytest.approx(head.threshold(0.01), abs=0.03)
    assert head.threshold(0.01) < head.search_threshold(0.01, 800) < head.search_threshold(0.001, 10**6) < 1


def test_head_without_thresholds_refuses_to_search():
    with pytest.raises(FaceveilError, match="no identification threshold"):
        Head.affine(np.eye(4), np.zeros(4)).search_threshold(0.01, 10)


def test_head_can_be_pickled_and_copied_after_use():
    head = Head.load(RELEASED_HEADS[0]).with_new_key()
    embeddings = np.random.default_rng(0).standard_normal((5, head.width))
    expected, _ = head.transform(embeddings), head.key_check
    for restored in (pickle.loads(pickle.dumps(head)), copy.deepcopy(head)):
        assert restored == head and (restored.transform(embeddings) == expected).all()


def test_threshold_for_averaged_templates_meets_fpir():
    def generate_samples(subject_count, sample_count, seed):
        """Return samples with isotropic noise, which averaging removes."""
        means = generate_heavy_tailed(subject_count, seed).embeddings.repeat(sample_count, axis=0)
        noise = l2_normalize(generate_isotropic(len(means), seed + 10).embeddings)
        return Templates(l2_normalize(means + noise), identity=np.arange(len(means)) // sample_count)

    store, probes = generate_samples(500, 3, 1), generate_samples(20_000, 1, 2)
    best_scores = (probes.embeddings @ aggregate_by_subject(store.embeddings, store.person).T).max(axis=1)
    single, averaged = (
        (
            best_scores >= estimate_non_mated_tail([store], None, count).compute_gallery_threshold(0.01, 500).threshold
        ).mean()
        for count in (1, 3)
    )
    assert 0.01 / 1.5 < averaged < 0.01 * 1.5 < single
