"""The cost of protection in rejected attempts, for a reader who sets no threshold."""

from faceveil.evaluation.results import Audit
from faceveil.evaluation.verification import format_fmr_key
from faceveil.metrics.results import PairSource
from faceveil.report.error_rates import describe_fnmr
from faceveil.report.formatting import format_estimate, format_percent

PAIR_SOURCE_DESCRIPTIONS = {
    PairSource.STORE: "on the audited subjects",
    PairSource.HELD_OUT_SUBJECTS: "on the audited subjects that the head was not fitted on",
    PairSource.HEAD_RECORD: "when the head was fitted, on subjects that were held out",
}


def describe_cost(audit: Audit) -> str:
    """Describe how many attempts are rejected before and after protection, and where that was measured."""
    rates = audit.fairness
    if rates.fnmr is None or rates.shared_fmr is None:
        return describe_fnmr(audit)
    text = f"Of 1,000 attempts by the right person, about {1000 * rates.fnmr:,.0f} are rejected"
    if audit.unprotected and (unprotected_fnmr := audit.unprotected.fairness.fnmr) is not None:
        text += f", against {1000 * unprotected_fnmr:,.0f} before protection"
    text += (
        f". That is an FNMR of {format_estimate(rates.fnmr, rates.fnmr_interval, 2)}, measured "
        f"{PAIR_SOURCE_DESCRIPTIONS[audit.verification.source]}."
    )
    if audit.deployed and audit.head:
        recorded, key = audit.head.get_thresholds(), format_fmr_key(rates.shared_fmr)
        before, after = ((fnmrs or {}).get(key) for fnmrs in (recorded.unprotected_fnmr_at_far, recorded.fnmr_at_far))
        if before is not None and after is not None:
            text += (
                f" When the head was fitted, protection changed the FNMR from {format_percent(before, 2)} to "
                f"{format_percent(after, 2)}."
            )
    return text
