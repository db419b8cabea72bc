"""Sentences on the protection status of an audited file or a head, and the recommended next steps."""

import shlex
from typing import NamedTuple

from faceveil.core.records import Protection, Provenance
from faceveil.evaluation.results import Audit, InconclusiveReason, Leakage, Verdict
from faceveil.evaluation.verdicts import get_hidden_attributes
from faceveil.methods import METHODS, get_comparator
from faceveil.methods.record import HeadRecord
from faceveil.metrics.comparators import CosineComparator
from faceveil.report.findings import list_judged_attributes
from faceveil.report.formatting import format_list, format_percent
from faceveil.report.protection_properties import is_linkable


class Step(NamedTuple):
    """A recommended step: the `action` for a data-protection officer, and the engineer's `instruction`."""

    action: str
    instruction: str = ""


AUDIT_MORE_SUBJECTS = Step("Audit more subjects.")
AUDIT_WITH_HEAD = Step("Repeat the audit with the head that protected the templates.", "Give it as `--head`.")
AUDIT_WITH_AUXILIARY_DATA = Step(
    "Repeat the audit with labelled faces of other people, which a real attacker would have.",
    "Give such auxiliary data as `--attacker-data`.",
)
AUDIT_OTHER_SUBJECTS = Step(
    "Test the head on unprotected templates of subjects that it was not fitted on.",
    "Give those templates to `faceveil audit`, with `--head`.",
)
# A deployed store is already audited with its head, and has no unprotected templates.
DEPLOYED_STORE_REMEDIES = {
    InconclusiveReason.CONTROL_UNAVAILABLE: AUDIT_OTHER_SUBJECTS,
    InconclusiveReason.TRAINING_SUBJECTS_ONLY: AUDIT_OTHER_SUBJECTS,
}
INCONCLUSIVE_REMEDIES = {
    InconclusiveReason.TOO_FEW_SUBJECTS: AUDIT_MORE_SUBJECTS,
    InconclusiveReason.NO_POWER: AUDIT_MORE_SUBJECTS,
    InconclusiveReason.INVALID_EER: Step(
        "Check that each template is assigned to the right subject.",
        "The rows and labels must be aligned, and `--person-column` must name the subject column.",
    ),
    InconclusiveReason.HEAD_NEEDED: AUDIT_WITH_HEAD,
    InconclusiveReason.WEAK_LABELS: Step(
        "Repeat the audit with more reliable labels.",
        "Give `--labels` for some of the stored subjects, or better `--attacker-data`.",
    ),
    InconclusiveReason.TRAINING_SUBJECTS_ONLY: Step("Audit held-out subjects, which the head was not fitted on."),
    InconclusiveReason.CONTROL_FAILED: Step(
        "Check that the labels belong to these templates.",
        "They must be joined on the right column, or be in the templates' order. If the file is protected, give its "
        "head as `--head`.",
    ),
    InconclusiveReason.CONTROL_UNAVAILABLE: AUDIT_WITH_HEAD,
    InconclusiveReason.ROWS_NOT_PAIRED: Step(
        "Check that the protected templates correspond to the unprotected ones.",
        "Keep the order of the rows in the protected file, or give both files a 'path'.",
    ),
    InconclusiveReason.MIXED_BACKBONES: Step("Audit the templates of each recognition model in a file of their own."),
    InconclusiveReason.LABELS_CONTRADICT_RECORD: Step(
        "Check that the labels belong to these templates, or repeat the audit with labelled faces of other people.",
        "Check the column of `--join-on`, or give auxiliary data as `--attacker-data`.",
    ),
    InconclusiveReason.LABELS_NOT_VERIFIED: Step(
        "Confirm the result with labelled faces of other people.", "Give such auxiliary data as `--attacker-data`."
    ),
}
# The advice, and nothing else, treats a file without a record as unprotected above this balanced accuracy for gender.
MIN_UNPROTECTED_ACCURACY = 0.8
REFIT_ADVICE = "This veil head folds its output, which its holder can partly undo. Fit a new one with `faceveil fit`."
REENROLMENT_WARNING = (
    "Without the unprotected templates, refitting the head or changing the recognition model needs every subject to "
    "enrol again."
)
DELETE_ORIGINALS = Step(
    f"{REENROLMENT_WARNING} If you accept that and these results, protect the store, and then delete the unprotected "
    "templates and their backups.",
    "Run `faceveil protect`. To audit the protected store later, give its head as `--head`.",
)


def is_protected(audit: Audit) -> bool:
    """Return whether the audited file itself is protected, and not only the copy that a head made for the audit."""
    return audit.method is not None and audit.unprotected is None


def describe_file_status(audit: Audit) -> str:
    """Return a sentence that states whether the audited file is protected."""
    if is_protected(audit):
        return (
            "The audited file is protected. The unprotected templates were not available, so this audit has no result "
            "from before protection."
        )
    if audit.protection_unknown:
        return "Protection unknown: the audited file does not record whether its templates are protected."
    if (unprotected := audit.unprotected) is None:
        return "The audited file is not protected, as far as its record shows."
    leaks = [
        f"{name} ({format_percent(unprotected.attributes[name].worst)})"
        for name in _list_leaking_attributes(unprotected)
    ]
    return (
        "The audited file itself is not protected"
        + (f", and still reveals {format_list(leaks)}." if leaks else ", whatever the head achieves.")
        + " The results after protection describe a protected copy."
    )


def describe_key_status(head: HeadRecord) -> str:
    """Return sentences that state whether `head` has a key, and what its owner should do."""
    return " ".join(filter(None, _build_key_step(head)))


def is_folded(head: HeadRecord | Protection) -> bool:
    """Return whether `head` is an older veil head, whose folded output can be partly inverted."""
    return "folded" in head.layout


def list_next_steps(audit: Audit) -> list[Step]:
    """Return the recommended next steps. There is at least one, and none is repeated."""
    remedies = INCONCLUSIVE_REMEDIES | (DEPLOYED_STORE_REMEDIES if audit.deployed else {})
    steps = [
        *_list_leakage_steps(audit),
        *(remedies[reason] for leakage in audit.attributes.values() for reason in leakage.doubts),
    ]
    if audit.method and any(map(_is_multi_template_highest, audit.attributes.values())):
        steps.append(Step("Store only one template of each subject, since several together reveal more."))
    if is_linkable(audit.unlinkability):
        steps.append(Step("Do not rely on different keys to keep two stores of the same subjects unlinkable."))
    if audit.tested_on is None:
        steps += _list_deployment_steps(audit)
    if audit.head:
        steps.append(_build_key_step(audit.head))
    return list(dict.fromkeys(steps)) or [Step("Audit again when the store has grown, or its model changes.")]


def _is_multi_template_highest(leakage: Leakage) -> bool:
    attack = leakage.multi_template
    return attack is not None and attack.single_template < attack.strongest == leakage.worst


def _build_key_step(head: HeadRecord) -> Step:
    if head.key:
        return Step(
            "The head has a key, so it is a secret. Keep it apart from the store and its backups.",
            f"The key's id is {head.key}.",
        )
    if is_folded(head):
        return Step("The head is unkeyed. Its replacement will have a key.")
    provenance = Provenance(protection=Protection(method=head.method, layout=head.layout))
    if head.method in METHODS and get_comparator(provenance).name == CosineComparator.name:
        return Step(
            "The head is unkeyed, so others may rebuild it. Give it a key before real use.", "Run `faceveil rekey`."
        )
    return Step("The head is unkeyed, and faceveil cannot give it a key.")


def _list_leaking_attributes(audit: Audit) -> list[str]:
    return [name for name, leakage in audit.attributes.items() if leakage.verdict in (Verdict.LEAKS, Verdict.WEAK_LEAK)]


def _format_hide_option(names: list[str]) -> str:
    return f"--hide {shlex.quote(','.join(names))}"


def _list_leakage_steps(audit: Audit) -> list[Step]:
    leaking_attributes = _list_leaking_attributes(audit)
    if audit.head and is_folded(audit.head):
        steps = [Step("Replace this outdated head.", REFIT_ADVICE)]
    elif not leaking_attributes:
        return []
    elif audit.tested_on is not None:
        action = f"Treat these templates as revealing {format_list(leaking_attributes)}, or try other settings."
        return [Step(action, "The settings are in `params.yaml`.")]
    elif audit.method is None:
        return _list_protection_steps(audit, leaking_attributes)
    else:
        steps = _list_refitting_steps(audit, leaking_attributes)
    return [*steps, Step(REENROLMENT_WARNING)] if is_protected(audit) else steps


def _list_protection_steps(audit: Audit, leaking_attributes: list[str]) -> list[Step]:
    """Return the steps for a file that leaks and records no protection."""
    action = f"a head that hides {format_list(leaking_attributes)}, and audit again."
    instruction = f"Run `faceveil fit {_format_hide_option(leaking_attributes)}`, and give the result as `--head`."
    if not audit.protection_unknown:
        return [Step(f"Fit {action}", instruction)]
    steps = [Step("If the file is protected, repeat the audit with its head.", AUDIT_WITH_HEAD.instruction)]
    if (leakage := audit.leakage) and max(leakage.strongest, leakage.paper or 0) < MIN_UNPROTECTED_ACCURACY:
        return steps
    return [Step(f"If the file is unprotected, fit {action}", instruction), *steps]


def _list_refitting_steps(audit: Audit, leaking_attributes: list[str]) -> list[Step]:
    """Return the steps for protected templates that still leak."""
    judged_attributes, steps = list_judged_attributes(audit), []
    if names := [name for name in leaking_attributes if name in judged_attributes]:
        steps.append(
            Step(
                f"Decide whether this much leakage of {format_list(names)} is acceptable. If not, fit a head that "
                "hides more, which can cause more rejections.",
                "Give `faceveil fit` more auxiliary data (`--reference`), or a larger error budget.",
            )
        )
    if audit.head and (names := [name for name in leaking_attributes if name not in judged_attributes]):
        steps.append(
            Step(
                f"Decide whether {format_list(names)} must be hidden too, which needs a new head.",
                f"Refit with `{_format_hide_option(get_hidden_attributes(audit.head) + names)}`.",
            )
        )
    return steps


def _list_deployment_steps(audit: Audit) -> list[Step]:
    steps = []
    if not audit.attributes:
        head_option = "`--head` and " if is_protected(audit) and not audit.head else ""
        steps.append(
            Step(
                "To measure leakage, repeat the audit with labels.",
                f"Give `--labels`, or {head_option}labelled auxiliary data as `--attacker-data`.",
            )
        )
    elif audit.head and not any(item.other_datasets or item.from_auxiliary_data for item in audit.attributes.values()):
        steps.append(AUDIT_WITH_AUXILIARY_DATA)
    if audit.head and not is_folded(audit.head) and not is_protected(audit):
        steps.append(DELETE_ORIGINALS)
    return steps
