"""The terms of the angular head's loss. Each is a function from a `Batch` to a scalar tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from faceveil.core.errors import FaceveilError
from faceveil.methods.angular import AngularOptions
from faceveil.methods.project_files import run_project_file, wrap_function

# The gradient of arccos is infinite at 1, which is the target of the privacy terms.
MAX_COSINE = 1 - 1e-6


@dataclass(frozen=True)
class Batch:
    """The inputs of every loss term, for B samples of dimension D and S training subjects.

    Attributes:
        embeddings: Shape (B, D). The unprotected templates, of unit length. The first half is female.
        features: Shape (B, D). The head's output, of unit length.
        subjects: Shape (B,). Each sample's subject index.
        cosines: Shape (B, S). The cosine similarity of each feature to each subject's identity weights.
        gender_centroids: Shape (2, D). The mean direction of the female and of the male identity weights.
        identity_weights: Shape (S, D). The trainable vector of each subject, not normalized.
    """

    embeddings: Tensor
    features: Tensor
    subjects: Tensor
    cosines: Tensor
    gender_centroids: Tensor
    identity_weights: Tensor

    @cached_property
    def female_features(self) -> Tensor:
        """Shape (B / 2, D). The first half of `features`."""
        return self.features[: len(self.features) // 2]

    @cached_property
    def male_features(self) -> Tensor:
        """Shape (B / 2, D). The second half of `features`."""
        return self.features[len(self.features) // 2 :]


@dataclass(frozen=True)
class LossTerm:
    """A loss function and its weight in the total loss."""

    function: Callable[[Batch], Tensor]
    weight: float


def compute_recognition_loss(batch: Batch, scale: float) -> Tensor:
    """Return Lr, the normalized softmax loss over the training subjects."""
    return functional.cross_entropy(scale * batch.cosines, batch.subjects)


def compute_lp1(batch: Batch) -> Tensor:
    """Return Lp1, the angle in radians between the mean female feature and the mean male feature."""
    female_mean, male_mean = batch.female_features.mean(dim=0), batch.male_features.mean(dim=0)
    return _compute_angle(functional.cosine_similarity(female_mean, male_mean, dim=0))


def compute_lp2(batch: Batch) -> Tensor:
    """Return Lp2, the mean angle from a feature to the other gender's centroid, summed over the two genders."""
    female_centroid, male_centroid = batch.gender_centroids
    female_angles = _compute_angle(batch.female_features @ male_centroid)
    male_angles = _compute_angle(batch.male_features @ female_centroid)
    return female_angles.mean() + male_angles.mean()


def create_loss_terms(options: AngularOptions) -> dict[str, LossTerm]:
    """Return the paper's three terms and those of `options.terms`, by their names in the training curve."""
    return {
        "recognition": LossTerm(lambda batch: compute_recognition_loss(batch, options.scale), 1),
        "lp1": LossTerm(compute_lp1, options.alpha),
        "lp2": LossTerm(compute_lp2, options.beta),
        **{name: LossTerm(_load_term(file), options.terms[name]) for name, file in options.term_files.items()},
    }


def _compute_angle(cosine: Tensor) -> Tensor:
    return torch.arccos(cosine.clamp(-MAX_COSINE, MAX_COSINE))


def _load_term(file: Path) -> Callable[[Batch], Tensor]:
    if (function := wrap_function(run_project_file(file, "terms").get("compute_loss"), file)) is None:
        raise FaceveilError(f"{file} must define a function compute_loss(batch).")

    def compute_validated_loss(batch: Batch) -> Tensor:
        loss = function(batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise FaceveilError(f"{file}: compute_loss must return a scalar tensor, and returned {found}.")
        if not loss.requires_grad:
            raise FaceveilError(f"{file}: the result of compute_loss has no gradient, so it cannot affect training.")
        return loss

    return compute_validated_loss
