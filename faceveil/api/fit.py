"""`faceveil.fit`: from unprotected templates to a head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from faceveil.api import to_source_list
from faceveil.api.auxiliary_data import is_fairface, load_auxiliary_data
from faceveil.core.attributes import GENDER, BinEdges, parse_bin_edges
from faceveil.core.errors import PrivacyRequirementError
from faceveil.core.records import PathLike
from faceveil.core.templates import TemplateSource, load_templates
from faceveil.evaluation.head_fitting import fit_and_evaluate_head
from faceveil.evaluation.input_validation import remove_overlapping_subjects
from faceveil.evaluation.training_data import prepare_training_data
from faceveil.io.files import check_output_path
from faceveil.io.labels import LabelOptions, list_label_inputs
from faceveil.io.template_labels import LabelSource, get_label_paths, load_labelled_templates
from faceveil.methods import DEFAULT_METHOD, parse_options
from faceveil.methods.head import Head, check_unprotected
from faceveil.methods.veil import VeilOptions
from faceveil.report.tuning_advice import describe_failed_protection

if TYPE_CHECKING:
    from faceveil.extraction.backbones.backbone import Backbone


def fit(
    templates: TemplateSource,
    method: str = DEFAULT_METHOD,
    output: PathLike | None = None,
    *,
    labels: LabelSource = (),
    gender_codes: str | None = None,
    person_column: str | None = None,
    join_on: str | None = None,
    vector_type: str | None = None,
    reference: TemplateSource | Sequence[TemplateSource] | None = None,
    backbone: "Backbone | PathLike | None" = None,
    bands: BinEdges | Sequence[str] = (),
    key: bool = True,
    allow_leakage: bool = False,
    force: bool = False,
    **settings: object,
) -> Head:
    """Fit a head on unprotected templates, select its strength, and evaluate it on held-out subjects.

    Args:
        templates: A file of templates, `Templates` or an N×D array.
        method: The name of a built-in method, or the Python file of a custom method.
        output: The ONNX file to write.
        labels: Label files or labels in memory, to join to the templates.
        gender_codes: The meaning of numeric gender codes, such as "0=male,1=female".
        person_column: The column that identifies the subject, if that is ambiguous.
        join_on: The key on which to join `labels`, as "COLUMN" or "COLUMN=LABEL_COLUMN".
        vector_type: The element type of vectors that are stored as raw bytes, such as "float16".
        reference: Auxiliary data: one or more sets of other subjects' labelled templates from the same backbone,
            or the name "fairface".
        backbone: The model that computed `templates`, with which "fairface" is embedded.
        bands: The bin edges of numeric attributes, such as `["age=30,50"]`.
        key: Whether to add a secret key, if the method supports one.
        allow_leakage: Whether to accept a veil head whose measured leakage is above 85 %.
        force: Whether to replace an `output` that holds a key.
        **settings: Options of the method, such as `budget=3` or `hide="gender,age"`.

    Returns:
        The head, whose record has its thresholds and held-out metrics.

    Raises:
        FaceveilError: If an input or a setting is invalid, if there are too few subjects, if the positive control
            fails, or if `output` cannot be written.
        PrivacyRequirementError: If a veil head leaks more than 85 %, without `allow_leakage`. No file is written.
    """
    options, sources = parse_options(method, settings), to_source_list(reference)
    if output is not None:
        inputs = [templates, *(source for source in sources if not is_fairface(source))]
        check_output_path(output, (".onnx",), *inputs, *list_label_inputs(get_label_paths(labels)), force=force)
    auxiliary_options = LabelOptions(
        attributes=[name for name in options.hide if name != GENDER], gender_codes=gender_codes, vector_type=vector_type
    )
    label_options = auxiliary_options.model_copy(update={"person_column": person_column, "join_on": join_on})
    templates = load_templates(templates, reading=label_options)
    check_unprotected(templates)
    labelled = load_labelled_templates(templates, labels, label_options, optional=bool(sources))
    auxiliary_data = [
        remove_overlapping_subjects(dataset, labelled, "--reference")
        for dataset in load_auxiliary_data(sources, backbone, labelled, auxiliary_options)
    ]
    head = fit_and_evaluate_head(
        method,
        options,
        prepare_training_data(
            labelled, options, auxiliary_data, parse_bin_edges(bands, options.hide), source=templates
        ),
    )
    if isinstance(options, VeilOptions) and not allow_leakage and (reason := describe_failed_protection(head.record)):
        raise PrivacyRequirementError(reason)
    head = head.with_new_key() if key and head.can_be_keyed else head
    if output is not None:
        head.save(output, force=force)
    return head
