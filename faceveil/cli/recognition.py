"""`faceveil verify` and `faceveil search`. Both exit with 0 whether or not the probe matches.

Imports are local to the functions, so that `faceveil --help` loads no numerical library.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import faceveil
from faceveil.cli.arguments import (
    BACKBONE_HELP,
    AddArgument,
    add_preprocessing_arguments,
    add_subject_column_argument,
    add_vector_type_argument,
)
from faceveil.core.errors import FaceveilError, log

if TYPE_CHECKING:
    from faceveil.api.matching import Gallery, Match
    from faceveil.core.templates import Templates


def add_verify_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil verify`."""
    _add_shared_arguments(add, "one protected template")
    add("stored", metavar="STORED", help="the protected templates of one subject, or a photo")
    add("--subject", metavar="NAME", help="the claimed subject, if STORED has several")
    add("--fmr", type=float, metavar="RATE", help="the false match rate of the threshold; 0.001 by default")


def add_search_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil search`."""
    _add_shared_arguments(add, "a file of protected templates, each of which is searched")
    add("gallery", metavar="GALLERY", help="the protected templates of the enrolled subjects")
    add("--fpir", type=float, metavar="RATE", help="the false positive identification rate; 0.01 by default")


def _add_shared_arguments(add: AddArgument, probe_help: str) -> None:
    add("head", metavar="HEAD.onnx", help="the head that protected the templates")
    add("probe", metavar="PROBE", help=f"a photo, or {probe_help}")
    add("--backbone", metavar="NAME|FILE", help=f"needed for a photo: {BACKBONE_HELP}")
    add("--aligned", action="store_true", help="the photos are aligned face crops already")
    add("--mirror", action="store_true", help="average the embeddings of each crop and its horizontal flip")
    add_preprocessing_arguments(add)
    add_subject_column_argument(add)
    add_vector_type_argument(add)
    add("--json", action="store_true", dest="as_json", help="print the result as JSON")


class _InputReader:
    """Reads photos and template files as templates under one head. The arguments are those of both commands."""

    def __init__(
        self,
        head: str,
        backbone: str | None = None,
        person_column: str | None = None,
        vector_type: str | None = None,
        **recognizer_options: Any,
    ) -> None:
        self.head, self._person_column, self._vector_type = faceveil.Head.load(head), person_column, vector_type
        self._recognizer = None if backbone is None else faceveil.Recognizer(backbone, self.head, **recognizer_options)
        if self.head.record.drawn:
            from faceveil.core.templates import SYNTHETIC_DATA_NOTE

            log.info(SYNTHETIC_DATA_NOTE)

    def read_gallery(self, source: str, labels: bool = True) -> "Gallery":
        """Return the templates of `source`, after checking that the head protected them."""
        from faceveil.api.matching import Gallery

        templates = self._read_templates(Path(source), labels)
        try:
            return Gallery.create(self.head, templates, self._person_column)
        except FaceveilError as error:
            raise FaceveilError(f"{source}: {error}") from None

    def _read_templates(self, path: Path, labels: bool) -> "Templates":
        from faceveil.io.labels import LabelOptions
        from faceveil.io.template_files import ARRAY_READERS, has_table_suffix

        if has_table_suffix(path) or path.suffix.lower() in ARRAY_READERS:
            options = LabelOptions(person_column=self._person_column, vector_type=self._vector_type)
            if not len(templates := faceveil.Templates.load(path, labels, options)):
                raise FaceveilError(f"{path} has no templates.")
            return templates
        if self._recognizer is None:
            raise FaceveilError(f"{path} is not a file of templates. If it is a photo, give --backbone.")
        return faceveil.Templates(self._recognizer.template(path)[None])


def run_verify(
    probe: str, stored: str, subject: str | None = None, fmr: float = 0.001, as_json: bool = False, **options: Any
) -> None:
    """Print whether `probe` matches `subject` in `stored`, or its only subject, at the threshold for `fmr`."""
    from faceveil.api.matching import Gallery, Verification
    from faceveil.report.formatting import format_rate

    reader = _InputReader(**options)
    probes = reader.read_gallery(probe, labels=False).templates
    if len(probes) != 1:
        raise FaceveilError(f"{probe} has {len(probes):,} templates, and verify takes one. Use search for several.")
    references = _select_subject(reader.read_gallery(stored).templates, subject, stored)
    threshold = reader.head.threshold(fmr)
    scores = Gallery(reader.head, references).compute_scores(probes.embeddings[0])[0]
    result = Verification(float(scores[0]), threshold)
    if as_json:
        print(json.dumps({"match": result.match, **asdict(result), "false_match_rate": fmr}))
    else:
        print(
            f"{'Match' if result else 'No match'}: the score is {result.score:.3f}, and the threshold for an FMR of "
            f"{format_rate(fmr)} is {threshold:.3f}."
        )


def _select_subject(templates: "Templates", subject: str | None, source: str) -> "Templates":
    """Return the rows of `subject`, or all of `templates` if it is None and they are of one subject."""
    from faceveil.io.cells import normalize_unicode

    if subject is None:
        if templates.person_count != 1:
            raise FaceveilError(
                f"{source} has {templates.person_count:,} subjects. Name one with --subject, or use search."
            )
        return templates
    if templates.identity is None:
        raise FaceveilError(f"--subject needs a subject column, and {source} has none. Name it with --person-column.")
    if not (subject and len(selected := templates.select(templates.identity == normalize_unicode(subject)))):
        raise FaceveilError(f"{source} has no subject {subject!r}.")
    return selected


def run_search(probe: str, gallery: str, fpir: float = 0.01, as_json: bool = False, **options: Any) -> None:
    """Print the subjects of `gallery` that match each template of `probe`, at the threshold for `fpir`."""
    from faceveil.report.formatting import format_rate

    reader = _InputReader(**options)
    probes, references = reader.read_gallery(probe, labels=False).templates, reader.read_gallery(gallery)
    point = reader.head.estimate_search_threshold(fpir, references.templates.person_count)
    assert point.threshold is not None and point.false_alarm_interval is not None
    results = [references.search(row, point.threshold) for row in probes.embeddings]
    if as_json:
        print(json.dumps(point.to_json() | {"matches": [list(map(asdict, matches)) for matches in results]}))
        return
    low, high = (format_rate(f"{rate:.2g}") for rate in point.false_alarm_interval)
    print(
        f"For {point.gallery_size:,} subjects and an FPIR of {format_rate(fpir)}, the threshold is "
        f"{point.threshold:.3f}. The FPIR at it is between {low} and {high} (95 % interval)."
    )
    for number, matches in enumerate(results, 1):
        print(f"Probe {number:,}: {', '.join(map(_format_match, matches)) or 'no match'}")


def _format_match(match: "Match") -> str:
    from faceveil.report.formatting import escape_control_characters

    return f"{escape_control_characters(match.identity or f'row {match.row + 1:,}')} (score {match.score:.3f})"
