"""`faceveil.audit`: loading the inputs of an audit, and writing its outputs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faceveil.api import to_source_list
from faceveil.api.auxiliary_data import is_fairface, load_auxiliary_data
from faceveil.core.attributes import GENDER, GROUP, BinEdges, normalize_column_name, parse_bin_edges
from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.core.records import Json, PathLike
from faceveil.core.templates import Templates, TemplateSource, load_templates
from faceveil.evaluation.attribute_preprocessing import bin_attribute, is_labelled
from faceveil.evaluation.audit import AuditSet, run_audit
from faceveil.evaluation.comparison import UNPROTECTED, MethodComparison, compare_methods
from faceveil.evaluation.deployed_store import audit_deployed_store, create_empty_input, is_deployed_store, remove_key
from faceveil.evaluation.exclusions import exclude_invalid_rows
from faceveil.evaluation.input_validation import remove_overlapping_subjects
from faceveil.evaluation.protected_rows import match_protected_rows
from faceveil.evaluation.results import Audit
from faceveil.evaluation.store_audit import AuditOptions, anonymize_suspects
from faceveil.evaluation.verdicts import get_hidden_attributes
from faceveil.io.files import check_output_path, check_writable
from faceveil.io.labels import LabelOptions, list_label_inputs
from faceveil.io.template_files import hash_template_files
from faceveil.io.template_labels import LabelSource, get_label_paths, load_labelled_templates
from faceveil.methods.head import Head, check_unprotected, load_head
from faceveil.metrics.tail import validate_fpir

HEAD_ROLE, PROTECTED_ROLE = "head", "protected"
# The column width of a two-column journal, such as those of the IEEE.
COLUMN_MM = 89
CONVERSION_EXAMPLE_COUNT = 32

HeadSource = Head | PathLike | Callable[..., Any]


def audit(
    templates: TemplateSource,
    head: HeadSource | Sequence[HeadSource] | None = None,
    *,
    protected: TemplateSource | Sequence[TemplateSource] | None = None,
    labels: LabelSource = (),
    attributes: str | Sequence[str] = (),
    bands: BinEdges | Sequence[str] = (),
    group: str | None = None,
    gender_codes: str | None = None,
    person_column: str | None = None,
    join_on: str | None = None,
    vector_type: str | None = None,
    attacker_data: TemplateSource | Sequence[TemplateSource] | None = None,
    backbone: PathLike | None = None,
    gallery_size: int | None = None,
    fpir: float | None = None,
    report: PathLike | None = None,
    suspects: PathLike | None = None,
    names: bool = False,
    paper: PathLike | None = None,
    column_mm: float = COLUMN_MM,
    force: bool = False,
) -> Json:
    """Measure the leakage, accuracy and fairness of templates, either as they are or before and after protection.

    Args:
        templates: A file of templates, `Templates` or an N×D array. With `head` or `protected` they are
            unprotected, or else a deployed store: the output of the one `head`, under its key.
        head: One or more heads, their ONNX files, or torch modules or functions that map N×D templates to N×E.
        protected: One or more sets of the same templates that another program protected.
        labels: Label files or labels in memory, to join to the templates.
        attributes: Further attributes to measure. Gender and the attributes that a head hides are always measured.
        bands: The bin edges of numeric attributes, such as `["age=30,50"]`.
        group: A label column by which to break down accuracy.
        gender_codes: The meaning of numeric gender codes, such as "0=male,1=female".
        person_column: The column that identifies the subject, if that is ambiguous.
        join_on: The key on which to join `labels`, as "COLUMN" or "COLUMN=LABEL_COLUMN".
        vector_type: The element type of vectors that are stored as raw bytes, such as "float16".
        attacker_data: Auxiliary data for the attackers: one or more sets of other subjects' labelled templates,
            or the name "fairface".
        backbone: The backbone of `templates`, with which "fairface" is embedded.
        gallery_size: The number of enrolled subjects for which to report an identification threshold.
        fpir: The FPIR of that threshold. None means 0.01.
        report: The HTML file to write.
        suspects: The CSV file to write with the pairs that suggest label errors, including identities and paths.
        names: Whether the result and the report include the identities and paths of those pairs.
        paper: The directory to write figures and tables to.
        column_mm: The width of those figures in millimetres.
        force: Whether to replace a `suspects` file that may hold protected templates.

    Returns:
        The JSON form of `faceveil.Audit`, or of `faceveil.MethodComparison` for several heads or protected sets.

    Raises:
        FaceveilError: If an input is invalid or does not match the others, or if an output cannot be written.
    """
    return compute_audit_result(AuditArguments(**locals())).to_json()


@dataclass(frozen=True)
class AuditArguments:
    """The arguments of `audit`, which documents them."""

    templates: TemplateSource
    head: HeadSource | Sequence[HeadSource] | None = None
    protected: TemplateSource | Sequence[TemplateSource] | None = None
    labels: LabelSource = ()
    attributes: str | Sequence[str] = ()
    bands: BinEdges | Sequence[str] = ()
    group: str | None = None
    gender_codes: str | None = None
    person_column: str | None = None
    join_on: str | None = None
    vector_type: str | None = None
    attacker_data: TemplateSource | Sequence[TemplateSource] | None = None
    backbone: PathLike | None = None
    gallery_size: int | None = None
    fpir: float | None = None
    report: PathLike | None = None
    suspects: PathLike | None = None
    names: bool = False
    paper: PathLike | None = None
    column_mm: float = COLUMN_MM
    force: bool = False

    @property
    def method_sources(self) -> dict[str, tuple[str, Any]]:
        """The role and the source of each head and protected set, by name."""
        return _name_methods(to_source_list(self.head), to_source_list(self.protected))

    @property
    def auxiliary_sources(self) -> dict[str, TemplateSource]:
        """The source of each set of auxiliary data, by its name in the result."""
        return {
            "attacker_data" if number == 1 else f"attacker_data_{number}": source
            for number, source in enumerate(to_source_list(self.attacker_data), 1)
        }


def compute_audit_result(arguments: AuditArguments) -> Audit | MethodComparison:
    """Load the inputs, run the audit and write the requested files.

    Args:
        arguments: The inputs, options and outputs, as for `audit`.

    Returns:
        A comparison if there are several heads or protected sets, and otherwise one audit.

    Raises:
        FaceveilError: If an input is invalid or does not match the others, or if an output cannot be written.
    """
    _validate_arguments(arguments)
    audits = _load_and_audit(arguments)
    if arguments.suspects is not None:
        from faceveil.report.csv_files import write_suspects

        write_suspects(
            audits if isinstance(audits, Audit) else audits.unprotected, Path(arguments.suspects), arguments.force
        )
    result: Audit | MethodComparison
    if isinstance(audits, Audit):
        input_hashes = _hash_inputs(arguments) | _hash_files(dict(arguments.method_sources.values()))
        result = _redact_audit(audits, arguments.names).copy_with(inputs=input_hashes)
    else:
        comparison = _build_public_comparison(audits, arguments)
        *_, last_audit = comparison.sides.values()
        result = comparison if len(audits.protected) > 1 else last_audit.copy_with(variant=None)
    if arguments.report is not None:
        from faceveil.report.page import write_html_report

        if isinstance(result, Audit):
            write_html_report([result], Path(arguments.report))
        else:
            write_html_report(list(result.audits.values()), Path(arguments.report), [result])
    if arguments.paper is not None:
        from faceveil.report.publication import write_publication

        write_publication(comparison, Path(arguments.paper), arguments.column_mm)
    return result


def _validate_arguments(arguments: AuditArguments) -> None:
    """Raise FaceveilError for an output path or an option that would otherwise fail only after the audit."""
    inputs = [arguments.templates, *(source for _, source in arguments.method_sources.values())]
    inputs += arguments.auxiliary_sources.values()
    for output, suffix in ((arguments.report, ".html"), (arguments.suspects, ".csv")):
        if output is not None:
            label_inputs = list_label_inputs(get_label_paths(arguments.labels))
            check_output_path(output, (suffix,), *inputs, *label_inputs, force=arguments.force)
    if arguments.paper is not None:
        from faceveil.report.publication import check_publication_directory

        check_publication_directory(Path(arguments.paper), arguments.column_mm)
        check_writable(arguments.paper)
    if arguments.gallery_size is not None and arguments.gallery_size < 1:
        raise FaceveilError(f"--gallery-size is {arguments.gallery_size}. It must be at least 1.")
    if arguments.fpir is not None:
        validate_fpir(arguments.fpir)


def _load_and_audit(arguments: AuditArguments) -> AuditSet | Audit:
    """Load the heads, templates, labels and auxiliary data, and audit them. A deployed store gives one `Audit`."""
    method_sources, auxiliary_sources = arguments.method_sources, arguments.auxiliary_sources
    head_sources = {name: source for name, (role, source) in method_sources.items() if role == HEAD_ROLE}
    heads = {name: load_head(source) for name, source in head_sources.items() if not callable(source)}
    requested = [arguments.attributes] if isinstance(arguments.attributes, str) else list(arguments.attributes)
    hidden = [name for head in heads.values() for name in get_hidden_attributes(head.record) if name != GENDER]
    auxiliary_options = LabelOptions(
        attributes=[*requested, *hidden], gender_codes=arguments.gender_codes, vector_type=arguments.vector_type
    )
    label_options = auxiliary_options.model_copy(
        update={"group": arguments.group, "person_column": arguments.person_column, "join_on": arguments.join_on}
    )
    all_rows = load_templates(arguments.templates, reading=label_options)
    deployed_head = _find_deployed_head(all_rows, list(heads.values()), arguments)
    if deployed_head:
        all_rows = remove_key(all_rows, deployed_head)
    elif method_sources:
        check_unprotected(all_rows)
    for name in head_sources.keys() - heads.keys():
        from faceveil.methods.head_conversion import convert_to_head

        heads[name] = convert_to_head(head_sources[name], all_rows.embeddings[:CONVERSION_EXAMPLE_COUNT])
    # A hidden attribute without labels is reported as not examined, which fails the gate.
    are_labels_optional = bool(auxiliary_sources or hidden)
    templates = load_labelled_templates(all_rows, arguments.labels, label_options, optional=are_labels_optional)
    templates, exclusions = exclude_invalid_rows(templates, all_rows)
    unprotected = create_empty_input(deployed_head) if deployed_head else templates
    datasets = load_auxiliary_data(list(auxiliary_sources.values()), arguments.backbone, unprotected, auxiliary_options)
    if not deployed_head:
        datasets = [remove_overlapping_subjects(dataset, templates, "--attacker-data") for dataset in datasets]
    auxiliary_data = dict(zip(auxiliary_sources, datasets, strict=True))

    measured = list(dict.fromkeys([GENDER, *auxiliary_options.requested_attributes]))
    required = LabelOptions(attributes=requested, group=arguments.group).requested_attributes
    bin_edges = parse_bin_edges(arguments.bands, [*measured, *label_options.requested_attributes])
    for name in dict.fromkeys([*measured, *label_options.requested_attributes]):
        templates, *datasets = bin_attribute(name, [templates, *auxiliary_data.values()], bin_edges)
        auxiliary_data = dict(zip(auxiliary_data, datasets, strict=True))
        if name != GENDER and name in required:
            _require_labels(name, templates, datasets if name in measured else [])

    protected_options = LabelOptions(person_column=arguments.person_column, vector_type=arguments.vector_type)
    methods: dict[str, Head | Templates] = {}
    for name, (role, source) in method_sources.items():
        if role == HEAD_ROLE:
            methods[name] = heads[name]
        else:
            protected = load_templates(source, reading=protected_options)
            description = os.fspath(source) if _is_path(source) else "the protected set"
            methods[name] = match_protected_rows(templates, all_rows, protected, description)
    options = AuditOptions(
        attributes=measured,
        gallery_size=arguments.gallery_size,
        include_names=arguments.names or arguments.suspects is not None,
        include_tsne=arguments.report is not None or arguments.paper is not None,
        group=normalize_column_name(arguments.group or GROUP),
        fpir=arguments.fpir,
    )
    if deployed_head:
        return audit_deployed_store(templates, deployed_head, auxiliary_data, options, exclusions)
    is_unknown = not methods and templates.record.backbone is None and templates.record.protection is None
    return run_audit(templates, methods, auxiliary_data, options, exclusions=exclusions, protection_unknown=is_unknown)


def _find_deployed_head(templates: Templates, heads: Sequence[Head], arguments: AuditArguments) -> Head | None:
    """Return the head that has protected `templates`, if it is the only method that is audited."""
    if len(heads) != 1 or len(arguments.method_sources) != 1 or not is_deployed_store(templates, heads[0]):
        return None
    if arguments.paper is not None:
        raise FaceveilError("--paper compares templates before and after protection, and these are already protected.")
    return heads[0]


def _require_labels(name: str, templates: Templates, auxiliary_data: Sequence[Templates]) -> None:
    """Raise FaceveilError unless `templates` or `auxiliary_data` have a value of the attribute `name`."""
    if not any(is_labelled(dataset, name) for dataset in (templates, *auxiliary_data)):
        columns = format_truncated_list([*templates.attributes, *templates.unread], 20) or "none"
        raise FaceveilError(f"Neither the templates nor their labels have values of '{name}'. They have: {columns}.")


def _hash_inputs(arguments: AuditArguments) -> dict[str, str]:
    """Return the SHA-256 of the files of templates, auxiliary data and labels, by role."""
    sources = {"templates": arguments.templates}
    sources |= {
        name.replace("_", " "): source
        for name, source in arguments.auxiliary_sources.items()
        if not is_fairface(source)
    }
    label_files = enumerate(get_label_paths(arguments.labels), 1)
    sources |= {f"labels {number}": file for number, file in label_files if file.is_file()}
    return _hash_files(sources)


def _build_public_comparison(audits: AuditSet, arguments: AuditArguments) -> MethodComparison:
    """Compare the methods, record the SHA-256 of each input file, and remove the data on individual subjects."""
    input_hashes = _hash_inputs(arguments)
    comparison = compare_methods(audits.unprotected, audits.protected, audits.excluded_subject_count)
    return comparison.copy_with(
        unprotected=_redact_audit(comparison.unprotected, arguments.names).copy_with(inputs=input_hashes),
        audits={
            name: _redact_audit(result, arguments.names).copy_with(
                inputs=input_hashes | _hash_files(dict([arguments.method_sources[name]]))
            )
            for name, result in comparison.audits.items()
        },
    )


def _name_methods(heads: Sequence[Any], protected_sets: Sequence[Any]) -> dict[str, tuple[str, Any]]:
    """Return each role and source by name. A file's name is its stem, or its whole path if the stem is not unique."""
    sources = [(HEAD_ROLE, source) for source in heads] + [(PROTECTED_ROLE, source) for source in protected_sets]
    stems = [Path(source).stem for _, source in sources if _is_path(source)] + [UNPROTECTED]
    sources_by_name = {}
    for number, (role, source) in enumerate(sources, 1):
        name = f"{role} {number}"
        if _is_path(source):
            name = Path(source).stem if stems.count(Path(source).stem) == 1 else os.fspath(source)
        if name in sources_by_name:
            raise FaceveilError(f"{name} is given twice as --head or --protected.")
        sources_by_name[f"./{name}" if name == UNPROTECTED else name] = role, source
    return sources_by_name


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _hash_files(sources: Mapping[str, Any]) -> dict[str, str]:
    return {role: hash_template_files(Path(source)) for role, source in sources.items() if _is_path(source)}


def _redact_audit(result: Audit, include_names: bool) -> Audit:
    """Return `result` without per-subject outcomes, and without identities and paths unless `include_names`."""
    return result.copy_with(
        answers=None,
        suspects=result.suspects if include_names else anonymize_suspects(result.suspects),
        unprotected=result.unprotected and _redact_audit(result.unprotected, include_names),
    )
