"""A project's loss terms, and the comparison of methods over seeds."""

import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML
from scipy.stats import ttest_ind

from faceveil import FaceveilError, Head, methods
from faceveil.evaluation.audit import run_audit
from faceveil.evaluation.comparison import compare_methods
from faceveil.evaluation.differences import compare_fnmr, compare_sums, compute_differences
from faceveil.evaluation.store_audit import AuditOptions
from faceveil.io.files import read_json
from faceveil.methods import fit_candidates, parse_options
from faceveil.methods.custom_method import load_custom_method
from faceveil.metrics.significance import SubjectOutcomes
from faceveil.pipeline import get_seed_directories, load_params, load_results
from tests.conftest import ROOT
from tests.populations import generate_population
from tests.projects import edit_params, read_summary, run_script, update_params

TRAIN = generate_population(60, 60, 3, width=16, noise=0.5, mean=2)
FAST_OPTIONS = {"epochs": 3, "batch_size": 64}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "params.yaml", tmp_path)
    (tmp_path / "methods").mkdir()
    return tmp_path


def train_angular_head(**options):
    return list(fit_candidates("angular", TRAIN, parse_options("angular", FAST_OPTIONS | options)))[-1].head


@pytest.mark.slow
@pytest.mark.usefixtures("kernel_attackers_only")
def test_documented_loss_term_runs_with_three_seeds_and_a_weight_of_zero_equals_the_original(project, monkeypatch):
    monkeypatch.setattr("faceveil.evaluation.store_audit.compute_tsne_map", lambda *_: None)
    page = (ROOT / "docs/how-to/own-loss.md").read_text(encoding="utf-8")
    code, settings = (re.search(rf"(?s)```{language}\n(.*?)```", page)[1] for language in ("python", "yaml"))
    assert len((code + settings).splitlines()) <= 15
    (term_file := Path(re.search(r"Write `(.+?)`", page)[1])).write_text(code)
    settings = YAML().load(settings)
    variant = "angular-covariance"
    zero = {"method": "angular", "terms": {"covariance": 0}}
    options = {"angular": {}, variant: dict(settings["options"][variant]), "zero": zero}
    generate_population(90, 90, 2, width=16, noise=0.5, mean=2).save("t.npz")
    update_params(
        project,
        methods=(names := [*settings["methods"], "zero", "leace"]),
        seeds=settings["seeds"],
        options={name: values | FAST_OPTIONS for name, values in options.items()},
        attributes=["gender"],
        datasets={},
        templates={"t": {"file": "t.npz", "labels": "t.npz", "backbone": "x"}},
        backbones={"x": None},
        train_on=["t"],
    )
    run_script("templates", "t")
    run_script("unprotected", "x")
    for name in names:
        run_script("train", "x", name)
        run_script("evaluate", "x", name)
    run_script("report")

    metrics = {name: results["t"] for name, results in read_summary(project)["x"].items()}
    assert metrics["zero"] == metrics["angular"] != metrics[variant]
    files = ["t.onnx", "seed-1/t.onnx", "seed-2/t.onnx"]
    head_ids = {name: [Head.load(f"models/x/{name}/{file}").id for file in files] for name in options}
    assert head_ids["zero"] == head_ids["angular"]
    assert len({*head_ids["angular"], *head_ids[variant]}) == 6
    assert [file.name for file in Path("models/x/leace").iterdir()] == ["t.onnx"]
    evaluation = read_json(f"metrics/evaluations/x/{variant}.json")
    runs = [run[0] for run in (evaluation["results"], *evaluation["replicates"])]
    for name, values in {
        "eer": [run["verification"]["eer"] for run in runs],
        "eer_v": [run["protocol"]["eer"] for run in runs],
        "acc_g": [np.mean(list(run["leakage"]["paper_classifiers"].values())) for run in runs],
    }.items():
        actual = metrics[variant][name], metrics[variant][f"{name}_std"]
        assert actual == pytest.approx((np.mean(values), np.std(values, ddof=1)), abs=1e-4)
    before, after = metrics["unprotected"], metrics["leace"]
    expected_pic = (before["acc_g"] - after["acc_g"]) / (1 - before["acc_g"]) - (after["eer_v"] / before["eer_v"] - 1)
    assert after["pic_paper"] == pytest.approx(expected_pic, rel=0.02)

    (comparison,) = load_results(load_params(), Path("metrics/evaluations")).comparisons
    differences = {(test.measure, test.first, test.second): test for test in comparison.differences}
    assert (differences["leakage", "angular", "zero"].difference, differences["leakage", "angular", "zero"].p) == (0, 1)
    assert differences["fnmr", "angular", variant].difference == pytest.approx(
        metrics["angular"]["fnmr"] - metrics[variant]["fnmr"], abs=2e-4
    )
    assert differences["leakage", "unprotected", "leace"].real
    total, *terms = (
        np.array([point["loss"] for point in read_json(f"metrics/plots/training/x-{variant}-t{suffix}.json")["points"]])
        for suffix in ("", ".recognition", ".lp1", ".lp2", ".covariance")
    )
    assert total == pytest.approx(np.dot([1, 20, 1, 50], terms), abs=0.01)

    run_script("configure")
    configs = {name: read_json(f"data/methods/{name}.json") for name in names}
    shutil.rmtree("data/methods")
    term_file.write_text(code + "# changed\n")
    run_script("configure")
    assert [name for name in names if read_json(f"data/methods/{name}.json") != configs[name]] == [variant, "zero"]


@pytest.mark.slow
@pytest.mark.usefixtures("kernel_attackers_only")
def test_trained_heads_differ_from_other_seeds_in_at_most_a_tenth_of_comparisons_and_a_planted_difference_is_found():
    test_templates = generate_population(120, 120, 3, width=16, noise=0.5, mean=2, seed=1)
    heads = {f"seed {seed}": train_angular_head(seed=seed) for seed in range(21)}
    heads |= {f"planted {seed}": train_angular_head(seed=seed, learning_rate=1e-6) for seed in range(21, 24)}
    audits = run_audit(test_templates, heads, {}, AuditOptions())
    *groups, planted = (list(audits.protected.values())[start : start + 3] for start in range(0, len(heads), 3))
    null_tests = [compute_differences({"a": first, "b": second}) for first, second in combinations(groups, 2)]
    assert [len(tests) for tests in null_tests] == [2] * 21
    assert np.mean([any(test.real for test in tests) for tests in null_tests]) <= 0.1
    assert all(any(test.real for test in compute_differences({"a": group, "b": planted})) for group in groups)

    # The positive control: a test over subjects alone reports the differences between seeds as significant.
    outcomes = [[SubjectOutcomes.model_validate(group[0].answers)] for group in groups]
    subject_p_values = [compare_fnmr(first, second)[1] for first, second in combinations(outcomes, 2)]
    assert np.mean(np.less(subject_p_values, 0.05)) > 0.1

    single = compare_methods(audits.unprotected, {"a": groups[0][0], "b": planted[0]})
    assert single.needs_seeds == ["a", "b"]
    assert {(test.p, test.corrected_p, test.real) for test in single.differences} == {(None, None, False)}


@pytest.mark.parametrize("seed_counts", [(2, 1), (2, 2), (3, 1), (3, 3), (10, 10)])
@pytest.mark.parametrize("seed_std", [0, 0.1, 1])
def test_false_positive_rate_is_nominal_for_any_ratio_of_seed_and_subject_variance(seed_counts, seed_std):
    rng = np.random.default_rng(0)

    def simulate_method(seed_count):
        """A method with one seed is deterministic."""
        seed_effects = seed_std * rng.standard_normal((seed_count, 1)) + 0.3 * rng.standard_normal((seed_count, 100))
        return rng.standard_normal(100) + seed_effects * (seed_count > 1)

    assert np.mean([compare_sums(*map(simulate_method, seed_counts))[1] < 0.05 for _ in range(400)]) < 0.08


def test_p_value_equals_welchs_if_the_variance_over_subjects_is_negligible():
    first, second = np.array([5.0, 6, 8]), np.array([1.0, 2, 2.5, 3])
    actual = compare_sums(*(np.outer(values, np.full(10_000, 1e-4)) for values in (first, second)))
    assert actual == pytest.approx((first.mean() - second.mean(), ttest_ind(first, second, equal_var=False).pvalue))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "there is no file methods/term.py"),
        ("x = 1", "must define a function compute_loss"),
        ("def compute_loss(batch):\n    return batch.typo", "term.py, line 2: AttributeError"),
        ("def compute_loss(batch): return batch.features", r"scalar tensor, and returned a tensor of shape \(64, 16\)"),
        ("def compute_loss(batch): return batch.features.detach().sum()", "has no gradient"),
        ("def compute_loss(batch): return batch.features.log().sum()", "not finite: .*term"),
    ],
)
def test_invalid_loss_term_is_rejected_with_its_cause(project, code, message):
    if code:
        Path("methods/term.py").write_text(code)
    with pytest.raises(FaceveilError, match=message):
        train_angular_head(terms={"term": 1})


@pytest.mark.parametrize(
    ("parameter", "generator"), [("", "np.random"), (", seed", "np.random.default_rng(seed)")], ids=["global", "own"]
)
def test_variant_of_a_custom_method_has_its_own_settings_and_follows_the_seed(
    project, monkeypatch, parameter, generator
):
    # This removes the registration after the test.
    monkeypatch.setitem(methods.METHOD_REGISTRY, "mine.py", None)
    load_custom_method.cache_clear()
    code = f"import numpy as np\ndef fit(x, y, people, rank{parameter}): return {generator}.normal(size=(16, rank))\n"
    (file := Path("methods/mine.py")).write_text(code)
    update_params(project, own_methods={"mine": {"rank": 4}}, methods=["mine", "wide"], seeds=[3, 5])
    edit_params(project, lambda params: params["options"].update(wide={"method": "mine", "rank": 9}))
    params = load_params()

    def fit_head(name, seed):
        method, options = params.resolve_method(name, seed)
        return next(fit_candidates(method, TRAIN, options)).head

    assert [fit_head(name, 3).output_width for name in params.methods] == [4, 9]
    assert fit_head("wide", 3).id == fit_head("wide", 3).id != fit_head("wide", 5).id
    assert get_seed_directories(params, "wide", project) == {3: project, 5: project / "seed-5"}
    file.write_text(code + "DETERMINISTIC = True")
    load_custom_method.cache_clear()
    assert get_seed_directories(params, "wide", project) == {0: project}
    load_custom_method.cache_clear()
