"""The summary of an audit for the terminal."""

import textwrap

from faceveil.core.templates import SYNTHETIC_DATA_NOTE
from faceveil.evaluation.results import Audit
from faceveil.report.advice import describe_file_status, list_next_steps
from faceveil.report.error_rates import (
    describe_eer,
    describe_fnmr,
    describe_fnmr_by_group,
    describe_identification,
    describe_modelled_fnmr,
)
from faceveil.report.findings import (
    Finding,
    build_findings,
    describe_omissions,
    describe_unexamined_attributes,
    describe_verdict,
)
from faceveil.report.formatting import (
    describe_configuration,
    escape_control_characters,
    format_estimate,
    format_percent,
    format_subject_counts,
)
from faceveil.report.headline import Headline, build_headline
from faceveil.report.protection_properties import describe_protection_properties
from faceveil.report.tables import format_text_table

LINE_WIDTH, ESTIMATE_LABEL_WIDTH = 100, 26


def wrap_text(text: str, prefix: str = "") -> str:
    """Return `text` escaped and wrapped to `LINE_WIDTH` columns, with `prefix` as a hanging indent.

    No line breaks between a number and its per cent sign.
    """
    prefix, non_breaking_text = escape_control_characters(prefix), escape_control_characters(text).replace(" %", "\0%")
    wrapped_text = textwrap.fill(
        non_breaking_text,
        LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped_text.replace("\0", " ")


def format_headline(headline: Headline) -> str:
    """Return the opening table as plain text, followed by its legend and notes."""
    sentences = "\n".join(map(wrap_text, filter(None, [headline.legend, *headline.notes])))
    return f"{format_text_table(headline.to_text_rows())}\n\n{sentences}".rstrip()


def format_audit_summary(audit: Audit) -> str:
    """Return the terminal summary of `audit`: the opening table, file status, leakage, error rates and next steps."""
    header = f"{format_subject_counts(audit)}. {describe_configuration(audit)}"
    error_rate_sentences = [
        describe_fnmr(audit),
        describe_modelled_fnmr(audit),
        *describe_fnmr_by_group(audit),
        " ".join(describe_identification(audit)),
    ]
    paragraphs = [
        [format_headline(build_headline([audit]))],
        [wrap_text(header), wrap_text(describe_file_status(audit))],
        *(_format_finding(finding, index == 0) for index, finding in enumerate(build_findings(audit).values())),
        [
            "" if audit.attributes else describe_verdict(audit),
            wrap_text(describe_unexamined_attributes(audit)),
            *map(wrap_text, describe_omissions(audit)),
        ],
        [wrap_text(f"{name}: {text}") for name, text in describe_protection_properties(audit).items()],
        [*map(wrap_text, error_rate_sentences), wrap_text(describe_eer(audit))],
        ["Next:", *(wrap_text(" ".join(step), "- ") for step in list_next_steps(audit))],
        [SYNTHETIC_DATA_NOTE if audit.drawn else ""],
    ]
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)) for lines in paragraphs)))


def _format_finding(finding: Finding, with_descriptions: bool) -> list[str]:
    lines = [wrap_text(f"{finding.headline} {finding.summary}")]
    for estimate in finding.lines:
        text = f"Not evaluated. {estimate.instruction}"
        if estimate.accuracy is not None:
            text = format_estimate(estimate.accuracy, estimate.interval)
            if estimate.unprotected_accuracy is not None:
                text += f", and {format_percent(estimate.unprotected_accuracy)} before protection"
        lines.append(wrap_text(text, f"  {estimate.label:<{ESTIMATE_LABEL_WIDTH}}"))
        if with_descriptions and estimate.accuracy is not None:
            lines.append(wrap_text(estimate.description, "    "))
    return [*lines, wrap_text(" ".join(finding.notes), "  ")]
