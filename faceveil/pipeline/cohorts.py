"""The training, test and auxiliary subjects of each dataset in the pipeline."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from faceveil.core.attributes import GENDER, GROUP, parse_bin_edges
from faceveil.core.errors import FaceveilError, log
from faceveil.core.templates import Templates, concatenate_templates
from faceveil.datasets.fairface import FAIRFACE
from faceveil.datasets.index import DatasetIndex, find_shared_identities
from faceveil.datasets.splits import EXCLUDED, TEST, TRAIN, VALIDATION
from faceveil.evaluation.attribute_preprocessing import bin_attribute
from faceveil.evaluation.input_validation import remove_overlapping_subjects
from faceveil.io.files import hash_file
from faceveil.pipeline.fairface import create_auxiliary_index, load_pipeline_fairface
from faceveil.pipeline.params import Params

# The values of a result's `scope`: which subjects of a dataset are tested.
ALL_SUBJECTS, TEST_SUBJECTS = "everyone", "test people"


@dataclass(frozen=True)
class Cohorts:
    """One backbone's templates of every dataset, joined with the datasets' labels and splits.

    Attributes:
        params: The pipeline's parameters.
        index_directory: Holds `DATASET.json` for each dataset.
        templates_directory: Holds `DATASET.h5` for each dataset. Its name is the backbone's.
    """

    params: Params
    index_directory: Path
    templates_directory: Path

    @property
    def backbone(self) -> str:
        """The backbone's name."""
        return self.templates_directory.name

    @property
    def training_sets(self) -> dict[str, list[str]]:
        """The dataset names of each entry of `train_on` that has templates of this backbone."""
        return self.params.get_training_sets(self.backbone)

    @cached_property
    def indexes(self) -> dict[str, DatasetIndex]:
        """Each dataset's index. Numeric attributes are binned, with the same bin edges in every dataset."""
        datasets = self.params.get_sources(self.backbone)
        indexes = {name: DatasetIndex.load(self.index_directory / f"{name}.json") for name in datasets}
        if self.params.downloads_fairface:
            indexes[FAIRFACE] = create_auxiliary_index(self.fairface)
        bin_edges = parse_bin_edges(self.params.bands, self.params.attributes)
        for name in dict.fromkeys([*self.params.attributes, GROUP]):
            if name != GROUP and not any(name in index.attributes for index in indexes.values()):
                raise FaceveilError(f"'attributes' names '{name}', and no dataset's labels have such a column.")
            indexes = dict(zip(indexes, bin_attribute(name, list(indexes.values()), bin_edges), strict=True))
        return indexes

    @cached_property
    def templates(self) -> dict[str, Templates]:
        """Each dataset's unprotected templates, without labels."""
        templates = {name: self._load_templates(name) for name in self.params.get_sources(self.backbone)}
        return templates | ({FAIRFACE: self.fairface} if self.params.downloads_fairface else {})

    @cached_property
    def fairface(self) -> Templates:
        """FairFace's labelled templates, which are downloaded and embedded on first use of the backbone."""
        store = self._load_templates(next(iter(self.params.get_sources(self.backbone))))
        return load_pipeline_fairface(self.params, self.backbone, store)

    def _load_templates(self, dataset: str) -> Templates:
        return Templates.load(self.templates_directory / f"{dataset}.h5")

    @cached_property
    def auxiliary_data(self) -> dict[str, Templates]:
        """Each entry of `reference`, without the subjects whose name or face is in a dataset that is not one."""
        auxiliary_data = {}
        other_datasets = [name for name in self.indexes if name not in self.params.reference]
        for name in (name for name in self.params.reference if name in self.indexes):
            is_shared = np.logical_or.reduce([self._find_shared_subjects(name, other) for other in other_datasets])
            templates = self._select_labelled(name, self.get_test_mask(name, ALL_SUBJECTS) & ~is_shared)
            for other in other_datasets:
                templates = remove_overlapping_subjects(
                    templates, self.templates[other], f"The auxiliary data '{name}'", by_name=False
                )
            auxiliary_data[name] = templates
        return auxiliary_data

    def hash_inputs(self, dataset: str) -> dict[str, str]:
        """Return the SHA-256 of the templates file and of the index file of `dataset`."""
        return {
            "templates": hash_file(self.templates_directory / f"{dataset}.h5"),
            "labels and split": hash_file(self.index_directory / f"{dataset}.json"),
        }

    def get_test_scopes(self, training_set: str) -> dict[str, str]:
        """Return the scope of each dataset on which a head of `training_set` is tested.

        The scope is the test split for a dataset of the training set, and all subjects for any other dataset.
        """
        scopes = {
            name: TEST_SUBJECTS if name in self.training_sets[training_set] else ALL_SUBJECTS
            for name in self.indexes
            if name not in self.params.reference
        }
        return {name: scope for name, scope in scopes.items() if self.get_test_mask(name, scope).any()}

    def get_test_mask(self, dataset: str, scope: str) -> np.ndarray:
        """Return a boolean mask of the rows of the dataset's index that are in `scope`."""
        split = self.indexes[dataset].split
        return split == TEST if scope == TEST_SUBJECTS else split != EXCLUDED

    def get_test_templates(self, dataset: str, scope: str) -> Templates:
        """Return the labelled templates of the subjects of `dataset` that are in `scope`."""
        return self._select_labelled(dataset, self.get_test_mask(dataset, scope))

    def get_attacker_data(self, dataset: str, training_set: str) -> dict[str, Templates]:
        """Return what the attackers of `dataset` train on: auxiliary data, and the other datasets' test subjects."""
        test_sets = {
            other: self._select_labelled(
                other, self.get_test_mask(other, scope) & ~self._find_shared_subjects(other, dataset)
            )
            for other, scope in self.get_test_scopes(training_set).items()
            if other != dataset
        }
        return {name: templates for name, templates in (test_sets | self.auxiliary_data).items() if len(templates)}

    def get_training_templates(self, training_set: str) -> tuple[Templates, np.ndarray]:
        """Return the labelled training and validation templates, and a boolean mask of the validation rows.

        A subject whom two datasets share is excluded from training, so that the official test pairs stay complete.
        """
        datasets, parts, validation_masks = self.training_sets[training_set], [], []
        for position, name in enumerate(datasets):
            index = self.indexes[name]
            is_usable = np.isin(index.split, (TRAIN, VALIDATION))
            is_shared = np.zeros(len(is_usable), bool)
            for other, scope in self.get_test_scopes(training_set).items():
                is_shared |= self._find_shared_subjects(name, other, self.get_test_mask(other, scope))
            for other in datasets[:position]:
                is_shared |= self._find_shared_subjects(name, other)
            if shared_count := len(np.unique(index.identity[is_usable & is_shared])):
                log.warning(
                    f"{shared_count:,} subjects of {name} are named in another dataset too, and are excluded from "
                    "training. If the names are only serial numbers, set the dataset's 'own_ids' to true."
                )
            part = self._select_labelled(name, is_usable & ~is_shared)
            validation_masks.append(np.isin(part.column("path"), index.path[index.split == VALIDATION]))
            parts.append(replace(part, identity=np.char.add(f"{name}/", part.column("identity"))))
        return concatenate_templates(parts), np.concatenate(validation_masks)

    def _find_shared_subjects(
        self, dataset: str, other: str, other_rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return a mask of the index rows of `dataset` whose subject is named in `other_rows` of `other`."""
        names = self.indexes[dataset].name
        sources = self.params.sources
        if dataset == other or any(name not in sources or sources[name].own_ids for name in (dataset, other)):
            return np.zeros(len(names), bool)
        return find_shared_identities(names, self.indexes[other].name[other_rows])

    def _select_labelled(self, dataset: str, mask: np.ndarray) -> Templates:
        """Return the labelled templates and the detection failures of the index rows in `mask`."""
        index, templates = self.indexes[dataset], self.templates[dataset]
        rows = np.searchsorted(index.path, templates.column("path"))
        failed_rows = np.searchsorted(index.path, templates.failures.get("path", index.path[:0]))
        failures = templates.failures | {GENDER: index.gender[failed_rows]}
        attributes = {name: values[rows] for name, values in index.attributes.items()}
        labelled = replace(templates, attributes=attributes, failures=failures, unread=index.unread)
        return labelled.select(mask[rows]).select_failures(mask[failed_rows])
