"""The per-method configuration files, by which DVC detects which methods a change affects.

A stage's `params` and `deps` are the same for every method of its matrix. `alpha` and `beta` belong to the angular
head alone, and a source file to one custom method, so train and evaluate depend on one of these files instead.
"""

import json
from pathlib import Path

from faceveil.core.errors import log
from faceveil.io.files import hash_file, write_json
from faceveil.methods import DETERMINISTIC_METHODS
from faceveil.methods.angular import AngularOptions
from faceveil.methods.options import CustomMethodOptions
from faceveil.methods.project_files import require_project_file
from faceveil.pipeline.params import ANGULAR, Params


def write_method_config(params: Params, method: str, output_file: Path) -> None:
    """Write the resolved options of an entry of `methods` as JSON, with the SHA-256 of each project file it runs."""
    implementation, options = params.resolve_method(method)
    config = {"method": implementation, "options": json.loads(options.model_dump_json(exclude_unset=True))}
    if implementation not in DETERMINISTIC_METHODS:
        config["seeds"] = params.seeds
    if isinstance(options, CustomMethodOptions):
        config["source_sha256"] = _hash_project_file(options.file, "own_methods")
    if isinstance(options, AngularOptions) and options.terms:
        config["source_sha256"] = [_hash_project_file(file, "terms") for file in options.term_files.values()]
    write_json(output_file, config)


def warn_about_unlisted_methods(params: Params) -> None:
    """Log a warning for the angular head and for each entry of `own_methods`, if `methods` does not list it."""
    bases = [params.options.get(name, {}).get("method") for name in params.methods]
    for name in (ANGULAR, *params.own_methods):
        if name not in params.methods and (name == ANGULAR or name not in bases):
            keys = "'alpha' and 'beta' have" if name == ANGULAR else f"'own_methods.{name}' has"
            log.warning(f"'methods' does not list '{name}', so that method does not run and {keys} no effect.")


def _hash_project_file(file: Path, setting: str) -> str:
    require_project_file(file, setting)
    return hash_file(file)
