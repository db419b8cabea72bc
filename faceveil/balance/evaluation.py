"""Evaluating the verification accuracy of trained models for each gender on the test sets."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from faceveil.balance.splits import BalanceSplits
from faceveil.core.arrays import l2_normalize
from faceveil.core.attributes import GENDER
from faceveil.core.parallel import create_progress_bar
from faceveil.core.records import Json
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.datasets.splits import TEST
from faceveil.evaluation.structure import evaluate_clustering
from faceveil.evaluation.verification import MAX_SAMPLE_COUNT
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.io.files import read_json, write_json
from faceveil.io.genders import GENDERS
from faceveil.methods.head import Head
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.scores import compare_all_pairs
from faceveil.metrics.verification import compute_score_histogram, compute_threshold_at_fmr, compute_tmr_at_fmr

BOOTSTRAP_COUNT = 200
MIN_CLUSTERED_SUBJECT_COUNT = 2


def evaluate_models(
    splits: BalanceSplits, train_set: str, loss: str, subsets_directory: Path, models_directory: Path, output_file: Path
) -> None:
    """Evaluate each model in `models_directory` on every test set, and write the results to `output_file` as JSON."""
    evaluator = Evaluator(splits)

    def evaluate_run(name: str) -> Json:
        model_file = models_directory / f"{name}.onnx"
        tests = evaluator.evaluate_model(model_file) if model_file.exists() else {}
        return read_json(models_directory / f"{name}.json") | {"tests": tests}

    subsets = read_json(subsets_directory / "plan.json")["train_sets"][train_set]["subsets"]
    seeds = splits.params.seeds
    runs = {
        subset: [evaluate_run(f"{subset}-{seed}") for seed in seeds]
        for subset in create_progress_bar(subsets, "Evaluating")
    }
    runs["untrained"] = [
        {"status": "untrained", "tests": evaluator.evaluate_model(models_directory / "untrained.onnx")}
    ]
    write_json(output_file, {"train_set": train_set, "loss": loss, "runs": runs})


def split_by_group(name: str, group: np.ndarray) -> dict[str, np.ndarray]:
    """Return boolean row masks: `name` for the whole test set, and `name/VALUE` for each non-empty value of `group`."""
    return {name: np.ones(len(group), bool)} | {
        f"{name}/{value}": group == value for value in sorted(set(group) - {""})
    }


class Evaluator:
    """Evaluates models on the test sets. In quick mode, it computes the backbone's templates only once."""

    def __init__(self, splits: BalanceSplits) -> None:
        self.splits, self.is_quick_mode = splits, splits.params.network == "head"
        self.test_rows = {name: splits.select_rows(name, TEST) for name in splits.params.test_sets}
        self.cached_templates = {
            name: splits.extract_templates(name, rows) for name, rows in self.test_rows.items() if self.is_quick_mode
        }

    def evaluate_model(self, model_file: Path) -> Json:
        """Return the TMR of each gender and the agreement of two clusters with gender, by test set or group."""
        results: Json = {}
        for name, rows in self.test_rows.items():
            if self.is_quick_mode:
                templates = replace(
                    self.cached_templates[name],
                    embeddings=Head.load(model_file).transform(self.cached_templates[name].embeddings),
                )
            else:
                templates = self.splits.extract_templates(name, rows, Backbone(model=model_file))
            for label, group_mask in split_by_group(name, templates.column("group")).items():
                group = templates.select(group_mask)
                tmrs = {gender: _evaluate_tmr(group, gender, self.splits.params.far) for gender in GENDERS}
                results[label] = tmrs | _evaluate_clusters(group)
        return results


def _evaluate_clusters(templates: Templates) -> Json:
    """Return how two clusters divide the female and male subjects, or no results if a gender has too few subjects."""
    templates = templates.select(np.isin(templates.column(GENDER), GENDERS))
    gender = templates.attributes[GENDER].with_classes(GENDERS)
    if min(gender.count_subjects_by_class(templates.person).values()) < MIN_CLUSTERED_SUBJECT_COUNT:
        return {}
    clusters = evaluate_clustering(replace(templates, attributes={GENDER: gender}))
    return {"clusters": clusters.agreement, "in_first_cluster": clusters.in_first_cluster}


def _evaluate_tmr(templates: Templates, gender: str, fmr: float) -> Json | None:
    """Return one gender's TMR at `fmr`, its bootstrap values and score histograms, or None if there are too few pairs.

    The bootstrap resamples subjects, and its resamples are the same for every model.
    """
    samples = sample_templates(templates.select(templates.column("gender") == gender), MAX_SAMPLE_COUNT)
    scores = compare_all_pairs(samples.embeddings, samples.person, CosineComparator()).scores
    if not len(scores.genuine) or (tmr := compute_tmr_at_fmr(scores, fmr)) is None:
        return None
    threshold, sample_counts = compute_threshold_at_fmr(scores, fmr), np.bincount(samples.person)
    embeddings_by_subject = np.split(
        l2_normalize(samples.embeddings)[np.argsort(samples.person, kind="stable")], sample_counts.cumsum()[:-1]
    )
    mated_scores = [
        (embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)]
        for embeddings in embeddings_by_subject
        if len(embeddings) > 1
    ]
    pair_counts = np.array(
        [((subject_scores >= threshold).sum(), len(subject_scores)) for subject_scores in mated_scores]
    )
    weights = np.random.default_rng(0).multinomial(
        len(pair_counts), [1 / len(pair_counts)] * len(pair_counts), BOOTSTRAP_COUNT
    )
    match_counts, mated_counts = (weights @ pair_counts).T
    histogram = {
        "genuine": compute_score_histogram(scores.genuine),
        "impostor": compute_score_histogram(scores.impostor),
    }
    return {"tar": tmr, "resampled": (match_counts / mated_counts).round(5).tolist(), "histogram": histogram}
