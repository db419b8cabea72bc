"""The protocol paragraph and the terminal summary of a method comparison."""

from collections.abc import Callable, Sequence

import faceveil
from faceveil.attacks.outcomes import ATTACK_FOLD_COUNT
from faceveil.attacks.protocol import ThreatModel
from faceveil.core.templates import SYNTHETIC_DATA_NOTE
from faceveil.evaluation.comparison import MethodComparison
from faceveil.evaluation.results import Audit
from faceveil.metrics.verification import MAX_SAMPLES_PER_SUBJECT
from faceveil.report.comparison_tables import build_main_tables, describe_seed_limits
from faceveil.report.findings import list_shared_caveats
from faceveil.report.formatting import format_chance_level, format_counts, format_list, get_backbone_name
from faceveil.report.headline import build_headline
from faceveil.report.tables import format_text_table
from faceveil.report.terminal import format_headline, wrap_text


def describe_protocol(comparison: MethodComparison) -> str:
    """Return a paragraph for a paper that states how the methods in `comparison` were evaluated."""
    unprotected = comparison.unprotected
    synthetic_note = SYNTHETIC_DATA_NOTE if any(audit.drawn for audit in comparison.sides.values()) else ""
    significance_note = (
        "Tests of differences are paired by subject, with Holm's correction."
        if any(difference.p is not None for difference in comparison.differences)
        else ""
    )
    sentences = [
        _describe_test_set(comparison),
        *_describe_attacks(comparison),
        _describe_accuracy_protocol(unprotected),
        significance_note,
        *_list_caveats(comparison),
        synthetic_note,
    ]
    return " ".join(filter(None, sentences))


def format_comparison_summary(comparison: MethodComparison) -> str:
    """Return the terminal summary of `comparison`: the opening table, the test set and the main tables."""
    return "\n\n".join(
        [
            format_headline(build_headline(list(comparison.audits.values()), [comparison])),
            wrap_text(" ".join([_describe_test_set(comparison), *_list_caveats(comparison)])),
            *(
                f"{wrap_text(table.caption)}\n\n{format_text_table(table.to_text_rows())}"
                for table in build_main_tables(comparison)
            ),
            *([SYNTHETIC_DATA_NOTE] if comparison.unprotected.drawn else []),
        ]
    )


def format_pipeline_summary(audits: Sequence[Audit], comparisons: Sequence[MethodComparison]) -> str:
    """Return the terminal summary of the pipeline: the opening table, and what limits the conclusions from it."""
    notes = [
        *list_shared_caveats(audits),
        *map(describe_seed_limits, comparisons),
        SYNTHETIC_DATA_NOTE if any(audit.drawn for audit in audits) else "",
    ]
    note_lines = "\n".join(map(wrap_text, filter(None, dict.fromkeys(notes))))
    return f"{format_headline(build_headline(audits, comparisons))}\n\n{note_lines}".rstrip()


def _describe_test_set(comparison: MethodComparison) -> str:
    unprotected = comparison.unprotected
    text = f"Every method was tested on the same {unprotected.templates:,} templates of {unprotected.people:,} subjects"
    text += f" from the dataset '{unprotected.tested_on}'" if unprotected.tested_on else ""
    text += (
        f", made by the backbone '{get_backbone_name(unprotected)}'."
        if unprotected.backbone or unprotected.backbone_name
        else "."
    )
    if unprotected.trained_on:
        text += f" Heads were fitted and tuned on other subjects, from the dataset '{unprotected.trained_on}'."
    if comparison.left_out_people:
        text += f" Another {comparison.left_out_people:,} subjects were not tested, since a head was fitted on them."
    return text


def _describe_attacks(comparison: MethodComparison) -> list[str]:
    leakage_by_attribute = comparison.unprotected.attributes
    if not leakage_by_attribute:
        return []
    attribute_descriptions = [
        f"{name} ({'model-labelled ' * (leakage.labeller_accuracy is not None)}subjects by class, "
        f"{format_counts(leakage.people)}; "
        f"the chance level is {format_chance_level(leakage.chance)})"
        for name, leakage in leakage_by_attribute.items()
    ]
    auxiliary_datasets = next(iter(leakage_by_attribute.values())).other_datasets
    auxiliary_note = (
        f", and on {sum(dataset.attacker_people for dataset in auxiliary_datasets.values()):,} auxiliary subjects"
        if auxiliary_datasets
        else ""
    )
    return [
        f"Measured leakage of {format_list(attribute_descriptions)} is the best balanced accuracy among the attackers "
        f"of faceveil {faceveil.__version__}. They were trained on protected templates in {ATTACK_FOLD_COUNT} "
        f"subject-disjoint folds{auxiliary_note}.",
        "They were also trained on each head's training subjects, and attacked those subjects separately."
        if _select_method_names(
            comparison, lambda audit: (leakage := audit.primary_leakage) and leakage.new and leakage.fitted
        )
        else "",
        "Extrapolated leakage is estimated from the class means and covariances, and is no upper bound.",
        "Leakage is the highest of these estimates.",
    ]


def _describe_accuracy_protocol(unprotected: Audit) -> str:
    rates, identification = unprotected.verification, unprotected.identification
    if not rates.genuine_pairs:
        return ""
    gallery_note = f", and rank-1 is in a gallery of {identification.gallery_size:,} subjects" if identification else ""
    return (
        f"Error rates are over {rates.genuine_pairs:,} mated and {rates.impostor_pairs:,} non-mated pairs among each "
        f"subject's first {MAX_SAMPLES_PER_SUBJECT} samples{gallery_note}. Intervals take subjects as the independent "
        "units."
    )


def _list_caveats(comparison: MethodComparison) -> list[str]:
    """Return a sentence for each way in which some methods were evaluated differently from the others."""
    non_mated_pair_count = comparison.unprotected.verification.impostor_pairs
    predicate_by_caveat: dict[str, Callable[[Audit], object]] = {
        "Fitted on tested subjects, and so left out of the paired FNMR tests": lambda audit: (
            audit.fitted_on_these_people
        ),
        "Attacked without the head, and so more weakly": lambda audit: (
            (leakage := audit.primary_leakage) and leakage.by_threat[ThreatModel.WITH_HEAD].strongest is None
        ),
        "Measured on a sample of the pairs and a smaller gallery, for a slow comparator": lambda audit: (
            not audit.fitted_on_these_people and audit.verification.impostor_pairs < non_mated_pair_count
        ),
    }
    return [
        f"{text}: {format_list(names)}."
        for text, predicate in predicate_by_caveat.items()
        if (names := _select_method_names(comparison, predicate))
    ]


def _select_method_names(comparison: MethodComparison, predicate: Callable[[Audit], object]) -> list[str]:
    return [name for name, audit in comparison.audits.items() if predicate(audit)]
