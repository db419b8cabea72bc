"""Training hyperparameters. They are separate from the trainer, so that validating them does not import torch."""

from dataclasses import dataclass
from typing import Literal

Loss = Literal["softmax", "combined-margin", "triplet"]
Network = Literal["small", "iresnet18", "iresnet50", "iresnet100", "head"]
Schedule = Literal["vggface2", "ms1mv2", "cpu"]
# The learning rate is divided by 10 at each of these fractions of the steps.
MILESTONES = (0.5, 0.7, 0.8)


@dataclass(frozen=True)
class TrainingRecipe:
    """The hyperparameters of one training run. `validate_every` and `warm_up` are in steps."""

    network: Network
    loss: Loss
    steps: int
    batch: int
    learning_rate: float
    validate_every: int
    # The factor by which the combined-margin loss scales its cosines.
    scale: float = 64
    warm_up: int = 0
    seed: int = 0
    mixed_precision: bool = True

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at the zero-based `step`, with linear warm-up and step decay."""
        decay_count = sum(step >= fraction * self.steps for fraction in MILESTONES)
        return self.learning_rate * 0.1**decay_count * min(1, (step + 1) / (self.warm_up + 1))


def create_preset_recipe(schedule: Schedule, network: Network, loss: Loss, has_double_steps: bool) -> TrainingRecipe:
    """Return the recipe of one of Albiero et al.'s two schedules, or of the short schedule "cpu".

    `has_double_steps` doubles the steps, as the paper does for the Full and Balanced subsets.
    """
    rate, step_factor = 0.05 if loss == "triplet" else 0.1, 2 if has_double_steps else 1
    if schedule == "cpu":
        steps = 300 * step_factor
        return TrainingRecipe(network, loss, steps, 64, rate / 10 if network == "head" else rate, steps // 5, 16, 20)
    steps, batch_size = (100_000, 512) if schedule == "vggface2" else (200_000, 256)
    return TrainingRecipe(network, loss, steps * step_factor, 240 if loss == "triplet" else batch_size, rate, 2000)
