"""Albiero et al. 2020: does the gender ratio of the training set decide the accuracy for each gender?

The exported names are the API of the scripts in `studies/balance/stages/`. Each is imported on its first use.
"""

# ruff: noqa: F401
from typing import TYPE_CHECKING

from faceveil.core.lazy import export_lazily

if TYPE_CHECKING:
    from faceveil.balance.evaluation import evaluate_models
    from faceveil.balance.page import write_balance_report
    from faceveil.balance.params import BalanceParams, load_balance_params
    from faceveil.balance.plan import load_subsets, write_subsets
    from faceveil.balance.runs import train_subsets
    from faceveil.balance.splits import BalanceSplits, prepare_dataset

_EXPORTS = {
    "faceveil.balance.evaluation": ["evaluate_models"],
    "faceveil.balance.page": ["write_balance_report"],
    "faceveil.balance.params": ["BalanceParams", "load_balance_params"],
    "faceveil.balance.plan": ["load_subsets", "write_subsets"],
    "faceveil.balance.splits": ["BalanceSplits", "prepare_dataset"],
    "faceveil.balance.runs": ["train_subsets"],
}
__getattr__, __all__ = export_lazily(__name__, _EXPORTS)
