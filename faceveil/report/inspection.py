"""The results of `inspect`, and their summary for the terminal."""

from typing import Literal

from faceveil.core.errors import format_truncated_list
from faceveil.core.records import BackboneRecord, Protection, Provenance, Record
from faceveil.core.templates import SYNTHETIC_DATA_NOTE
from faceveil.evaluation.verdicts import get_hidden_attributes
from faceveil.methods.record import HeadRecord, HeldOutMetrics
from faceveil.report.advice import REFIT_ADVICE, is_folded
from faceveil.report.formatting import format_counts, format_list
from faceveil.report.head_summary import (
    LabelledRows,
    build_accuracy_rows,
    build_leakage_rows,
    format_fit_summary,
    format_labelled_rows,
)
from faceveil.report.terminal import wrap_text

MAX_LISTED_COLUMN_COUNT = 20


class HeadFile(Record):
    """The description of a head file. `width` and `output_width` are its input and output dimensions."""

    kind: Literal["head"] = "head"
    width: int
    output_width: int
    record: HeadRecord


class FusedModel(Provenance):
    """The description of an ONNX model that holds a backbone and a head."""

    kind: Literal["fused model"] = "fused model"
    input_shape: list[int | str | None]
    output_width: int
    held_out: HeldOutMetrics | None = None


class TemplatesFile(Record):
    """The description of a file of templates. `templates` is their number, and `width` their dimension."""

    kind: Literal["templates"] = "templates"
    templates: int
    width: int
    people: int | None
    """The number of subjects. It is None for a table, and for a file without identities."""
    columns: list[str]
    """The column names, without values, because the values of any column may identify subjects."""
    record: Provenance


def format_file_summary(file: HeadFile | FusedModel | TemplatesFile) -> str:
    """Return the terminal summary of an inspected file."""
    if isinstance(file, HeadFile):
        return f"{format_labelled_rows(_build_head_rows(file))}\n{format_fit_summary(file.record)}"
    rows, provenance = (
        (_build_fused_model_rows(file), file)
        if isinstance(file, FusedModel)
        else (_build_templates_rows(file), file.record)
    )
    needs_refit = provenance.protection is not None and is_folded(provenance.protection)
    return "\n".join(
        [
            format_labelled_rows(rows),
            *([wrap_text(REFIT_ADVICE)] if needs_refit else []),
            *([SYNTHETIC_DATA_NOTE] if provenance.drawn else []),
        ]
    )


def _build_head_rows(file: HeadFile) -> LabelledRows:
    record = file.record
    auxiliary_subjects = f", and {record.reference_people:,} auxiliary subjects" if record.reference_people else ""
    training_subjects = f"{sum(record.people.values()):,} subjects ({format_counts(record.people)})"
    return [
        ("Head", f"{record.id}, from dimension {file.width} to dimension {file.output_width}"),
        ("Backbone", _describe_backbone(record.backbone)),
        ("Hides", format_list(get_hidden_attributes(record) or ["not recorded"])),
        ("Fitted on", training_subjects + auxiliary_subjects if record.people else ""),
    ]


def _build_fused_model_rows(file: FusedModel) -> LabelledRows:
    shape = " x ".join(str(size) if isinstance(size, int) else "N" for size in file.input_shape)
    has_key = file.protection and file.protection.key
    return [
        ("Model", f"fused, from face crops ({shape}) to protected templates of dimension {file.output_width}"),
        ("Backbone", _describe_backbone(file.backbone)),
        ("Protected", _describe_protection(file.protection)),
        *build_leakage_rows(file.held_out, []),
        *build_accuracy_rows(file.held_out),
        ("Key", "The model holds the key, so it is a secret." if has_key else "The model is unkeyed."),
    ]


def _build_templates_rows(file: TemplatesFile) -> LabelledRows:
    subjects = "" if file.people is None else f", of {file.people:,} subjects"
    return [
        ("Templates", f"{file.templates:,}, each of dimension {file.width}{subjects}"),
        ("Backbone", _describe_backbone(file.record.backbone)),
        ("Protected", _describe_protection(file.record.protection)),
        ("Columns", format_truncated_list(file.columns, MAX_LISTED_COLUMN_COUNT) or "none beside the vectors"),
    ]


def _describe_backbone(backbone: BackboneRecord | None) -> str:
    return f"{backbone}, licence: {backbone.licence}" if backbone else "not recorded"


def _describe_protection(protection: Protection | None) -> str:
    return f"by {protection}" if protection else "not as far as the file records (a CSV file records nothing)"
