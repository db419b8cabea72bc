"""Albiero et al.'s three losses. Each takes N×D features and N subject indices."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from faceveil.balance.training.recipes import TrainingRecipe

M1, M2, M3 = 1.0, 0.3, 0.2
TRIPLET_MARGIN = 0.3


def create_loss(recipe: TrainingRecipe, subject_count: int, dimension: int) -> nn.Module:
    """Return the loss of `recipe` for `subject_count` classes and features of `dimension` components."""
    if recipe.loss == "triplet":
        return Triplet()
    return (
        Softmax(subject_count, dimension)
        if recipe.loss == "softmax"
        else CombinedMargin(subject_count, dimension, recipe.scale)
    )


class Softmax(nn.Module):
    """The cross-entropy of a linear classifier of subjects."""

    def __init__(self, subject_count: int, dimension: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(dimension, subject_count)

    def forward(self, features: Tensor, subject: Tensor) -> Tensor:
        return functional.cross_entropy(self.classifier(features).float(), subject)


class CombinedMargin(nn.Module):
    """The cross-entropy of scaled cosines, where the true subject's cosine becomes cos(M1·θ + M2) − M3."""

    def __init__(self, subject_count: int, dimension: int, scale: float) -> None:
        super().__init__()
        self.centres, self.scale = nn.Parameter(0.01 * torch.randn(subject_count, dimension)), scale

    def forward(self, features: Tensor, subject: Tensor) -> Tensor:
        cosines = functional.linear(functional.normalize(features), functional.normalize(self.centres)).float()
        angle = torch.arccos(cosines.gather(1, subject[:, None]).clamp(-1 + 1e-6, 1 - 1e-6))
        # Past π the cosine would rise again, and reward a worse angle.
        target_cosines = torch.cos((M1 * angle + M2).clamp(max=math.pi)) - M3
        return functional.cross_entropy(self.scale * cosines.scatter(1, subject[:, None], target_cosines), subject)


class Triplet(nn.Module):
    """Triplet loss with semi-hard mining (Schroff et al. 2015).

    Each mated pair takes the nearest non-mated sample that is farther from the anchor than the positive is.
    """

    def forward(self, features: Tensor, subject: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            normalized = functional.normalize(features)
            distances = 2 - 2 * normalized @ normalized.T
        is_mated = subject[:, None] == subject
        anchor, positive = torch.nonzero(
            is_mated & ~torch.eye(len(is_mated), dtype=torch.bool, device=is_mated.device)
        ).T
        positive_distances, anchor_distances = distances[anchor, positive], distances[anchor]
        negative_distances = (
            anchor_distances.masked_fill(is_mated[anchor] | (anchor_distances <= positive_distances[:, None]), math.inf)
            .min(dim=1)
            .values
        )
        violations = functional.relu(positive_distances - negative_distances + TRIPLET_MARGIN)
        return violations.sum() / (violations > 0).sum().clamp(min=1)
