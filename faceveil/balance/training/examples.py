"""Sampling training batches from crops or from cached embeddings."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from faceveil.balance.training.recipes import TrainingRecipe
from faceveil.core.arrays import l2_normalize
from faceveil.core.errors import FaceveilError

TRIPLET_SAMPLES_PER_SUBJECT = 4


@dataclass(frozen=True)
class TrainingExamples:
    """The labelled samples of one training or validation set. `subject` has a class index for each of `rows`."""

    # N×112×112×3 crops or N×D embeddings, in memory or mapped from a file, of which `rows` are used.
    values: np.ndarray
    rows: np.ndarray
    subject: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def sample_batch(self, recipe: TrainingRecipe, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the example indices of `step`, and a mask of those to flip horizontally.

        They depend only on the recipe and the step, so that a run can resume.
        """
        rng = np.random.default_rng([recipe.seed, step])
        if recipe.loss == "triplet":
            if len(self._indices_by_subject) < 2:
                raise FaceveilError(
                    f"Triplets need 2 subjects with 2 samples, and there are {len(self._indices_by_subject)}."
                )
            subjects = rng.choice(
                len(self._indices_by_subject), min(len(self._indices_by_subject), recipe.batch // 2), replace=False
            )
            subject_samples = [
                rng.permutation(self._indices_by_subject[index])[:TRIPLET_SAMPLES_PER_SUBJECT] for index in subjects
            ]
            indices = np.concatenate(subject_samples)[: recipe.batch]
        else:
            indices = rng.choice(len(self), min(len(self), recipe.batch), replace=False)
        return indices, rng.random(len(indices)) < 0.5

    def load_inputs(self, indices: np.ndarray, device: torch.device, flip_mask: np.ndarray | None = None) -> Tensor:
        """Return the network input for the examples at `indices`: N×3×112×112 in [−1, 1], or N×D of norm √D."""
        values = np.asarray(self.values[self.rows[indices]])
        if values.ndim == 2:
            return torch.from_numpy(l2_normalize(values) * values.shape[1] ** 0.5).to(device)
        crops = torch.from_numpy(values).to(device)
        if flip_mask is not None:
            crops[flip_mask] = crops[flip_mask].flip(2)
        return crops.permute(0, 3, 1, 2).float().sub_(127.5).div_(127.5)

    @cached_property
    def _indices_by_subject(self) -> list[np.ndarray]:
        """The example indices of each subject with more than one sample."""
        index_groups = np.split(np.argsort(self.subject, kind="stable"), np.bincount(self.subject).cumsum()[:-1])
        return [indices for indices in index_groups if len(indices) > 1]
