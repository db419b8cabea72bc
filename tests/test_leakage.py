"""The attackers, their cross-validation, and the intervals of their accuracy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal, norm

from faceveil.attacks.extrapolation import estimate_class_separation
from faceveil.attacks.features import FeatureExtractor
from faceveil.attacks.kernels import compute_centred_cosines, compute_whitened_cosines
from faceveil.attacks.outcomes import predict_classes
from faceveil.attacks.protocol import Attacker, AttackerCapability, LabelledFeatures, ThreatModel
from faceveil.attacks.stacking import KernelMeanEmbeddings
from faceveil.attacks.suites import (
    FIRST_ORDER_GAUSSIAN,
    create_fast_attackers,
    create_kernel_attacker,
    create_slow_attackers,
)
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.stores import Store
from faceveil.metrics.comparators import CosineComparator
from tests import oracles
from tests.populations import add_attribute, generate_population, is_female


def run_all_attackers(templates, attribute="gender", others=()):
    attack = StoreAttack(Store(templates), attribute)
    return attack.run(
        attack.create_all_attackers(None, {f"other{index}": Store(other) for index, other in enumerate(others)})
    )


def run_kernel_attackers(templates):
    attack = StoreAttack(Store(templates), "gender")
    return attack.run([create_kernel_attacker(attack.centred_cosines)])


def create_labelled_features(values, subject_ids, codes):
    return LabelledFeatures(FeatureExtractor(values, subject_ids)(values), subject_ids, codes, codes.max() + 1)


@pytest.mark.parametrize(
    ("signal", "min_accuracy"),
    [({"mean": 1.5}, 0.83), ({"spread": 1.6}, 0.8), ({"subgroup": 0.25}, 0.59), ({"length": 1.2}, 0.9)],
)
def test_leakage_is_detected_in_mean_covariance_subgroup_and_norm(signal, min_accuracy):
    accuracy = run_all_attackers(generate_population(400, 600, photos=1, **signal)).summarize_strongest()
    assert accuracy.strongest > min_accuracy
    assert accuracy.interval[0] > 0.5


@pytest.mark.parametrize(
    ("signal", "min_accuracy", "max_accuracy"),
    [({"shift": 4}, 0.42, 0.53), ({"stretch": 2}, 0.42, 0.53), ({}, 0.25, 0.3)],
)
def test_leakage_of_one_class_in_four_is_detected_in_mean_or_covariance(signal, min_accuracy, max_accuracy):
    """The Bayes accuracy is at most 0.5: a recall of 1 for that class, and 1/3 for each of the others."""
    outcomes = run_all_attackers(add_attribute(generate_population(400, 400, 2, width=32), **signal), "origin")
    assert outcomes.chance == 0.25
    assert min_accuracy <= outcomes.summarize_strongest().strongest < max_accuracy
    assert (outcomes.summarize_strongest().interval[0] > 0.25) == bool(signal)


def test_first_order_gaussian_best_approximates_weak_likelihood_ratio():
    """The classes differ slightly in each of a few high-variance and many low-variance components."""
    rng, wide, narrow = np.random.default_rng(0), 24, 200
    spread, codes = np.r_[np.ones(wide), np.full(narrow, 0.35)], np.arange(1800) % 2
    shift, excess = 0.03 * spread * rng.standard_normal(len(spread)), np.zeros((len(spread),) * 2)
    excess[:wide, :wide] = 0.02 * rng.standard_normal((wide, wide))
    second, first = (
        multivariate_normal(sign * shift, np.diag(spread**2) + sign * (excess + excess.T)) for sign in (1, -1)
    )
    values = np.where(codes[:, None], second.rvs(1800, rng), first.rvs(1800, rng)).astype(np.float32)
    dataset, exact = (
        create_labelled_features(values, np.arange(1800), codes),
        second.logpdf(values) - first.logpdf(values),
    )
    agreement = {
        name: np.corrcoef(scores[:, 1] - scores[:, 0], exact[1200:])[0, 1]
        for attacker in (
            *create_fast_attackers(dataset.features, compute_centred_cosines, compute_whitened_cosines),
            *create_slow_attackers(dataset.features, compute_centred_cosines, CosineComparator()),
        )
        for name, scores in attacker.fit(dataset[:1200])(dataset.features[1200:]).items()
    }
    assert agreement.pop("faint_gaussian") > max(0.7, *agreement.values())


def test_leakage_is_at_chance_for_identical_templates():
    templates = generate_population(20, 20, photos=2)
    assert run_all_attackers(
        replace(templates, embeddings=np.ones_like(templates.embeddings))
    ).summarize_strongest().strongest == pytest.approx(0.5)


def test_leakage_is_at_chance_for_random_labels():
    accuracy = run_all_attackers(
        generate_population(400, 600, photos=2), others=[generate_population(300, 300, 1, seed=1)]
    ).summarize_strongest()
    assert accuracy.strongest < 0.56
    assert accuracy.interval[0] == 0.5


def test_attackers_are_as_accurate_as_oracle_attackers():
    templates = generate_population(300, 400, 1, width=40, spread=1.5)
    oracle_accuracy = max(
        oracles.run_oracle_attackers(templates.embeddings, is_female(templates), templates.identity).values()
    )
    assert oracle_accuracy > 0.65
    assert run_all_attackers(templates).summarize_strongest().strongest > oracle_accuracy - 0.02


@pytest.mark.parametrize(
    ("signal", "min_accuracy", "max_accuracy"), [({"spread": 3}, 0.9, 1), ({"mean": 3}, 0.9, 1), ({}, 0.44, 0.56)]
)
def test_clustering_recovers_classes_under_rotation(signal, min_accuracy, max_accuracy):
    templates = generate_population(200, 400, 1, **signal)
    rotation = np.linalg.qr(np.random.default_rng(5).standard_normal((64, 64)))[0]
    outcomes = run_all_attackers(replace(templates, embeddings=templates.embeddings @ rotation)).select_threat_model(
        ThreatModel.STORE_ONLY
    )
    assert min_accuracy <= outcomes.compute_accuracy()["clustering"] <= max_accuracy


def test_duplicate_samples_do_not_inflate_leakage_or_narrow_interval():
    once = generate_population(150, 150, photos=1)
    repeated = once.select(np.repeat(np.arange(300), np.where(np.arange(300) % 30, 8, 200)))
    first, second = run_all_attackers(once).summarize_strongest(), run_all_attackers(repeated).summarize_strongest()
    assert second.strongest < 0.6
    assert second.interval[1] - second.strongest == pytest.approx(first.interval[1] - first.strongest, abs=0.015)


def test_duplicate_subjects_share_fold_despite_different_identities(monkeypatch):
    templates = generate_population(150, 150, photos=4, width=256, noise=0.5)
    renamed = replace(templates, identity=np.arange(len(templates)).astype(str))
    assert run_all_attackers(renamed).summarize_strongest().strongest < 0.6
    # Positive control: without merging, the attacker recognises its training subjects.
    monkeypatch.setattr(
        "faceveil.evaluation.attack.merge_duplicate_subjects", lambda _, subject_ids: (subject_ids, False)
    )
    assert run_kernel_attackers(renamed).summarize_strongest().strongest > 0.9


def test_calibration_corrects_inverted_scores():
    codes, subject_ids = np.arange(300) % 3, np.arange(300)
    inverted = -np.eye(3)[codes] + 0.1 * np.random.default_rng(0).standard_normal((300, 3))
    assert (
        predict_classes({"contrary": inverted}, subject_ids, codes, subject_ids // 100)["contrary"] == codes
    ).mean() > 0.98


@pytest.mark.parametrize("shift", [0, 1])
def test_leakage_interval_covers_bayes_accuracy(shift):
    samples = (generate_population(120, 180, 1, width=8, noise=0, seed=seed, mean=shift) for seed in range(40))
    assert (
        sum(
            low <= norm.cdf(shift) <= high
            for low, high in (run_kernel_attackers(sample).summarize_strongest().interval for sample in samples)
        )
        >= 36
    )


def test_pooling_auxiliary_data_never_weakens_attacker():
    templates, auxiliary = (
        generate_population(count, count, 1, width=48, spread=1.25, seed=seed) for count, seed in ((900, 1), (600, 2))
    )
    misleading = replace(auxiliary, gender=np.random.default_rng(0).permutation(auxiliary.gender))
    alone, pooled, misled = (
        run_all_attackers(templates, others=others).compute_accuracy() for others in ([], [auxiliary], [misleading])
    )
    separate = max(value for name, value in pooled.items() if not name.startswith("pooled"))
    assert max(pooled["pooled"], pooled["pooled_gaussian"]) > separate > 0.6
    assert misled["pooled"] > alone["mean_embedding"] - 0.02
    assert alone.items() <= misled.items()


def test_attacker_gets_unprotected_templates_only_with_head_and_never_test_rows():
    templates, seen = generate_population(30, 30, 2), []

    def fit_scorer(training):
        def score_probes(probes):
            assert not {row.tobytes() for row in probes.stored} & {row.tobytes() for row in training.features.stored}
            return {"spy": np.zeros((len(probes), 2))}

        seen.append(training.unprotected)
        return score_probes

    attack = StoreAttack(
        Store(replace(templates, embeddings=templates.embeddings[:, :32]), templates.embeddings), "gender"
    )
    assert (
        attack.run([Attacker(fit_scorer, AttackerCapability.LABELS | AttackerCapability.HEAD)]).threats["spy"]
        == ThreatModel.WITH_HEAD
    )
    assert [array.shape for array in seen] == [(80, 64)] * 3
    assert attack.run([Attacker(fit_scorer)]).threats["spy"] == ThreatModel.KNOWN_PEOPLE
    assert seen[3:] == [None] * 3


def test_closed_form_leave_one_out_matches_refitting():
    rng, subject_ids = np.random.default_rng(0), np.repeat(np.arange(12), [1, 2, 3] * 4)
    values, codes = l2_normalize(rng.standard_normal((24, 5), np.float32)) * 5**0.5, np.arange(24) // 2 % 3
    embeddings = KernelMeanEmbeddings(values, subject_ids, codes, 3)
    for row in range(24):
        others = subject_ids != subject_ids[row]
        refitted = KernelMeanEmbeddings(values[others], subject_ids[others], codes[others], 3)
        np.testing.assert_allclose(
            embeddings.compute_left_out_scores()[row], refitted.compute_scores(values[[row]])[0], atol=1e-4
        )


def generate_gaussian_classes(seed, subject_count, samples_per_subject, shift, stretch, dimension=24):
    """Return the values, subjects and classes of two Gaussian classes, and the Bayes classifier's predictions."""
    rng, codes = np.random.default_rng(seed), np.repeat(np.arange(subject_count) % 2, samples_per_subject)
    scales = np.where((np.arange(dimension) % 2)[None] == np.arange(2)[:, None], stretch, 1 / stretch)
    means = np.outer([-0.5, 0.5], np.eye(dimension)[0] * shift)
    noise = np.repeat(
        rng.standard_normal((subject_count, dimension)), samples_per_subject, axis=0
    ) + rng.standard_normal((len(codes), dimension))
    values = means[codes] + scales[codes] * noise / 2**0.5
    densities = [norm.logpdf(values, means[code], scales[code]).sum(axis=1) for code in (0, 1)]
    return (
        values.astype(np.float32),
        np.repeat(np.arange(subject_count), samples_per_subject),
        codes,
        densities[1] > densities[0],
    )


@pytest.mark.parametrize(
    ("shift", "stretch", "samples_per_subject"), [(0, 1, 1), (0, 1, 3), (0.7, 1, 1), (0, 1.03, 3), (0.4, 1.04, 1)]
)
def test_extrapolation_interval_covers_bayes_accuracy(shift, stretch, samples_per_subject):
    *_, codes, best = generate_gaussian_classes(999, 100_000, 1, shift, stretch)
    expected = 0.5 if (shift, stretch) == (0, 1) else (best == codes).mean()
    result = [
        estimate_class_separation(*generate_gaussian_classes(seed, 1000, samples_per_subject, shift, stretch)[:3], 2)
        for seed in range(60)
    ]
    assert sum(low <= expected <= high for low, high in (estimate.compute_interval() for estimate in result)) >= 54
    assert np.median([estimate.compute_accuracy() for estimate in result]) == pytest.approx(expected, abs=0.025)
    assert max(high - low for low, high in (estimate.compute_interval() for estimate in result)) < 0.16


def test_extrapolation_predicts_accuracy_at_given_training_size():
    values, subject_ids, codes, _ = generate_gaussian_classes(0, 24_000, 1, 0, 1.03, dimension=48)
    dataset = create_labelled_features(values, subject_ids, codes)
    scores = FIRST_ORDER_GAUSSIAN.fit(dataset[:2000])(dataset.features[2000:])["faint_gaussian"]
    separation = estimate_class_separation(values[:8000], subject_ids[:8000], codes[:8000], 2)
    assert separation.compute_accuracy(np.array([1000, 1000])) == pytest.approx(
        (scores.argmax(axis=1) == codes[2000:]).mean(), abs=0.015
    )
    assert separation.compute_accuracy() > separation.compute_accuracy(np.array([1000, 1000])) + 0.05


def test_extrapolation_matches_bayes_accuracy_for_four_classes():
    templates = add_attribute(generate_population(2000, 2000, 1, width=24, noise=0), shift=1)
    result = estimate_class_separation(templates.embeddings, templates.person, templates.attributes["origin"].codes, 4)
    # Only the first class is separable. The other three are at the chance level among themselves.
    thresholds = np.linspace(-2, 3, 501)
    expected = (norm.sf(thresholds - 1) + norm.cdf(thresholds)).max() / 4
    assert result.compute_accuracy() == pytest.approx(expected, abs=0.025)
    assert result.compute_interval()[0] <= expected <= result.compute_interval()[1]


def test_mixture_attacker_detects_leakage_within_subpopulations():
    def generate_subjects(count, seed):
        population = generate_population(count, count, 1, width=32, noise=0, seed=seed)
        values, group = population.embeddings.copy(), population.person % 2 == 0
        values[group, 16:24] *= 3
        values[~group, 24:] *= 3
        # The class with the larger variance in one subpopulation has the smaller variance in the other.
        values[:, :4] *= np.where(group == is_female(population), 1.6, 0.6)[:, None]
        values[:, 4:8] *= np.where(group == is_female(population), 0.6, 1.6)[:, None]
        return replace(population, embeddings=values)

    attack = StoreAttack(Store(generate_subjects(150, 0)), "gender")
    accuracy = attack.run(
        attack.create_all_attackers(None, {"other": Store(generate_subjects(2100, 1))}, alone=False)
    ).compute_accuracy()
    assert min(accuracy["pooled_mixture"], accuracy["mixture"]) > 0.8
    assert max(accuracy["pooled"], accuracy["pooled_gaussian"]) < 0.6
    # Datasets that are each too small for a mixture are pooled.
    halves = {str(seed): Store(generate_subjects(1050, seed)) for seed in (1, 2)}
    assert attack.run(attack.create_all_attackers(None, halves, alone=False)).compute_accuracy()["pooled_mixture"] > 0.8
