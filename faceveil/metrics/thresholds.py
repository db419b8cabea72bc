"""Thresholds for a target error rate, from a head's measured thresholds."""

from collections.abc import Mapping

import numpy as np

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Record
from faceveil.metrics.tail import NonMatedTail, fit_tail_to_thresholds


class SearchCurve(Record):
    """An older head's identification threshold for each FPIR (`false_alarm_rates`), at one gallery size."""

    gallery_size: int
    false_alarm_rates: list[float]
    thresholds: list[float]


def interpolate_fmr_threshold(measured: Mapping[str, float], fmr: float) -> float:
    """Return the threshold for `fmr`, interpolated in log FMR between the `measured` thresholds by FMR key."""
    measured_fmrs = sorted(map(float, measured))
    if not measured_fmrs or not measured_fmrs[0] <= fmr <= measured_fmrs[-1]:
        supported_range = f"from {measured_fmrs[0]:g} to {measured_fmrs[-1]:g}" if measured_fmrs else "for no rate"
        raise FaceveilError(
            f"The head has no threshold for a false match rate of {fmr:g}. "
            f"Its pairs support thresholds {supported_range}."
        )
    return float(np.interp(np.log(fmr), np.log(measured_fmrs), [measured[key] for key in sorted(measured, key=float)]))


def convert_to_tail(curve: SearchCurve | None, measured: Mapping[str, float]) -> NonMatedTail | None:
    """Return the tail that an older head's `curve` implies, or else its `measured` thresholds by FMR key."""
    if curve and len(curve.thresholds) > 1:
        fmrs = -np.expm1(np.log1p(-np.array(curve.false_alarm_rates)) / curve.gallery_size)
        return fit_tail_to_thresholds(fmrs[::-1], np.array(curve.thresholds[::-1]))
    keys = sorted(measured, key=float, reverse=True)
    return fit_tail_to_thresholds(np.array(keys, float), np.array([measured[key] for key in keys]))
