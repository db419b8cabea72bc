"""Each row is checked when it is protected, when its key is renewed, and when no head is known."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import beta

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.core.arrays import l2_normalize
from faceveil.methods.baselines.linear import fit_leace_eraser
from faceveil.methods.distribution_check import compute_random_share_bounds, find_foreign_rows, summarize_distribution
from tests.populations import apply_spectrum, generate_population

WIDTH = 128


def generate_templates(subject_count, backbone=98, width=WIDTH, **options):
    templates = generate_population(subject_count // 2, subject_count // 2, width=width, **options)
    return apply_spectrum(templates, seed=backbone)


def build_keyed_head(training, method="veil"):
    """Return a keyed head with the structure of `method`, without the cost of tuning it."""
    if method == "leace":
        head = Head.affine(*fit_leace_eraser([l2_normalize(training.embeddings)], training.attributes["gender"].codes))
    else:
        rank = training.width // 4 if method == "veil" else training.width
        head = Head.affine(np.random.default_rng(0).standard_normal((training.width, rank)), np.zeros(rank))
    subject_counts = {"female": training.person_count}
    head = head.pad_output(training.width).with_record(method=method, people=subject_counts)
    return head.with_record(summary=summarize_distribution(training)).with_new_key()


def replace_rows(embeddings, indices, others):
    mixed = l2_normalize(embeddings)
    mixed[indices] = l2_normalize(others[: len(indices)])
    return mixed


def write_csv(path, embeddings):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["embedding"], *([json.dumps(row.tolist())] for row in embeddings.astype(float))])
    return path


@pytest.fixture(scope="module")
def training():
    return generate_templates(200, mean=2)


@pytest.fixture(scope="module")
def valid():
    """Another population of the same backbone."""
    return generate_templates(200, mean=3, spread=1.5, subgroup=0.3, seed=1).embeddings


@pytest.fixture(scope="module")
def foreign():
    return generate_templates(200, backbone=1, seed=2).embeddings


@pytest.mark.parametrize("row_count", [1, 30, 294])
@pytest.mark.parametrize("kind", ["protected", "other backbone"])
def test_protect_names_a_minority_of_invalid_rows(training, valid, foreign, kind, row_count, cli, tmp_path):
    head = build_keyed_head(training)
    head.save(tmp_path / "head.onnx")
    others = head.transform(valid) if kind == "protected" else foreign
    table = write_csv(tmp_path / "mixed.csv", replace_rows(valid, 6 + 2 * np.arange(row_count), others))
    status, _, error = cli("protect", tmp_path / "head.onnx", table, "-o", tmp_path / "out.csv")
    assert status == 2
    assert ("1 template (row 7)" if row_count == 1 else f"{row_count} templates (rows 7, 9, 11,") in error
    assert not (tmp_path / "out.csv").exists()
    assert len(faceveil.protect(head, valid)) == len(valid)


def test_streamed_row_numbers_count_from_the_start_of_the_table(training, valid, foreign, tmp_path):
    mixed = replace_rows(np.tile(valid, (16, 1)), [9000], foreign)
    with pytest.raises(FaceveilError, match=r"\(row 9001\)"):
        faceveil.protect(build_keyed_head(training), mixed, tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())


def test_head_with_few_training_subjects_detects_invalid_rows(valid, foreign):
    head = build_keyed_head(generate_templates(20))
    with pytest.raises(FaceveilError, match=r"2 templates \(rows 2, 4\)"):
        faceveil.protect(head, replace_rows(valid[:9], [1, 3], head.transform(valid)))
    with pytest.raises(FaceveilError, match="60 templates"):
        faceveil.protect(head, replace_rows(valid, np.arange(60), foreign))


@pytest.mark.parametrize("width", [8, 16, 64])
@pytest.mark.parametrize("subject_count", [12, 40, 300])
def test_valid_rows_are_accepted_at_low_dimension_or_subject_count(width, subject_count):
    head = build_keyed_head(generate_templates(subject_count, width=width))
    valid = generate_templates(3000, width=width, mean=1, spread=1.5, seed=3).embeddings
    assert len(faceveil.protect(head, valid)) == len(valid)
    assert len(faceveil.protect(head, np.rint(l2_normalize(valid) * 127))) == len(valid)
    assert all(faceveil.protect(head, row).shape == (width,) for row in valid[:60])


@pytest.mark.parametrize("method", ["veil", "leace"])
def test_renewal_names_the_rows_under_another_key(training, valid, method):
    old = build_keyed_head(training, method)
    new, stored = old.with_new_key(), old.transform(valid)
    renewed = faceveil.protect(new, stored, moved_from=old).embeddings
    np.testing.assert_allclose(renewed, new.transform(valid), atol=1e-5)
    for others in (new.transform(valid), valid):
        with pytest.raises(FaceveilError, match=r"2 templates \(rows 5, 600\).*not under its key"):
            faceveil.protect(new, replace_rows(stored, [4, 599], others), moved_from=old)
    with pytest.raises(FaceveilError, match="600 templates"):
        faceveil.protect(new, stored, moved_from=old.with_new_key())


def test_renewal_from_a_key_that_cannot_be_checked_needs_a_record_or_an_assertion(training, valid):
    old = build_keyed_head(training, "random-projection")
    new, stored = old.with_new_key(), old.transform(valid)
    with pytest.raises(FaceveilError, match="--assume-key"):
        faceveil.protect(new, stored, moved_from=old)
    asserted = faceveil.protect(new, stored, moved_from=old, assume_key=True)
    for renewed in (asserted, faceveil.protect(new, old.protect(Templates(valid)), moved_from=old)):
        np.testing.assert_allclose(renewed.embeddings, new.transform(valid), atol=1e-5)
    with pytest.raises(FaceveilError, match=r"\(row 3\)"):
        faceveil.protect(new, replace_rows(stored, [2], valid), moved_from=old, assume_key=True)


def test_saving_a_head_replaces_a_key_only_with_force(training, tmp_path):
    first, second, path = build_keyed_head(training), build_keyed_head(training), tmp_path / "head.onnx"
    first.save(path)
    with pytest.raises(FaceveilError, match="force"):
        second.save(path)
    assert Head.load(path).record.key == first.record.key
    second.save(path, force=True)
    assert Head.load(path).record.key == second.record.key


@pytest.mark.parametrize("row_count", [3, 30, 180, 294])
def test_foreign_rows_are_found_without_a_head(valid, foreign, row_count):
    indices = np.arange(100, 100 + row_count)
    is_foreign = find_foreign_rows(replace_rows(valid, indices, foreign))
    np.testing.assert_array_equal(np.flatnonzero(is_foreign), indices)


def test_no_foreign_row_is_found_in_a_table_of_one_backbone(training, valid):
    tables = {
        "two populations": np.vstack([training.embeddings, valid]),
        "different covariances": generate_population(200, 200, spread=3).embeddings,
        "video frames": generate_templates(80, photos=12, noise=0.02).embeddings,
        "one repeated vector": replace_rows(valid, np.arange(350), np.tile(valid[0], (350, 1))),
        "narrow": generate_templates(400, width=8).embeddings,
        "int8": np.rint(l2_normalize(valid) * 250).astype(np.int8),
        "one row": valid[:1],
    }
    assert [name for name, table in tables.items() if find_foreign_rows(table).any()] == []


@pytest.mark.parametrize(("axis_count", "width"), [(4, 16), (16, 64), (32, 512)])
def test_share_bounds_are_conservative_and_close_to_the_beta_quantiles(axis_count, width):
    lower, upper = compute_random_share_bounds(axis_count, width, 1e-6)
    distribution = beta(axis_count / 2, (width - axis_count) / 2)
    assert 1e-8 < distribution.cdf(lower) < 1e-6
    assert 1e-8 < distribution.sf(upper) < 1e-6
