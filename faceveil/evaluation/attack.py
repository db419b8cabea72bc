"""The attackers' cross-validation on one attribute of a store, with its head and auxiliary data."""

from collections.abc import Mapping

import numpy as np

from faceveil.attacks.cross_validation import AttackCrossValidation, select_attack_rows
from faceveil.attacks.outcomes import ATTACK_FOLD_COUNT
from faceveil.attacks.protocol import Attacker, LabelledFeatures
from faceveil.attacks.suites import create_auxiliary_data_attackers
from faceveil.evaluation.input_validation import merge_duplicate_subjects
from faceveil.evaluation.stores import Store
from faceveil.methods import create_white_box_attackers, get_comparator
from faceveil.methods.head import Head

MIN_SUBJECT_COUNT = ATTACK_FOLD_COUNT


class StoreAttack(AttackCrossValidation):
    """Cross-validates attackers on a sample of `store`, in which every row has a class of `attribute`.

    Identities that show the same face count as one subject, so that no face is in both a training and a test fold.
    """

    def __init__(self, store: Store, attribute: str) -> None:
        self.attribute, self.class_count = attribute, len(store.templates.attributes[attribute].classes)
        self.store = self._sample_store(store)
        templates = self.store.templates
        codes = templates.attributes[attribute].codes
        subject_ids, self.has_unreliable_identities = merge_duplicate_subjects(
            self.store.least_protected, templates.person
        )
        if min(len(np.unique(subject_ids[codes == code])) for code in range(self.class_count)) < MIN_SUBJECT_COUNT:
            subject_ids = templates.person  # Near-identical templates are no evidence of duplicate subjects.
        comparator = get_comparator(store.templates.record)
        super().__init__(templates.embeddings, subject_ids, codes, self.class_count, comparator, self.store.unprotected)

    def create_all_attackers(
        self, head: Head | None, auxiliary_stores: Mapping[str, Store], alone: bool = True
    ) -> list[Attacker]:
        """Return the attackers of all three threat models.

        Args:
            head: The head that protected the store. Without it there are no white-box attackers.
            auxiliary_stores: Labelled auxiliary datasets, by name.
            alone: Whether to include attackers that train on a single auxiliary dataset only.
        """
        datasets = {name: self._extract_auxiliary_features(store) for name, store in auxiliary_stores.items()}
        has_unprotected = self.store.unprotected is not None
        return [
            *(create_white_box_attackers(head, list(datasets.values())) if head and has_unprotected else []),
            *self.create_known_subject_attackers(),
            *create_auxiliary_data_attackers(datasets, alone),
            self.create_clustering_attacker(),
        ]

    def _sample_store(self, store: Store) -> Store:
        codes = store.templates.attributes[self.attribute].codes
        return store.select(select_attack_rows(store.templates.person, codes, self.class_count))

    def _extract_auxiliary_features(self, store: Store) -> LabelledFeatures:
        sample = self._sample_store(store)
        features, codes = (
            self.extract_features(sample.templates.embeddings),
            sample.templates.attributes[self.attribute].codes,
        )
        return LabelledFeatures(features, sample.templates.person, codes, self.class_count, sample.unprotected)
