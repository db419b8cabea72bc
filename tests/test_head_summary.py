"""The summary and the advice that `fit` prints."""

import pytest

from faceveil.methods.record import Trial, UnprotectedBaseline
from faceveil.report.formatting import format_percent
from faceveil.report.head_summary import format_fit_summary
from faceveil.report.tuning_advice import describe_failed_protection
from tests.audits import get_fitted_head


def summarize_head(**changes):
    return " ".join(format_fit_summary(get_fitted_head().record.copy_with(**changes)).split())


def replace_leakage(**changes):
    held_out = get_fitted_head().record.held_out
    return held_out.copy_with(attributes={"gender": held_out.attributes["gender"].copy_with(**changes)})


def test_fit_summary_lists_leakage_fnmr_and_unmeasured_attributes():
    record = get_fitted_head().record
    held_out, leakage = record.held_out, record.held_out.attributes["gender"]
    text = summarize_head(
        options=record.options | {"hide": ["gender", "age"]},
        held_out=held_out.copy_with(attributes={"gender": leakage.copy_with(model_labelled=True)}),
    )
    expected = [
        f"held-out {format_percent(leakage.leakage)}",
        f"training {format_percent(leakage.fitted)}",
        f"estimate {format_percent(leakage.projected)}",
    ]
    expected += ["gender, model-labelled", "Unmeasured age", f"{held_out.threshold_at_far['0.01']:.3f} for 1 % FMR"]
    protected_fnmr, before = (
        format_percent(rates["0.01"], 2) for rates in (held_out.fnmr_at_far, held_out.unprotected_fnmr_at_far)
    )
    expected += [protected_fnmr, f"at 1 % FMR, against {before} unprotected"]
    assert [part for part in expected if part not in text] == []


def summarize_leaking_head(options, is_within_budget=True, lower_fnmr=0.125, **changes):
    record = get_fitted_head().record
    tried = [
        Trial(strength={"direct": 40}, eer=0.04, fnmr=lower_fnmr, leakage=0.55),
        Trial(strength={"direct": 80}, eer=0.02, fnmr=0.02, leakage=0.8),
    ]
    selection = record.selection.copy_with(
        tried=tried, unprotected=UnprotectedBaseline(eer=0.01), within_budget=is_within_budget
    )
    return summarize_head(
        options=record.options | options,
        strength={"direct": 80},
        selection=selection,
        held_out=replace_leakage(leakage=0.8),
        **changes,
    )


@pytest.mark.parametrize(
    ("options", "is_within_budget", "advice"),
    [
        ({"budget": 1}, False, "No head keeps within a budget of 1 times the unprotected EER"),
        ({"fnmr": 0.03}, False, "No head keeps within a budget of 3 % FNMR at 0.1 % FMR"),
        ({"max_leakage": 0.6}, True, "It was tuned for 60 %"),
        ({"max_leakage": 0.51}, False, "No head leaks as little as 51 %"),
    ],
)
def test_fit_advice_names_the_missed_limit(options, is_within_budget, advice):
    assert advice in summarize_leaking_head(options, is_within_budget)


def test_each_suggestion_states_its_cost():
    text = summarize_leaking_head({})
    assert "`-S dimension=40`" in text and "FNMR of 12.5 % at 0.1 % FMR, and 4.0 times the unprotected EER" in text
    assert "`--reference fairface --backbone MODEL`" in text and "costs a download" in text
    assert "must then enrol with three samples" in summarize_leaking_head({}, reference_people=5000)
    assert "-S dimension" not in summarize_leaking_head({}, lower_fnmr=0.98)


@pytest.mark.parametrize(
    ("changes", "is_refused"),
    [
        ({"leakage": 0.84, "fitted": 0.84, "projected": 0.99}, False),
        ({"leakage": 0.86, "fitted": 0.5}, True),
        ({"leakage": 0.5, "fitted": 0.86}, True),
        ({"leakage": 0.8, "fitted": 0.3, "chance": 0.25}, True),
    ],
)
def test_refusal_depends_on_measured_leakage_of_either_cohort(changes, is_refused):
    record = get_fitted_head().record.copy_with(held_out=replace_leakage(**changes))
    assert bool(describe_failed_protection(record)) == is_refused


def test_fit_summary_distinguishes_keyed_unkeyed_and_folded_heads():
    keyed, unkeyed, folded = (
        summarize_head(),
        summarize_head(key=None),
        summarize_head(key=None, layout={"direct": 2, "folded": 2}),
    )
    assert "it is a secret" in keyed and "unkeyed" not in keyed and "Fit a new one" not in keyed
    assert "unkeyed" in unkeyed and "faceveil rekey" in unkeyed
    assert "Fit a new one" in folded and "faceveil rekey" not in folded
