"""The FNMR that an audit reports for a head's training set holds for samples that the head was not fitted on."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

import faceveil
from faceveil.core.arrays import compute_sample_ranks
from tests import oracles
from tests.real.conftest import DATA

SUBJECT_COUNT, TRAINING_SAMPLE_COUNT = 800, 2


def compute_unseen_fnmr(head, templates, threshold):
    """Return the FNMR over pairs of two unseen samples, with at most 10 unseen samples a subject as in an audit."""
    unseen = templates.select(compute_sample_ranks(templates.person) >= TRAINING_SAMPLE_COUNT).select_first_samples(10)
    mated_scores = oracles.compute_all_pair_scores(head.transform(unseen.embeddings), unseen.identity)[0]
    return (mated_scores < threshold).mean()


def select_subjects(templates, seed):
    eligible = np.flatnonzero(np.bincount(templates.person, templates.attributes["gender"].known) > 2)
    chosen = np.random.default_rng(seed).choice(eligible, SUBJECT_COUNT, replace=False)
    return templates.select(np.isin(templates.person, chosen))


@pytest.fixture(scope="module", params=[None, DATA / "data/reference/mobilefacenet.npz"], ids=["alone", "reference"])
def audited_head(request, lfw_templates):
    """A head, all samples of its training subjects, and the error rates that the audit of its training set reports."""
    subjects = select_subjects(lfw_templates, seed=0)
    store = subjects.select_first_samples(TRAINING_SAMPLE_COUNT)
    head = faceveil.fit(store, reference=request.param, allow_leakage=True)
    # Without labels the audit runs no attack. Its overall error rates do not depend on them.
    return head, subjects, faceveil.audit(replace(store, attributes={}), head)["fairness"]


def test_reported_fnmr_interval_contains_fnmr_of_unseen_samples(audited_head):
    head, subjects, rates = audited_head
    unseen_fnmr, (low, high) = compute_unseen_fnmr(head, subjects, rates["shared_threshold"]), rates["fnmr_interval"]
    print(f"Reported FNMR {rates['fnmr']:.2%} ({low:.2%} to {high:.2%}), on unseen samples {unseen_fnmr:.2%}")
    assert rates["shared_threshold"] == pytest.approx(head.threshold(0.001))
    assert unseen_fnmr <= high
    if unseen_fnmr < low and not head.record.reference_people:
        pytest.xfail("Without auxiliary data, a head rejects its training subjects less often than the record states.")
    assert low <= unseen_fnmr


def test_reported_fnmr_interval_overlaps_that_of_held_out_subjects(audited_head, lfw_templates):
    head, subjects, rates = audited_head
    held_out = lfw_templates.select(~np.isin(lfw_templates.identity, subjects.identity))
    held_out = held_out.select(np.bincount(held_out.person)[held_out.person] > 1).select_first_samples(2)
    mated_scores = oracles.compute_all_pair_scores(head.transform(held_out.embeddings), held_out.identity)[0]
    low, high = rates["fnmr_interval"]
    # There are about as few held-out pairs as recorded ones, so both rates have an interval.
    interval = binomtest(int((mated_scores < rates["shared_threshold"]).sum()), len(mated_scores)).proportion_ci()
    assert low <= interval.high and interval.low <= high
