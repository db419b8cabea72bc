"""A method in a user's file: its heads and its comparator. tests/test_pipeline.py runs one in a project."""

import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Head, methods
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.identification import search_gallery
from faceveil.evaluation.verification import compare_subjects
from faceveil.methods import fit_candidates
from faceveil.methods.custom_method import load_custom_method
from faceveil.methods.options import CustomMethodOptions
from faceveil.metrics.verification import compute_eer_and_threshold
from tests.conftest import ROOT
from tests.populations import generate_population, is_female

TEMPLATES = generate_population(20, 20, 3, width=16, noise=1.2, mean=1)
IDENTITY_FIT = "import numpy as np\ndef fit(embeddings, labels, people): return np.eye(16)\n"
# Far from the cosine, in its order of pairs and in its range.
SCORE_PAIRS = "def score_pairs(a, b): return 100 * np.abs(a - b)[:, :5].sum(axis=1)\n"
SCORE_MATRIX = "def score_matrix(a, b): return 100 * np.abs(a[:, None] - b)[..., :5].sum(axis=2)\n"
SCORE_RANGE = "SCORE_RANGE = (1000, 0)\n"


@pytest.fixture
def fit_heads(tmp_path, monkeypatch):
    # This removes the registration after the test.
    monkeypatch.setitem(methods.METHOD_REGISTRY, "mine.py", None)

    def fit_source(code, **settings):
        (file := tmp_path / "mine.py").write_text(textwrap.dedent(code))
        return [
            candidate.head
            for candidate in fit_candidates(file.name, TEMPLATES, CustomMethodOptions(file=file, settings=settings))
        ]

    return fit_source


def test_documented_example_is_short_and_equalizes_class_means(fit_heads):
    example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/how-to/own-method.md").read_text(encoding="utf-8"))[
        0
    ]
    assert len(example.splitlines()) < 30

    def compute_mean_distance(values):
        return np.linalg.norm(values[is_female(TEMPLATES)].mean(axis=0) - values[~is_female(TEMPLATES)].mean(axis=0))

    heads = fit_heads(example, most=4)
    assert [head.output_width for head in heads] == [15, 12]
    assert all(
        compute_mean_distance(head.transform(TEMPLATES.embeddings))
        < compute_mean_distance(l2_normalize(TEMPLATES.embeddings)) / 5
        for head in heads
    )


def test_matrices_and_onnx_bytes_give_the_same_head(fit_heads):
    """Exporting a torch module takes seconds, so test_whole_runs.py has that."""
    heads = fit_heads("""
        import numpy as np
        from faceveil.io.onnx_models import build_model

        def fit(embeddings, labels, people):
            matrix, offset = embeddings[:6].T, np.linspace(0, 1, 6)
            text = "g (float[N,16] x) => (float[N,6] y) { y = Gemm(x, matrix, offset) }"
            model = build_model(text, {"matrix": matrix, "offset": offset})
            return {"numpy": (matrix, offset), "onnx": model}
    """)
    first, second = (l2_normalize(head.transform(TEMPLATES.embeddings)) for head in heads)
    assert first == pytest.approx(second, abs=1e-5)


@pytest.mark.parametrize("functions", [SCORE_PAIRS, SCORE_MATRIX, SCORE_PAIRS + SCORE_MATRIX])
@pytest.mark.parametrize("slow", [False, True])
def test_custom_comparator_computes_every_score(fit_heads, functions, slow):
    (head,) = fit_heads(IDENTITY_FIT + SCORE_RANGE + functions + f"SLOW = {slow}\n")
    protected = head.protect(TEMPLATES)
    values, is_mated = protected.embeddings, np.equal.outer(TEMPLATES.person, TEMPLATES.person)
    expected, upper = 1 - np.abs(values[:, None] - values)[..., :5].sum(axis=2) / 5, np.triu(np.ones_like(is_mated), 1)
    scores = compare_subjects(protected)[1].scores
    assert scores.genuine == pytest.approx(np.sort(expected[upper & is_mated]), abs=1e-6)
    assert scores.impostor == pytest.approx(np.sort(expected[upper & ~is_mated]), abs=1e-6)
    assert compute_eer_and_threshold(scores)[0] < 0.4
    assert search_gallery(protected).max_non_mated_scores == pytest.approx(
        np.where(is_mated, -1, expected)[:, ::3].max(axis=1), abs=1e-6
    )
    assert (head.comparator.find_best_matches(values[:9], values[9:], 1)[:, 0] == expected[:9, 9:].argmax(axis=1)).all()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", "must define a function fit"),
        ("def fit(:", "mine.py: SyntaxError"),
        ("def fit(embeddings, labels, people):\n    return 1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("def fit(embeddings): pass", "TypeError: fit.. takes 1"),
        ("def fit(*_): pass", "of type NoneType, and must be a D×E matrix"),
        ("def fit(*_): return {}", "no strength"),
        ("def fit(*_): return b'junk'", "is not a head"),
        (IDENTITY_FIT.replace("16", "8"), "must have 16 rows"),
        (IDENTITY_FIT.replace("np.eye(16)", "np.eye(16) * np.nan"), "NaN"),
        (IDENTITY_FIT + SCORE_PAIRS, "not between -1 and 1. Set SCORE_RANGE"),
        (IDENTITY_FIT + SCORE_PAIRS + "SCORE_RANGE = (0, 1000)", "For a distance"),
        (IDENTITY_FIT + SCORE_PAIRS + "SCORE_RANGE = 3", "two finite numbers"),
        (IDENTITY_FIT + SCORE_RANGE, "defines neither"),
        (IDENTITY_FIT + SCORE_RANGE + SCORE_PAIRS + SCORE_MATRIX.replace(":5", ":4"), "be the same by"),
        (IDENTITY_FIT + "def score_pairs(a, b): return a @ b.T", "must return numbers of shape"),
        (IDENTITY_FIT + "def score_pairs(a, b): return np.full(len(a), np.nan)", "returned nan"),
    ],
)
def test_invalid_method_file_is_rejected_with_its_cause(fit_heads, code, message):
    with pytest.raises(FaceveilError, match=message):
        fit_heads(code)


def test_loading_a_head_or_templates_never_runs_the_method_file(fit_heads, tmp_path, monkeypatch):
    (head,) = fit_heads(IDENTITY_FIT + SCORE_RANGE + SCORE_PAIRS)
    monkeypatch.chdir(tmp_path)
    head.save("head.onnx"), Head.load("head.onnx").protect(TEMPLATES).save("protected.npz")
    del methods.METHOD_REGISTRY["mine.py"]
    load_custom_method.cache_clear()
    Path("mine.py").write_text("open('ran', 'w')")
    for arguments in ({"templates": TEMPLATES, "head": "head.onnx"}, {"templates": "protected.npz"}):
        with pytest.raises(FaceveilError, match=r"compared by a function in mine\.py"):
            faceveil.audit(**arguments)
    assert not Path("ran").exists()
