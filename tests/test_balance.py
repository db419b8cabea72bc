"""The gender-balance study: its subsets, its intervals and its DVC pipeline."""

import csv
import json
import shutil

import numpy as np
import pytest
from ruamel.yaml import YAML

import faceveil
from faceveil import FaceveilError
from faceveil.balance.params import Overrides, load_balance_params
from faceveil.balance.results import Estimate
from faceveil.balance.subsets import MALE_FRACTIONS, sample_subsets
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from tests.conftest import ROOT, run_program


@pytest.mark.parametrize("seed", range(25))
def test_subsets_have_equal_totals(seed):
    rng = np.random.default_rng(seed)
    gender = np.repeat(["female", "male", ""], rng.integers([8, 8, 0], 90))
    subject = rng.permutation(np.repeat(np.arange(len(gender)), rng.geometric([1, 0.5, 0.1][seed % 3], len(gender))))
    subsets = sample_subsets(subject, gender, seed, control={"female": 5, "male": 7})

    def count_subjects_and_samples(name, *genders):
        members = subject[subsets[name]][np.isin(gender[subject[subsets[name]]], genders)]
        return len(set(members)), len(members)

    minority_count = min((gender == "female").sum(), (gender == "male").sum())
    assert len(subsets["Full"]) == len(subject)
    assert (
        count_subjects_and_samples("Balanced", "female")
        == count_subjects_and_samples("Balanced", "male")
        == (minority_count, len(subsets["F100"]))
    )
    assert (count_subjects_and_samples("Small", "female")[0], count_subjects_and_samples("Small", "male")[0]) == (5, 7)
    for name, male_fraction in MALE_FRACTIONS.items():
        assert len(set(subsets[name])) == len(subsets[name])
        assert (
            np.abs(
                np.subtract(
                    count_subjects_and_samples(name, "female", "male"), count_subjects_and_samples("Balanced", "male")
                )
            ).max()
            <= 1
        )
        assert abs(count_subjects_and_samples(name, "male")[0] - male_fraction * minority_count) < 1
        assert count_subjects_and_samples(name, "") == (0, 0)
    assert (sample_subsets(subject, gender, seed)["M50F50"] == subsets["M50F50"]).all()


def test_too_few_subjects_error_reports_counts():
    with pytest.raises(FaceveilError, match="need 8 subjects of each gender, and there are 3 women and 20 men"):
        sample_subsets(np.arange(23), np.repeat(["female", "male"], [3, 20]), 0)


def test_difference_is_significant_only_beyond_seed_and_bootstrap_variance():
    def create_estimate(seed_values, bootstrap_std):
        return Estimate(np.array(seed_values)[:, None] + np.r_[0, np.tile([-bootstrap_std, bootstrap_std], 50)])

    assert create_estimate([0.1, 0.11, 0.09], 0.01).half_width == pytest.approx(
        np.hypot(0.0196, 4.303 * 0.01 / 3**0.5), rel=1e-3
    )
    assert create_estimate([0.1, 0.11, 0.09], 0.01).verdict == "real"
    assert create_estimate([0.1, 0.11, 0.09], 0.06).verdict == "within noise"
    assert create_estimate([0.1, 0.2, 0.0], 0.01).verdict == "within noise"
    assert create_estimate([0.1, np.nan, np.nan], 0.01).verdict == "needs 3 seeds"


@pytest.mark.parametrize(("overrides", "expected_steps"), [({}, 600), ({"steps": 10}, 20)])
def test_small_subset_has_the_schedule_of_full(overrides, expected_steps):
    params = load_balance_params(ROOT / "studies/balance/params.yaml")
    params = params.model_copy(update={"overrides": Overrides(**overrides)})
    full, small, ratio = (params.create_recipe("drawn", "softmax", name, 0) for name in ("Full", "Small", "M50F50"))
    assert small == full
    assert (small.steps, 2 * ratio.steps) == (expected_steps, expected_steps)


@pytest.mark.slow
def test_study_runs_through_dvc(tmp_path):
    for name, subject_count, seed in (("a", 130, 11), ("b", 40, 12), ("t", 50, 13)):
        write_synthetic_dataset(tmp_path / name, subject_count, 2, seed)
    (tmp_path / "b" / "labels.csv").unlink()
    header, *rows = (tmp_path / "t" / "labels.csv").read_text().split()
    (tmp_path / "t" / "labels.csv").write_text(
        "\n".join([f"{header},race", *(f"{row},{'x' if index else '<b>'}" for index, row in enumerate(rows))])
    )
    shutil.copytree(tmp_path / "t/images/drawn13_0001", tmp_path / "b/images/drawn13_0001")
    project = faceveil.init(tmp_path / "project")
    params_file = project / "studies/balance/params.yaml"

    def run_study(**changes):
        YAML().dump(YAML(typ="safe").load(params_file) | changes, params_file)
        process = run_program("dvc", "repro", "studies/balance/dvc.yaml", cwd=project, check=False)
        results_file = params_file.with_name("results.csv")
        return process.stderr if process.returncode else list(csv.DictReader(results_file.open()))

    datasets = {name: dict.fromkeys(("photos", "labels"), str(tmp_path / name)) for name in "abt"}
    datasets["t"]["group"] = "race"
    roles = {"train_sets": {"a": "cpu", "b": "cpu"}, "test_sets": ["t"], "validation_set": "a", "label_from": "a"}
    quick_mode = {"network": "head", "losses": ["softmax"], "overrides": {"steps": 5}}
    assert "An FMR of 0.001 needs 1 and 10,000" in run_study(datasets=datasets, drawings={}, **roles, **quick_mode)
    # From its first run on, the study is a pipeline that `dvc push` and `dvc pull` cover.
    assert "studies/balance/stages/dvc.yaml:subsets" in run_program("dvc", "stage", "list", "--all", cwd=project).stdout
    results = {(row["train_set"], row["subset"], row["test_set"]): row for row in run_study(far=0.05)}
    assert {subset for name, subset, _ in results if name == "a"} == {"Full", "Balanced", "Small", *MALE_FRACTIONS}
    full = results["b", "Full", "t/x"]
    assert (full["labels"], full["drawn"], float(full["tar_female"]) > 0.9) == ("model-labelled", "True", True)
    assert "not controlled" in full["note"]
    assert np.load(project / "data/balance/subsets/rows.npz")["b/Full/0"].size == 80
    assert "t/&lt;b&gt;" in params_file.with_name("report.html").read_text()
    paper_directory = params_file.with_name("paper")
    figure_names = {file.stem for file in paper_directory.glob("*.pdf")}
    assert figure_names == {"figure-4", "figure-5", "figure-6-a", "figure-6-b"}
    history = json.loads((project / "models/balance/a/softmax/Small-0.json").read_text())
    selected = next(point for point in history["curve"] if point["step"] == history["best_step"])
    validation = {
        (row["training set"], row["subset"]): row for row in csv.DictReader((paper_directory / "table-3.csv").open())
    }
    assert float(validation["a", "Small"]["value"]) == pytest.approx(selected["validation"])
    clusters = [row for row in csv.DictReader((paper_directory / "figure-6.csv").open()) if row["training set"] == "b"]
    female_share, male_share = (float(row["value"]) for row in clusters if row["test set"] == "t/x")
    agreement = float(results["b", "Balanced", "t/x"]["cluster_agreement"])
    assert (female_share + 1 - male_share) / 2 == pytest.approx(agreement)
    diverged = run_study(train_sets={"a": "cpu"}, overrides={"steps": 20, "learning_rate": 1e15})
    assert {(row["status"][:8], row["tar_male"]) for row in diverged} == {("diverged", "")}
