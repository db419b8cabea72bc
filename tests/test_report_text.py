"""The text that describes an audit or a head. The HTML report uses the same sentences as the terminal."""

import re

import pytest

from faceveil.evaluation.comparison import compare_methods
from faceveil.evaluation.results import CohortAccuracy, InconclusiveReason, Verdict
from faceveil.methods.record import ModelledAccuracy
from faceveil.metrics.results import GroupRates
from faceveil.report.comparison_text import format_pipeline_summary
from faceveil.report.error_rates import describe_fnmr_by_group
from faceveil.report.findings import describe_verdict, get_worst_verdict
from faceveil.report.formatting import format_percent
from faceveil.report.headline import build_headline
from faceveil.report.terminal import format_audit_summary
from tests.audits import get_audit_with_all_threats, get_head_audit, get_unprotected_audit
from tests.conftest import ROOT


def summarize_audit(result, **leakage_changes):
    if leakage_changes:
        result = result.copy_with(attributes={"gender": result.leakage.copy_with(**leakage_changes)})
    return " ".join(format_audit_summary(result).split())


def test_headline_is_highest_leakage_and_other_results_are_listed():
    fitted = CohortAccuracy(strongest=0.66, interval=(0.6, 0.7), attacker="any", people={"a": 1})
    text = summarize_audit(
        get_unprotected_audit(), strongest=0.55, projected=0.7, recorded=0.68, worst=0.7, fitted=fitted, new=fitted
    )
    assert "These templates reveal gender. The leakage of gender is 70.0 % balanced accuracy" in text
    expected = ("Training-subject leakage 66.0 %", "Extrapolated leakage 70.0 %", "Recorded leakage 68.0 %")
    assert all(line in text for line in expected)


@pytest.mark.slow
def test_summary_states_protection_status_and_input_for_missing_threat_model():
    recorded = get_unprotected_audit().copy_with(protection_unknown=False)
    plain, protected = summarize_audit(recorded), summarize_audit(recorded.copy_with(method="veil"))
    assert "Protection unknown" in summarize_audit(get_unprotected_audit())
    assert "file is not protected" in plain and re.search("Not evaluated[^`]+`--attacker-data`", plain)
    assert "file is protected" in protected and re.search("Not evaluated[^`]+`--head`", protected)
    before = get_head_audit().copy_with(unprotected=get_unprotected_audit())
    assert "file itself is not protected, and still reveals gender" in summarize_audit(before)
    assert "Not evaluated" not in summarize_audit(before)


def test_each_inconclusive_reason_has_explanation_and_remedy():
    def split_summary(*doubts):
        return summarize_audit(
            get_unprotected_audit(), verdict=Verdict.INCONCLUSIVE, doubts=doubts, people_needed=1200
        ).split("Next:")

    assert (
        len({split_summary()[0], *(split_summary(reason)[0] for reason in InconclusiveReason)})
        == len(InconclusiveReason) + 1
    )
    assert all(split_summary(reason)[1] != split_summary()[1] for reason in InconclusiveReason)
    assert (
        "Excluding a leak needs about 1,200 subjects in each class, and the smallest class has 110"
        in split_summary(InconclusiveReason.NO_POWER)[0]
    )


def test_summary_reports_model_labels_and_escapes_excluded_classes():
    assert re.search(
        "model-labelled.*accuracy is 93.0 %", summarize_audit(get_unprotected_audit(), labeller_accuracy=0.93)
    )
    assert "model-labelled" not in summarize_audit(get_unprotected_audit())
    assert r"classes with too few subjects (red\x1b[31m: 2)" in summarize_audit(get_head_audit())


def test_refit_is_advised_for_leaking_attribute_that_head_does_not_hide():
    result = get_head_audit()
    leaking = result.copy_with(attributes={"eye colour": result.leakage.copy_with(verdict=Verdict.LEAKS)})
    assert "Refit with `--hide 'gender,eye colour'`" in summarize_audit(leaking)


def test_summary_opens_with_leakage_before_and_after_chance_level_and_cost():
    result = get_head_audit()
    header, leakage_row, cost_row, blank_line = (
        " ".join(line.split()) for line in format_audit_summary(result).splitlines()[:4]
    )
    leakages = [format_percent(side.leakage.worst) for side in (result.unprotected, result)]
    fnmrs = [format_percent(side.fairness.fnmr, 2) for side in (result.unprotected, result)]
    assert (header, blank_line) == ("Before After Chance level Verdict", "")
    assert leakage_row == " ".join(["Leakage of gender", *leakages, "50 %", result.leakage.verdict])
    assert cost_row == " ".join(["Cost: FNMR", *fnmrs])


def test_unhidden_attribute_is_reported_and_judged_only_without_a_head():
    result = get_head_audit()
    verdicts = {"gender": Verdict.NO_LEAK_FOUND, "site": Verdict.LEAKS}
    result = result.copy_with(
        attributes={name: leakage.copy_with(verdict=verdicts[name]) for name, leakage in result.attributes.items()}
    )
    assert describe_verdict(result) == "No leak of gender was found after protection."
    (note,) = build_headline([result]).notes
    assert re.fullmatch("The head was not fitted to hide site, whose leakage is .*verdict: leaks\\)\\.", note)
    assert describe_verdict(result.copy_with(head=None)).endswith("still reveal site.")
    assert get_worst_verdict(result.copy_with(attributes={"site": result.leakage})) == Verdict.INCONCLUSIVE


def test_deletion_is_advised_only_after_reenrolment_warning_and_never_for_deployed_store():
    assert re.search("needs every subject to enrol again.*delete the unprotected", summarize_audit(get_head_audit()))
    deployed = summarize_audit(
        get_head_audit().copy_with(deployed=True, unprotected=None, tradeoff=None),
        doubts=[InconclusiveReason.CONTROL_UNAVAILABLE],
    )
    assert "no result from before protection" in deployed
    assert not re.search("delete|faceveil protect|Before|Repeat the audit with the head", deployed)


def test_summary_reports_several_templates_irreversibility_and_unlinkability():
    text = summarize_audit(get_audit_with_all_threats())
    expected = ["With several templates 99.5 %", "its key it is 98.0 %, and without the key 0.2 %", "key it is 85.0 %"]
    expected += ["Store only one template", "Do not rely on different keys"]
    assert [part for part in expected if part not in text] == []
    unmeasured = summarize_audit(get_head_audit().copy_with(irreversibility=None, unlinkability=None))
    assert unmeasured.count("This was not measured") == 2 and "Do not rely on different keys" not in unmeasured


def test_pipeline_summary_shows_seed_statistics_or_claims_no_difference():
    first = get_head_audit().copy_with(variant="veil", backbone_name="drawn", trained_on="drawn", tested_on="drawn")

    def replace_leakage(value, verdict):
        return first.copy_with(attributes={"gender": first.leakage.copy_with(worst=value, verdict=verdict)})

    first, second = replace_leakage(0.55, Verdict.WEAK_LEAK), replace_leakage(0.65, Verdict.LEAKS)

    def summarize_pipeline(replicates):
        comparison = compare_methods(first.unprotected, {"veil": first}, replicates={"veil": replicates})
        return " ".join(format_pipeline_summary([first], [comparison]).split())

    one_seed, two_seeds = summarize_pipeline([]), summarize_pipeline([second])
    assert "No difference is claimed for veil" in one_seed and "±" not in one_seed and "drawn" not in one_seed
    assert re.search("veil, 2 seeds Leakage of gender [\\d.]+ % 60.0 ± 7.1 % 50 % leaks", two_seeds)
    assert "No difference is claimed" not in two_seeds


def test_modelled_fnmr_is_marked_and_shown_only_without_a_measured_one():
    result = get_head_audit()
    modelled = ModelledAccuracy(fmr=0.001, fnmr=0.123, fnmr_by_score={}, enrollment_samples=1, has_mated_pairs=False)
    result = result.copy_with(head=result.head.copy_with(held_out=result.head.held_out.copy_with(modelled=modelled)))
    assert "modelled" not in summarize_audit(result)
    text = summarize_audit(
        result.copy_with(
            fairness=result.fairness.copy_with(fnmr=None), verification=result.verification.copy_with(eer=None)
        )
    )
    assert "Cost: FNMR (modelled) n/a 12.3 %" in text and "It is not measured, and assumes" in text


def test_summary_gives_identification_threshold_for_gallery_size():
    identification = get_unprotected_audit().identification
    text = summarize_audit(get_unprotected_audit())
    assert re.search(f"gallery of 100 subjects .* use the threshold {identification.for_gallery.threshold:.3f}", text)
    interval = identification.for_gallery.copy_with(false_alarm_interval=(0.0000312, 0.0246))
    changed = get_unprotected_audit().copy_with(identification=identification.copy_with(for_gallery=interval))
    assert "between 0.0031 % and 2.5 % (95 % interval)" in summarize_audit(changed)
    assert f"the FPIR would be {format_percent(identification.false_alarms_at_verification_threshold)}" in text


@pytest.mark.parametrize(("margin", "is_significant"), [(0.005, True), (0.025, False)])
def test_group_fnmr_difference_is_significant_only_for_narrow_intervals(margin, is_significant):
    def build_audit(**fnmr):
        rates = GroupRates(genuine_pairs=1, impostor_pairs=1, tar_at_far={}, photos=2, people=1)
        classes = {
            key: rates.copy_with(fnmr=rate, fnmr_interval=(rate - margin, rate + margin)) for key, rate in fnmr.items()
        }
        result = get_head_audit()
        by_site = {"site": result.fairness.by_attribute["site"].copy_with(classes=classes)}
        return result.copy_with(fairness=result.fairness.copy_with(by_attribute=by_site))

    sentence = describe_fnmr_by_group(
        build_audit(north=0.03, south=0.05).copy_with(unprotected=build_audit(north=0.028, south=0.026))
    )[-1]
    assert "By site, the FNMR rises most for “south”, from 2.60 % to 5.00 %" in sentence
    assert ("significantly higher than for “north”" in sentence, "may be chance" in sentence) == (
        is_significant,
        not is_significant,
    )


def test_report_source_hard_codes_no_gender_class():
    sources = [file for file in (ROOT / "faceveil" / "report").iterdir() if file.is_file()]
    assert sources and not [
        file.name for file in sources if re.search(r"(?i)\b(female|male|women|men)\b", file.read_text("utf-8"))
    ]
