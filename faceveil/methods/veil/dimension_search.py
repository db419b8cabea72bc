"""Choosing veil's dimension. Leakage rises with it steadily, so it is the lowest that the accuracy limit allows."""

import math
from collections.abc import Callable

import numpy as np
from scipy.interpolate import pchip_interpolate

from faceveil.core.arrays import l2_normalize, take_rows
from faceveil.core.parallel import map_threads
from faceveil.methods.record import Selection, Trial, UnprotectedBaseline
from faceveil.methods.veil import VeilOptions
from faceveil.methods.veil.cross_validation import CrossValidation, build_folds
from faceveil.methods.veil.fitting import Population
from faceveil.methods.veil.leakage_model import estimate_leakage
from faceveil.methods.veil.projection import MIN_DIMENSION
from faceveil.methods.veil.score_model import ScoreModel, estimate_mated_scores, get_nominal_mated_scores
from faceveil.metrics.tradeoff import MIN_EER

# 1 / default dimension = 1 / FLAT_DIMENSION + SPECTRUM_WEIGHT / effective rank, where the effective rank is the
# inverse of the variance of unprotected non-mated scores. Both were set on LFW's train half with two backbones.
FLAT_DIMENSION, SPECTRUM_WEIGHT = 95, 0.6
# A store without mated pairs has no within-subject scatter to avoid, and needs this many times the dimensions.
UNPAIRED_FACTOR = 1.07
# Each further hidden attribute costs accuracy, which this many times the dimensions regain.
ATTRIBUTE_FACTOR = 1.035
# Balancing needs spare components, so the default takes at most this share of them.
MAX_DEFAULT_SHARE = 0.6
# By default the EER may rise by this factor, or by this much if that is more. A factor alone would leave a very
# accurate backbone so many dimensions that it hid nothing.
DEFAULT_BUDGET, DEFAULT_EER_RISE = 2.3, 0.007
# An explicit limit is met with this share of it, since a head at the limit exceeds it on half of all new populations.
# Where the curve is flat that margin would cost most of the privacy, so it may raise the dimension by this factor only.
TARGET_LIMIT_SHARE, MAX_MARGIN_FACTOR = 0.93, 1.25
# The default dimension stands unless it is outside this quantile range of the dimensions that resamples would choose.
CONFIDENCE_QUANTILES = (0.01, 0.99)
# It then moves by a share n / (n + this) of the distance in logarithm, for n subjects with mated pairs, because the
# bootstrap understates the error of a few subjects' tail.
DEFAULT_SUBJECT_COUNT = 150
# A lower default comes from a spectrum far steeper than those it was set on, so mated pairs alone then decide.
MIN_TRUSTED_DIMENSION = 16
# With several enrolment samples, the FNMR at this FMR stays that of a single sample at its own dimension.
ENROLLMENT_FMR = 1e-4
# The score model is fitted at these multiples of the default dimension, and its error rates are interpolated.
DIMENSION_FACTORS = (0.12, 0.25, 0.5, 1, 1.7, 3)


class DimensionSearch:
    """Modelled error rates and leakage by dimension, from linear networks on held-out folds.

    Attributes:
        has_mated_pairs: False if the mated scores are the nominal distribution, and not the store's.
        single_scores: The unprotected mated scores of two single samples.
        enrolled_scores: The same with `options.enrollment_samples` samples in the reference.
        curve: The score model of each dimension, in ascending order.
        trials: The modelled results of the same dimensions.
    """

    def __init__(self, population: Population, options: VeilOptions, cutoff: float | None = None) -> None:
        self.options, self.validation = options, CrossValidation(build_folds(population, options.seed, cutoff))
        store, rows, folds = population.store, population.rows, self.validation.folds
        unit = l2_normalize(take_rows(store.embeddings, rows))
        measured = estimate_mated_scores(unit, store.person[rows], self.validation.baseline)
        self.has_mated_pairs, self.single_scores = measured is not None, measured or get_nominal_mated_scores()
        self.enrolled_scores = self.single_scores.average_references(options.enrollment_samples)
        self.unprotected_eers = self.validation.predict_unprotected_eers(self.single_scores)
        available = min(fold.fitter.space.max_dimension for fold in folds)
        self.max_dimension = min(options.width, available)
        default = 1 / (1 / FLAT_DIMENSION + SPECTRUM_WEIGHT * self.validation.unprotected_model.non_mated_std**2)
        default *= (1 if self.has_mated_pairs else UNPAIRED_FACTOR) * ATTRIBUTE_FACTOR ** (len(population.hidden) - 1)
        # The default was set on backbones with spare components. For any other, it does not outweigh mated pairs.
        self.prior_subject_count = DEFAULT_SUBJECT_COUNT if default <= MAX_DEFAULT_SHARE * available else 0
        default = min(default, MAX_DEFAULT_SHARE * available)
        self.default_dimension = float(np.clip(default, MIN_DIMENSION, self.max_dimension))
        grid = np.clip(np.multiply(DIMENSION_FACTORS, self.default_dimension), MIN_DIMENSION, self.max_dimension)
        dimensions = np.unique(grid.round().astype(int)).tolist()

        def run_trial(dimension: int) -> tuple[ScoreModel, Trial]:
            networks = [fold.fitter.fit_network(dimension, gated=False) for fold in folds]
            model = self.validation.fit_model([network.transform for network in networks])
            return model, Trial(
                strength={"direct": dimension},
                eer=float(self._predict_eers(model)[0]),
                fnmr=float(self._predict_fnmrs(model)[0]),
                leakage=estimate_leakage(population, folds, dimension),
            )

        models, self.trials = zip(*map_threads(run_trial, dimensions, "Tuning"), strict=True)
        self.curve = dict(zip(dimensions, models, strict=True))

    def select_dimension(self) -> int:
        """Return the dimension that the options ask for, or the nearest in `curve` if none meets their limit."""
        options = self.options
        if options.dimension:
            return min(options.dimension, self.max_dimension)
        if options.max_leakage:
            rising = np.maximum.accumulate([trial.leakage for trial in self.trials])
            return math.floor(np.interp(options.max_leakage, rising, list(self.curve)))
        if options.fnmr:
            return self._find_dimension_within(self._predict_fnmrs, options.fnmr)
        if options.budget:
            return self._find_dimension_within(self._predict_eers, options.budget * self._get_budget_eer())
        return round(self._select_default_dimension())

    def build_selection(self) -> Selection:
        """Return the record of the search."""
        options, trials, is_within_budget = self.options, self.trials, True
        if options.max_leakage:
            is_within_budget = trials[0].leakage <= options.max_leakage
        elif options.fnmr:
            is_within_budget = any(trial.fnmr <= options.fnmr for trial in trials)
        elif options.budget:
            is_within_budget = any(trial.eer <= options.budget * self._get_budget_eer() for trial in trials)
        return Selection(
            by=options.select_by,
            unprotected=UnprotectedBaseline(eer=float(self.unprotected_eers[0])),
            tried=list(trials),
            within_budget=is_within_budget,
        )

    def _select_default_dimension(self) -> float:
        dimension, single, eers = self.default_dimension, self.single_scores, self.unprotected_eers
        if self.has_mated_pairs:
            limits = np.maximum(DEFAULT_BUDGET * eers, eers + DEFAULT_EER_RISE)
            resampled = self._invert_curve(lambda model: model.predict_eer(single), limits)
            nearest = float(np.clip(dimension, *np.quantile(resampled, CONFIDENCE_QUANTILES)))
            share = single.subject_count / (single.subject_count + self.prior_subject_count)
            is_trusted = dimension >= MIN_TRUSTED_DIMENSION
            dimension = dimension * (nearest / dimension) ** share if is_trusted else math.ceil(resampled[0])
        if self.options.enrollment_samples == 1:
            return dimension
        dimensions, log_fnmrs = self._interpolate_curve(lambda model: model.predict_fnmr(single, ENROLLMENT_FMR))
        limit = np.exp(np.interp(dimension, dimensions, log_fnmrs[0]))
        lowest = self._invert_curve(lambda model: model.predict_fnmr(self.enrolled_scores, ENROLLMENT_FMR), limit)[0]
        return min(dimension, lowest)

    def _get_budget_eer(self) -> float:
        return max(float(self.unprotected_eers[0]), MIN_EER)

    def _predict_eers(self, model: ScoreModel) -> np.ndarray:
        return model.predict_eer(self.enrolled_scores)

    def _predict_fnmrs(self, model: ScoreModel) -> np.ndarray:
        return model.predict_fnmr(self.enrolled_scores, self.options.fmr)

    def _find_dimension_within(self, predict: Callable[[ScoreModel], np.ndarray], limit: float) -> int:
        exact, with_margin = (self._invert_curve(predict, share * limit)[0] for share in (1, TARGET_LIMIT_SHARE))
        return math.ceil(min(with_margin, MAX_MARGIN_FACTOR * exact))

    def _interpolate_curve(self, predict: Callable[[ScoreModel], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return each dimension in the range of `curve`, (G,), and the log error rate of each histogram, (B, G)."""
        log_errors = np.log(np.minimum.accumulate([predict(model) for model in self.curve.values()]) + 1e-12)
        dimensions = np.arange(min(self.curve), max(self.curve) + 1)
        if len(dimensions) > 1:
            log_errors = pchip_interpolate(np.log(list(self.curve)), log_errors, np.log(dimensions))
        return dimensions, log_errors.T

    def _invert_curve(self, predict: Callable[[ScoreModel], np.ndarray], limits: np.ndarray | float) -> np.ndarray:
        """Return for each histogram the dimension at which its error rate meets its limit."""
        dimensions, log_errors = self._interpolate_curve(predict)
        pairs = zip(np.broadcast_to(limits, len(log_errors)), log_errors, strict=True)
        return np.array([np.interp(-np.log(limit), -row, dimensions) for limit, row in pairs])
