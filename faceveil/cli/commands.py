"""One function for each command, which passes the parsed arguments to the API and prints the result.

Imports are local to the functions, so that `faceveil --help` loads no numerical library.
"""

import json
import sys
from collections.abc import Sequence
from inspect import signature
from typing import Any

import faceveil
from faceveil.core.errors import FaceveilError, log


def run_init(**options: Any) -> None:
    """Create a project, and log the next step."""
    photos, *further_photos = options.pop("photos", [None])
    if further_photos:
        raise FaceveilError("Give --photos once, and add further datasets under 'datasets' in params.yaml.")
    project = faceveil.init(**options, photos=photos)
    log.info(f"Created {project}. Run `dvc repro` there, and commit the run as the baseline of `dvc metrics diff`.")


def run_embed(**options: Any) -> None:
    """Extract templates, and log their count."""
    log.info(f"Wrote {len(faceveil.embed(**options)):,} templates to {options['output']}.")


def run_download(**options: Any) -> None:
    """Download a dataset, and log its location."""
    log.info(f"Wrote the photos and their manifest to {faceveil.download(**options)}.")


def run_fit(settings: Sequence[str] = (), **options: Any) -> None:
    """Fit a head with the method's `settings`, each of the form KEY=VALUE, and print its summary."""
    from faceveil.report.head_summary import format_fit_summary

    values: dict[str, Any] = {key: value for key, _, value in (setting.partition("=") for setting in settings)}
    if conflicts := values.keys() & (signature(faceveil.fit).parameters.keys() | options.keys()):
        raise FaceveilError(f"'{min(conflicts)}' is an argument of `faceveil fit`, so it cannot be given with -S.")
    print(format_fit_summary(faceveil.fit(**options, **values).record))


def run_protect(**options: Any) -> None:
    """Protect templates, and log their count."""
    result = faceveil.protect(**options)
    row_count = result if isinstance(result, int) else len(result)
    log.info(f"Wrote {row_count:,} protected templates to {options['output']}.")


def run_rekey(**options: Any) -> None:
    """Write a head with a new key, and log the key's id."""
    key_id = faceveil.rekey(**options).record.key
    log.info(f"Wrote {options['output']}, with the key {key_id}. Move stored templates to it with `protect --from`.")


def run_fuse(**options: Any) -> None:
    """Write a fused model."""
    faceveil.fuse(**options)
    log.info(f"Wrote {options['output']}. It takes the same input as the backbone.")


def run_audit_command(as_json: bool = False, max_leakage: float | None = None, **options: Any) -> None:
    """Print an audit or a comparison, and exit with status 1 if any audit fails the gate at `max_leakage`."""
    if max_leakage is not None and not 0.5 <= max_leakage <= 1:
        raise FaceveilError(f"--max-leakage is {max_leakage:g}. It must be a fraction from 0.5 to 1, such as 0.65.")
    from faceveil.api.audit import AuditArguments, compute_audit_result
    from faceveil.evaluation.results import Audit
    from faceveil.evaluation.verdicts import find_gate_failure
    from faceveil.report.comparison_text import format_comparison_summary
    from faceveil.report.formatting import escape_control_characters
    from faceveil.report.terminal import format_audit_summary

    result = compute_audit_result(AuditArguments(**options))
    if isinstance(result, Audit):
        audits_by_prefix = {"": result}
        print(json.dumps(result.to_json()) if as_json else format_audit_summary(result))
    else:
        audits_by_prefix = {f"{escape_control_characters(name)}: ": audit for name, audit in result.audits.items()}
        print(json.dumps(result.to_json()) if as_json else format_comparison_summary(result))
    if max_leakage is not None:
        failures = {prefix: find_gate_failure(audit, max_leakage) for prefix, audit in audits_by_prefix.items()}
        if messages := [f"faceveil: {prefix}{failure}" for prefix, failure in failures.items() if failure]:
            sys.exit("\n".join(messages))


def run_inspect(file: str, as_json: bool = False, vector_type: str | None = None) -> None:
    """Print the description of `file`."""
    from faceveil.api.inspect import describe_file
    from faceveil.report.inspection import format_file_summary

    description = describe_file(file, vector_type)
    print(json.dumps(description.to_json()) if as_json else format_file_summary(description))


def run_schema(**options: Any) -> None:
    """Print a JSON schema."""
    print(json.dumps(faceveil.schema(**options), indent=2))


def run_cache(clear: bool = False) -> None:
    """Print the cache's directory and size, after emptying it if `clear` is true."""
    from faceveil.core.cache import clear_cache, get_cache_directory, get_cache_size

    if clear:
        clear_cache()
    print(f"{get_cache_directory('work')}: {get_cache_size() / 1e6:,.0f} MB")
