"""The parameters of the balance study, from `studies/balance/params.yaml`."""

from dataclasses import replace
from pathlib import Path

from pydantic import Field

from faceveil.balance.subsets import BALANCED, CONTROL, FULL
from faceveil.balance.training.recipes import Loss, Network, Schedule, TrainingRecipe, create_preset_recipe
from faceveil.core.errors import FaceveilError
from faceveil.core.records import Settings
from faceveil.datasets.splits import Split
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.pipeline.params import Name, PhotoSource, SyntheticDataset, read_yaml


class Overrides(Settings):
    """Optional replacements for the values of a training schedule."""

    # The Full, Balanced and Small subsets are trained for twice as many steps.
    steps: int | None = Field(default=None, ge=1)
    batch: int | None = Field(default=None, ge=8)
    learning_rate: float | None = Field(default=None, gt=0)


class BalanceParams(Settings):
    """The validated contents of the balance study's `params.yaml`."""

    datasets: dict[Name, PhotoSource]
    train_sets: dict[Name, Schedule] = Field(min_length=1)
    test_sets: list[Name] = Field(min_length=1)
    validation_set: Name
    split: Split
    network: Network
    losses: list[Loss] = Field(min_length=1)
    seeds: list[int] = Field(min_length=1)
    overrides: Overrides
    far: float = Field(gt=0, lt=1)
    backbone: Backbone
    label_from: Name | None
    launcher: str
    drawings: dict[Name, SyntheticDataset]

    def create_recipe(self, train_set: str, loss: Loss, subset: str, seed: int) -> TrainingRecipe:
        """Return the training recipe of one run: the schedule of `train_set`, with `overrides` applied."""
        # Small has the steps of Full, so that their difference is due to the training set's size alone.
        has_double_steps = subset in (FULL, BALANCED, CONTROL)
        recipe = create_preset_recipe(self.train_sets[train_set], self.network, loss, has_double_steps)
        overrides = self.overrides.model_dump(exclude_none=True)
        if "steps" in overrides:
            overrides["steps"] *= 2 if has_double_steps else 1
            overrides["validate_every"] = min(2000, max(1, overrides["steps"] // 5))
        return replace(recipe, seed=seed, **overrides)


def load_balance_params(file: Path = Path("studies/balance/params.yaml")) -> BalanceParams:
    """Read and validate the parameters of the balance study."""
    params = BalanceParams.parse(read_yaml(file))
    for name in (*params.train_sets, *params.test_sets, params.validation_set, params.label_from):
        if name and name not in params.datasets:
            raise FaceveilError(f"{file} uses '{name}', which is not in 'datasets': {', '.join(params.datasets)}.")
    return params
