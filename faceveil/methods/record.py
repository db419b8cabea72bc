"""The record that is stored in a head's file. Its field names are part of the file format."""

from typing import Any

from faceveil.core.records import BackboneRecord, Interval, Record, optional_field
from faceveil.metrics.results import HeldOutAccuracy
from faceveil.metrics.tail import NonMatedTail
from faceveil.metrics.thresholds import SearchCurve

Strength = dict[str, int | float | str]


class Trial(Record):
    """The validation results of one strength of a method. Those of veil are modelled."""

    strength: Strength
    eer: float
    leakage: float
    pic: float | None = optional_field()
    fnmr: float | None = optional_field()
    """The FNMR at the FMR that the option `fmr` gives. Only veil records it."""


class UnprotectedBaseline(Record):
    """The validation results of the unprotected templates."""

    eer: float
    leakage: float | None = optional_field()


class ModelledAccuracy(Record):
    """The FNMR at the head's threshold for the FMR `fmr`. It comes from a model of the scores, and is not measured."""

    fmr: float
    fnmr: float
    """Over all mated pairs, with `enrollment_samples` samples averaged in each reference."""
    fnmr_by_score: dict[str, float]
    """For a mated pair whose unprotected cosine similarity is the key."""
    enrollment_samples: int
    has_mated_pairs: bool
    """If False, the store had too few mated pairs, and `fnmr` assumes the unprotected mated scores of LFW."""


class Thresholds(Record):
    """A head's decision thresholds and their error rates. Dictionaries are keyed by FMR."""

    threshold: float | None = optional_field()
    """The threshold at which the FMR equals the FNMR."""
    threshold_at_far: dict[str, float] | None = optional_field()
    fnmr_at_far: dict[str, float] | None = optional_field()
    """The FNMR at each of those thresholds."""
    fnmr_interval_at_far: dict[str, Interval] | None = optional_field()
    """The confidence interval of the FNMR, for the one FMR at which an audit reports it."""
    unprotected_fnmr_at_far: dict[str, float] | None = optional_field()
    search: SearchCurve | None = optional_field()
    non_mated_tail: NonMatedTail | None = optional_field()
    """The model from which identification thresholds are computed. Older heads have `search` instead."""
    modelled: ModelledAccuracy | None = optional_field()
    accuracy: HeldOutAccuracy | None = optional_field()
    """The full results from which the fields above are taken. Older heads have none."""


class Selection(Thresholds):
    """How the strength was selected: the criterion `by`, and the results of every strength that was `tried`."""

    by: str
    unprotected: UnprotectedBaseline
    tried: list[Trial]
    within_budget: bool | None = optional_field()


class AttributeLeakage(Record):
    """The balanced accuracy of the strongest attacker for one attribute, measured and extrapolated (`projected`)."""

    leakage: float
    interval: Interval
    chance: float
    people: dict[str, int]
    projected: float
    projected_interval: Interval
    fitted: float | None = optional_field()
    """The leakage on the training subjects."""
    fitted_interval: Interval | None = optional_field()
    model_labelled: bool = False


class HeldOutMetrics(Thresholds):
    """Results on subjects that are not in the training set of the head that protected them."""

    leakage: float
    interval: Interval
    attacker_people: int
    people: dict[str, int]
    eer: float | None
    """None, like `unprotected_eer`, if the training set has no mated pair."""
    unprotected_eer: float | None
    attributes: dict[str, AttributeLeakage] | None = optional_field()
    """The leakage of each hidden attribute. The fields above describe the first. Absent in heads of release 0.1."""


class DistributionSummary(Record):
    """Statistics that distinguish the training templates' backbone from others, and describe no single subject."""

    axes: str
    """The mean and the axes of least variance: float16, in base 64."""
    weak_share: float
    """The median share of a template's energy in those axes."""
    level: float
    """The mean cosine similarity to the vector of ones."""


class HeadRecord(Record):
    """A head's method, options, training data and metrics. `drawn` is True for synthetic training data."""

    method: str = "external"
    options: dict[str, Any] = {}
    strength: Strength = {}
    layout: dict[str, int] = {}
    backbone: BackboneRecord | None = None
    drawn: bool = False
    people: dict[str, int] = {}
    selection: Selection | None = optional_field()
    curve: list[dict[str, int | float]] | None = optional_field()
    held_out: HeldOutMetrics | None = optional_field()
    reference_people: int | None = optional_field()
    adds_mirror: bool | None = optional_field()
    """If templates include the horizontally flipped view, the head protects both views and adds the outputs."""
    id: str | None = optional_field()
    """The identifier of the weights, which does not depend on the key."""
    key: str | None = optional_field()
    """A hash that identifies the key without revealing it. Absent if the head is unkeyed."""
    summary: DistributionSummary | None = optional_field()
    fingerprints: str | None = optional_field()
    """A six-byte hash of each training template, in base 64."""
    fingerprint_centre: str | None = optional_field()
    """Absent in heads of release 0.1, whose fingerprints match identical values only."""

    protected_fingerprints: str | None = optional_field()
    """A six-byte hash of each protected training template before the key, in base 64."""

    def get_thresholds(self) -> Thresholds:
        """Return the thresholds and their error rates. Every field is None if the head records none."""
        return self.held_out or self.selection or Thresholds()

    def strip_private_fields(self) -> "HeadRecord":
        """Return the record without the fingerprints, the distribution summary and the full accuracy results."""
        return self.copy_with(
            summary=None,
            fingerprints=None,
            fingerprint_centre=None,
            protected_fingerprints=None,
            held_out=self.held_out and self.held_out.copy_with(accuracy=None),
            selection=self.selection and self.selection.copy_with(accuracy=None),
        )
