"""The multi-template attack, irreversibility and unlinkability, each with a positive control and an oracle."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.linear_model import LinearRegression
from sklearn.metrics.pairwise import cosine_similarity

from faceveil import Head
from faceveil.attacks.grouping import group_by_score
from faceveil.evaluation.attribute_preprocessing import HELD_OUT_COHORT, AttributeAuditData
from faceveil.evaluation.irreversibility import evaluate_irreversibility
from faceveil.evaluation.leakage import evaluate_leakage
from faceveil.evaluation.stores import Store
from faceveil.evaluation.unlinkability import compute_d_sys, evaluate_unlinkability
from faceveil.evaluation.verdicts import compute_upper_bound
from tests import oracles
from tests.populations import generate_population, is_female


def create_projection_head(input_dimension, output_dimension):
    head = Head.affine(np.eye(input_dimension, output_dimension, dtype=np.float32), np.zeros(output_dimension, "f"))
    return head.with_record(method="leace").with_new_key()


def measure_leakage(templates):
    return evaluate_leakage(AttributeAuditData("gender", {HELD_OUT_COHORT: Store(templates)}))[0]


def generate_store_with_noisy_gender(shift):
    """Return five samples a subject, whose last component is ±`shift` by gender plus independent standard noise."""
    templates = generate_population(150, 150, 5, 48, noise=0.3)
    signal = np.where(is_female(templates), shift, -shift) + np.random.default_rng(1).standard_normal(len(templates))
    return replace(templates, embeddings=np.c_[templates.embeddings, signal])


def test_grouping_by_score_recovers_the_identities_within_each_fold():
    templates = generate_population(100, 100, 3, 128, noise=0.4)
    folds = templates.person % 3
    groups = group_by_score(templates.embeddings, folds, 500).toarray()
    is_mated = templates.person[:500, None] == templates.person
    assert groups[is_mated].all()
    assert (groups[~is_mated] > 0).sum() < 0.5 * 500
    assert not groups[folds[:500, None] != folds].any()
    np.testing.assert_allclose(groups.sum(axis=1), 1, atol=1e-6)


@pytest.mark.usefixtures("kernel_attackers_only")
def test_multi_template_attack_matches_grouping_by_identity_and_decides_the_gate():
    leakage = measure_leakage(generate_store_with_noisy_gender(0.8))
    attack = leakage.multi_template
    # These are the Bayes accuracies for one template and for five.
    assert attack.single_template < norm.cdf(0.8) < attack.strongest < norm.cdf(0.8 * np.sqrt(5))
    grouped_by_identity = leakage.averaged[-1]
    assert grouped_by_identity.templates == 5
    assert attack.strongest == pytest.approx(grouped_by_identity.strongest, abs=0.04)
    assert leakage.worst == attack.strongest
    assert compute_upper_bound(leakage) == pytest.approx(attack.interval[1])


@pytest.mark.usefixtures("kernel_attackers_only")
def test_multi_template_attack_is_at_chance_without_a_signal_and_absent_without_second_samples():
    templates = generate_store_with_noisy_gender(0)
    assert measure_leakage(templates).multi_template.interval[0] == 0.5
    assert measure_leakage(templates.select_first_samples(1)).multi_template is None


@pytest.mark.parametrize(("dimension", "low", "high"), [(10, 0.3, 0.8), (48, 0.99, 1)])
def test_reconstruction_rate_matches_a_least_squares_oracle(dimension, low, high):
    templates, auxiliary = generate_population(150, 150, 2), generate_population(400, 400, 1, seed=1)
    head = create_projection_head(64, dimension)
    store, auxiliary_store = (Store.of(dataset, head.without_key()) for dataset in (templates, auxiliary))
    result = evaluate_irreversibility(head, store, [auxiliary_store])
    first, second = templates.embeddings[::2], templates.embeddings[1::2]
    model = LinearRegression().fit(head.transform(auxiliary.embeddings), auxiliary.embeddings)
    reconstructions = model.predict(head.transform(first))
    threshold = np.quantile(cosine_similarity(first)[~np.eye(300, dtype=bool)], 0.999)
    expected = [
        (cosine_similarity(reconstructions, samples).diagonal() >= threshold).mean() for samples in (first, second)
    ]
    assert [result.with_key.accepted, result.with_key.accepted_by_other_sample] == pytest.approx(expected, abs=0.04)
    assert low <= result.with_key.accepted <= high
    assert result.without_key.accepted < 0.02
    assert (result.control, result.fmr, result.people, result.attacker_people) == (1, 0.001, 300, 800)


def generate_anisotropic_population(subject_count, seed):
    """Return templates whose principal axes have distinct variances and skewed coordinates."""
    templates = generate_population(subject_count, 0, 2, 24, seed=seed)
    rng = np.random.default_rng(seed)
    values = rng.exponential(size=(subject_count, 24))[templates.person] - 1 + 0.2 * templates.embeddings
    return replace(templates, embeddings=values * 0.88 ** np.arange(24))


def test_attacks_without_the_key_succeed_if_the_principal_axes_are_identifiable():
    head = create_projection_head(24, 24)
    store, auxiliary = (Store.of(generate_anisotropic_population(500, seed), head.without_key()) for seed in (0, 1))
    assert evaluate_irreversibility(head, store, [auxiliary]).without_key.accepted > 20 * 0.001
    result = evaluate_unlinkability(head, store.templates)
    assert result.structure.linked > 0.8 * result.same_key.linked > 0.6
    assert result.d_sys == result.structure.d_sys > 0.8
    assert result.direct.linked < 0.02


def test_stores_of_unrelated_samples_are_unlinkable_and_the_result_is_reproducible():
    head = create_projection_head(64, 32)
    store = Store.of(generate_population(200, 200, 2, noise=100), head.without_key())
    result = evaluate_unlinkability(head, store.templates)
    assert result.d_sys < result.floor + 0.05 < 0.12
    assert result.structure.linked < 0.02
    assert result == evaluate_unlinkability(head.with_new_key(), store.templates)


@pytest.mark.parametrize("separation", [0, 0.5, 2, 8])
def test_d_sys_matches_the_integral_for_two_normal_distributions(separation):
    rng, scores = np.random.default_rng(0), np.linspace(-10, 20, 30_001)
    mated, non_mated = rng.normal(separation, size=1000), rng.normal(size=50_000)
    local_measure = np.maximum(0, np.tanh((separation * scores - separation**2 / 2) / 2))
    expected = np.trapezoid(local_measure * norm.pdf(scores, separation), scores)
    assert compute_d_sys(mated, non_mated) == pytest.approx(expected, abs=0.04)
    assert compute_d_sys(mated, non_mated) == pytest.approx(oracles.compute_d_sys(mated, non_mated), abs=0.05)
