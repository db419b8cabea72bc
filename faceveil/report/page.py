"""Rendering of the self-contained HTML report."""

import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

import faceveil
from faceveil.core.records import FORMAT_VERSION
from faceveil.core.templates import SYNTHETIC_DATA_NOTE
from faceveil.evaluation.comparison import MethodComparison
from faceveil.evaluation.results import Audit
from faceveil.io.files import write_atomically
from faceveil.report import (
    advice,
    comparison_tables,
    comparison_text,
    cost,
    error_rates,
    estimates,
    findings,
    formatting,
    plots,
    protection_properties,
    tables,
)
from faceveil.report.formatting import escape_control_characters
from faceveil.report.headline import build_headline


def render_template(template: Path, output: Path, drawn: bool, **context: object) -> None:
    """Render a Jinja template to an HTML file.

    Args:
        template: The template file. It may extend or import the templates of this package.
        output: The HTML file to write.
        drawn: Whether the results come from synthetic faces, which the page then states.
        context: The variables of the template.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _format_prose
    shared_context = {
        "version": faceveil.__version__,
        "synthetic_data_note": SYNTHETIC_DATA_NOTE if drawn else "",
        "format_version": FORMAT_VERSION,
    }
    with write_atomically(output) as temporary_path:
        temporary_path.write_text(
            environment.get_template(template.name).render(context | shared_context), encoding="utf-8"
        )


def write_html_report(results: Sequence[Audit], output: Path, comparisons: Sequence[MethodComparison] = ()) -> None:
    """Write the HTML report of the audits `results`, and of any `comparisons`, to `output`.

    A report of pipeline results has no date, because DVC compares its bytes between runs.
    """
    from_pipeline = any(result.tested_on is not None for result in results)
    render_template(
        Path(__file__).with_name("page.html" if len(results) == 1 and not from_pipeline else "study.html"),
        output,
        any(result.drawn for result in results),
        results=results,
        comparisons=comparisons,
        attributes=list(dict.fromkeys(name for result in results for name in result.attributes)),
        from_pipeline=from_pipeline,
        date=None if from_pipeline else date.today().isoformat(),
        headline=build_headline(results, comparisons),
        advice=advice,
        cost=cost,
        estimates=estimates,
        properties=protection_properties,
        comparison_tables=comparison_tables,
        comparison_text=comparison_text,
        error_rates=error_rates,
        findings=findings,
        formatting=formatting,
        plots=plots,
        tables=tables,
    )


def _format_prose(text: str) -> Markup:
    """Return `text` as escaped HTML, with commands in <code> and a no-break space before each per cent sign."""
    escaped = str(escape(escape_control_characters(text))).replace(" %", "\N{NO-BREAK SPACE}%")
    return Markup(re.sub(r"`((?:-|faceveil |params)[^`]+)`", r"<code>\1</code>", escaped))
