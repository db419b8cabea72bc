"""Pooling results over seeds, and testing which differences are significant."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from faceveil.balance.params import BalanceParams
from faceveil.core.records import Json
from faceveil.io.genders import FEMALE, MALE
from faceveil.metrics.results import Histogram

MIN_SEED_COUNT = 3
QUICK_MODE_NOTE = "Quick mode: only a head was trained. The backbone's own training set is not controlled."


@dataclass(frozen=True)
class Estimate:
    """A TMR, or a linear combination of TMRs.

    `values` has one row per seed: the measured value, followed by its value in each bootstrap resample of the test
    subjects. The row of a run without a result is NaN.
    """

    values: np.ndarray

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.values + other.values)

    def __mul__(self, factor: float) -> "Estimate":
        return Estimate(self.values * factor)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + other * -1

    @property
    def _finite_values(self) -> np.ndarray:
        return self.values[np.isfinite(self.values[:, 0])]

    @property
    def mean(self) -> float | None:
        """The mean over the seeds that have a result, or None if there is none."""
        return float(self._finite_values[:, 0].mean()) if len(self._finite_values) else None

    @property
    def half_width(self) -> float | None:
        """The half-width of a 95 % interval, for the sampling of test subjects and, with several seeds, of training
        runs.
        """
        if not (seed_count := len(values := self._finite_values)):
            return None
        seed_half_width = stats.t.ppf(0.975, seed_count - 1) * stats.sem(values[:, 0]) if seed_count > 1 else 0
        return float(np.hypot(1.96 * values[:, 1:].mean(axis=0).std(), seed_half_width))

    @property
    def verdict(self) -> str:
        """Whether a difference is significant: its interval must exclude 0, with at least MIN_SEED_COUNT seeds."""
        if self.mean is None or self.half_width is None:
            return "no result"
        if abs(self.mean) <= self.half_width:
            return "within noise"
        return "real" if len(self._finite_values) >= MIN_SEED_COUNT else f"needs {MIN_SEED_COUNT} seeds"


@dataclass(frozen=True)
class ResultCell:
    """The runs of one training set, loss and subset, one per seed, as evaluated on one test set."""

    runs: list[Json]
    test_set: str

    def estimate_tmr(self, gender: str) -> Estimate:
        """Return the TMR of `gender` for each seed."""
        results = [(run["tests"].get(self.test_set) or {}).get(gender) for run in self.runs]
        rows = [[result["tar"], *result["resampled"]] if result else [np.nan] for result in results]
        return Estimate(np.array(np.broadcast_arrays(*rows)))

    @property
    def mean_tmr(self) -> Estimate:
        """The mean of the male and female TMRs."""
        return (self.estimate_tmr(MALE) + self.estimate_tmr(FEMALE)) * 0.5

    @property
    def first_results(self) -> Json:
        """The results of the first seed that has any."""
        return next((run["tests"][self.test_set] for run in self.runs if run["tests"]), {})

    @property
    def validation_tmr(self) -> float | None:
        """The validation TMR of the selected checkpoint, as the mean over the seeds that did not diverge."""
        tmrs = [max(point["validation"] for point in run["curve"]) for run in self.runs if "curve" in run]
        return float(np.mean(tmrs)) if tmrs else None

    def get_histogram(self, gender: str) -> Histogram | None:
        """Return the score histogram of `gender` from the first seed that has results, or None."""
        fields = (self.first_results.get(gender) or {}).get("histogram")
        return Histogram(**fields) if fields else None


def estimate_gender_specific_tmr(cells: Mapping[str, ResultCell]) -> Estimate:
    """Return the mean TMR of two matchers: the subset M100 for men, and F100 for women. `cells` is by subset."""
    return (cells["M100"].estimate_tmr(MALE) + cells["F100"].estimate_tmr(FEMALE)) * 0.5


# The cells by training set and test set, then by loss, then by subset.
ResultGrid = dict[tuple[str, str], dict[str, dict[str, ResultCell]]]


def build_result_grid(evaluations: Sequence[Json]) -> ResultGrid:
    """Arrange the outputs of `evaluate_models` by training set and test set, loss and subset."""
    grid: ResultGrid = defaultdict(dict)
    for evaluation in evaluations:
        for test_set in evaluation["runs"]["untrained"][0]["tests"]:
            cells = {subset: ResultCell(runs, test_set) for subset, runs in evaluation["runs"].items()}
            grid[evaluation["train_set"], test_set][evaluation["loss"]] = cells
    return grid


def build_csv_rows(grid: ResultGrid, plan: Json, params: BalanceParams) -> list[Json]:
    """Return one CSV row for each training set, test set, loss and subset of `grid`."""
    rows = []
    for (train_set, test_set), losses in grid.items():
        for loss, cells in losses.items():
            for subset, sizes in plan["train_sets"][train_set]["subsets"].items():
                cell = cells[subset]
                tmrs = {"male": cell.estimate_tmr(MALE), "female": cell.estimate_tmr(FEMALE), "mean": cell.mean_tmr}
                row = {"train_set": train_set, "test_set": test_set, "loss": loss, "subset": subset, **sizes}
                row |= {f"tar_{name}": tmr.mean for name, tmr in tmrs.items()}
                row |= {"tar_untrained": cells["untrained"].mean_tmr.mean, "far": params.far}
                row |= {f"tar_{name}_plus_minus": tmr.half_width for name, tmr in tmrs.items()}
                row |= {
                    "seeds": len(cell.runs),
                    "status": "; ".join(sorted({run["status"] for run in cell.runs})),
                    "cluster_agreement": cell.first_results.get("clusters"),
                    "network": params.network,
                    "labels": plan["train_sets"][train_set]["labels"],
                    "drawn": plan["drawn"],
                    "note": QUICK_MODE_NOTE if params.network == "head" else "",
                }
                rows.append(row)
    return rows
