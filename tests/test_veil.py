"""veil: its leakage, its accuracy budget and its use of auxiliary data."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import faceveil
from faceveil import FaceveilError
from faceveil.attacks import moments
from faceveil.attacks.moments import compute_moments
from faceveil.core import arrays
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.head_fitting import compute_thresholds, fit_head
from faceveil.evaluation.stores import Store
from faceveil.evaluation.training_data import prepare_training_data
from faceveil.methods import validation
from faceveil.methods.distribution_check import summarize_distribution
from faceveil.methods.validation import HeldOutFolds
from faceveil.methods.veil import VeilOptions, adaptation, auxiliary
from faceveil.methods.veil.balancing import find_balanced_frame
from faceveil.methods.veil.fitting import NetworkFitter, Population
from faceveil.metrics.tradeoff import MIN_EER
from tests import oracles
from tests.conftest import SYNTHETIC_BACKBONE_PATH
from tests.populations import add_attribute, generate_population, is_female

PLANTED = {"mean": 1.5, "spread": 1.5}
AUXILIARY = generate_population(2000, 2000, 1, seed=9, **PLANTED)


def compute_oracle_leakage(values, people):
    return max(oracles.run_oracle_attackers(values, is_female(people), people.identity).values())


def tune_veil(store, *references, **settings):
    """As `fit`, without its measurements."""
    return fit_head("veil", VeilOptions(**settings), prepare_training_data(store, VeilOptions(**settings), references))


def build_untuned_head(store, dimension, auxiliary_data=None):
    return NetworkFitter(Population(store, auxiliary_data, ["gender"])).fit_network(dimension).build_head(512)


def measure_leakage(head, people, *others, attribute="gender"):
    head = head and head.without_key()
    attack = StoreAttack(Store.of(people, head), attribute)
    datasets = {str(index): Store.of(item, head) for index, item in enumerate(others)}
    return attack.run(attack.create_all_attackers(head, datasets, alone=False)).summarize_strongest().strongest


def test_veil_hides_mean_and_covariance_differences_within_budget(head):
    held_out = generate_population(250, 250, seed=1, **PLANTED)
    protected = head.without_key().transform(held_out.embeddings)
    assert head.output_width == 512
    assert compute_oracle_leakage(held_out.embeddings, held_out) > 0.88
    assert compute_oracle_leakage(protected, held_out) < 0.68
    before, after = (oracles.compute_eer(values, held_out.identity) for values in (held_out.embeddings, protected))
    assert after < 7 * max(before, MIN_EER)


def test_frame_is_orthonormal_and_balances_every_imbalance():
    random = np.random.default_rng(0)
    imbalances = [(item + item.T) / 25 for item in random.standard_normal((2, 80, 80))]
    frame = find_balanced_frame(imbalances, np.linspace(0, 1, 80), 16)
    np.testing.assert_allclose(frame.T @ frame, np.eye(16), atol=1e-4)
    for imbalance in imbalances:
        left, before = (
            item - np.trace(item) / 16 * np.eye(16) for item in (frame.T @ imbalance @ frame, imbalance[:16, :16])
        )
        assert np.linalg.norm(left) < np.linalg.norm(before) / 8


def test_training_subjects_leak_no_more_than_held_out_subjects(monkeypatch):
    store, held_out = generate_population(100, 200, 2, **PLANTED), generate_population(600, 600, 1, seed=1, **PLANTED)
    head = tune_veil(store, budget=12)
    fitted = measure_leakage(head, store)
    assert fitted < min(measure_leakage(head, held_out, store) + 0.03, measure_leakage(None, store))
    # Positive control: a head that cancels the store's whole sample contrast exposes its training subjects.
    monkeypatch.setattr(adaptation, "CUTOFFS", (0,))
    exact = build_untuned_head(store, head.record.strength["direct"] // 2 + 8)
    assert measure_leakage(exact, store) > fitted + 0.05


@pytest.mark.slow
def test_auxiliary_regression_leaks_less_than_blending_with_the_store(monkeypatch):
    store = generate_population(200, 200, 1, **PLANTED)

    def measure_head_leakage():
        return measure_leakage(build_untuned_head(store, 28, AUXILIARY), store, AUXILIARY)

    regressed_leakage = measure_head_leakage()

    def blend_contrasts(sample, basis, cutoffs):
        return [0.7 * basis.project(sample) + 0.3 * sample] * len(cutoffs)

    monkeypatch.setattr(adaptation, "estimate_contrasts", blend_contrasts)
    assert measure_head_leakage() > regressed_leakage + 0.08 > 0.58 > regressed_leakage - 0.1


@pytest.mark.slow
def test_auxiliary_data_reduces_leakage_of_a_small_unlabelled_store():
    store, held_out = generate_population(50, 50, 3, **PLANTED), generate_population(400, 400, 1, seed=1, **PLANTED)
    alone = tune_veil(store, budget=8)
    helped = faceveil.fit(replace(store, attributes={}), reference=AUXILIARY, budget=8)
    assert (helped.record.held_out.attributes["gender"].model_labelled, helped.record.reference_people) == (True, 4000)
    assert measure_leakage(helped, held_out, AUXILIARY) < measure_leakage(alone, held_out, AUXILIARY) - 0.05
    with pytest.raises(FaceveilError, match="--reference"):
        faceveil.fit(replace(store, attributes={}))


@pytest.mark.slow
def test_attribute_labelled_only_in_auxiliary_data_is_hidden():
    store, held_out, reference = (
        add_attribute(generate_population(n, n, photos, width=96, seed=seed, **PLANTED), count=3, shift=3, stretch=1.5)
        for n, photos, seed in ((100, 2, 0), (1000, 1, 1), (1500, 1, 2))
    )
    store = replace(store, attributes={"gender": store.gender})
    both, one = (tune_veil(store, reference, hide=hide, budget=15) for hide in ("gender,origin", "gender"))
    assert (
        measure_leakage(both, held_out, attribute="origin")
        < 0.41
        < 0.46
        < measure_leakage(one, held_out, attribute="origin")
    )
    assert measure_leakage(both, held_out) < 0.6


@pytest.mark.slow
def test_subpopulation_differences_are_hidden(monkeypatch):
    def generate_subjects(count, seed):
        made = generate_population(count, count, 1, width=40, noise=0, seed=seed)
        # Half of the women vary along some directions and half along others. Men are like their average.
        variance = (
            np.where(made.person % 2, 1, -1)[:, None] * is_female(made)[:, None] * np.repeat([1, -1, 0], [8, 8, 24])
        )
        return replace(made, embeddings=made.embeddings * np.sqrt(1 + 0.9 * variance) * np.linspace(1.5, 1, 40))

    store, held_out, others = generate_subjects(1000, 0), generate_subjects(400, 1), generate_subjects(2100, 2)

    def measure_head_leakage():
        return measure_leakage(build_untuned_head(store, 14, others), held_out, others)

    evened = measure_head_leakage()
    monkeypatch.setattr(auxiliary, "MIN_SUBPOPULATION_SUBJECT_COUNT", np.inf)
    assert evened < 0.6 < 0.68 < measure_head_leakage()


@pytest.mark.slow
def test_budget_accepts_an_fnmr_or_a_maximum_leakage(people):
    strict, loose = (tune_veil(people, fnmr=rate, fmr=0.01).record for rate in (0.02, 0.2))
    assert loose.strength["direct"] < strict.strength["direct"]
    assert 0.1 < loose.selection.fnmr_at_far["0.01"] < 0.21
    held_out = generate_population(300, 300, 1, seed=1, **PLANTED)
    private, accurate = (
        measure_leakage(tune_veil(people, max_leakage=ceiling), held_out, people) for ceiling in (0.65, 0.85)
    )
    assert private < 0.65 < accurate < 0.85
    with pytest.raises(FaceveilError, match="not both"):
        faceveil.fit(people, budget=2, fnmr=0.1)


def test_threshold_is_set_without_rebalancing_classes(monkeypatch):
    monkeypatch.setattr(validation, "MAX_COMPARED_SAMPLE_COUNT", 800)
    people = generate_population(200, 1800, 2, mean=3)
    threshold = compute_thresholds(HeldOutFolds([people], [people])).threshold_at_far["0.01"]
    non_mated = oracles.compute_all_pair_scores(people.embeddings[::2], people.identity[::2])[1]
    assert (non_mated >= threshold).mean() == pytest.approx(0.01, rel=0.2)


def test_stored_threshold_gives_its_fmr_on_held_out_subjects(head):
    held_out = generate_population(300, 500, mean=1.5, spread=1.5, seed=1)
    non_mated = oracles.compute_all_pair_scores(head.transform(held_out.embeddings), held_out.identity)[1]
    assert (non_mated >= head.record["held_out"]["threshold_at_far"]["0.001"]).mean() == pytest.approx(0.001, rel=0.35)


def test_larger_budget_keeps_fewer_components(people, head):
    assert tune_veil(people, budget=30).record["strength"]["direct"] < head.record["strength"]["direct"]


@pytest.mark.parametrize(("women", "width"), [(14, 64), (60, 16), (60, 600)])
def test_veil_handles_class_imbalance_and_other_dimensions(women, width):
    train, held_out = (
        generate_population(n, 200, width=width, noise=0.5, mean=3, seed=s) for n, s in ((women, 0), (100, 1))
    )
    head = tune_veil(train)
    assert oracles.compute_eer(head.transform(held_out.embeddings), held_out.identity) < 0.05
    assert (
        measure_leakage(head, held_out.select_first_samples(1))
        < measure_leakage(None, held_out.select_first_samples(1)) - 0.1
    )


def test_blockwise_moments_match_numpy(people, monkeypatch):
    monkeypatch.setattr(moments, "BLOCK_ROWS", 100)
    shuffled = people.select(np.random.default_rng(0).permutation(len(people)))
    result, values = (
        compute_moments(shuffled.embeddings, shuffled.person, is_female(shuffled), l2_normalize),
        l2_normalize(people.embeddings[is_female(people)]),
    )
    np.testing.assert_allclose(result.mean, values.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(result.covariance, np.cov(values.T, bias=True), atol=1e-6)


def test_duplicate_samples_give_no_within_subject_scatter(people):
    copies = people.select(np.repeat(np.arange(0, len(people), 3), 7))
    for item, varies in ((copies, False), (people, True)):
        assert (
            compute_moments(item.embeddings, item.person, is_female(item), l2_normalize, True).within is not None
        ) == varies


def test_disk_backed_arrays_give_the_same_templates(people, head, monkeypatch, tmp_path):
    people.save(tmp_path / "in.npz")
    faceveil.protect(head, tmp_path / "in.npz", tmp_path / "memory.h5")
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 64 * 4 * 512)
    faceveil.protect(head, tmp_path / "in.npz", tmp_path / "disk.h5")
    assert (tmp_path / "memory.h5").read_bytes() == (tmp_path / "disk.h5").read_bytes()


def test_fused_model_outputs_protected_templates(sample, tmp_path):
    plain = faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, float32=True)
    head = build_untuned_head(generate_population(30, 30, width=512), 16).with_new_key()
    head = head.with_record(backbone=plain.record.backbone)
    faceveil.fuse(head, SYNTHETIC_BACKBONE_PATH, tmp_path / "fused.onnx")
    assert len(onnxruntime.InferenceSession(tmp_path / "fused.onnx").get_outputs()) == 1
    fused = faceveil.embed(sample, tmp_path / "fused.onnx", float32=True)
    np.testing.assert_allclose(fused.embeddings, head.transform(plain.embeddings), atol=1e-4)
    with pytest.raises(FaceveilError, match="already protected"):
        faceveil.protect(head, fused)
    foreign_head = head.with_record(backbone=plain.record.backbone.copy_with(sha256="0" * 64))
    with pytest.raises(FaceveilError, match="Fit a head for them"):
        faceveil.fuse(foreign_head, SYNTHETIC_BACKBONE_PATH, tmp_path / "wrong.onnx")
    # A head that does not name its backbone knows it by its templates.
    turned = replace(plain, embeddings=plain.embeddings[:, ::-1])
    with pytest.raises(FaceveilError, match="unlike those"):
        faceveil.fuse(
            head.with_record(backbone=None, summary=summarize_distribution(turned)),
            SYNTHETIC_BACKBONE_PATH,
            tmp_path / "wrong.onnx",
        )
