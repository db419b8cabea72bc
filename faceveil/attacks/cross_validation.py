"""Subject-disjoint cross-validation of attackers on arrays of templates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import eye_array, vstack

from faceveil.attacks import suites
from faceveil.attacks.clustering import create_clustering_attacker
from faceveil.attacks.features import FeatureExtractor, Features
from faceveil.attacks.grouping import average_templates, build_mean_matrix, find_distinct_rows, group_by_score
from faceveil.attacks.kernels import compute_centred_cosines, compute_whitened_cosines, tabulate_cosines
from faceveil.attacks.outcomes import ATTACK_FOLD_COUNT, AttackOutcomes, predict_classes
from faceveil.attacks.protocol import Attacker, AttackScores, LabelledFeatures, ThreatModel
from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.parallel import map_threads
from faceveil.core.sampling import compute_stratified_ranks, get_subject_classes, sample_rows
from faceveil.metrics.comparators import CosineComparator

# The limit for the extrapolation and for auxiliary datasets, whose cost is linear in the row count.
MAX_SUBJECT_COUNT = 30_000
# Kernel attackers have quadratic cost. They use this many subjects, and further samples up to the row budget.
MAX_ATTACKED_SUBJECT_COUNT, KERNEL_ROW_BUDGET = 9000, 4200
# The row budget of attackers that only accumulate moments.
MOMENT_ROW_BUDGET = 12_000
MAX_SAMPLES_PER_SUBJECT = 10
# The numbers of templates that an attacker averages, and the subjects per class that such a result needs.
AVERAGED_TEMPLATE_COUNTS, MIN_AVERAGED_SUBJECT_COUNT = (2, 5), 10
# Probes are scored in blocks of this size, which bounds the memory of their kernel values.
PROBE_BLOCK_SIZE = 1500
ENSEMBLE = "committee"
# Among the template counts, this key stands for groups of any size that are found by score.
BY_SCORE = 0


@dataclass(frozen=True)
class CombinedOutcomes:
    """The outcomes of the same attackers on single templates and on groups of templates.

    Attributes:
        single: The outcomes on single templates.
        by_identity: By template count, the outcomes on the subjects who have that many templates.
        by_score: The outcomes on the rows of `single`, each combined with the templates that match it. None if too
            few subjects have several templates, or if the comparator is not the cosine similarity.
        multi_template_subject_count: The number of attacked subjects who have several templates.
        combined_template_count: The number of rows of `by_score` that match at least one other template.
    """

    single: AttackOutcomes
    by_identity: dict[int, AttackOutcomes]
    by_score: AttackOutcomes | None
    multi_template_subject_count: int
    combined_template_count: int


def select_attack_rows(subject_ids: np.ndarray, codes: np.ndarray, class_count: int) -> np.ndarray:
    """Return the ascending row indices of a stratified sample of at most `MAX_SUBJECT_COUNT` subjects."""
    ranks = compute_sample_ranks(subject_ids * class_count + codes)
    first_ids = subject_ids[ranks == 0]
    sampled_ids = first_ids[sample_rows(first_ids, MAX_SUBJECT_COUNT, codes[ranks == 0])]
    rows = np.flatnonzero(np.isin(subject_ids, sampled_ids) & (ranks < MAX_SAMPLES_PER_SUBJECT))
    return np.sort(rows[np.argsort(ranks[rows], kind="stable")[: 2 * MAX_SUBJECT_COUNT]])


class AttackCrossValidation:
    """Trains and tests attackers in subject-disjoint folds of one set of templates.

    Args:
        embeddings: Shape (N, D). The stored templates.
        subject_ids: Shape (N,). Each row's subject, numbered from 0 without gaps.
        codes: Shape (N,). Each row's class, from 0 to `class_count` - 1.
        class_count: The number of classes.
        comparator: The comparator of the protection method.
        unprotected: The same N rows before protection, for attackers that have the head.
    """

    def __init__(
        self,
        embeddings: np.ndarray,
        subject_ids: np.ndarray,
        codes: np.ndarray,
        class_count: int,
        comparator: CosineComparator,
        unprotected: np.ndarray | None = None,
    ) -> None:
        self.embeddings, self.subject_ids, self.codes = embeddings, subject_ids, codes
        self.class_count, self.comparator = class_count, comparator
        self.sample_ranks = compute_sample_ranks(subject_ids)
        first_rows = np.flatnonzero(self.sample_ranks == 0)
        first_rows = first_rows[sample_rows(subject_ids[first_rows], MAX_ATTACKED_SUBJECT_COUNT, codes[first_rows])]
        is_attacked = np.isin(subject_ids, subject_ids[first_rows])
        self.candidate_rows = np.flatnonzero(is_attacked & (self.sample_ranks < MAX_SAMPLES_PER_SUBJECT))
        # Rows are ordered by their rank within a subject and class, so that more data never gives fewer test rows.
        ranks = compute_sample_ranks(subject_ids * class_count + codes)[self.candidate_rows]
        test_count = max((ranks == 0).sum(), 0 if comparator.slow else KERNEL_ROW_BUDGET)
        ordered_rows = self.candidate_rows[np.lexsort((np.random.default_rng(0).random(len(ranks)), ranks))]
        self.test_rows = ordered_rows[:test_count]
        self.extract_features = FeatureExtractor(
            embeddings[self.test_rows], subject_ids[self.test_rows], comparator.extract_exposed_features
        )
        # The test rows are a prefix of the dataset.
        rows = ordered_rows[: max(test_count, MOMENT_ROW_BUDGET)]
        features, unprotected = (
            self.extract_features(embeddings[rows]),
            None if unprotected is None else unprotected[rows],
        )
        self.dataset = LabelledFeatures(features, subject_ids[rows], codes[rows], class_count, unprotected)
        self.centred_cosines, self.whitened_cosines = (
            tabulate_cosines(function, features, len(self.test_rows))
            for function in (compute_centred_cosines, compute_whitened_cosines)
        )

    def create_fast_attackers(self) -> list[Attacker]:
        """Return the known-subject attackers for model selection, learning curves and the negative control."""
        return suites.create_fast_attackers(self.dataset.features, self.centred_cosines, self.whitened_cosines)

    def create_known_subject_attackers(self) -> list[Attacker]:
        """Return the attackers that train on labelled subjects of the same store."""
        slow_attackers = suites.create_slow_attackers(self.dataset.features, self.centred_cosines, self.comparator)
        return [*self.create_fast_attackers(), *slow_attackers]

    def create_clustering_attacker(self) -> Attacker:
        """Return the attacker that clusters one unlabelled template per subject."""
        first_rows = np.random.default_rng(0).permutation(np.flatnonzero(self.sample_ranks[self.test_rows] == 0))
        return create_clustering_attacker(self.dataset.features[first_rows], self.class_count, self.centred_cosines)

    def run(self, attackers: Sequence[Attacker], training_share: float = 1, shuffled: bool = False) -> AttackOutcomes:
        """Return the outcomes of `attackers` on single templates.

        Args:
            attackers: Each is trained once per fold.
            training_share: The fraction of the other folds' subjects that they train on.
            shuffled: Whether to permute the subjects' classes first, as a negative control.
        """
        dataset = self.dataset
        if shuffled:
            subject_ids = np.unique(dataset.person, return_inverse=True)[1]
            subject_codes = np.random.default_rng(0).permutation(get_subject_classes(subject_ids, dataset.codes))
            dataset = replace(dataset, codes=subject_codes[subject_ids])
        test = dataset[: len(self.test_rows)]
        scores, threats, folds = self._score_probes(attackers, dataset, [(test.features, test.person)], training_share)
        return _compute_outcomes(scores, threats, test.person, test.codes, folds)

    def run_with_combination(self, attackers: Sequence[Attacker], by_identity: bool = True) -> CombinedOutcomes:
        """Return the outcomes of `run`, and those of the same attackers on several templates of a subject.

        Args:
            attackers: Each is trained once per fold.
            by_identity: Whether to also combine fixed numbers of templates that are grouped by their true identity.
        """
        extra_rows = self.candidate_rows[self.sample_ranks[self.candidate_rows] < max(AVERAGED_TEMPLATE_COUNTS)]
        rows = np.r_[self.test_rows, np.setdiff1d(extra_rows, self.test_rows)]
        stored, subject_ids, codes = self.embeddings[rows], self.subject_ids[rows], self.codes[rows]
        row_groups = self._group_averaged_rows(rows) if by_identity else {}
        test = np.arange(len(self.test_rows))
        multi_template_count = int((np.bincount(subject_ids) > 1).sum())
        # For each way of grouping: the matrix that averages each group, and the row that each group stands for.
        groupings = {
            count: (build_mean_matrix(groups, len(rows)), groups[:, 0]) for count, groups in row_groups.items()
        }
        if multi_template_count >= MIN_AVERAGED_SUBJECT_COUNT and self.comparator.name == CosineComparator.name:
            subject_folds = self._split_folds(self.dataset, 1)[0]
            groupings[BY_SCORE] = group_by_score(stored, subject_folds[subject_ids], len(test)), test
        # Each distinct group is scored once. A group of one template is one of the first `len(rows)` probes.
        groups = vstack([eye_array(len(rows), dtype=np.float32), *(matrix for matrix, _ in groupings.values())], "csr")
        distinct_groups, probe_indices = find_distinct_rows(groups)
        extra_groups = groups[distinct_groups[len(test) :]]
        extra_ids = subject_ids[np.concatenate([np.arange(len(rows)), *(anchors for _, anchors in groupings.values())])]
        probe_sets = [
            (self.dataset.features[: len(test)], subject_ids[test]),
            (self.extract_features(average_templates(stored, extra_groups)), extra_ids[distinct_groups[len(test) :]]),
        ]
        scores, threats, folds = self._score_probes(attackers, self.dataset, probe_sets, 1)
        outcomes, start = {}, len(rows)
        for key, (matrix, anchors) in groupings.items():
            combined_scores = {}
            for name, values in scores.items():
                combined_scores[name] = values[probe_indices[start : start + len(anchors)]]
                combined_scores[f"mean_{name}"] = matrix @ values[: len(rows)]
            outcomes[key] = _compute_outcomes(
                combined_scores, threats, subject_ids[anchors], codes[anchors], folds[anchors]
            )
            start += len(anchors)
        scores = {name: values[test] for name, values in scores.items()}
        by_score = outcomes.pop(BY_SCORE, None)
        return CombinedOutcomes(
            single=_compute_outcomes(scores, threats, subject_ids[test], codes[test], folds[test]),
            by_identity=outcomes,
            by_score=by_score,
            multi_template_subject_count=multi_template_count,
            combined_template_count=int((np.diff(groupings[BY_SCORE][0].indptr) > 1).sum()) if by_score else 0,
        )

    def count_training_subjects(self, training_share: float = 1) -> int:
        """Return the number of subjects that the attackers of the first fold train on."""
        return len(np.unique(self.dataset.person[self._split_folds(self.dataset, training_share)[1][0]]))

    def _group_averaged_rows(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Return, for each feasible template count, indices into `rows` of shape (subjects, count)."""
        ranks, codes = self.sample_ranks[rows], self.codes[rows]
        order, row_groups = np.lexsort((ranks, self.subject_ids[rows])), {}
        for count in AVERAGED_TEMPLATE_COUNTS:
            groups = order[np.flatnonzero(ranks[order] == count - 1)[:, None] - np.arange(count)]
            groups = groups[(codes[groups] == codes[groups[:, :1]]).all(axis=1)]
            if np.bincount(codes[groups[:, 0]], minlength=self.class_count).min() >= MIN_AVERAGED_SUBJECT_COUNT:
                row_groups[count] = groups
        return row_groups

    def _split_folds(self, dataset: LabelledFeatures, training_share: float) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return each subject's fold, and each fold's mask of training rows in `dataset`."""
        # A subject with several classes is stratified by the rarest, so that every fold has subjects of that class.
        frequency_ranks = np.argsort(np.argsort(np.bincount(dataset.codes)))
        strata = np.full(self.subject_ids.max() + 1, self.class_count)
        np.minimum.at(strata, dataset.person, frequency_ranks[dataset.codes])
        ranks = compute_stratified_ranks(strata, 0)
        is_in_share = ranks < np.maximum(ATTACK_FOLD_COUNT, training_share * np.bincount(strata)[strata])
        folds = ranks % ATTACK_FOLD_COUNT
        return folds, [((folds != fold) & is_in_share)[dataset.person] for fold in range(ATTACK_FOLD_COUNT)]

    def _score_probes(
        self,
        attackers: Sequence[Attacker],
        dataset: LabelledFeatures,
        probe_sets: Sequence[tuple[Features, np.ndarray]],
        training_share: float,
    ) -> tuple[AttackScores, dict[str, ThreatModel], np.ndarray]:
        """Return the probes' out-of-fold scores, each attacker's threat model, and each probe's fold.

        `probe_sets` are pairs of features and their subjects. The results are for their concatenation.
        """
        subject_folds, train_masks = self._split_folds(dataset, training_share)
        probe_ids = np.concatenate([subject_ids for _, subject_ids in probe_sets])
        probe_folds = subject_folds[probe_ids]
        full_sets = [dataset[mask] for mask in train_masks]
        limited_sets = [full_sets[fold][: mask[: len(self.test_rows)].sum()] for fold, mask in enumerate(train_masks)]
        test_sets = [
            [
                probes[block]
                for probes, subject_ids in probe_sets
                for block in _split_into_blocks(np.flatnonzero(subject_folds[subject_ids] == fold))
            ]
            for fold in range(ATTACK_FOLD_COUNT)
        ]

        def score_fold(job: tuple[Attacker, int]) -> AttackScores:
            attacker, fold = job
            scorer = attacker.fit((full_sets if attacker.uses_all_samples else limited_sets)[fold])
            parts = list(map(scorer, test_sets[fold]))
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

        # The folds of one attacker would wait for each other's cached scores, so they do not run at the same time.
        jobs = [(attacker, fold) for fold in range(ATTACK_FOLD_COUNT) for attacker in attackers]
        results = map_threads(score_fold, jobs, "Attacking")
        sample_counts, shape = np.bincount(probe_ids), (len(probe_ids), self.class_count)
        scores, threats = {ENSEMBLE: np.zeros(shape)}, {ENSEMBLE: ThreatModel.KNOWN_PEOPLE}
        for (attacker, fold), result in zip(jobs, results, strict=True):
            for name, values in result.items():
                mask, centred = probe_folds == fold, values - values.mean(axis=1, keepdims=True)
                # Each fold's model has its own offset, which an attacker can estimate from the unlabelled store.
                centred -= np.average(centred, 0, 1 / sample_counts[probe_ids[mask]])
                scores.setdefault(name, np.empty(shape))[mask] = centred
                threats[name] = attacker.needs.threat
                if name in attacker.ensemble_members:
                    # An ensemble of attackers with different errors is more accurate than its best member.
                    scores[ENSEMBLE][mask] += centred / (centred.std() + 1e-12)
        return scores, threats, probe_folds


def _split_into_blocks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + PROBE_BLOCK_SIZE] for start in range(0, len(indices), PROBE_BLOCK_SIZE)]


def _compute_outcomes(
    scores: AttackScores, threats: dict[str, ThreatModel], subject_ids: np.ndarray, codes: np.ndarray, folds: np.ndarray
) -> AttackOutcomes:
    return AttackOutcomes.from_predictions(
        predict_classes(scores, subject_ids, codes, folds), threats, subject_ids, codes
    )
