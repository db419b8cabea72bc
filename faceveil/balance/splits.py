"""The training, validation and test samples of the balance study's datasets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from faceveil.balance.params import BalanceParams
from faceveil.core.templates import Templates
from faceveil.datasets.index import DatasetIndex, find_shared_identities, read_dataset
from faceveil.datasets.splits import EXCLUDED, TEST, TRAIN, VALIDATION
from faceveil.extraction.alignment.crop_files import read_detection_mask, write_crops
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.catalogue import prepare_backbone
from faceveil.extraction.backbones.embedding import embed_crops
from faceveil.extraction.backbones.validation import validate_backbone
from faceveil.io.files import write_atomically


def prepare_dataset(params: BalanceParams, dataset: str, output_directory: Path) -> None:
    """Index and align an entry of `datasets`, and write `index.json` and `crops.h5` to `output_directory`."""
    source = params.datasets[dataset]
    index, photo_files = read_dataset(source.photos, [source.labels], source, params.split)
    with write_atomically(output_directory) as directory:
        index.save(directory / "index.json")
        write_crops(photo_files, index.identity, index.drawn, directory / "crops.h5")


@dataclass(frozen=True)
class BalanceSplits:
    """The training, validation and test samples of the datasets that `prepare_dataset` wrote to one directory."""

    params: BalanceParams
    datasets_directory: Path

    @cached_property
    def indexes(self) -> dict[str, DatasetIndex]:
        """The index of each dataset, by name."""
        return {name: DatasetIndex.load(self.datasets_directory / name / "index.json") for name in self.params.datasets}

    def get_crop_file(self, dataset: str) -> Path:
        """Return the path of the crop file of `dataset`."""
        return self.datasets_directory / dataset / "crops.h5"

    def select_rows(self, dataset: str, role: str) -> np.ndarray:
        """Return the index rows of `dataset` that have a face and the given `role`: TRAIN, VALIDATION or TEST.

        Subjects of the test sets are excluded from validation, and subjects of both are excluded from training.
        """
        is_selected = self._compute_role_mask(dataset, role) & read_detection_mask(self.get_crop_file(dataset))
        held_out_roles = [(other_dataset, TEST) for other_dataset in self.params.test_sets if role != TEST]
        for other_dataset, other_role in held_out_roles + [(self.params.validation_set, VALIDATION)] * (role == TRAIN):
            if other_dataset != dataset and not any(
                self.params.datasets[name].own_ids for name in (dataset, other_dataset)
            ):
                held_out_names = self.indexes[other_dataset].name[self._compute_role_mask(other_dataset, other_role)]
                is_selected &= ~find_shared_identities(self.indexes[dataset].name, held_out_names)
        return np.flatnonzero(is_selected)

    def extract_templates(self, dataset: str, rows: np.ndarray, backbone: Backbone | None = None) -> Templates:
        """Return the labelled templates of the index `rows`, from `backbone` or else from the study's backbone."""
        crop_file, index = self.get_crop_file(dataset), self.indexes[dataset]
        if backbone is None:
            validate_backbone(backbone := prepare_backbone(self.params.backbone))
        templates = embed_crops(crop_file, prepare_backbone(backbone), mirror=False)
        index_rows = np.searchsorted(index.path, templates.column("path"))
        attributes = {name: values[index_rows] for name, values in index.attributes.items()}
        return replace(templates, attributes=attributes).select(np.isin(index_rows, rows))

    def is_split(self, dataset: str) -> bool:
        """Return whether `dataset` has several roles, in which case its subjects are partitioned among them."""
        return len(self._list_roles(dataset)) > 1

    def _list_roles(self, dataset: str) -> list[str]:
        params = self.params
        datasets_by_role: dict[str, Sequence[str | None]] = {
            TRAIN: [*params.train_sets, params.label_from],
            TEST: params.test_sets,
            VALIDATION: [params.validation_set],
        }
        return [role for role, names in datasets_by_role.items() if dataset in names]

    def _compute_role_mask(self, dataset: str, role: str) -> np.ndarray:
        split, dataset_roles = self.indexes[dataset].split, self._list_roles(dataset)
        # A partition whose role the dataset does not have is assigned to the dataset's first role.
        return ~np.isin(split, [EXCLUDED, *dataset_roles[1:]]) if role == dataset_roles[0] else split == role
