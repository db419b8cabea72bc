"""A head's key, its training hashes and its check of the input distribution."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import kstest

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.core.arrays import l2_normalize
from faceveil.methods.keys import generate_key
from tests import oracles
from tests.conftest import ROOT, run_program
from tests.populations import apply_spectrum, generate_population

HELD_OUT = generate_population(100, 100, mean=1.5, spread=1.5, seed=1)


def test_two_keys_give_different_templates_and_equal_scores():
    templates = generate_population(40, 40, width=24, mean=2)
    first, second, unkeyed, again = (
        faceveil.fit(templates, key=key, allow_leakage=True) for key in (True, True, False, False)
    )
    values = [head.transform(templates.embeddings) for head in (first, second, unkeyed)]
    assert np.abs((values[0] * values[1]).sum(axis=1)).max() < 0.3
    for keyed_values in values[:2]:
        np.testing.assert_allclose(keyed_values @ keyed_values.T, values[2] @ values[2].T, atol=1e-5)
    assert (unkeyed.model, unkeyed.record.key, first.id) == (again.model, None, unkeyed.id)
    assert first.record.held_out == unkeyed.record.held_out
    assert None is not first.record.key != second.record.key


def test_keys_are_uniform_over_rotations():
    first_entries = [generate_key(2, 3)[0, 0] for _ in range(2000)]
    # On a sphere in three dimensions, each coordinate is uniform.
    assert kstest(first_entries, "uniform", (-1, 2)).pvalue > 1e-6


def test_templates_under_different_keys_are_unlinkable(head):
    templates = generate_population(1500, 1500, 2, mean=1.5, spread=1.5, seed=2)
    first = head.transform(templates.embeddings[::2])
    is_non_mated = np.tri(3000, k=-1, dtype=bool)

    def compute_linkability(other):
        scores = first @ other.transform(templates.embeddings[1::2]).T
        return oracles.compute_d_sys(scores.diagonal(), scores[is_non_mated])

    # One pair of keys gives anything from 0.01 to 0.06.
    assert np.mean([compute_linkability(head.with_new_key()) for _ in range(10)]) < 0.05
    assert compute_linkability(head) > 0.8


def test_separate_processes_generate_different_secrets():
    code = (
        "from faceveil.methods import keys; "
        "print(keys.generate_key(2, 3).ravel(), keys.generate_random_integers(1, 2), sep=';')"
    )
    first, second = (run_program("python", "-c", code).stdout.split(";") for _ in range(2))
    assert first[0] != second[0]
    assert first[1] != second[1]


@pytest.mark.parametrize("released", [False, True])
def test_rekeyed_templates_equal_freshly_protected_templates(head, released, cli, tmp_path):
    old = Head.load(ROOT / "tests" / "released" / "veil.onnx") if released else head
    values = HELD_OUT.embeddings[:, : old.width]
    old.save(tmp_path / "old.onnx")
    faceveil.protect(old, values, tmp_path / "old.h5")
    assert cli("rekey", tmp_path / "old.onnx", "-o", tmp_path / "new.onnx")[0] == 0
    arguments = ("protect", tmp_path / "new.onnx", tmp_path / "old.h5", "--from", tmp_path / "old.onnx")
    assert cli(*arguments, "-o", tmp_path / "new.h5")[0] == 0
    renewed, fresh = Templates.load(tmp_path / "new.h5"), faceveil.protect(tmp_path / "new.onnx", values)
    np.testing.assert_allclose(renewed.embeddings, fresh.embeddings, atol=1e-5)
    assert renewed.record == fresh.record
    assert np.abs((renewed.embeddings * old.transform(values)).sum(axis=1)).max() < 0.5
    assert (tmp_path / "new.onnx").stat().st_mode & 0o077 == 0


def test_renewal_rejects_templates_of_another_key_or_head(head):
    new, other_key = head.with_new_key(), head.with_new_key()
    for templates, old, message in (
        (other_key.protect(HELD_OUT), head, "were protected by"),
        (Templates(other_key.transform(HELD_OUT.embeddings)), head, "not under its key"),
        (head.protect(HELD_OUT), head.with_record(id="another"), "more than their key"),
    ):
        with pytest.raises(FaceveilError, match=message):
            new.renew(templates, old)


def test_known_plaintext_attack_needs_as_many_pairs_as_components(head):
    """The manual documents this limit of the key."""
    component_count = head.record.strength["direct"]
    unkeyed, stored = head.without_key().transform(HELD_OUT.embeddings[::3]), head.transform(HELD_OUT.embeddings[::3])
    for pair_count, lower, upper in ((component_count, 0.999, 1.001), (component_count // 4, 0, 0.7)):
        key = np.linalg.lstsq(unkeyed[:pair_count], stored[:pair_count])[0]
        assert lower < (l2_normalize(unkeyed[100:] @ key) * stored[100:]).sum(axis=1).mean() < upper


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.astype(np.float16),
        lambda x: l2_normalize(x).round(3),
        lambda x: np.rint(l2_normalize(x) * 300).astype(np.int16),
    ],
)
def test_training_hashes_match_rounded_copies_but_no_other_sample(people, head, copy):
    assert head.find_training_subjects(replace(people, embeddings=copy(people.embeddings))).mean() > 0.99
    other_samples = people.embeddings + 0.7 * np.random.default_rng(0).standard_normal(people.embeddings.shape)
    assert not head.find_training_subjects(replace(people, embeddings=other_samples)).any()
    assert not head.find_training_subjects(HELD_OUT).any()


def test_foreign_templates_without_a_record_are_rejected():
    def generate_templates(seed, **options):
        return apply_spectrum(generate_population(60, 60, width=128, **options), seed=seed)

    head = faceveil.fit(generate_templates(98, mean=2), width=128, allow_leakage=True)
    valid = generate_templates(98, mean=4, spread=2, subgroup=0.5, noise=2).embeddings
    assert len(faceveil.protect(head, valid)) == 360
    assert faceveil.protect(head, valid[0]).shape == (128,)
    for invalid, message in (
        (np.rint(valid * 8 + 128), "offset"),
        (generate_templates(1).embeddings, "other directions"),
        (generate_templates(1).embeddings[0], "other directions"),
        (head.transform(valid), "other directions"),
    ):
        with pytest.raises(FaceveilError, match=message):
            faceveil.protect(head, invalid)
